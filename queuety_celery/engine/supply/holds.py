"""Holds: every reason for which a step starts nothing for now, each with the time at which to look again.

A hold on the whole step is stored on its row, where the budget, the run's timer and the status all find it. A branch
or the read of a source that waits by itself has the same two facts on its own record.
"""

from ...records.branches import BlockReason, Hold
from ...records.runs import RunEventKind, StepRun
from ..counting import outages
from ..transaction import RunTransaction
from . import rate_limits

# `hold_while` is asked again this long after its answer, and no work is handed out on a stale answer.
_CHECK_SECONDS = 4.5
_STALE_SECONDS = 5.75


def is_check_due(txn: RunTransaction) -> bool:
    if not txn.spec.hold_while or any(range_.is_check and range_.size for range_ in txn.ranges(txn.step)):
        return False
    return (txn.step.checked_at or 0) + _CHECK_SECONDS <= txn.now


def awaits_check(txn: RunTransaction) -> bool:
    """Whether no branch may start until the step's `hold_while` has answered None."""
    step = txn.step
    return bool(txn.spec.hold_while and (step.hold_message or (step.checked_at or 0) + _STALE_SECONDS <= txn.now))


def standing(txn: RunTransaction) -> Hold | None:
    """The hold that earlier transactions have left on the current step, if it has not ended."""
    step, outage = txn.step, outages.current(txn.step)
    is_derived = step.hold_reason in (BlockReason.HELD, BlockReason.OUTAGE)
    found = (
        Hold(BlockReason.HELD, (step.checked_at or 0) + _CHECK_SECONDS) if step.hold_message else None,
        Hold(BlockReason.OUTAGE, outage.due_at) if outage else None,
        None if is_derived else step.hold,
    )
    return next((hold for hold in found if hold and hold.lasts_past(txn.now)), None)


def place(txn: RunTransaction, hold: Hold) -> None:
    """Steps that share a rate limit wait in a line, one interval apart, so that they do not all wake for one start."""
    step, options = txn.step, txn.spec.call_options(0)
    step.rate_queue = rate_limits.queue_name(options) if hold.reason is BlockReason.RATE_LIMIT else None
    if hold.until and step.rate_queue and (last := txn.db.last_in_rate_queue(step, step.rate_queue)):
        interval = rate_limits.interval(options, txn.enforces_limits) or 0
        hold = hold._replace(until=max(hold.until, last[1] + interval))
    step.hold = hold


def lift(step: StepRun) -> None:
    step.hold = step.rate_queue = None


def shorten(txn: RunTransaction, until: float) -> None:
    step = txn.step
    step.held_until = step.held_until and min(step.held_until, until)
    step.checked_at = step.checked_at and min(step.checked_at, until - (_CHECK_SECONDS if step.hold_message else 0))
    if outage := outages.current(step):
        outages.update(step, due_at=min(outage.due_at, until))
    lift_from_handlers(txn)


def lift_from_handlers(txn: RunTransaction) -> None:
    """In a parallel step, each handler waits for its rate limit on its own row."""
    if txn.step.queued and txn.spec.has_several_handlers:
        txn.db.shorten_waits(txn.step, BlockReason.RATE_LIMIT, [txn.now])


def leave_rate_queue(txn: RunTransaction) -> None:
    """Give the step's turn at a shared rate limit to the run that would have waited longest."""
    step = txn.step
    if step.rate_queue and step.held_until:
        last = txn.db.last_in_rate_queue(step, step.rate_queue)
        if last and last[1] > step.held_until:
            txn.tell(last[0], RunEventKind.EARLIER_TURN, step.held_until)
        lift(step)


def ends(step: StepRun, now: float) -> list[float]:
    """When the holds on the step, on its first waiting branch and on the read of its source will end.

    An answer of its `hold_while` ends too.
    """
    times = [step.held_until, step.next_due, step.source.due_at if step.source else None]
    if step.checked_at:
        times += step.checked_at + _CHECK_SECONDS, step.checked_at + _STALE_SECONDS
    if outage := outages.current(step):
        times.append(outage.due_at)
    return [time for time in times if time is not None and time > now]
