"""What stands between holding a lease and starting its branches: a fresh look at the step, and its rate limit."""

import time
from collections.abc import Sequence
from functools import partial

from ... import threads
from ...engine.supply import rate_limits
from ...records.branches import Deferred
from ...records.ranges import LeaseStatus, Report
from ...records.runs import RunStatus, StepStatus
from ..context import WorkerContext
from ..lease import START_WINDOW, Lease


def interval(context: WorkerContext, lease: Lease) -> float | None:
    return rate_limits.interval(lease.call.options, context.engine.enforces_limits)


def may_start(context: WorkerContext, leases: Sequence[Lease]) -> bool:
    def were_wanted(at: float) -> bool:
        """A first import, a signal's receiver or an outage may have used up the time to start in."""
        return at < leases[0].confirmed_at + START_WINDOW / 2 or confirm(context, leases)

    if not were_wanted(time.monotonic()):
        return False
    # The booking comes last: on a distant database, one more round trip would miss the start every time.
    limited = [lease for lease in leases if not lease.range.is_read]
    if limited and (seconds := interval(context, limited[0])) is not None:
        step, options = limited[0].assignment.step, limited[0].call.options
        starts = sum(options.calls_for(lease.range.size) for lease in limited)
        booking = context.patiently(partial(rate_limits.book, context.engine.store, step, options, seconds, starts))
        if booking is None or not were_wanted(booking.asked_at):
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
