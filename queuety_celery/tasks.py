"""The Celery tasks. Those that the engine sends carry ids only."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

from celery import Task, shared_task

from . import api
from .backend import get_backend
from .canvas import relaying
from .canvas.continuation import CONTINUE_TASK, ContinueTask
from .canvas.sending import send_run_task
from .canvas.starting import take_place_of
from .definition.celery_tasks import BRANCH_TASK, FAIL_TASK, RELAY_TASK, RUN_TASK
from .engine.sweep import Sweeper, Swept
from .errors import DatabaseUnavailable, WorkflowCancelled, WorkflowFailed
from .records.runs import Notification, NotificationKind
from .store import Reader
from .transport import messages
from .transport.messages import BACKLOG_TASK, NOTIFY_TASK, PROBE_TASK, WakeUp
from .transport.publisher import publisher
from .worker import lifecycle, ticketed_requests  # noqa: F401 (they connect to the worker's signals)
from .worker.pool.request import BranchRequest
from .worker.process import this_process

START_TASK = "queuety.start"
_BACKLOG_RUNS = 100
# Whatever the project's defaults, these leave nothing in the result backend: a run has one entry of its own.
QUIET: dict[str, Any] = {
    "ignore_result": True,
    "store_errors_even_if_ignored": False,
    "track_started": False,
    "trail": False,
}
# tenant-schemas-celery asks this of every task, and leaves the schema alone if there are none.
_WITHOUT_TENANT: dict[str, Any] = {"get_tenant_databases": staticmethod(tuple)}


# A project's base class could wrap many attempts in one transaction or tenant; MIDDLEWARE wraps each.
# Leases recover lost work, so a late acknowledgement would only bring redeliveries.
@shared_task(name=BRANCH_TASK, base=Task, bind=True, acks_late=False, Request=BranchRequest, **QUIET, **_WITHOUT_TENANT)
def branch(task: Any, run_id: int, route: str, step: int | None = None, sent_at: float | None = None) -> None:
    conf, request = task.app.conf, task.request
    limits = (task.soft_time_limit, task.time_limit, conf.task_soft_time_limit, conf.task_time_limit)
    time_limit = min(limit or math.inf for limit in limits)
    this_process(task.app).serve(WakeUp(run_id, route, request.group, step), request.id, sent_at, time_limit)


@shared_task(name=PROBE_TASK, bind=True, **QUIET)
def probe(task: Any, route: str, cutoff: float) -> None:
    """Whatever was sent to this queue before `cutoff` and has not started is not coming."""
    if Sweeper(this_process(task.app).engine, api.SWEEP_LIMIT).resend(route, cutoff, Swept()):
        publisher.publish([messages.probe(route, cutoff)], wait=False)


@shared_task(name=BACKLOG_TASK, bind=True, **QUIET)
def backlog(task: Any, route: str) -> None:
    """Process some of the runs that came due together. It then queues behind their work, and so cannot bury others'."""
    sweeper, swept = Sweeper(this_process(task.app).engine, _BACKLOG_RUNS), Swept()
    sweeper.sweep_runs(swept, newest=False)
    if swept.more:
        sweeper.claim_backlog(renew=True)
        publisher.publish([messages.backlog(route)], wait=False)
    else:
        sweeper.release_backlog()


@shared_task(name=NOTIFY_TASK, bind=True, **QUIET)
def notify(task: Any, ids: Sequence[tuple[str, int, int | None, int | None]]) -> None:
    """Call the project's receivers for changes that a background thread has made."""
    for kind, run_id, number, index in ids:
        if found := this_process(task.app).read(partial(_notification, NotificationKind(kind), run_id, number, index)):
            get_backend().notify(found)


def _notification(
    kind: NotificationKind, run_id: int, number: int | None, index: int | None, reader: Reader
) -> Notification | None:
    if (run := reader.run(run_id)) is None:
        return None
    if number is None or index is None or (step := reader.step(run_id, number)) is None:
        return Notification(kind, run.id, run.name, run.error if kind is NotificationKind.FAILED else None)
    errors = [f"{row.error_type}: {row.error_message}" for row in reader.branches(step, None, index, 1)]
    return Notification(kind, run.id, run.name, next(iter(errors), None), step.name, number, index)


# Nothing but its message records a start, so that must outlive a dead worker and half an hour without the database.
_DURABLE: dict[str, Any] = {"bind": True, "acks_late": True, "reject_on_worker_lost": True, "max_retries": 64}


@contextmanager
def _retried_without_database(task: Any) -> Iterator[None]:
    try:
        yield
    except DatabaseUnavailable as error:
        if task.request.is_eager or task.request.called_directly:
            raise
        get_backend().close_thread()  # under CELERY_DB_REUSE_MAX, Celery would keep the broken connection
        raise task.retry(exc=error, countdown=min(2**task.request.retries, 30)) from error


@shared_task(name=START_TASK, **_DURABLE, **QUIET)
def start(
    task: Any,
    name: str,
    state: Mapping[str, Any] | None = None,
    *,
    overlap: Literal["allow", "skip"] = "allow",
    context: Mapping[str, Any] | None = None,
    tags: Mapping[str, object] | None = None,
) -> int | None:
    # The message's id is the key, so a redelivery finds the run that the first delivery made.
    key = f"task:{task.request.id}" if task.request.id else None
    with _retried_without_database(task):
        return api.start_workflow(name, state, idempotency_key=key, context=context, tags=tags, overlap=overlap)


@shared_task(name=RUN_TASK, apply_async=send_run_task, **_DURABLE)
def run(task: Any, *earlier_results: Any, **keywords: Any) -> Any:
    with _retried_without_database(task):
        return take_place_of(task, earlier_results, keywords)


@shared_task(name=RELAY_TASK, bind=True, acks_late=True, throws=(WorkflowFailed, WorkflowCancelled), **QUIET)
def relay(task: Any, *args: Any, signature: Any, kwargs: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    return relaying.relay(task, args, signature, kwargs, options)


@shared_task(name=FAIL_TASK, base=Task, bind=True, acks_late=True, ignore_result=True, **_WITHOUT_TENANT)
def fail(task: Any, /, *args: Any, **keywords: Any) -> None:
    relaying.fail_in_place(task, keywords)


@shared_task(name=CONTINUE_TASK, base=ContinueTask, bind=True, ignore_result=True, **_WITHOUT_TENANT)
def continue_with(task: Any, result: Any, body: Any) -> Any:
    return result if body is None else task.replace(body)


@shared_task(name="queuety.sweep", **QUIET)
def sweep() -> None:
    api.sweep()
