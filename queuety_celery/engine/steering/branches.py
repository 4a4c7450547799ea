"""Skipping chosen branches of a run in flight, and running them again now."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ...definition.options import Options, is_count, is_name
from ...definition.steps import Child
from ...errors import InvalidTransition, UsageError
from ...records.actors import history_line, new_line_id
from ...records.branches import BlockReason, BranchRow, BranchStatus
from ...records.runs import Run, RunEventKind, RunStatus, StepRun, StepStatus
from ..counting import outages, pace, sources
from ..flow import transitions, trials
from ..supply import holds, ranges, rate_limits
from ..transaction import MAX_RECIPIENTS, RunTransaction

_MAX_REASON_LENGTH = 1000
_INDEXES_RECORDED = 100
_MAX_SKIPPED_AHEAD = 10_000


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The branches that one call is about. It works through them a transaction at a time."""

    indexes: Sequence[int] | None  # sorted; None for all that have failed or wait for another attempt
    error_type: str | None
    reason: str = ""
    status: BranchStatus | None = None  # if given, only the failed ones or only the pending ones
    step_number: int | None = None  # if given, nothing is done to any other step run
    id: str = field(default_factory=new_line_id)  # of its line in the history

    @classmethod
    def checked(cls, indexes: object, error_type: object, reason: object = "") -> "Selection":
        if not (error_type is None or (isinstance(error_type, str) and is_name(error_type))):
            raise UsageError(f'error_type is the name of an error, such as "ValueError", not {error_type!r:.80}.')
        if not (isinstance(reason, str) and len(reason) <= _MAX_REASON_LENGTH):
            raise UsageError(f"A reason is a text of at most {_MAX_REASON_LENGTH:,} characters.")
        if indexes is None:
            return cls(indexes=None, error_type=error_type, reason=reason)
        if isinstance(indexes, str | bytes) or not isinstance(indexes, Iterable):
            raise UsageError(f"indexes is a list of branches' indexes, such as [3, 17], not {indexes!r:.80}.")
        listed = list(indexes)
        for index in listed:
            if not is_count(index, 0):
                raise UsageError(f"A branch's index is a whole number, 0 or more, not {index!r:.80}.")
        return cls(indexes=sorted(set(listed)), error_type=error_type, reason=reason)


@dataclass(frozen=True)
class Changed:
    """How many branches a call has changed so far, and the lowest of their indexes."""

    count: int = 0
    first: Sequence[int] = ()

    def plus(self, indexes: Sequence[int]) -> "Changed":
        return Changed(self.count + len(indexes), sorted([*self.first, *indexes])[:_INDEXES_RECORDED])


def step_to_skip_in(run: Run, step_numbered: Callable[[int], StepRun]) -> StepRun:
    if run.fan_out_number is None:
        raise InvalidTransition(f"Run {run.id} has not come to a for_each or parallel, so it has no branches to skip.")
    if not transitions.may_go_on(run):
        ending = "compensated" if run.flow.undone else run.status if run.status.finished else "being cancelled"
        raise InvalidTransition(f"Run {run.id} is {ending}, so its branches can no longer be skipped.")
    step = step_numbered(run.fan_out_number)
    if step.status is StepStatus.SUCCEEDED:
        raise InvalidTransition(f"Step {step.name!r} of run {run.id} has succeeded, so its results are final.")
    return step


def step_to_retry_in(run: Run, step_numbered: Callable[[int], StepRun]) -> StepRun:
    step = step_numbered(run.step_number)
    if run.status not in (RunStatus.RUNNING, RunStatus.PAUSED) or step.status is not StepStatus.OPEN:
        advice = {RunStatus.FAILED: " Use retry_workflow.", RunStatus.COMPLETED: " Use retry_failed."}
        standing = "stopping" if run.flow.ending and not run.status.finished else run.status
        raise InvalidTransition(
            f"Run {run.id} is {standing}; retry_branches is for a running or paused run.{advice.get(run.status, '')}"
        )
    return step


def check_indexes(step: StepRun, selection: Selection) -> None:
    if selection.step_number not in (None, step.number):
        raise InvalidTransition(f"Run {step.run_id} has moved on to step {step.name!r}.")
    count = max(step.total, step.original_total or 0)
    if selection.indexes and selection.indexes[-1] >= count:
        known = f"Its indexes go from 0 to {count - 1:,}" if count else "It has none"
        so_far = ", so far" if step.has_more_pages else ""
        raise UsageError(f"Step {step.name!r} has no branch {selection.indexes[-1]}. {known}{so_far}.")


def check_skips(step: StepRun, selection: Selection) -> None:
    check_indexes(step, selection)
    # These are kept on the step's row, which every transaction reads.
    named = [index for index in selection.indexes or () if step.cursor <= index < step.end]
    if selection.error_type is None and len({*named, *(step.taken_ahead or ())}) > _MAX_SKIPPED_AHEAD:
        raise UsageError(f"At most {_MAX_SKIPPED_AHEAD:,} branches of a step can be skipped before their turn.")


def _rows(txn: RunTransaction, step: StepRun, indexes: Sequence[int], selection: Selection) -> list[BranchRow]:
    """Those that have failed, or are queued. No slot can change either without the lock."""
    return [
        row
        for row in txn.db.branches_at(step, indexes)
        if row.status is BranchStatus.FAILED or row.is_queued
        if selection.error_type in (None, row.error_type) and selection.status in (None, row.status)
    ]


def skip(txn: RunTransaction, step: StepRun, indexes: Sequence[int], selection: Selection) -> list[int]:
    # In format 2, a chord's members went to several child runs if they differed in their options.
    if (spec := txn.spec_of(step)).has_several_handlers and isinstance(spec.work(0), Child):
        raise InvalidTransition(
            f"Each branch of run {txn.run.id} is a child run with several members of the chord, whose results would "
            "be lost. Skip the members in those child runs, and then retry this one."
        )
    if selection.indexes and selection.error_type is None:
        trials.check_skip(txn, step, selection.indexes[-1])
    ranges.withdraw_any_of(txn, step, indexes)
    rows = _rows(txn, step, indexes, selection)
    for row in rows:
        step.count_out(row)
        row.status, row.due_at = BranchStatus.SKIPPED, 0
    if selection.error_type is None:
        ahead = {index for index in indexes if step.cursor <= index < step.end}.difference(step.taken_ahead or ())
        rows += [BranchRow(index=index, status=BranchStatus.SKIPPED) for index in sorted(ahead)]
        step.take_ahead(ahead)
    if skipped := _save(txn, step, rows):
        txn.db.mark_skipped_by(step.id, skipped, selection.id)
    return skipped


def retry(txn: RunTransaction, step: StepRun, indexes: Sequence[int], selection: Selection) -> list[int]:
    rows = _rows(txn, step, indexes, selection)
    rows = [row for row in rows if row.status is BranchStatus.FAILED or (row.was_tried and row.due_at > txn.now)]
    if waits := [row.due_at for row in rows if row.waits_for is BlockReason.RETRY_AFTER]:
        # After the commit, since the slots of other runs would wait for the rate limit's row until then.
        txn.tell(txn.run.id, RunEventKind.LIFT_HOLD, max(waits))
    has_waited = _ask_again(txn, step)
    for row in rows:
        step.count_out(row)
        if row.status is BranchStatus.FAILED:
            row.attempts, row.deferrals, row.chunk_limit = 0, 0, None
        row.status, row.due_at, row.waits_for = BranchStatus.PENDING, 0, None
    if rows and not has_waited:
        outages.watch_afresh(step)
    if step.source and selection.indexes is None and selection.error_type is None:
        has_waited |= step.source.due_at > txn.now
        sources.update(step, due_at=0)
    if has_waited and not rows:
        txn.record("look_again")
    return _save(txn, step, rows)


def can_look_again(reason: BlockReason | None) -> bool:
    """Whether `look_again` applies to a run that is blocked for this reason."""
    return reason in (BlockReason.OUTAGE, BlockReason.HELD, BlockReason.RETRY_AFTER)


def look_again(txn: RunTransaction, step_number: int) -> bool:
    """End the wait of a step that is held, and say whether it was. Failed branches and backoffs are left alone."""
    step = step_to_retry_in(txn.run, txn.step_numbered)
    check_indexes(step, Selection(indexes=None, error_type=None, step_number=step_number))
    if was_held := _ask_again(txn, step) or _end_retry_after(txn, step):
        txn.record("look_again")
    return was_held


def _ask_again(txn: RunTransaction, step: StepRun) -> bool:
    """Have its `hold_while` called, or its outage probed, now."""
    if is_held := bool(step.hold_message or outages.current(step)):
        holds.shorten(txn, txn.now)
    return is_held


def _rate_limited_options(txn: RunTransaction) -> set[Options]:
    return {options for options in txn.spec.all_options if options.start_interval is not None}


def _end_retry_after(txn: RunTransaction, step: StepRun) -> bool:
    """On its branches, its source and its rate limits."""
    has_waited = txn.db.shorten_waits(step, BlockReason.RETRY_AFTER, [txn.now])
    if step.source and step.source.is_deferred and step.source.due_at > txn.now:
        has_waited = True
        sources.update(step, due_at=0)
    limited = _rate_limited_options(txn)
    if (until := max((rate_limits.held_until(txn.db, step, options) for options in limited), default=0)) > txn.now:
        has_waited = True
        txn.tell(txn.run.id, RunEventKind.LIFT_HOLD, until)
    return has_waited


def lift_hold(txn: RunTransaction, ends_by: float) -> None:
    step = txn.step
    limited = _rate_limited_options(txn)
    for options in limited if step.status is StepStatus.OPEN else ():
        rate_limits.lift_hold(txn.db, step, options, ends_by)
        holds.lift(step)
    if limited:
        holds.lift_from_handlers(txn)
    txn.effects.recipients += txn.db.recipients(txn.run.id, MAX_RECIPIENTS)


def _save(txn: RunTransaction, step: StepRun, rows: Sequence[BranchRow]) -> list[int]:
    if rows:
        txn.db.put_changed(step, rows)
        pace.restart(step)
    return [row.index for row in rows]


def record(txn: RunTransaction, action: str, step: StepRun, selection: Selection, changed: Changed) -> None:
    """One line for the whole call, which each of its transactions brings up to date."""
    given = {"indexes": changed.first, "error_type": selection.error_type, "reason": selection.reason}
    details = {"count": changed.count, **{key: value for key, value in given.items() if value}}
    txn.db.put_intervention(txn.run.id, history_line(txn.now, action, step.name, details, selection.id))
