"""Running a Celery task as an attempt, through Celery's own tracer, which calls its hooks and sends its signals.

The request says that it is eager. Otherwise `self.retry` would send a message, and Celery would close Django's
connections around each task, even inside an atomic branch's transaction.
"""

import copy
import logging
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any
from uuid import NAMESPACE_OID, uuid5

from celery import current_task
from celery.app import trace
from celery.exceptions import Ignore, Reject, Retry
from celery.utils.time import maybe_make_aware
from kombu.utils import json

from ...definition.celery_tasks import HIDDEN_ARGUMENTS, MEMBER
from ...definition.handlers import Handler
from ...definition.steps import Call, Parallel, StepSpec
from ...errors import PermanentError
from ...transport.broker import celery_app
from ...values import codec
from ..failures.error_outcomes import TaskRetry
from .current import current

_RETRY_KEYWORDS = ("exc", "throw", "eta", "countdown", "max_retries")
_is_tracing = ContextVar("queuety_is_tracing", default=False)
# The tracer would log arguments and results, and each failure a second time.
logging.getLogger(trace.__name__).addFilter(lambda record: not _is_tracing.get())


def traced(tracer: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], request: dict[str, Any]) -> Any:
    token = _is_tracing.set(True)
    try:
        return tracer(request["id"], args, kwargs, {**request, **HIDDEN_ARGUMENTS, "is_eager": True})
    finally:
        _is_tracing.reset(token)


@dataclass(slots=True)
class _Asked:
    """What a task has asked of Celery in one attempt. It counts even if the task then catches the exception."""

    retry: Any = None
    refusal: PermanentError | None = None

    def refuse(self, what: str, advice: str) -> PermanentError:
        self.refusal = PermanentError(f"The task called {what}, which a branch cannot honour. {advice}")
        return self.refusal


def _retry(
    task: Any, original: Callable[..., Any], args: Any = None, kwargs: Any = None, *more: Any, **named: Any
) -> Any:
    request = task.request
    if (asked := request.get("queuety_asked")) is None:
        return original(args, kwargs, *more, **named)
    changed = [name for name, value in named.items() if name not in _RETRY_KEYWORDS and value is not None]
    if (args is not None and list(args) != request.args) or (kwargs is not None and kwargs != request.kwargs):
        changed.append("other arguments")
    if changed:
        raise asked.refuse(f"self.retry with {changed[0]}", "A branch is always retried as it was first called.")
    try:
        asked.retry = original(args, kwargs, *more, **named)
    except Retry as retry:
        asked.retry = retry
        raise
    return asked.retry


def _replace(task: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (asked := task.request.get("queuety_asked")) is None:
        return original(*args, **kwargs)
    raise asked.refuse("self.replace", "Make the replacement a later step or a child workflow.")


def _intercept(task: Any) -> None:
    """Outside a branch, both go straight to Celery."""
    for name, own in (("retry", _retry), ("replace", _replace)):
        if getattr(original := getattr(task, name), "func", None) is not own:
            setattr(task, name, partial(own, task, original))


def _seconds_until(task: Any, when: Any) -> float:
    if isinstance(when, datetime):
        when = maybe_make_aware(when, task.app.timezone).timestamp() - time.time()
    return max(float(when or 0), 0)


def _state_keys(spec: StepSpec) -> list[str]:
    """Where each task of a step stores what it returns. In a parallel step that is its own name."""
    if not isinstance(spec, Parallel):
        return [spec.name]
    names = [work.handler.name for work in spec.works if isinstance(work, Call)]
    return [f"{name}_{names[: at + 1].count(name)}" if name in names[:at] else name for at, name in enumerate(names)]


class TaskRunner:
    """Stands for a task as a plain handler. It owns the tracers of one slot's work on one step run."""

    def __init__(self, handler: Handler, spec: StepSpec) -> None:
        self._handler = handler
        self._state_keys = _state_keys(spec)
        self._tracers: dict[str, tuple[Any, Callable[..., Any]]] = {}
        slot: Any = current_task.request if current_task else None
        delivery = dict((slot and slot.delivery_info) or {}, redelivered=False)
        self._request = {"hostname": slot and slot.hostname, "delivery_info": delivery}

    def __call__(self, state: Mapping[str, Any], item: Any = None, index: int = 0) -> Any:
        if self._handler.method == MEMBER:
            return self._run(item)
        call = codec.decode(self._handler.bound or "")
        if self._handler.method == "handle_item":
            return self._run(call, item)
        returned = self._run(call) if call.get("immutable") else self._run(call, copy.deepcopy(state))
        return {self._state_keys[current().index or 0]: returned}

    def _tracer(self, name: str) -> tuple[Any, Callable[..., Any]]:
        if name not in self._tracers:
            app = celery_app()
            _intercept(task := app.tasks[name])
            self._tracers[name] = task, trace.build_tracer(name, task, eager=True, app=app)
        return self._tracers[name]

    def _run(self, call: Mapping[str, Any], *first: Any) -> Any:
        (task, tracer), attempt, asked = self._tracer(call["task"]), current(), _Asked()
        task_id = call.get("id") or str(uuid5(NAMESPACE_OID, attempt.key))
        request = self._request | {
            "id": task_id,
            "root_id": task_id,
            "task": task.name,
            "retries": attempt.deferrals,
            "callbacks": json.loads(call["link"]) if "link" in call else None,
            "errbacks": json.loads(call["link_error"]) if "link_error" in call else None,
            "queuety_asked": asked,
        }
        returned, problem, *_ = traced(tracer, [*first, *call["args"]], call.get("kwargs", {}), request)
        error = asked.refusal or asked.retry or (problem.retval if problem else None)
        if error is None:
            return returned
        if isinstance(error, Retry):
            reason = error.exc if isinstance(error.exc, BaseException) else error
            raise TaskRetry(reason, _seconds_until(task, error.when)) from reason
        if isinstance(error, Ignore | Reject):
            raise PermanentError(f"The task raised {type(error).__name__}, so its branch has no result.") from error
        raise error
