"""What an operator, or a parent run, can do to a run."""

from ..definition.steps import Wait
from ..errors import InvalidTransition
from ..records import Notice, Run, RunStatus, StepStatus, Track, Visit
from . import stopping, transitions, waits
from .advance import advance, enter_step
from .announce import announce
from .turn import Turn


def retry_obstacle(run: Run, visit: Visit) -> str | None:
    """Why this run cannot be retried, if it cannot. `visit` is its current one."""
    if run.status is not RunStatus.FAILED:
        return f"Run {run.id} is {run.status}; only a failed run can be retried."
    if run.journey.undone and visit.track is Track.MAIN:
        return f"Run {run.id} was compensated, so there is nothing to resume. Dispatch a new run."
    return None


def retry(turn: Turn) -> None:
    run = turn.run
    if obstacle := retry_obstacle(run, turn.visit):
        raise InvalidTransition(obstacle)
    resume_failed = _retry_cleanup if transitions.cleanup_failed(run) else _retry_step
    run.status, run.finished_at = RunStatus.RUNNING, None
    turn.mark_unreported()
    resume_failed(turn)


def _retry_step(turn: Turn) -> None:
    run, visit = turn.run, turn.visit
    run.error, run.state = None, visit.state
    turn.remember(ending=None, cause=None, stopped_at=None, cleanup=None)
    _start_clock(turn)
    if not visit.opened or (visit.failed and isinstance(turn.node.work(0), Wait)):
        enter_step(turn, visit.position)
    else:
        _reopen(visit)


def _retry_cleanup(turn: Turn) -> None:
    run = turn.run
    run.error = run.journey.cause if run.journey.ending is RunStatus.FAILED else None
    if turn.visit.track is Track.MAIN:
        for child in stopping.children_whose_cleanup_failed(turn):
            turn.tell_child(child, Notice.RETRY)
    else:
        _reopen(turn.visit)


def _reopen(visit: Visit) -> None:
    visit.status, visit.finished_at, visit.reviving = StepStatus.OPEN, None, True
    visit.started_at += 0.001  # for a new group id, since the old one may be revoked
    visit.missing_since = visit.quiet_until = None


def begin(turn: Turn, failures_of: Visit | None = None) -> None:
    """Take a new run to its first piece of work."""
    _start_clock(turn)
    enter_step(turn, failures_of.position if failures_of else 0, failures_of)
    advance(turn)
    announce(turn)


def _start_clock(turn: Turn) -> None:
    if turn.definition.deadline_seconds is not None:
        turn.run.deadline = turn.now + turn.definition.deadline_seconds


def cancel(turn: Turn) -> bool:
    if not transitions.may_go_on(turn.run):
        return False
    if turn.visit.track is Track.MAIN:
        stopping.stop(turn, RunStatus.CANCELLED, stopping.CANCELLED_CAUSE)
    else:
        # Its on_failure hooks have begun, and are left to finish first.
        turn.run.status = RunStatus.RUNNING
        turn.remember(cancel_next=True)
    return True


def pause(turn: Turn) -> bool:
    if turn.run.status not in (RunStatus.RUNNING, RunStatus.WAITING):
        return False
    turn.run.status = RunStatus.PAUSED
    turn.visit.messages = ()
    turn.tell_children(Notice.PAUSE)
    return True


def resume(turn: Turn) -> bool:
    if turn.run.status is not RunStatus.PAUSED:
        return False
    turn.run.status, turn.visit.missing_since = RunStatus.RUNNING, None
    turn.tell_children(Notice.RESUME)
    return True


def skip_waiting(turn: Turn) -> bool:
    """End the run's backoff or delay now, but no timeout. For eager mode and tests."""
    visit = turn.visit
    if turn.run.status is RunStatus.WAITING and (wait := waits.current_wait(turn)) and wait.signal is None:
        visit.wake_at = turn.now
        return True
    if turn.may_start_branches and max(visit.next_due or 0, visit.quiet_until or 0) > turn.now:
        turn.tx.hasten_queued(visit)
        visit.next_due, visit.quiet_until = 0 if visit.queued else None, None
        return True
    return False


def pass_time(turn: Turn, seconds: float) -> None:
    """Bring the run's deadline and its wait's end nearer. For tests."""
    if turn.run.deadline is not None:
        turn.run.deadline -= seconds
    if turn.visit.wake_at is not None:
        turn.visit.wake_at -= seconds
