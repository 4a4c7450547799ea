"""Counting the reports on ranges: what each outcome means for its branch, and what a lost lease costs."""

import json

from ...records.branches import (
    Attempt,
    AttemptInfo,
    BranchStatus,
    Checked,
    Deferred,
    Failed,
    Failure,
    Outcome,
    Stored,
)
from ...records.ranges import Range, RangeKind, RangeState, Report
from ...records.runs import StepRun, StepStatus
from ...records.sources import PageRead
from ...store import RunBusy
from ..transaction import RunTransaction
from . import handoffs, outages, pace, sources
from .attempts import AttemptCounter
from .tally import Tally

# Slow items tend to come together, so the first few behind one are spread over other slots.
_SPREAD_AFTER_STALL = 8
WORKER_LOST = Failure("WorkerLost", "worker lost: its process died or fell silent while it held this branch")


def count_ranges(txn: RunTransaction, step: StepRun, brought: Report | None = None) -> None:
    """Count the reports that slots have left, the leases that have run out, and any report that the caller brings."""
    known = txn.ranges(step)
    reported = sorted((range_ for range_ in known if range_.state is RangeState.REPORTED), key=_report_time)
    # A report counts only while its lease stands, so it may safely be repeated.
    held = [range_ for range_ in known if brought and range_.is_leased_to(brought)]
    # Read again under their own locks, since a heartbeat or a report may have come just in time.
    overdue = (txn.db.lock_range(range_) for range_ in known if _has_run_out(txn, range_) and range_ not in held)
    lost = [range_ for range_ in overdue if range_ and _has_run_out(txn, range_)]
    if not (reported or lost or held):
        return
    tally, outage_before = Tally(txn, step), outages.current(step)
    pace.begin(step, min(filter(None, (range_.leased_at for range_ in known)), default=None))
    counted = [range_ for range_ in reported if _RangeCounter(txn, step, tally, range_).count_reported()]
    for range_ in lost:
        _RangeCounter(txn, step, tally, range_).count_lost()
    if brought and held:
        if not _RangeCounter(txn, step, tally, held[0]).count(brought):
            raise RunBusy
        counted += held if brought.keep is None else []
    # Reports that slots have left say when they were made. The others are made now.
    times = [min(_report_time(range_), txn.now) for range_ in counted + lost]
    if step is txn.step:
        txn.report_times += times
    tally.save(max(times, default=None))
    txn.drop_ranges(step, counted + lost)
    outages.review(txn, step, has_probed=any(outages.is_probe(step, range_) for range_ in counted))
    if outages.current(step) and not outage_before:
        outages.give_back(txn, step)


def _report_time(range_: Range) -> float:
    return range_.expires_at or 0


def _has_run_out(txn: RunTransaction, range_: Range) -> bool:
    return range_.state is RangeState.LEASED and range_.overdue and (range_.expires_at or 0) <= txn.now


class _RangeCounter:
    """Turns what became of one range into changes to its branches, which it leaves in a `Tally`."""

    def __init__(self, txn: RunTransaction, step: StepRun, tally: Tally, range_: Range) -> None:
        self._txn = txn
        self._step = step
        self._tally = tally
        self._range = range_
        self._spec = txn.spec_of(step)
        call = self._spec.call_for(range_.kind, range_.first)
        # In format 2, a slot ran a task itself.
        if range_.has_branches and (range_.is_message or range_.max_attempts is None):
            call = self._spec.call(range_.first)
        self._options = call.options
        self._attempts = AttemptCounter(tally, call, range_)

    def count_reported(self) -> bool:
        """False if it must wait, for a transaction that may yet commit one of its branches."""
        range_ = self._range
        if range_.report:
            return self.count(range_.report)
        self._tally.count_stored(range_.first, range_.size)
        if range_.kind is RangeKind.LISTED or self._options.atomic:
            self._tally.drop_unkept_rows(attempt.branch for attempt in range_.attempts)
        self._step.missing_since = None
        return True

    def count_lost(self) -> None:
        """Charge one attempt to each branch of an abandoned lease that may have started and has not succeeded."""
        range_ = self._range
        outcomes: list[Outcome] = [Failed(range_.first, WORKER_LOST, lost=True, of_chunk=True)]
        if not self._options.chunk_size:
            branches = [attempt.branch for attempt in range_.attempts]
            stored = dict.fromkeys(self._committed(branches) if range_.size > 1 else ())
            in_doubt = [branch for branch in branches if branch not in stored]
            # Only a slot that commits between branches is given several that have one attempt.
            in_order = (range_.max_attempts or self._options.max_attempts) == 1
            charged = in_doubt[:1] if in_order else in_doubt
            outcomes = [*map(Stored, stored), *(Failed(branch, WORKER_LOST, lost=True) for branch in charged)]
        failed_before = self._step.failed
        self.count(Report(range_.number, range_.token or "", tuple(outcomes)))
        if range_.is_message and self._step.failed > failed_before:
            self._txn.lost_tasks.append((self._step, range_.first))

    def count(self, report: Report) -> bool:
        range_ = self._range
        holding = {attempt.branch: attempt for attempt in range_.attempts}
        # An interim report may have counted some already.
        outcomes = {outcome.branch: outcome for outcome in report.outcomes if outcome.branch in holding}
        if failed_chunk := next((end for end in outcomes.values() if type(end) is Failed and end.of_chunk), None):
            del outcomes[failed_chunk.branch]
        kept = [holding.pop(branch) for branch in report.keep or () if branch in holding]
        if self._options.atomic and not self._find_commits(report, holding, outcomes):
            return False
        if self._step.hands_off and range_.has_branches:
            outcomes |= handoffs.take_early_answers(self._txn, self._step, holding, outcomes)
        self._tally.task_id, self._tally.timings = range_.task_id, report.timings
        if (outcomes or failed_chunk) and not range_.is_check:
            self._step.missing_since = None
        if range_.is_read:
            for attempt in holding.values():
                self._count_read(attempt, outcomes.get(attempt.branch))
        elif range_.is_check:
            for outcome in outcomes.values():
                self._count_check(outcome)
        elif outcomes or failed_chunk or report.stalled:
            self._count_branches(holding, outcomes, failed_chunk, report.stalled)
        else:
            self._tally.hand_back_ranges([range_])
        if report.keep is not None:
            range_.listed, range_.size = tuple(kept), len(kept)
            range_.kind = RangeKind.LISTED if range_.has_branches else range_.kind
            self._txn.db.shrink_range(range_)
        return True

    def _find_commits(self, report: Report, holding: dict[int, Attempt], outcomes: dict[int, Outcome]) -> bool:
        """An atomic handler's commit may have gone through without its slot knowing. Its row then shows it."""
        if in_doubt := [branch for branch in holding if type(outcomes.get(branch)) is not Stored]:
            if report.keep is None and not self._txn.db.lock_range(self._range):
                return False
            outcomes |= {branch: Stored(branch) for branch in self._committed(in_doubt) if branch in holding}
        return True

    def _committed(self, branches: list[int]) -> list[int]:
        """The successes that a slot has stored while its lease went on, as the rows of these branches show them."""
        rows = [row for row in self._txn.db.branches_at(self._step, branches) if row.status is BranchStatus.SUCCEEDED]
        if self._step.keeps_results:
            return [row.index for row in rows]
        return [branch for row in rows for branch in json.loads(row.output or "[]")]  # one row lists a commit's

    def _count_read(self, attempt: Attempt, outcome: Outcome | None) -> None:
        txn, step = self._txn, self._step
        if isinstance(outcome, Failed) and outcome.lost:
            self._note_loss([attempt])
        if step.status is StepStatus.SUCCEEDED:
            return
        if isinstance(outcome, PageRead):
            sources.add_page(txn, step, outcome)
        elif isinstance(outcome, Deferred):
            sources.queue_read(step, attempt.deferred(), txn.now + outcome.seconds, is_deferred=True)
        elif isinstance(outcome, Failed):
            self._tally.record_failed_read(attempt, outcome.failure)
            if outcome.may_be_outage and (outage := outages.current(step)):
                sources.queue_read(step, attempt.unstarted(), txn.now + outage.interval)
                if not (step.uncut or txn.has_due_rows):  # no item is left to probe with
                    outages.wait_longer(txn, step, self._range)
            elif (delay := self._attempts.retry_delay(attempt, outcome)) is None:
                sources.fail(step, outcome.failure)
            else:
                sources.queue_read(step, attempt, txn.now + delay)
        else:
            sources.queue_read(step, attempt.unstarted(), 0)

    def _count_check(self, outcome: Outcome) -> None:
        step = self._step
        if step.hold_message:
            pace.restart(step)
        if isinstance(outcome, Checked):
            step.hold_message = outcome.sentence
        else:
            error = outcome.failure if isinstance(outcome, Failed) else "RetryAfter"
            step.hold_message = f"Its hold_while failed with {error}"
        step.checked_at = self._txn.now
        if step.hold_message:  # otherwise the handler's next call shows whether it is missing
            step.missing_since = None
        if not self._spec.hold_while:  # it has been lifted meanwhile
            step.checked_at = step.hold_message = None

    def _count_branches(
        self, holding: dict[int, Attempt], outcomes: dict[int, Outcome], failed_chunk: Failed | None, stalled: bool
    ) -> None:
        tally = self._tally
        ends = {branch: outcomes.get(branch, failed_chunk) for branch in holding}
        if self._spec.can_leave_rows_half_done:
            for branch, end in ends.items():
                tally.note_call_error(branch, end)
        if lost := [holding[branch] for branch, end in ends.items() if getattr(end, "lost", False)]:
            self._note_loss(lost)
        watch = outages.OutageWatch(self._txn, self._step, tally, self._range, ends)
        if outages.is_probe(self._step, self._range) and any(map(outages.is_in_vain, ends.values())):
            outages.wait_longer(self._txn, self._step, self._range)
        for branch, outcome in outcomes.items():
            if not watch.excuses((attempt := holding.pop(branch),), outcome):
                self._attempts.count_outcome(attempt, outcome)
        if failed_chunk and (attempts := list(holding.values())):
            if timing := tally.timings.get(failed_chunk.branch):
                tally.timings = dict.fromkeys(holding, timing)
            if not watch.excuses(attempts, failed_chunk):
                self._count_failed_chunk(attempts, failed_chunk)
            return
        for position, attempt in enumerate(holding.values()):
            tally.hand_back(attempt._replace(isolated=True) if stalled and position < _SPREAD_AFTER_STALL else attempt)

    def _count_failed_chunk(self, attempts: list[Attempt], failed: Failed) -> None:
        """It is halved until the items at fault are alone.

        Each part is then a range like any other, so rate limits, caps, pauses and crashes need nothing of their own.
        """
        is_at_fault = len(attempts) == 1  # so it must not spoil another chunk
        for attempt in attempts:
            if is_at_fault or self._attempts.max_attempts(is_lost=failed.lost) == 1:
                self._attempts.count_outcome(attempt._replace(isolated=is_at_fault), failed)
            else:
                self._tally.hand_back(attempt._replace(chunk_limit=(len(attempts) + 1) // 2))

    def _note_loss(self, lost: list[Attempt]) -> None:
        where, infos = (self._txn.run.id, self._txn.run.name, self._step.name), []
        max_attempts = self._attempts.max_attempts(is_lost=True)
        for attempt in lost:
            chunk_size = len(lost) if self._options.chunk_size and max_attempts > 1 else 1
            infos.append(AttemptInfo(*where, *attempt[:2], max_attempts, self._range.is_read, chunk_size))
        self._txn.effects.lost.append((infos, self._range.holder or ""))
