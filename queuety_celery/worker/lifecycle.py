"""The Celery bootstep and signal handlers for the start and the end of a worker and of its pool processes.

They see to it that one process of each worker sweeps.
"""

import logging
import os
import time
from typing import Any

import billiard
from celery import bootsteps, signals
from celery.concurrency.prefork import TaskPool as PreforkPool

from .. import threads
from ..backend import get_backend
from ..errors import DatabaseUnavailable, SetupError
from ..transport.broker import celery_app
from ..transport.publisher import publisher
from .pool.pool_file import pool_file
from .pool.pool_process import child_limits
from .pool.presence import expire_lost_leases, holder_name, share_queues
from .pool.waiting_tasks import waiting_tasks
from .process import this_process

logger = logging.getLogger("queuety")

_LAST_SWEEP_SECONDS = 2


class Sweeping(bootsteps.StartStopStep):
    """Starts the sweeper in a worker of one process, and lets the processes of a prefork pool elect one."""

    requires = ("celery.worker.components:Pool",)

    def create(self, parent: Any) -> None:
        spawns = isinstance(parent.pool, PreforkPool) and not (
            parent.pool.forking_enable and billiard.get_start_method() == "fork"
        )
        waiting_tasks.worker = parent
        pool_file.create(inherited=not spawns)

    def start(self, parent: Any) -> None:
        share_queues(parent)
        if threads.is_eventlet():
            logger.info("This worker uses eventlet, so it will neither run workflows nor sweep for them.")
        elif not isinstance(parent.pool, PreforkPool):
            this_process(parent.app).maintenance.sweep_while(lambda: True)
        elif getattr(parent, "autoscaler", None) and not parent.autoscaler.min_concurrency:
            # A thread in the forking parent is unsafe, so with no process nothing would see a timer come due.
            logger.info("Autoscale will keep one process, to sweep for workflows.")
            parent.autoscaler.update(min=1)

    def stop(self, parent: Any) -> None:
        if not isinstance(parent.pool, PreforkPool):
            this_process(parent.app).maintenance.sweep_while(lambda: False)
            this_process(parent.app).failure_log.flush(force=True)
            publisher.flush()

    terminate = stop


@signals.worker_init.connect
def _add_bootstep(sender: Any, **_: Any) -> None:
    waiting_tasks.main_pid = os.getpid()
    sender.app.steps["worker"].add(Sweeping)


@signals.worker_process_init.connect
def _start_in_pool_process(**_: Any) -> None:
    if os.getpid() != waiting_tasks.main_pid:  # the solo pool sends this signal too
        pool_file.attach()
        child_limits.install()
        this_process(celery_app()).maintenance.sweep_while(pool_file.is_sweeper)


@signals.worker_process_shutdown.connect
def _sweep_before_leaving(**_: Any) -> None:
    """With `max_tasks_per_child` and quick tasks, no process may live long enough to finish a sweep otherwise."""
    if threads.is_exiting() or not pool_file.is_sweeper():
        return
    # Most processes can leave at once.
    if abs(time.time() - pool_file.last_sweep_ms / 1000) >= get_backend().settings.sweep_seconds:
        this_process(celery_app()).maintenance.sweep_now(_LAST_SWEEP_SECONDS)
        pool_file.last_sweep_ms = int(time.time() * 1000)


@signals.worker_process_shutdown.connect
def _flush(**_: Any) -> None:
    publisher.flush()
    if not threads.is_exiting():
        this_process(celery_app()).failure_log.flush(force=True)


@signals.worker_shutdown.connect
def _expire_last_leases(**_: Any) -> None:
    """The pool has ended, so there is no sweeper left to do this, and no process whose lock it could wait for."""
    try:
        expire_lost_leases()
        get_backend().background_store.write_unlocked(lambda db: db.note_worker(holder_name(os.getpid()), (), 0))
    except (DatabaseUnavailable, SetupError) as error:
        logger.warning(
            "Could not record this worker's end (%s). Any leases that it has lost will run out instead.", error
        )
