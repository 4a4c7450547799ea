"""What a worker's main process does with a message that has a ticket. Nothing here may wait for the database.

The task may be of any class, with a `Request` of its own, so this goes by Celery's signals.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import signals
from celery.exceptions import TimeLimitExceeded
from celery.worker import state
from celery.worker.request import Request

from ..definition.celery_tasks import may_restart
from ..records.tickets import TICKET_HEADER
from ..transport.broker import celery_app
from .delivery.arrival import receive
from .pool.pool_file import LostTask, pool_file
from .pool.presence import TaskLoss, waiting_tickets
from .process import this_process


def _run_in_pool(name: str, task_id: str, request: dict[str, Any], body: Any, content_type: str, encoding: str) -> Any:
    """It is given what Celery's own function for a pool would be."""
    app = celery_app()
    return receive(this_process(app), app, dict(request), body, content_type, encoding)


class _LeasingPool:
    """The worker's pool, in which a task must lease its range before it starts."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool

    def apply_async(self, trace: object, **options: Any) -> Any:
        return self._pool.apply_async(_run_in_pool, **options)


@signals.task_received.connect
def _take_charge(request: Any, **_: Any) -> None:
    if ticket := request.request_dict.get(TICKET_HEADER):
        waiting_tickets.add(request)
        request.execute_using_pool = partial(_execute_using_pool, request)
        request.on_failure = partial(_on_failure, request, ticket, request.on_failure)


def _execute_using_pool(request: Any, pool: Any, **_: Any) -> Any:
    """By the base class, since the worker's subclass is bound to the pool itself."""
    return Request.execute_using_pool(request, _LeasingPool(pool))  # type: ignore[arg-type]


def _on_failure(request: Any, ticket: str, original: Callable[..., Any], exc_info: Any, **options: Any) -> None:
    pid, error = int(request.worker_pid or os.getpid()), getattr(exc_info.exception, "exc", exc_info.exception)
    if options.get("return_ok"):
        pass  # the task has ended in its process, which has reported it
    elif isinstance(error, TimeLimitExceeded):
        _note(ticket, TaskLoss.TIMED_OUT, pid)
    elif request.id in state.revoked:
        _note(ticket, TaskLoss.REVOKED, pid)
    elif may_restart(request.task):
        # Its branch starts it again, so Celery must neither do that too nor call its errbacks yet.
        pool_file.add_lost_task(LostTask(request.id, pid))
        state.task_ready(request)
        request.acknowledge()
        return
    else:
        _note(ticket, TaskLoss.DIED, pid)
    original(exc_info, **options)


@signals.task_revoked.connect
def _note_revoked(request: Any, terminated: bool, expired: bool, **_: Any) -> None:
    if not terminated and (ticket := request.get(TICKET_HEADER)):
        _note(ticket, TaskLoss.EXPIRED if expired else TaskLoss.REVOKED)


@signals.task_unknown.connect
@signals.task_rejected.connect
def _note_refused(signal: Any, message: Any, **_: Any) -> None:
    if ticket := (message.headers or {}).get(TICKET_HEADER):
        _note(ticket, TaskLoss.UNKNOWN if signal is signals.task_unknown else TaskLoss.REJECTED)


def _note(ticket: str, loss: TaskLoss, pid: int = 0) -> None:
    pool_file.add_lost_task(LostTask(ticket, pid, loss))
