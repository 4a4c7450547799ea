"""The real engine and slots without a broker, in the caller's own thread: eager mode and `drain()`."""

import heapq
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from uuid import uuid4

from ..backend import get_backend
from ..engine import control
from ..engine.core import Engine, publish
from ..engine.turn import Effects, Turn
from ..errors import RunNotFound
from ..records import RunStatus
from ..transport.broker import celery_app
from ..transport.results import backend_is_the_database, report_outcomes
from . import slot
from .exceptions import is_a
from .failure_log import FailureLog
from .keeper import Watchdog
from .pace import Pace
from .station import Station

# Branches run one to a claim at first, so that small tests do not depend on timing.
_UNBATCHED_BRANCHES = 200
_ALL = 2**31 - 1
# Each leap in time visits every run, so timers that lie this close share one.
_SHORTEST_LEAP = 1
_active: ContextVar["Inline | None"] = ContextVar("queuety_inline", default=None)


class Inline:
    def __init__(self, *, raises_assertions: bool) -> None:
        self._store = get_backend().shared_store
        self._engine = Engine(self._store, self.collect, inline=True)
        self._failure_log = FailureLog()
        self._station = Station(
            engine=self._engine,
            atomic_engine=self._engine,
            watchdog=Watchdog(lambda hand: None, self._failure_log),
            failure_log=self._failure_log,
            keeper=None,
            pace=Pace(warm_up=_UNBATCHED_BRANCHES),
            holder="inline",
            on_error=self._note_error,
        )
        self._raises_assertions = raises_assertions
        self._assertion: BaseException | None = None
        self._ready: dict[int, None] = {}
        # The seconds that have been skipped, and by that clock each run's earliest timer.
        self._clock = 0.0
        self._due: dict[int, float] = {}
        self._timers: list[tuple[float, int]] = []  # a heap, with entries that `_due` has since replaced
        self._activity = 0

    def collect(self, effects: Effects) -> None:
        for attempts, worker in effects.lost:
            self._failure_log.record_lost(attempts, worker)
        self._activity += len(effects.groups) + len(effects.events) + len(effects.addressees)
        self._ready |= dict.fromkeys([group.run_id for group in effects.groups] + effects.addressees)
        for run_id, seconds in effects.alarms.items():
            if seconds <= 0:
                self._ready[run_id] = None
            elif (due := self._clock + seconds) < self._due.get(run_id, math.inf):
                self._due[run_id] = due
                heapq.heappush(self._timers, (due, run_id))

    def _note_error(self, error: BaseException) -> None:
        if self._raises_assertions and self._assertion is None and is_a(error, AssertionError):
            self._assertion = error

    @contextmanager
    def activated(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)
            self._station.watchdog.stop()
            self._failure_log.flush(force=True)
        app = celery_app()
        # Any other backend is a server, which a test without a broker may not have either.
        while (backend_is_the_database(app) or app.conf.task_store_eager_result) and report_outcomes(app, self._store):
            pass

    def work(self, run_ids: Iterable[int] = (), *, skip_waits: bool = True) -> None:
        """Do what is due, and then end the earliest backoff or delay, until nothing is left."""
        self._ready |= dict.fromkeys(run_ids)
        while self._ready or (skip_waits and self._timers):
            if self._ready:
                run_id = next(iter(self._ready))
                del self._ready[run_id]
                self._activity += slot.work(self._station, run_id, None, str(uuid4()))
                if self._assertion is not None:
                    raise self._assertion
            else:
                self._skip_earliest_wait()

    def _skip_earliest_wait(self) -> None:
        due, run_id = heapq.heappop(self._timers)
        if self._due.get(run_id) != due:
            return
        self._due[run_id] = -math.inf  # or a timeout, which is not skipped, would come round for ever
        with suppress(RunNotFound):
            if self._engine.turn(run_id, control.skip_waiting):
                self._clock = max(self._clock, due)
                self._ready[run_id] = None
        del self._due[run_id]

    def work_on_everything(self, *, skip_waits: bool) -> None:
        # What a handler dispatches inside a test's transaction never commits, so it has to be looked for.
        before = None
        while before != self._activity:
            before = self._activity
            outstanding = self._store.read(lambda reader: reader.unfinished_runs() + reader.due_runs(_ALL))
            self.work(outstanding, skip_waits=skip_waits)

    def pass_time(self, seconds: float) -> None:
        """Go from timer to timer, doing the work that each brings, as workers would in that time."""
        end = self._clock + seconds
        while self._clock < end:
            self.work_on_everything(skip_waits=False)
            earliest = self._timers[0][0] if self._timers else end
            before, self._clock = self._clock, min(max(earliest, self._clock + _SHORTEST_LEAP), end)
            rung = set()
            while self._timers and self._timers[0][0] <= self._clock:
                due, run_id = heapq.heappop(self._timers)
                if self._due.get(run_id) == due:
                    del self._due[run_id]
                    rung.add(run_id)
            for run_id in self._store.read(lambda reader: reader.unfinished_runs()):
                self._engine.turn(run_id, partial(_age, seconds=self._clock - before, ends_backoff=run_id in rung))


def _age(turn: Turn, seconds: float, ends_backoff: bool) -> None:
    control.pass_time(turn, seconds)
    if ends_backoff and turn.run.status is RunStatus.RUNNING:
        control.skip_waiting(turn)


def deliver(effects: Effects) -> None:
    """Where the effects of a user's call go: to the loop that is already running, a new eager one, or the broker."""
    if inline := _active.get():
        inline.collect(effects)
    elif celery_app().conf.task_always_eager:
        inline = Inline(raises_assertions=False)
        with inline.activated():
            inline.collect(effects)
            inline.work()
    else:
        publish(effects)
        for attempts, worker in effects.lost:  # found by `sweep()`
            failure_log = FailureLog()
            failure_log.record_lost(attempts, worker)
            failure_log.flush(force=True)
