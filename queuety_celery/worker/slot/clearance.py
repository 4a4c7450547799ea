"""What stands between holding a lease and starting its branches: a fresh look at the step, and its limits."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ... import threads
from ...engine.supply import costs, rate_limits
from ...errors import DatabaseUnavailable
from ...records.branches import Deferred, HeldBack
from ...records.ranges import LeaseStatus, Report
from ...records.runs import RunStatus, StepStatus
from ..context import WorkerContext
from ..lease import START_WINDOW, Lease

# How soon after its payment a call should start. If it cannot, the slot pays again for a later start.
_PAYMENT_LEAD = 0.025


def interval(context: WorkerContext, lease: Lease) -> float | None:
    return rate_limits.interval(lease.call.options, context.engine.enforces_limits)


def may_start(context: WorkerContext, leases: Sequence[Lease]) -> bool:
    if not _were_wanted(context, leases, time.monotonic()):
        return False
    payer = next((lease for lease in leases if any(lease.costs.values())), None)  # a slot takes one such at a time
    if payer is None or not context.engine.enforces_limits:
        return _book(context, leases)
    account = costs.Account(context.engine.store, payer.assignment.step, payer.call.options)
    lead = _PAYMENT_LEAD + (rate_limits.LOOKAHEAD if interval(context, payer) else 0)
    while True:
        began = time.monotonic()
        payment = context.patiently(partial(account.pay, sum(payer.costs.values()), lead))
        if not isinstance(payment, costs.Payment):
            payer.left_out += [HeldBack(branch, payment) for branch in payer.costs]
            return False
        is_booked = _were_wanted(context, leases, time.monotonic()) and _book(context, leases)
        starts_at = max(time.monotonic(), payer.booking.first if payer.booking else 0)
        if is_booked and starts_at <= payment.start_by:
            return True
        with suppress(DatabaseUnavailable):  # it is safe to overpay
            account.refund(payment)
        if not is_booked:
            return False
        lead = max(lead, min(2 * (starts_at - began), costs.LONGEST_LEAD))


def _were_wanted(context: WorkerContext, leases: Sequence[Lease], at: float) -> bool:
    """A first import, a signal's receiver or an outage may have used up the time to start in."""
    return at < leases[0].confirmed_at + START_WINDOW / 2 or confirm(context, leases)


def _book(context: WorkerContext, leases: Sequence[Lease]) -> bool:
    """It comes last: on a distant database, one more round trip would miss the start every time."""
    limited = [lease for lease in leases if lease.range.has_branches]
    if limited and (seconds := interval(context, limited[0])) is not None:
        step, options = limited[0].assignment.step, limited[0].call.options
        starts = sum(options.calls_for(lease.range.size) for lease in limited)
        booking = context.patiently(partial(rate_limits.book, context.engine.store, step, options, seconds, starts))
        if booking is None or not _were_wanted(context, leases, booking.asked_at):
            return False
        for position, lease in enumerate(limited):
            lease.booking = booking._replace(first=booking.first + position * seconds)
    return not threads.is_exiting()


def confirm(context: WorkerContext, leases: Sequence[Lease]) -> bool:
    """Look whether their step still wants them."""
    statuses = context.read(lambda reader: reader.lease_statuses([lease.range for lease in leases]))
    for lease in leases:
        lease.confirmed_at = time.monotonic()
    return list(statuses.values()) == [LeaseStatus(StepStatus.OPEN, RunStatus.RUNNING)] * len(leases)


def hold_back_rate_limit(context: WorkerContext, finished: Sequence[tuple[Lease, Report]]) -> None:
    """A `RetryAfter` speaks for every branch that shares the limit."""
    for lease, report in finished:
        if lease.booking and (waits := [end.seconds for end in report.outcomes if type(end) is Deferred]):
            step, options = lease.assignment.step, lease.call.options
            context.patiently(partial(rate_limits.hold_back, context.engine.store, step, options, max(waits)))
