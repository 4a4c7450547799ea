"""Opening and closing step runs, and finishing a run."""

import json
from collections.abc import Iterable

from ...definition.steps import Opening, Wait
from ...records.branches import BranchRow, BranchStatus
from ...records.refs import NEXT_STEP, OVERRIDES_OF, digest, state_writes
from ...records.runs import NotificationKind, Pass, RunEventKind, RunStatus, StepRun, StepStatus, Track
from ...records.values import Ref, Refs
from ..counting import handoffs, sources
from ..supply.ranges import stop_supply
from ..transaction import RunTransaction
from . import waits


def open_step(txn: RunTransaction, track: Track, position: int, state: Refs, earlier: Pass | None = None) -> str | None:
    """Make a new current step run. If it cannot begin, say why; the caller must then stop the run.

    With `earlier`, it has the state and keys of that pass, and only the branches that did not succeed there.
    """
    run = txn.run
    spec = txn.definition.spec(track, position)
    repeated = txn.db.step(earlier.run_id, earlier.number) if earlier else None
    if repeated:
        run.state = state = repeated.state
    opening = Opening(items=repeated.items) if repeated else spec.open(state, txn.settings)
    if track is Track.MAIN and not spec.continues:
        if run.transitions < txn.settings.max_transitions:
            run.transitions += 1
        else:
            limit = txn.settings.max_transitions
            opening = Opening(problem=f"the run has taken {limit:,} steps, the limit in QUEUETY['MAX_TRANSITIONS']")
    run.step_count += 1
    run.step_number, run.current_step = run.step_count, spec.name
    step = txn.step = StepRun(
        run_id=run.id,
        number=run.step_number,
        track=track,
        position=position,
        name=spec.name,
        kind=spec.kind,
        key=digest(run.key, str(run.step_number), spec.name)[:32],
        state=state,
        items=opening.items,
        source=opening.source,
        keeps_results=spec.keep_results,
        mode=spec.rule.mode,
        quorum=spec.rule.quorum,
        opened=opening.problem is None,
        total=opening.total,
        end=opening.total,
        started_at=txn.now,
    )
    txn.db.add_step(step)
    if spec.fans_out:
        run.fan_out_number = step.number
    if opening.problem:
        return opening.problem
    if earlier and repeated:
        step.original_total = repeated.original_total or repeated.total
        statuses = [BranchStatus.FAILED, BranchStatus.PENDING, BranchStatus.RUNNING]
        if earlier.undone:  # with the old keys, a provider would take work that was undone for work that is done
            statuses.append(BranchStatus.SUCCEEDED)
        else:
            step.key = repeated.key
        step.total = txn.db.copy_branches(repeated, step, statuses)
        _all_queued(step)
    elif spec.has_several_handlers:
        # Each may go to another queue, so they cannot be taken in order from a cursor.
        txn.db.put_branches(step.id, [BranchRow(index=i, status=BranchStatus.PENDING) for i in range(step.total)])
        _all_queued(step)
    elif isinstance(wait := spec.work(0), Wait):
        waits.begin(txn, wait)
    return None


def _all_queued(step: StepRun) -> None:
    step.end, step.queued, step.next_due = 0, step.total, 0


def close_step(txn: RunTransaction) -> Ref | None:
    """End the current step run as a success, and give the jump that it asked for.

    Losers are stopped by this one change of status, which every report of a race is checked against.
    """
    step = txn.step
    step.status, step.finished_at = StepStatus.SUCCEEDED, txn.now
    handoffs.call_off(txn)
    sources.trim_items(txn, step)
    stop_supply(txn, revoke=True)  # even with no branch left, a check of its `hold_while` may be on offer
    if step.unfinished:
        # A queued branch has a child if a retry has yet to resume it.
        txn.tell_children(RunEventKind.CANCEL, (BranchStatus.RUNNING, BranchStatus.PENDING))
    if step.queued:
        txn.db.supersede_queued(step)
    step.queued, step.retrying, step.next_due = 0, 0, None
    return merge_writes(txn, settled=True)


def merge_writes(txn: RunTransaction, *, settled: bool) -> Ref | None:
    run, step = txn.run, txn.step

    def outputs() -> Iterable[str]:
        if step.total == 1 and step.number in txn.last_outputs:
            return [txn.last_outputs[step.number]]
        return [output for _, _, output in txn.db.outputs(step, 0, step.total)]

    writes = txn.spec.close(step, outputs, settled=settled)
    jump = writes.get(NEXT_STEP)
    for key, ref in writes.items():
        if key.startswith(OVERRIDES_OF) and isinstance(ref, str):
            txn.override(json.loads(ref))
    step.writes = writes = state_writes(writes)
    run.state = run.state | writes
    if step.track is Track.MAIN:
        if txn.spec.undo:
            _remember_for_undo(txn)
        if run.parent_id:
            txn.update_flow(written=tuple(dict.fromkeys((*run.flow.written, *writes))))
    return jump


def _remember_for_undo(txn: RunTransaction) -> None:
    before = txn.run.flow.undo
    # A fan-out and its reducer are undone once, with the reducer's output in view if there is one.
    txn.step.undo_before = txn.step_numbered(before).undo_before if before and txn.spec.continues else before
    txn.update_flow(undo=txn.step.number)


def finish(txn: RunTransaction, status: RunStatus) -> None:
    run = txn.run
    run.status, run.finished_at = status, txn.now
    txn.ask_for_result_sync()
    txn.notify(NotificationKind(status), run.error)
    txn.tell_parent()
