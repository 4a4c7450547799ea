"""The maintenance thread: timers, decisions that slots have left, and, in one process of each worker, the sweep.

It never waits for a run's lock and never calls the project's code. Work that it finds in bulk goes to the slots.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from celery import Celery

from ... import threads
from ...backend import get_backend
from ...engine.engine import Engine
from ...engine.sweep import Sweeper, Swept
from ...errors import DatabaseUnavailable, QueuetyError, RunNotFound
from ...records.ranges import Report
from ...store import RunBusy
from ...transport import messages
from ...transport.broker import Broker
from ...transport.publisher import publisher
from ...transport.results import report_outcomes
from ...transport.routing import own_route
from ..lease import Lease
from ..pool.presence import Presence, expire_lost_leases

logger = logging.getLogger("queuety")

_RUNS_PER_ROUND = 50
# Timers that are further off, or more than these, are left to the sweep.
_TIMER_HORIZON_SECONDS = 30
_MAX_TIMERS = 200
# A parent whose children end in quick succession counts them together: it rests this many times as long as
# the last count took.
_REST_RATIO = 25
_LONGEST_REST = 0.25
_FIRST_RETRY_SECONDS = 0.005
_LAST_RETRY_SECONDS = 0.5
# A publisher with too many jobs drops some, so its answer may never come.
_MEASURING_SECONDS = 5


@dataclass(slots=True)
class _Timer:
    due: float
    steps: set[int] = field(default_factory=set)
    resend: bool = False
    pause: float = _FIRST_RETRY_SECONDS


class OutageLog:
    """Owns the memory of a recurring job's last error, so that an outage is logged once."""

    def __init__(self, job: str) -> None:
        self._job = job
        self._kind: type[Exception] | None = None
        self._until = 0.0

    def note(self, error: Exception) -> None:
        # A round with nothing to do does not show that the outage is over.
        if type(error) is not self._kind or time.monotonic() > self._until:
            logger.warning(
                "The %s will keep trying: %s", self._job, error, exc_info=not isinstance(error, QueuetyError)
            )
        self._kind, self._until = type(error), time.monotonic() + 60 + get_backend().settings.sweep_seconds


class Maintenance:
    """Owns a process's timers and its sweeper. Other threads only leave it requests, in queues."""

    def __init__(self, app: Celery, engine: Engine, each_second: Callable[[], None]) -> None:
        self._app = app
        self._engine = engine
        self._sweeper = Sweeper(engine, _RUNS_PER_ROUND)
        self._each_second = each_second
        self._presence = Presence(app)
        self._is_sweeper: Callable[[], bool] = lambda: False
        self._requests: deque[Callable[[], object]] = deque()
        self._interim: dict[Lease, Callable[[], Report]] = {}
        self._timers: dict[int, _Timer] = {}
        self._rested_at: dict[int, float] = {}
        self._sweep_at = 0.0
        self._checking: dict[str, float] = {}  # the routes whose queues are being measured, and until when
        self._outage = OutageLog("sweeper")
        self._loop = threads.Loop("maintenance", self._tick)
        self._results = threads.Loop("result reporter", self._report_results)
        self._results_outage = OutageLog("result reporter")
        self._swept, self._results_done = threads.AutoResetEvent(), threads.AutoResetEvent()

    def sweep_while(self, is_sweeper: Callable[[], bool]) -> None:
        """Before each sweep, `is_sweeper` says whether it is this process's job."""
        self._is_sweeper = is_sweeper
        self._ask(self._make_sweep_due)

    def sweep_now(self, seconds: float) -> None:
        """Have a sweep finished, waiting no longer than this."""
        deadline, waited_for = time.monotonic() + seconds, (self._swept, self._results_done)
        for signal in waited_for:
            signal.wait(0)
        self._ask(self._make_sweep_due)
        for signal in waited_for:
            signal.wait(deadline - time.monotonic())

    def process_in(self, seconds: float, run_id: int, step: int | None = None, *, resend: bool = False) -> None:
        if seconds <= _TIMER_HORIZON_SECONDS:
            self._ask(partial(self._set_timer, time.monotonic() + seconds, run_id, step, resend))

    def report_interim(self, lease: Lease, report: Callable[[], Report]) -> None:
        self._ask(lambda: self._interim.update({lease: report}))

    def _ask(self, request: Callable[[], object]) -> None:
        self._requests.append(request)
        self._loop.wake()

    def _make_sweep_due(self) -> None:
        self._sweep_at = 0

    def _set_timer(self, due: float, run_id: int, step: int | None, resend: bool) -> None:
        if run_id in self._timers or resend or len(self._timers) < _MAX_TIMERS:
            due = max(due, self._rested_at.get(run_id, 0)) if due <= time.monotonic() else due
            timer = self._timers.setdefault(run_id, _Timer(due))
            timer.due, timer.resend = min(timer.due, due), timer.resend or resend
            timer.steps.update([step] if step else [])

    def _tick(self) -> float:
        self._app.set_current()
        try:
            while self._requests:
                self._requests.popleft()()
            self._report_interims()
            self._fire_timers()
            if time.monotonic() >= self._sweep_at:
                self._sweep_at = time.monotonic() + get_backend().settings.sweep_seconds
                self._rested_at.clear()
                self._each_second()
                if self._is_sweeper():
                    self._sweep()
                self._swept.set()
        except Exception as error:
            self._outage.note(error)
            self._swept.set()
            return _LAST_RETRY_SECONDS / 2
        pause = min([self._sweep_at, *(timer.due for timer in self._timers.values())]) - time.monotonic()
        return min(pause, _FIRST_RETRY_SECONDS * 2) if self._interim else pause

    def _report_interims(self) -> None:
        for lease, report in list(self._interim.items()):
            run, step = lease.assignment.run, lease.assignment.step
            try:
                self._engine.decide(run.id, step.number, report=report(), batch_sizes={lease.call: 1}.get)
            except RunBusy:
                continue
            except DatabaseUnavailable:
                raise
            except RunNotFound:
                pass
            except Exception as error:  # the slot will meet it too, with its final report
                self._outage.note(error)
            del self._interim[lease]

    def _fire_timers(self) -> None:
        now = time.monotonic()
        for run_id in [run_id for run_id, timer in self._timers.items() if timer.due <= now][:_RUNS_PER_ROUND]:
            timer, began = self._timers[run_id], time.monotonic()
            steps: list[int | None] = [*timer.steps] or [None]
            if all(self._engine.process(run_id, step, lambda run: timer.resend) for step in steps):  # noqa: B023
                del self._timers[run_id]
                self._rested_at[run_id] = began + min((time.monotonic() - began) * _REST_RATIO, _LONGEST_REST)
            else:
                timer.due, timer.pause = time.monotonic() + timer.pause, min(timer.pause * 2, _LAST_RETRY_SECONDS)

    def _sweep(self) -> None:
        sweeper, swept = self._sweeper, Swept()
        self._results.wake()
        expire_lost_leases()
        sweeper.check_clock()
        sweeper.sweep_ranges(swept)
        # Newest first, so that a timer does not wait behind thousands that came due together.
        sweeper.sweep_runs(swept, newest=True)
        if swept.more:
            sweeper.sweep_runs(swept, newest=False)
            if sweeper.claim_backlog():
                publisher.publish([messages.backlog(own_route(self._app))], wait=False)
        routes, cutoff = sweeper.stale_routes()
        now = time.monotonic()
        for route in [route for route in routes if self._checking.get(route, 0) <= now]:
            self._checking[route] = now + _MEASURING_SECONDS
            publisher.submit(partial(self._measure_queue, route=route, cutoff=cutoff))
        self._presence.note()

    def _report_results(self) -> float | None:
        """On an outbound thread of its own, so that a dead result backend holds up no message."""
        self._app.set_current()
        try:
            if report_outcomes(self._app, self._engine.store):
                return 0
        except Exception as error:
            self._results_outage.note(error)
        get_backend().close_thread()
        self._results_done.set()
        return None

    def _measure_queue(self, broker: Broker, route: str, cutoff: float) -> None:
        """On the publisher's thread."""
        try:
            self._ask(partial(self._replace_lost, route, cutoff, is_empty=broker.depth(route) == 0))
        finally:
            self._ask(partial(self._checking.pop, route, None))

    def _replace_lost(self, route: str, cutoff: float, *, is_empty: bool) -> None:
        if self._sweeper.check_route(route, cutoff, Swept(), is_empty=is_empty):
            publisher.publish([messages.probe(route, cutoff)], wait=False)
