"""Moving a run on as far as it can go without a handler."""

from ..definition.completion import Verdict
from ..records import BranchStatus, RunStatus, StepStatus, Track, Visit
from . import stopping, transitions, waits
from .turn import Turn
from .visits import close_visit, finish, open_visit

_REVIVE_CHUNK = 5000


def enter_step(turn: Turn, position: int | None, failures_of: Visit | None = None) -> None:
    if position is None:
        finish(turn, RunStatus.COMPLETED)
    elif problem := open_visit(turn, Track.MAIN, position, turn.run.state, failures_of):
        stopping.fail_step(turn, problem)


def advance(turn: Turn) -> None:
    while not turn.run.status.finished and _move(turn):
        pass
    if turn.run.status in (RunStatus.RUNNING, RunStatus.WAITING):
        turn.run.status = RunStatus.WAITING if waits.current_wait(turn) else RunStatus.RUNNING


def _move(turn: Turn) -> bool:
    run, visit = turn.run, turn.visit
    if run.deadline is not None and run.deadline <= turn.now and not run.journey.ending:
        limit = turn.definition.deadline_seconds
        stopping.stop(turn, RunStatus.FAILED, f"The run missed its deadline: it must complete within {limit:g} s.")
        return True
    if visit.reviving:
        _revive_some(turn, visit)
    waits.end_if_time_is_up(turn)
    if run.status is RunStatus.PAUSED:
        return False
    if visit.status is not StepStatus.OPEN:
        return stopping.begin_cleanup(turn)
    if visit.reviving:
        return False
    verdict = turn.node.rule.decide(visit.total, visit.succeeded, visit.failed)
    if verdict is Verdict.FAILED:
        stopping.fail_step(turn, _why_failed(turn))
    elif verdict is Verdict.SUCCEEDED:
        jump = close_visit(turn)
        if visit.track is Track.MAIN:
            enter_step(turn, transitions.next_position(turn.definition, visit.position, jump))
        else:
            stopping.continue_cleanup(turn)
    return verdict is not Verdict.UNDECIDED


def _revive_some(turn: Turn, visit: Visit) -> None:
    """Give fresh attempts to the next chunk of a retried visit's branches."""
    waiting = turn.tx.revive(visit, BranchStatus.PENDING, _REVIVE_CHUNK) if visit.queued else 0
    failed = turn.tx.revive(visit, BranchStatus.FAILED, _REVIVE_CHUNK) if visit.failed else 0
    visit.failed -= failed
    visit.queued += failed
    visit.reviving = _REVIVE_CHUNK in (waiting, failed)
    if not visit.reviving:
        visit.next_due = turn.tx.next_due(visit)


def _why_failed(turn: Turn) -> str:
    visit, node = turn.visit, turn.node
    reason = node.rule.explain_failure(visit.total, visit.failed)
    for row in turn.tx.branches(visit, BranchStatus.FAILED, 0, 1):
        error = f"{row.error_type}: {row.error_message}"
        return f"{reason}. Branch {row.index}: {error}" if node.fans_out else error
    return reason
