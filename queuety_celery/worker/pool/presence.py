"""Telling the database of this worker: which queues it consumes, and which of its processes have died."""

import math
import os
import socket
import time
from typing import Any

from celery import Celery

from ... import telemetry
from ...backend import get_backend
from ...transport.routing import backlog_by_queue
from .pool_file import pool_file
from .waiting_tasks import waiting_tasks

_NOTE_SECONDS = 3
_TRUSTED_SECONDS = 12
_LOOK_SECONDS = 1


def holder_name(pid: int) -> str:
    return f"{socket.gethostname()[:200]}:{pid}"


def expire_lost_leases() -> None:
    """End the leases of the tasks that this worker's main process has seen die."""
    for task_id, pid in pool_file.lost_tasks():
        get_backend().background_store.write_unlocked(lambda db: db.mark_lost(task_id, holder_name(pid)))  # noqa: B023


def share_queues(worker: Any) -> None:
    """In the main process, which alone hears of `add_consumer` and `cancel_consumer`."""
    consumer = getattr(worker.consumer, "task_consumer", None)
    queues = [queue.name for queue in consumer.queues] if consumer else worker.app.amqp.queues.consume_from
    pool_file.note_queues(queues)
    worker.timer.call_after(_LOOK_SECONDS, share_queues, (worker,))


class Presence:
    """Records from time to time which queues this worker serves, so that a status can tell a busy worker from none."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._store = get_backend().background_store
        # Two workers may be given one name, and a pool's processes all speak for their main one.
        self._name = holder_name(waiting_tasks.main_pid or os.getppid())
        self._queues: list[str] = []
        self._observes_stats = False
        self._noted_at = -math.inf

    def note(self) -> None:
        """Call it at each sweep."""
        queues = pool_file.queues()
        queues = sorted(self._app.amqp.queues.consume_from) if queues is None else queues
        if queues != self._queues or time.monotonic() > self._noted_at + _NOTE_SECONDS:
            seconds = _TRUSTED_SECONDS + 2 * get_backend().settings.sweep_seconds
            self._queues, self._noted_at = queues, time.monotonic()
            self._store.write_unlocked(lambda db: db.note_worker(self._name, queues, seconds))
        if not self._observes_stats and telemetry.has_metrics():
            self._observes_stats = True
            read = self._store.read  # on OpenTelemetry's thread
            telemetry.observe_stats(
                lambda: read(lambda db: backlog_by_queue(self._app, db, self._queues)),
                lambda: read(lambda db: db.failure_ages()),
            )
