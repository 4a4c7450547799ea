"""Ends a run's waits early, for eager mode and tests."""

from ...records.runs import RunStatus
from ..counting import sources
from ..flow import waits
from ..transaction import RunTransaction


def skip_waiting(txn: RunTransaction) -> bool:
    """End the run's delay or its earliest backoff now, but no timeout."""
    step = txn.step
    if txn.run.status is RunStatus.WAITING and (wait := waits.current_wait(txn)) and wait.signal is None:
        step.wake_at = txn.now
        return True
    if txn.may_start_branches and step.source and step.source.due_at > txn.now:
        sources.update(step, due_at=0)
        return True
    if txn.may_start_branches and max(step.next_due or 0, step.held_until or 0) > txn.now:
        if step.next_due is not None and step.next_due > txn.now:
            # With the tenth that backoff adds at random, so that branches which failed together take one leap.
            txn.db.hasten_queued(step, (step.next_due - txn.now) * 1.1 + 1)
            step.next_due = txn.db.next_due(step)
        step.hold = None
        return True
    return False


def pass_time(txn: RunTransaction, seconds: float, is_due: bool) -> None:
    """Bring the run's deadline and timeouts nearer. If its timer `is_due`, end its earliest backoff."""
    if txn.run.deadline is not None:
        txn.run.deadline -= seconds
    if txn.step.wake_at is not None and not txn.step.hands_off:
        txn.step.wake_at -= seconds
    for step in txn.steps_with_timeouts():
        txn.db.hasten_timeouts(step, seconds)
        step.wake_at = step.wake_at and step.wake_at - seconds
    if is_due and txn.run.status is RunStatus.RUNNING:
        skip_waiting(txn)
