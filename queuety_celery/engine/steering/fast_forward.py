"""Ends a run's waits early, for eager mode and tests."""

from ...records.branches import BlockReason
from ...records.runs import RunStatus, StepRun, StepStatus
from ..counting import outages, sources
from ..flow import waits
from ..supply import holds
from ..transaction import RunTransaction


def skip_waiting(txn: RunTransaction) -> bool:
    """End the run's delay, its hold or its earliest backoff now, but no timeout."""
    step = txn.step
    if txn.run.status is RunStatus.WAITING and (wait := waits.current_wait(txn)) and wait.signal is None:
        step.wake_at = txn.now
        return True
    if not txn.may_start_branches:
        return False
    if step.hold_reason in (BlockReason.HELD, BlockReason.OUTAGE):
        holds.shorten(txn, txn.now)
        return True
    if step.source and step.source.due_at > txn.now:
        sources.update(step, due_at=0)
        return True
    if max(step.next_due or 0, step.held_until or 0) > txn.now:
        if step.next_due is not None and step.next_due > txn.now:
            # With the tenth that backoff adds at random, so that branches which failed together take one leap.
            txn.db.hasten_queued(step, (step.next_due - txn.now) * 1.1 + 1)
        step.hold = None
        return True
    return False


def pass_time(txn: RunTransaction, seconds: float) -> None:
    """Bring every time that the run waits for nearer."""
    if txn.run.deadline is not None:
        txn.run.deadline -= seconds
    if txn.run.late_at is not None:
        txn.run.late_at -= seconds
    if txn.step.wake_at is not None and not txn.step.hands_off:
        txn.step.wake_at -= seconds
    for step in txn.steps_with_timeouts():
        txn.db.hasten_timeouts(step, seconds)
        step.wake_at = step.wake_at and step.wake_at - seconds
    if txn.step.status is StepStatus.OPEN:
        _hasten_work(txn, txn.step, seconds)


def _hasten_work(txn: RunTransaction, step: StepRun, seconds: float) -> None:
    step.held_until = step.held_until and step.held_until - seconds
    step.checked_at = step.checked_at and step.checked_at - seconds
    if outage := outages.current(step):
        outages.update(step, due_at=outage.due_at - seconds)
    if step.source and step.source.due_at:
        sources.update(step, due_at=step.source.due_at - seconds)
    if step.queued:
        txn.db.hasten_queued(step, seconds)
