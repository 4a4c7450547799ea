"""The real engine and slots without a broker, in the caller's own thread: eager mode and `drain()`."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from uuid import uuid4

from ..engine import control
from ..engine.core import Engine, publish
from ..engine.turn import Effects
from ..errors import RunNotFound
from ..host import get_host
from ..publish import celery_app
from ..results import backend_is_the_database, report_outcomes
from . import slot
from .keeper import Watchdog
from .pace import Pace
from .station import Station

# Branches run one to a claim at first, so that small tests do not depend on timing.
_UNBATCHED_BRANCHES = 200
_ALL = 2**31 - 1
_active: ContextVar["Inline | None"] = ContextVar("queuety_inline", default=None)


class Inline:
    def __init__(self, *, raises_assertions: bool) -> None:
        self._store = get_host().shared_store
        self._engine = Engine(self._store, self.collect, inline=True)
        self._station = Station(
            engine=self._engine,
            atomic_engine=self._engine,
            watchdog=Watchdog(lambda hand: None),
            keeper=None,
            pace=Pace(warm_up=_UNBATCHED_BRANCHES),
            holder="inline",
            on_error=self._note_error,
        )
        self._raises_assertions = raises_assertions
        self._assertion: AssertionError | None = None
        self._ready: dict[int, None] = {}
        self._timers: list[tuple[float, int]] = []
        self._timed: set[int] = set()
        self._skipped_seconds = 0.0
        self._activity = 0

    def collect(self, effects: Effects) -> None:
        self._activity += len(effects.groups) + len(effects.events) + len(effects.addressees)
        self._ready |= dict.fromkeys([group.run_id for group in effects.groups] + effects.addressees)
        for run_id, seconds in effects.alarms.items():
            if seconds <= 0:
                self._ready[run_id] = None
            elif run_id not in self._timed:
                self._timed.add(run_id)
                heapq.heappush(self._timers, (self._skipped_seconds + seconds, run_id))

    def _note_error(self, error: BaseException) -> None:
        if self._raises_assertions and isinstance(error, AssertionError):
            self._assertion = self._assertion or error

    @contextmanager
    def activated(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)
            self._station.watchdog.stop()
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
                if self._assertion:
                    raise self._assertion
            else:
                self._skip_earliest_wait()

    def _skip_earliest_wait(self) -> None:
        due, run_id = heapq.heappop(self._timers)
        with suppress(RunNotFound):
            if self._engine.turn(run_id, control.skip_waiting):
                self._skipped_seconds = max(self._skipped_seconds, due)
                self._ready[run_id] = None
        self._timed.discard(run_id)

    def work_on_everything(self, *, skip_waits: bool) -> None:
        # What a handler dispatches inside a test's transaction never commits, so it has to be looked for.
        before = None
        while before != self._activity:
            before = self._activity
            outstanding = self._store.read(lambda reader: reader.unfinished_runs() + reader.due_runs(_ALL))
            self.work(outstanding, skip_waits=skip_waits)

    def pass_time(self, seconds: float) -> None:
        for run_id in self._store.read(lambda reader: reader.unfinished_runs()):
            self._engine.turn(run_id, partial(control.pass_time, seconds=seconds))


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
