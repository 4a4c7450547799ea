"""One process of a worker's pool, as its slots see it."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded

from .. import threads
from ..backend import ConnectionCare, get_backend
from ..engine.engine import Engine
from ..engine.transaction import Effects
from ..errors import DatabaseUnavailable, StatementFailed
from ..records.ranges import Report
from ..transport import messages
from ..transport.messages import WakeUp
from ..transport.publisher import publisher
from ..transport.routing import own_route
from .batch_sizing import BatchSizer
from .context import WorkerContext
from .lease import Lease
from .pool.pool_process import exit_deferred
from .pool.presence import holder_name
from .pool.waiting_tasks import others_may_wait, waiting_tasks
from .slot import slices
from .slot.slices import SharedSlice
from .slot.slot import Slot
from .threads import heartbeat
from .threads.maintenance import Maintenance

logger = logging.getLogger("queuety")
T = TypeVar("T")

_IDLE_CONNECTION_SECONDS = 30
_STATEMENT_TRIES = 3
_NOTIFICATIONS_PER_MESSAGE = 1000


class WorkerProcess(WorkerContext):
    """Owns the process's background threads, and carries out the effects of its transactions."""

    missing_handler_patience = 300
    loads_in_any_thread = True

    def __init__(self, app: Celery) -> None:
        backend = get_backend()
        super().__init__(Engine(backend.slot_store, self._deliver_in_slot), BatchSizer())
        self.holder = holder_name(os.getpid())
        self.pool_size = waiting_tasks.worker.concurrency if waiting_tasks.worker else 1
        self._app = app
        self._heartbeat = threads.Loop("heartbeat", partial(heartbeat.beat, backend.background_store, self.leases))
        background_engine = Engine(backend.background_store, self._deliver_in_background)
        self.maintenance = Maintenance(app, background_engine, self._tidy)
        self._last_slice = (0, 0.0)  # its run, and when it ended

    def serve(self, wake_up: WakeUp, task_id: str, sent_at: float | None, time_limit: float) -> None:
        """Be the branch task for this wake-up."""
        run_id, ended_at = self._last_slice
        now = time.time()
        # The run has just had a slot here. Tasks that came during that slice must not wait for another of its length.
        is_old = sent_at is not None and sent_at < ended_at - slices.LONGEST
        if is_old and run_id == wake_up.run_id and now < ended_at + slices.LONGEST and others_may_wait(run_id):
            self.send(wake_up)
            return
        with exit_deferred():
            if Slot(self, wake_up, task_id, SharedSlice(time_limit, wake_up.run_id)).work():
                self._last_slice = wake_up.run_id, time.time()

    def _tidy(self) -> None:
        self.cache.expire()
        self.failure_log.flush()
        get_backend().close_idle(_IDLE_CONNECTION_SECONDS)

    def _deliver(self, effects: Effects) -> None:
        effects.publish(wait=False)
        self.failure_log.record_effects(effects)
        # The sweeper would find these too, but up to a sweep late.
        for run_id, seconds in (effects.timers | dict.fromkeys(effects.recipients, 0.0)).items():
            self.maintenance.process_in(seconds, run_id)

    def _deliver_in_slot(self, effects: Effects) -> None:
        self._deliver(effects)
        get_backend().notify(*effects.notifications)

    def _deliver_in_background(self, effects: Effects) -> None:
        """Receivers are the project's code, so a slot calls them."""
        self._deliver(effects)
        wanted = [change for change in effects.notifications if get_backend().has_receivers(change.kind)]
        for start in range(0, len(wanted), _NOTIFICATIONS_PER_MESSAGE):
            message = messages.notify(wanted[start : start + _NOTIFICATIONS_PER_MESSAGE], own_route(self._app))
            publisher.publish([message], wait=False)

    def patiently(self, work: Callable[[], T]) -> T:
        """An outage of any length is waited out: what has been done must be recorded, at no cost in attempts."""
        pause, refusals = 0.0, 0
        while True:
            try:
                return work()
            except (DatabaseUnavailable, SoftTimeLimitExceeded) as error:
                if pause == 0.04:
                    logger.warning("Waiting for the database: %s", error)
            except StatementFailed:
                if (refusals := refusals + 1) == _STATEMENT_TRIES:
                    raise
                pause = 0.4
            time.sleep(pause)
            pause = min(pause * 2 or 0.02, 0.4)

    def hold(self, lease: Lease) -> None:
        super().hold(lease)
        self._heartbeat.start()

    def report_interim(self, lease: Lease, report: Callable[[], Report]) -> None:
        self.batch_sizer.note_stall(lease.call)
        self.maintenance.report_interim(lease, report)

    def process_soon(self, run_id: int, step_number: int | None, *, resend: bool = False) -> None:
        self.maintenance.process_in(0, run_id, step_number, resend=resend)

    def connection_care(self) -> AbstractContextManager[ConnectionCare]:
        return get_backend().care_for_worker_connections()


_processes: dict[tuple[int, Celery], WorkerProcess] = {}


def this_process(app: Celery) -> WorkerProcess:
    key = (os.getpid(), app)
    return _processes.get(key) or _processes.setdefault(key, WorkerProcess(app))
