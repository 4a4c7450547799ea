"""Running an async handler's branches side by side, for one slot."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from celery.exceptions import SoftTimeLimitExceeded

from ... import threads
from ...backend import ConnectionCare
from ...engine.supply import ranges, rate_limits
from ...errors import Interrupted
from ...records.branches import Outcome, Timings
from ...records.ranges import Report
from ..attempt.event_loop import LoopBridge, RunningCoroutine
from ..lease import Lease
from ..pool import interrupts
from .run_client import Finished, RunClient
from .slices import Slice

_LOOK_SECONDS = 0.04
_LONGEST_PAUSE = 0.5

# A branch that is ready to start: `AsyncHandlerCall.attempt_async`, with its invocation.
Start = Callable[[Callable[[], bool], Callable[[], type[BaseException] | None]], Awaitable[Sequence[Outcome]]]


@dataclass(slots=True, eq=False)
class _InFlight:
    lease: Lease
    started: float
    cancelled_by: type[BaseException] | None = None
    timings: Timings | None = None


class AsyncExecutor:
    """Owns one slot's branches on the process's event loop. The slot's thread starts them and reports them."""

    def __init__(
        self,
        client: RunClient,
        care: ConnectionCare,
        slice_: Slice,
        prepare: Callable[[Lease], Start | None],
        run_aside: Callable[[Lease], Report],
    ) -> None:
        """`run_aside` runs a read or a check in the slot's thread, while the branches go on."""
        self._run_aside = run_aside
        self._prepare = prepare
        self._ended_aside: list[tuple[Lease, Report]] = []
        self._client = client
        self._care = care
        self._slice = slice_
        self._in_flight: dict[RunningCoroutine[Sequence[Outcome]], _InFlight] = {}
        self._stopped_by: type[BaseException] | None = None
        self._has_ended = False
        self._ask_at = 0.0
        self._pause = _LOOK_SECONDS

    def run(self, leases: list[Lease]) -> list[Lease]:
        """Run these leases and later ones of the same step run. Once none is in flight, give the slot's next leases."""
        self._bridge = LoopBridge()
        self._width = ranges.ranges_per_slot(leases[0].assignment.spec, leases[0].call)
        try:
            with interrupts.soft_time_limit_calls(lambda: self._stop(SoftTimeLimitExceeded)):
                if not self._start(leases):
                    return self._client.report_and_take([(lease, lease.report()) for lease in leases])
                self._look()
                return self._keep_full()
        finally:
            self._stop(asyncio.CancelledError, closes=bool(self._in_flight))
            self._has_ended = True
            self._bridge.close()

    def _stop(self, reason: type[BaseException], *, closes: bool = True) -> None:
        self._stopped_by = self._stopped_by or reason
        self._slice.closed |= closes

    def _keep_full(self) -> list[Lease]:
        # A wake-up brings one range. The rest are asked for at once, before a handler can tie up this thread,
        # and even if an import or a slow connection has used up the slice.
        with self._slice.without_yielding():
            self._report_and_refill([])
        while True:
            finished = self._wait()
            if not self._in_flight:
                self._care.after_attempt(False)
                return self._client.report_and_take(finished)
            self._report_and_refill(finished)

    def _report_and_refill(self, finished: Finished) -> None:
        room = self._width - len(self._in_flight)
        if not (finished or (room and time.monotonic() >= self._ask_at and not self._slice.is_over)):
            return
        self._care.after_attempt(False)
        leases = self._client.report_and_take(finished, room=room)
        if not (leases and self._start(leases)):
            self._client.hand_back(leases)
            self._ask_at, self._pause = time.monotonic() + self._pause, min(self._pause * 2, _LONGEST_PAUSE)

    def _wait(self) -> Finished:
        if self._ended_aside:
            return [self._ended_aside.pop()]
        has_room = len(self._in_flight) < self._width and not self._slice.is_over
        ended = self._bridge.wait(min(self._ask_at - time.monotonic(), _LONGEST_PAUSE) if has_room else _LONGEST_PAUSE)
        self._slice.note_batch(time.monotonic() - next(iter(self._in_flight.values())).started)
        branches = [(self._in_flight.pop(running), running.result) for running in ended]
        return [(done.lease, done.lease.report(*outcomes or (), timings=done.timings)) for done, outcomes in branches]

    def _start(self, leases: list[Lease]) -> bool:
        """False if they must be handed back."""
        starts = {lease: self._prepare(lease) for lease in leases if lease.range.has_branches}
        ready = {lease: start for lease, start in starts.items() if start}
        if len(ready) < len(starts) or not self._client.clear_to_start(leases):
            return False
        booking = None
        for lease, start in ready.items():
            branch, booking = _InFlight(lease, time.monotonic()), lease.booking
            self._in_flight[self._bridge.start(self._attempt(branch, start))] = branch
        self._ended_aside += [(lease, self._run_aside(lease)) for lease in leases if not lease.range.has_branches]
        self._pause = _LOOK_SECONDS
        self._ask_at = time.monotonic() + (booking.seconds_until(1) - rate_limits.WAKE_EARLY if booking else 0)
        return True

    async def _attempt(self, branch: _InFlight, start: Start) -> Sequence[Outcome]:
        lease = branch.lease
        if lease.booking:
            await asyncio.sleep(max(lease.booking.seconds_until(0), 0))
            if lease.booking.is_missed(0):
                return ()
        began = time.time_ns()
        outcomes = await start(lambda: lease.cancelled, lambda: branch.cancelled_by)
        branch.timings = dict.fromkeys([outcome.branch for outcome in outcomes], (began, time.time_ns() - began))
        return outcomes

    def _look(self) -> None:
        """Cancel the branches that are not wanted. It runs on the loop, since the slot's thread may be in a query."""
        is_last_look = self._has_ended
        if threads.is_exiting():
            self._stop(SystemExit)
        for running, branch in self._in_flight.copy().items():
            reason = Interrupted if branch.lease.cannot_count else self._stopped_by
            if branch.cancelled_by is None and reason:  # only once, so that a `finally` block may await
                branch.cancelled_by = reason
                self._bridge.cancel(running)
        if not is_last_look:
            self._bridge.call_later(_LOOK_SECONDS, self._look)
