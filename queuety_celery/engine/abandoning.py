"""Cancelling a run that cannot be read, and so cannot be stopped in the usual way."""

from ..errors import UnreadableRun
from ..records import RunEvent, RunEventKind
from ..store import Transaction
from .transaction import MAX_RECIPIENTS, Effects


def cancel_unreadable(db: Transaction, effects: Effects, run_id: int, problem: UnreadableRun) -> bool:
    """End it at once. If a newer worker could undo its work, that gets its chance until the second request."""
    if not db.lock_unread(run_id, wait=True):
        return False
    if problem.needs_newer_code and not db.has_event(run_id, RunEventKind.CANCEL):
        db.send(run_id, RunEvent(RunEventKind.CANCEL, run_id))
    else:
        _abandon(db, effects, run_id, problem)
    return True


def follow_abandoned_parent(db: Transaction, effects: Effects, run_id: int, problem: UnreadableRun) -> bool:
    """A child shares its parent's definition, so it cannot read the news in the usual way either."""
    if is_told := db.has_event(run_id, RunEventKind.ABANDON) and db.lock_unread(run_id, wait=False):
        _abandon(db, effects, run_id, problem)
    return is_told


def _abandon(db: Transaction, effects: Effects, run_id: int, problem: UnreadableRun) -> None:
    db.abandon(run_id, f"It was cancelled with no compensations or hooks. {problem}")
    effects.recipients += db.recipients(run_id, MAX_RECIPIENTS)
