"""Opening and closing visits, and finishing a run."""

from collections.abc import Iterable

from ..definition.steps import NEXT_STEP, Opening, Wait
from ..records import BranchRow, BranchStatus, EventKind, Notice, Ref, Refs, RunStatus, StepStatus, Track, Visit
from ..values.refs import digest
from . import waits
from .turn import Turn

_EVENTS = {
    RunStatus.COMPLETED: EventKind.COMPLETED,
    RunStatus.FAILED: EventKind.FAILED,
    RunStatus.CANCELLED: EventKind.CANCELLED,
}


def open_visit(turn: Turn, track: Track, position: int, state: Refs, failures_of: Visit | None = None) -> str | None:
    """Make a new current visit. If it cannot begin, say why; the caller must then stop the run.

    With `failures_of`, its branches are only those that failed in that visit.
    """
    run = turn.run
    node = turn.definition.node(track, position)
    opening = node.open(state, turn.settings)
    if track is Track.MAIN and not node.continues:
        if run.transitions < turn.settings.max_transitions:
            run.transitions += 1
        else:
            limit = turn.settings.max_transitions
            opening = Opening(problem=f"the run has taken {limit:,} steps, the limit in QUEUETY['MAX_TRANSITIONS']")
    run.visits += 1
    run.visit, run.current_step = run.visits, node.name
    visit = turn.visit = Visit(
        run_id=run.id,
        number=run.visit,
        track=track,
        position=position,
        name=node.name,
        kind=node.kind,
        key=digest(run.key, str(run.visit), node.name)[:32],
        state=state,
        items=opening.items,
        mode=node.rule.mode,
        quorum=node.rule.quorum,
        opened=opening.problem is None,
        total=opening.total,
        end=opening.total,
        started_at=turn.now,
    )
    turn.tx.add_visit(visit)
    if node.fans_out:
        run.fan_out_visit = visit.number
    if opening.problem:
        return opening.problem
    if failures_of:
        visit.key, visit.total = failures_of.key, failures_of.failed
        turn.tx.copy_failures(failures_of, visit)
        _all_queued(visit)
    elif node.mixed:
        # Each may go to another queue, so they cannot be taken in order from a cursor.
        turn.tx.put_branches(visit, [BranchRow(index=i, status=BranchStatus.PENDING) for i in range(visit.total)])
        _all_queued(visit)
    elif isinstance(wait := node.work(0), Wait):
        waits.begin(turn, wait)
    return None


def _all_queued(visit: Visit) -> None:
    visit.end, visit.queued, visit.next_due = 0, visit.total, 0


def close_visit(turn: Turn) -> Ref | None:
    """End the current visit as a success, and give the jump that it asked for.

    Losers are stopped by this one change of status, which every claim and report checks.
    """
    visit = turn.visit
    visit.status, visit.finished_at = StepStatus.SUCCEEDED, turn.now
    if visit.unfinished:
        turn.revoke_messages()
        # A queued branch has a child if a retry has yet to resume it.
        turn.tell_children(Notice.CANCEL, (BranchStatus.RUNNING, BranchStatus.PENDING))
        if visit.queued:
            turn.tx.supersede_queued(visit)
    visit.messages, visit.queued, visit.next_due = (), 0, None
    return merge_writes(turn, settled=True)


def merge_writes(turn: Turn, *, settled: bool) -> Ref | None:
    run, visit = turn.run, turn.visit

    def outputs() -> Iterable[str]:
        if visit.total == 1 and turn.sole_output and turn.sole_output[0] == visit.number:
            return [turn.sole_output[1]]
        return [output for _, _, output in turn.tx.outputs(visit, 0, visit.total)]

    writes = turn.node.close(visit, outputs, settled=settled)
    jump = writes.pop(NEXT_STEP, None)
    visit.writes = writes
    run.state = run.state | writes
    if visit.track is Track.MAIN:
        if turn.node.undo:
            _remember_for_undo(turn)
        if run.parent_id:
            turn.remember(written=tuple(dict.fromkeys((*run.journey.written, *writes))))
    return jump


def _remember_for_undo(turn: Turn) -> None:
    before = turn.run.journey.undo
    # A fan-out and its reducer are undone once, with the reducer's output in view if there is one.
    turn.visit.undo_before = turn.visit_number(before).undo_before if before and turn.node.continues else before
    turn.remember(undo=turn.visit.number)


def finish(turn: Turn, status: RunStatus) -> None:
    run = turn.run
    run.status, run.finished_at = status, turn.now
    turn.mark_unreported()
    turn.emit(_EVENTS[status], run.error)
    turn.tell_parent()
