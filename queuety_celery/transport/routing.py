"""Turns a route, which is a step's priority and queue in one string, into Celery's options for publishing.

Celery's routing is asked once in each process, and everything uses that answer.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from celery import Celery
from kombu import Queue

from ..definition.celery_tasks import BRANCH_TASK
from ..definition.options import Options, celery_options
from ..errors import SetupError
from ..records.limits import Backlog
from ..store import Reader

# What `apply_async` takes from a task, but for `expires`, which would lose work, and the time limits, which are
# left to the worker so that its slots know them.
_TASK_OPTIONS = ("queue", "exchange", "routing_key", "priority", "serializer", "delivery_mode", "compression")


@dataclass(frozen=True)
class Destination:
    """The publishing options of one route. It stands in for Celery's router in `send_task`."""

    queue: Queue | None  # None for a route by exchange and routing key, which may reach any queues
    options: dict[str, Any]

    def route(self, options: dict[str, Any], *_: object) -> dict[str, Any]:
        routed = self.options | options
        if "headers" in self.options:  # a tracer brings headers too
            routed["headers"] = (self.options["headers"] or {}) | (options.get("headers") or {})
        return routed


@lru_cache(1024)
def destination(app: Celery, route: str) -> Destination:
    """Route a branch task as `apply_async` would. A failure is not remembered.

    Routers see run id 0, so that all processes agree on the queue whichever run they meet first.
    """
    task: Any = app.tasks[BRANCH_TASK]
    given = {name: getattr(task, name, None) for name in _TASK_OPTIONS} | celery_options(route)
    try:
        routed = app.amqp.router.route(given, BRANCH_TASK, (0, route), {}, task)
    except Exception as error:
        raise SetupError(f"Celery could not route {BRANCH_TASK} ({type(error).__name__}: {error}).") from error
    return Destination(routed.get("queue"), {name: value for name, value in routed.items() if value is not None})


def queue_name(app: Celery, route: str) -> str | None:
    """The route's queue, if that is known. It never raises, since it serves a run's status."""
    try:
        queue = destination(app, route).queue
    except SetupError:
        return celery_options(route).get("queue")
    return queue.name if queue else None


def shown_queue(app: Celery, route: str) -> str:
    return queue_name(app, route) or f"(whichever {BRANCH_TASK} is routed to)"


def own_route(app: Celery) -> str:
    """A route to a queue that this worker consumes: that of branch tasks if it is one."""
    consumed, default = app.amqp.queues.consume_from, Options().route
    return default if not consumed or queue_name(app, default) in consumed else Options(queue=min(consumed)).route


def backlog_by_queue(app: Celery, reader: Reader, always: Iterable[str] = ()) -> dict[str, Backlog]:
    """The queues in `always` are there even if nothing waits on them, so that a poller sees a zero."""
    found: dict[str, Backlog] = defaultdict(Backlog, dict.fromkeys(always, Backlog()))
    for route, backlog in reader.backlogs(Options().route).items():
        queue = shown_queue(app, route)
        found[queue] = found[queue].plus(backlog)
    return {queue: own if own.due else own._replace(oldest_due_seconds=None) for queue, own in sorted(found.items())}
