"""Sending the task that starts a run in a canvas: what tells its messages apart, and which queue they go to."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from typing import Any
from uuid import uuid4

from celery import Celery

from ..backend import get_backend
from ..definition import registry
from ..definition.options import Options
from ..transport.headers import CALL_HEADER
from ..transport.routing import queue_name

_ROUTING = ("queue", "exchange", "routing_key")
_call_ids: ContextVar[Iterator[str] | None] = ContextVar("queuety_call_ids", default=None)


def send_run_task(task: Any, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
    """The `apply_async` of `queuety.run`. A base class of ours would take the place of the project's."""
    # Celery gives several calls one task id, as in `replace`. A retry and a second delivery keep this header.
    ids = _call_ids.get()
    options["headers"] = {CALL_HEADER: next(ids) if ids else uuid4().hex, **(options.get("headers") or {})}
    if not (task.app.conf.task_always_eager or _is_routed(task, args, kwargs, options)):
        with suppress(Exception):  # the default queue remains, and the task reports whatever is wrong with the call
            options |= _away_from_dead_queue(task.app, kwargs)
    return super(type(task), task).apply_async(args, kwargs, *more, **options)


def _is_routed(task: Any, args: Any, kwargs: Any, options: Mapping[str, Any]) -> bool:
    is_named = any(options.get(name) or getattr(task, name, None) for name in _ROUTING)
    return is_named or bool(task.app.amqp.router.lookup_route(task.name, args or (), kwargs or {}, options, task))


def call_id(request: Any) -> str:
    """A sender without this package, or with 0.2.0, leaves only the task's id to go by."""
    return str((request.headers or {}).get(CALL_HEADER) or request.id)


@contextmanager
def repeatable_calls(key: str) -> Iterator[None]:
    """If the block is run again with this key, its calls find the runs that they started before."""
    before = _call_ids.set(f"{key}:{number}" for number in count())
    try:
        yield
    finally:
        _call_ids.reset(before)


def _away_from_dead_queue(app: Celery, keywords: Mapping[str, Any]) -> dict[str, str]:
    """If no worker has the default queue, the option for that of the run's first work."""
    steps = registry.lookup(keywords["workflow"]).steps
    first = next((options for step in steps for options in step.all_options), Options())
    default, queue = app.conf.task_default_queue, queue_name(app, first.route)
    if queue in (None, default) or get_backend().shared_store.read(lambda reader: reader.has_worker(default)):
        return {}
    return {"queue": str(queue)}
