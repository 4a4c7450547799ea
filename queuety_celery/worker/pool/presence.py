"""Telling the database of this worker: which queues it consumes, which tasks wait in it, and which it has lost."""

import math
import os
import socket
import time
from enum import IntEnum, auto
from operator import methodcaller
from typing import Any
from weakref import WeakSet

from celery import Celery

from ... import telemetry
from ...backend import get_backend
from ...engine.counting.outcomes import WORKER_LOST
from ...records.branches import Failed, Failure
from ...records.tickets import TICKET_HEADER, Ticket
from ...transport.routing import backlog_by_queue
from .pool_file import pool_file
from .waiting_tasks import waiting_tasks

_NOTE_SECONDS = 3
_TRUSTED_SECONDS = 12
_LOOK_SECONDS = 1


class TaskLoss(IntEnum):
    """How a task that is a branch can end with only the worker's main process to see it."""

    DIED = auto()
    TIMED_OUT = auto()
    REVOKED = auto()
    EXPIRED = auto()
    UNKNOWN = auto()
    REJECTED = auto()


_FAILURES = {
    TaskLoss.TIMED_OUT: ("TimeLimitExceeded", "timed out: the task passed its time limit"),
    TaskLoss.REVOKED: ("TaskRevokedError", "the task was revoked"),
    TaskLoss.EXPIRED: ("TaskRevokedError", "the task expired before it could start"),
    TaskLoss.UNKNOWN: ("NotRegistered", "the worker that received the task does not have it"),
    TaskLoss.REJECTED: ("InvalidTaskError", "a worker refused the task's message, and its log says why"),
}
# In the main process, the requests that have a ticket. Those that have ended may linger.
waiting_tickets: WeakSet[Any] = WeakSet()


def holder_name(pid: int) -> str:
    return f"{socket.gethostname()[:200]}:{pid}"


def expire_lost_leases() -> None:
    """End the leases of the tasks that this worker's main process has seen die."""
    for task_id, pid, loss in pool_file.lost_tasks():
        if loss:
            ticket, is_lost = Ticket.parse(task_id), loss == TaskLoss.DIED
            failure = WORKER_LOST if is_lost else Failure(*_FAILURES[TaskLoss(loss)], permanent=True)
            end = methodcaller(
                "fail_message", ticket, Failed(ticket.branch, failure, is_lost), pid and holder_name(pid)
            )
        else:
            end = methodcaller("mark_lost", task_id, holder_name(pid))
        get_backend().background_store.write_unlocked(end)


def _runs_with_waiting_tasks() -> set[int]:
    """Those that are prefetched, or wait for Celery's own rate limit."""
    waiting = [request for request in list(waiting_tickets) if not (request.time_start or request.acknowledged)]
    return {Ticket.parse(request.request_dict[TICKET_HEADER]).run_id for request in waiting}


def share_queues(worker: Any) -> None:
    """In the main process, which alone hears of `add_consumer` and `cancel_consumer`."""
    # First, since a message that arrives in another thread can spoil this look.
    worker.timer.call_after(_LOOK_SECONDS, share_queues, (worker,))
    consumer = getattr(worker.consumer, "task_consumer", None)
    queues = [queue.name for queue in consumer.queues] if consumer else worker.app.amqp.queues.consume_from
    pool_file.note_work(queues, _runs_with_waiting_tasks())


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
        queues, run_ids = pool_file.work()
        if run_ids:  # their messages are not lost, though their queues may be empty
            patience = get_backend().settings.message_seconds + _LOOK_SECONDS
            self._store.write_unlocked(lambda db: db.postpone_staleness(run_ids, patience))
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
