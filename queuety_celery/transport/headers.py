"""Passing the headers of one call on to the messages that a worker sends for it later."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from celery import signals

from ..definition.celery_tasks import first_task

CALL_HEADER = "queuety_call"
_inherited: ContextVar[Mapping[str, Any] | None] = ContextVar("queuety_inherited_headers", default=None)


def _restore(headers: dict[str, Any], **_: Any) -> None:
    headers.update(_inherited.get() or {})


@contextmanager
def inherited(headers: Mapping[str, Any] | None, *following: Any) -> Iterator[None]:
    """What is published in the block gets these headers, but for those that the `following` signatures have set."""
    own = {name for signature in following for name in first_task(signature).options.get("headers") or ()}
    # Only now, so that it comes after the project's hooks, which here would find nothing of the caller's context.
    signals.before_task_publish.connect(_restore)
    before = _inherited.set({name: value for name, value in (headers or {}).items() if name not in {*own, CALL_HEADER}})
    try:
        yield
    finally:
        _inherited.reset(before)
