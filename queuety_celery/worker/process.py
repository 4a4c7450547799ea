"""One pool process's share of the work: its station, its timers, and the sweeper if it is the one chosen."""

import contextlib
import logging
import os
import socket
import time
from collections import deque
from collections.abc import Callable

from celery import Celery

from .. import threads
from ..backend import get_backend
from ..engine.core import Engine, publish
from ..engine.sweep import Sweeper, Swept
from ..engine.turn import Effects
from ..errors import DatabaseUnavailable, RunNotFound, SetupError
from ..transport.broker import Broker
from ..transport.results import report_outcomes
from .failure_log import FailureLog
from .hand import Hand
from .keeper import Keeper, Watchdog
from .pace import Pace
from .pool_file import pool_file
from .station import Station

logger = logging.getLogger("queuety")

_IDLE_CONNECTION_SECONDS = 30
# A slow rate limit needs its alarms too, or every one of its starts would be late.
_ALARM_HORIZON_SECONDS = 30
_MAX_DISTANT_ALARMS = 200


def holder_name(pid: int) -> str:
    return f"{socket.gethostname()[:200]}:{pid}"


def expire_lost_leases() -> None:
    """End the leases of the tasks that this worker's main process has seen die."""
    for task_id, pid in pool_file.lost_tasks():
        get_backend().background_store.read(lambda reader: reader.mark_lost(task_id, holder_name(pid)))  # noqa: B023


class _Duty:
    """A recurring job in a thread of its own, so that a dead broker or result backend delays only its own."""

    def __init__(self, app: Celery, name: str, work: Callable[[], bool], is_chosen: Callable[[], bool]) -> None:
        self._app = app
        self._name = name
        self._work = work
        self._is_chosen = is_chosen
        self._complaint: type[Exception] | None = None
        self._same_outage_until = 0.0
        self.loop = threads.Loop(name, self._tick)
        self.round_done = threads.Bell()

    def _tick(self) -> float:
        self._app.set_current()
        if not self._is_chosen():
            return get_backend().settings.sweep_seconds
        more = False
        try:
            more = self._work()
        except Exception as error:
            # Once for each outage. A round with nothing to do does not show that it is over.
            if type(error) is not self._complaint or time.monotonic() > self._same_outage_until:
                is_expected = isinstance(error, DatabaseUnavailable | SetupError)
                logger.warning("The %s will keep trying: %s", self._name, error, exc_info=not is_expected)
            self._complaint = type(error)
            self._same_outage_until = time.monotonic() + 60 + get_backend().settings.sweep_seconds
            get_backend().close_thread()
        if not more:
            get_backend().close_thread()
        self.round_done.ring()
        return 0 if more else get_backend().settings.sweep_seconds


class Process:
    def __init__(self, app: Celery) -> None:
        backend = get_backend()
        self.app = app
        self.pid = os.getpid()
        self.background_engine = Engine(backend.background_store, self._deliver)
        self.failure_log = FailureLog()
        self.station = Station(
            engine=Engine(backend.slot_store, self._deliver),
            atomic_engine=Engine(backend.atomic_store, self._deliver),
            watchdog=Watchdog(self._flush_soon, self.failure_log),
            failure_log=self.failure_log,
            keeper=Keeper(backend.background_store),
            pace=Pace(),
            holder=holder_name(self.pid),
        )
        self._stalled: deque[Hand] = deque()
        self._alarms: dict[int, float] = {}
        self._chores = threads.Loop("timer", self._do_chores)
        self._duties: list[_Duty] = []

    def start_sweeping(self, is_chosen: Callable[[], bool]) -> None:
        sweeper = Sweeper(self.background_engine, Broker(self.app))
        store = self.background_engine.store

        def sweep(part: Callable[[Swept], None]) -> bool:
            swept = Swept()
            part(swept)
            return swept.more

        def sweep_database() -> bool:
            expire_lost_leases()
            return sweep(sweeper.sweep_database)

        self._duties = [
            _Duty(self.app, "sweeper", sweep_database, is_chosen),
            _Duty(self.app, "queue check", lambda: sweep(sweeper.sweep_queues), is_chosen),
            _Duty(self.app, "result reporter", lambda: report_outcomes(self.app, store), is_chosen),
        ]
        for duty in self._duties:
            duty.loop.wake()
        self._chores.wake()

    def sweep_now(self, seconds: float) -> None:
        """Have each duty finish a round, waiting no longer than this."""
        deadline = time.monotonic() + seconds
        for duty in self._duties:
            duty.round_done.wait(0)
            duty.loop.wake()
        for duty in self._duties:
            duty.round_done.wait(deadline - time.monotonic())

    def stop_sweeping(self) -> None:
        for duty in self._duties:
            duty.loop.stop()

    def _deliver(self, effects: Effects) -> None:
        publish(effects)
        for attempts, worker in effects.lost:
            self.failure_log.record_lost(attempts, worker)
        # The sweeper would find these too, but up to a sweep late.
        imminent = 2 * get_backend().settings.sweep_seconds
        for run_id, seconds in effects.alarms.items():
            if seconds < imminent or (seconds < _ALARM_HORIZON_SECONDS and len(self._alarms) < _MAX_DISTANT_ALARMS):
                self._alarms[run_id] = time.monotonic() + seconds
                self._chores.wake()

    def _flush_soon(self, hand: Hand) -> None:
        self.station.pace.forget(hand.grant.call)
        self._stalled.append(hand)
        self._chores.wake()

    def _do_chores(self) -> float:
        self.app.set_current()
        engine = self.background_engine
        while self._stalled:
            hand = self._stalled.popleft()
            with contextlib.suppress(RunNotFound):
                self.station.patiently(
                    lambda: engine.exchange(hand.grant.run.id, [hand.interim_report()], None, lambda call: 1)  # noqa: B023
                )
        for run_id, due in self._alarms.copy().items():
            if due <= time.monotonic():
                del self._alarms[run_id]
                with contextlib.suppress(RunNotFound, DatabaseUnavailable):
                    engine.tend(run_id)
        self.station.cache.expire()
        self.failure_log.flush()
        get_backend().close_thread()
        get_backend().close_idle(_IDLE_CONNECTION_SECONDS)
        now = time.monotonic()
        return min([*self._alarms.copy().values(), now + _IDLE_CONNECTION_SECONDS / 2]) - now


_processes: dict[tuple[int, Celery], Process] = {}


def this_process(app: Celery) -> Process:
    key = (os.getpid(), app)
    return _processes.get(key) or _processes.setdefault(key, Process(app))
