"""Telling the database which queues this worker consumes, so that a status can tell a busy worker from none."""

import math
import time
from typing import Any

from celery import Celery

from ...backend import get_backend
from ...store import Store
from .pool_file import pool_file

_NOTE_SECONDS = 3
_TRUSTED_SECONDS = 12
_LOOK_SECONDS = 1


def share_queues(worker: Any) -> None:
    """In the main process, which alone hears of `add_consumer` and `cancel_consumer`."""
    consumer = getattr(worker.consumer, "task_consumer", None)
    queues = [queue.name for queue in consumer.queues] if consumer else worker.app.amqp.queues.consume_from
    pool_file.note_queues(queues)
    worker.timer.call_after(_LOOK_SECONDS, share_queues, (worker,))


class Presence:
    """Records from time to time that this worker is alive, and which queues it serves."""

    def __init__(self, app: Celery, store: Store, name: str) -> None:
        self.queues: list[str] = []
        self._app = app
        self._store = store
        self._name = name
        self._noted_at = -math.inf

    def note(self) -> None:
        """Call it at each sweep."""
        queues = pool_file.queues()
        queues = sorted(self._app.amqp.queues.consume_from) if queues is None else queues
        if queues != self.queues or time.monotonic() > self._noted_at + _NOTE_SECONDS:
            seconds = _TRUSTED_SECONDS + 2 * get_backend().settings.sweep_seconds
            self.queues, self._noted_at = queues, time.monotonic()
            self._store.write_unlocked(lambda db: db.note_worker(self._name, queues, seconds))
