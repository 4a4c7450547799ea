"""The Celery tasks. Messages carry ids only."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from celery import Task, shared_task

from . import api
from .backend import get_backend
from .engine.sweep import Sweeper, Swept
from .errors import DatabaseUnavailable
from .transport.broker import PROBE_TASK, Broker
from .transport.routing import BRANCH_TASK
from .worker import lifecycle, slot  # noqa: F401 (lifecycle connects to the worker's signals)
from .worker.process import this_process
from .worker.request import BranchRequest

START_TASK = "queuety.start"
# Whatever the project's defaults, these leave nothing in the result backend: a run has one entry of its own.
QUIET: dict[str, Any] = {
    "ignore_result": True,
    "store_errors_even_if_ignored": False,
    "track_started": False,
    "trail": False,
}


# A project's base class could wrap many attempts in one transaction or tenant; MIDDLEWARE wraps each.
# Leases recover lost work, so a late acknowledgement would only bring redeliveries.
@shared_task(name=BRANCH_TASK, base=Task, bind=True, acks_late=False, Request=BranchRequest, **QUIET)
def branch(task: Any, run_id: int, route: str) -> None:
    time_limit = min(task.soft_time_limit or math.inf, task.time_limit or math.inf)
    conf = task.app.conf
    time_limit = min(time_limit, conf.task_soft_time_limit or math.inf, conf.task_time_limit or math.inf)
    slot.work(this_process(task.app).station, run_id, route, task.request.id, time_limit)


@shared_task(name=PROBE_TASK, bind=True, **QUIET)
def probe(task: Any, route: str, cutoff: float) -> None:
    with Broker(task.app) as broker:
        Sweeper(this_process(task.app).background_engine, broker).resend(route, cutoff, Swept())


# Nothing but its message records a start, so that must outlive a dead worker and half an hour without the database.
@shared_task(name=START_TASK, bind=True, acks_late=True, reject_on_worker_lost=True, max_retries=64, **QUIET)
def start(
    task: Any,
    name: str,
    state: Mapping[str, Any] | None = None,
    *,
    overlap: Literal["allow", "skip"] = "allow",
    context: Mapping[str, Any] | None = None,
) -> int | None:
    # The message's id is the key, so a redelivery finds the run that the first delivery made.
    key = f"task:{task.request.id}" if task.request.id else None
    try:
        return api.start_workflow(name, state, idempotency_key=key, context=context, overlap=overlap)
    except DatabaseUnavailable as error:
        if task.request.is_eager or task.request.called_directly:
            raise
        get_backend().close_thread()  # under CELERY_DB_REUSE_MAX, Celery would keep the broken connection
        raise task.retry(exc=error, countdown=min(2**task.request.retries, 30)) from error


@shared_task(name="queuety.sweep", **QUIET)
def sweep() -> None:
    api.sweep()
