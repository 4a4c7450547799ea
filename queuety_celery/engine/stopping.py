"""How a run fails or is cancelled: stop the step, wait for what runs, undo, call the hooks, finish."""

from collections.abc import Iterator

from ..definition.completion import Verdict
from ..definition.steps import Child
from ..records import BranchStatus, Notice, Run, RunStatus, StepStatus, Track
from . import transitions
from .turn import Turn
from .visits import finish, merge_writes, open_visit

CANCELLED_CAUSE = "The run was cancelled."
MISSING_HANDLER_SECONDS: float = 300
_CHILDREN_PER_READ = 1000


def stop(turn: Turn, ending: RunStatus, cause: str) -> None:
    """Start no more branches of the current main step. Running ones are still counted when they report."""
    run, visit = turn.run, turn.visit
    cancelling = ending is RunStatus.CANCELLED
    if visit.status is not StepStatus.SUCCEEDED:  # as it is in a child that completed too late to count
        _halt_visit(turn, StepStatus.CANCELLED if cancelling else StepStatus.FAILED)
        run.state = run.state | turn.node.interim(visit)
    if cancelling or transitions.undoes_work(turn.definition, ending):
        _cancel_children(turn)
    elif run.status is RunStatus.PAUSED:
        # A failed run cannot be resumed, so its children would stay paused for ever.
        turn.tell_children(Notice.RESUME)
    run.status, run.finished_at = RunStatus.RUNNING, None
    run.error = None if cancelling else cause
    turn.remember(ending=ending, cause=cause, stopped_at=visit.number, cleanup=None, cancel_next=False)


def _cancel_children(turn: Turn) -> None:
    """Failed ones too, also where an earlier step tolerated them: they may have done steps that they can undo."""
    if not turn.definition.children:
        return
    for visit in turn.tx.visits(turn.run.id):
        if visit.number != turn.visit.number and visit.failed and isinstance(turn.node_of(visit).work(0), Child):
            turn.tx.send_to_children(Notice.CANCEL, visit, [BranchStatus.FAILED])
    turn.tell_children(Notice.CANCEL, (BranchStatus.RUNNING, BranchStatus.FAILED, BranchStatus.PENDING))


def _halt_visit(turn: Turn, status: StepStatus) -> None:
    turn.visit.status, turn.visit.finished_at = status, turn.now
    turn.revoke_messages()


def fail_step(turn: Turn, reason: str) -> None:
    run, visit = turn.run, turn.visit
    if visit.track is Track.MAIN:
        stop(turn, RunStatus.FAILED, f"Step {visit.name!r} failed: {reason}")
        return
    _halt_visit(turn, StepStatus.FAILED)
    what = "Compensation" if visit.track is Track.UNDO else f"The {visit.track} hook"
    run.error = f"{run.journey.cause}\n{what} {visit.name!r} failed: {reason}"
    if visit.track is Track.ON_FAILURE:
        continue_cleanup(turn)
    else:
        # The rest of the cleanup waits for a retry, so that its order is kept.
        finish(turn, RunStatus.FAILED)


def handler_missing(turn: Turn, number: int, problem: str) -> None:
    """A worker could not import a handler. A deploy may be under way, so try again for a while."""
    visit = turn.visit
    if visit.number != number or visit.status is not StepStatus.OPEN:
        return
    visit.missing_since = visit.missing_since or turn.now
    waited = turn.now - visit.missing_since
    if waited >= MISSING_HANDLER_SECONDS or not turn.paced:
        fail_step(turn, problem)
    else:
        visit.quiet_until = turn.now + min(max(waited / 4, 1), 10)


def begin_cleanup(turn: Turn) -> bool:
    """Plan the cleanup, unless it must first wait for branches that may yet do something to undo."""
    run, visit, node = turn.run, turn.visit, turn.node
    if transitions.undoes_work(turn.definition, run.journey.ending):
        if visit.places or turn.tx.has_work_under_way(run.id):
            return False
        if child := next(children_whose_cleanup_failed(turn), None):
            # As with a compensation of its own, the rest waits for a retry.
            run.error = f"{run.journey.cause}\nChild run {child.id} could not be undone. {child.error}"
            finish(turn, RunStatus.FAILED)
            return True
        if node.undo and visit.status is not StepStatus.SUCCEEDED and node.left_a_mark(visit):
            verdict = node.rule.decide(visit.total, visit.succeeded, visit.failed)
            merge_writes(turn, settled=verdict is Verdict.SUCCEEDED)
    run.journey = transitions.plan_cleanup(run.journey, turn.definition)
    continue_cleanup(turn)
    return True


def children_whose_cleanup_failed(turn: Turn) -> Iterator[Run]:
    after = 0
    while turn.definition.children and (failed := turn.tx.failed_children(turn.run.id, after, _CHILDREN_PER_READ)):
        yield from filter(transitions.cleanup_failed, failed)
        after = failed[-1].id


def continue_cleanup(turn: Turn) -> None:
    run, journey = turn.run, turn.run.journey
    if journey.undone and journey.undo:
        done = turn.visit_number(journey.undo)
        turn.remember(undo=done.undo_before)
        # A later step, pass or compensation may have overwritten the very keys that say what to undo.
        open_visit(turn, Track.UNDO, done.position, run.state | done.state | (done.writes or {}))
        return
    if journey.cleanup:
        turn.remember(cleanup=journey.cleanup[1:])
        open_visit(turn, *journey.cleanup[0], run.state)
        return
    assert journey.stopped_at is not None and journey.ending is not None
    turn.visit = turn.visit_number(journey.stopped_at)
    run.visit, run.current_step = turn.visit.number, turn.visit.name
    if journey.cancel_next:
        stop(turn, RunStatus.CANCELLED, CANCELLED_CAUSE)
    else:
        finish(turn, journey.ending)
