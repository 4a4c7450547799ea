"""Having Celery's own tracer run a task, and hearing from it how the task ends and what it would send next."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from celery import signals, states
from celery.app import trace
from celery.exceptions import Retry

from ...transport.recording import Send, divert
from ..context import WorkerContext

_HIDDEN = "(...)"


@dataclass(slots=True, repr=False)
class Trace:
    """Owns what is known of one run of a task. The first three functions are called in this order."""

    request: dict[str, Any]
    on_start: Callable[[], None]  # after `task_prerun`, at which Celery closes Django's connections
    on_next: Send  # in place of sending a retry, a replacement or the chain's next task
    on_end: Callable[[BaseException | None], None]  # before Celery closes them again
    is_retried: Callable[[BaseException], bool]  # by the branch, if the task raises this
    hides_result: bool  # from the log, since it is the state or a handler's output
    state: str | None = None
    returned: Any = None  # or raised
    raised: BaseException | None = None  # which `returned` lacks if the result backend could not store it
    has_chain: bool = False  # which the task may have called off

    @property
    def error(self) -> BaseException | None:
        if self.raised:
            return self.raised
        return self.returned if self.state != states.SUCCESS and isinstance(self.returned, BaseException) else None

    def run(self, task: Any, args: list[Any], kwargs: dict[str, Any], context: WorkerContext) -> Any:
        """Gives what the tracer does."""
        if chain := self.request.get("chain"):
            self.request["chain"] = [*chain[:-1], divert(task.app.signature(chain[-1]), self.on_next)]
        before = _current.set(self)
        try:
            traced = _tracer(task, context)(self.request["id"], args, kwargs, self.request)
            return traced._replace(retstr=_HIDDEN) if self.hides_result else traced
        finally:
            _current.reset(before)


_current: ContextVar[Trace | None] = ContextVar("queuety_trace", default=None)


def _trace_of(task: Any) -> Trace | None:
    """None for any task that is not the branch, such as one that it calls."""
    found = _current.get()
    return found if found and task.request.id == found.request["id"] else None


class _Loader:
    """The app's loader, whose hook for a task's start also starts our part."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.on_process_cleanup = loader.on_process_cleanup

    def on_task_init(self, task_id: str, task: Any) -> None:
        self._loader.on_task_init(task_id, task)
        if found := _trace_of(task):
            found.on_start()


def _trace_info(state: str, raised: Any = None) -> Any:
    found = _current.get()
    if found and state == states.FAILURE and found.state is None:
        found.raised = found.raised or raised
        if found.is_retried(found.raised):
            state, raised = states.RETRY, Retry(exc=raised)
    return trace.TraceInfo(state, raised)


def _tracer(task: Any, context: WorkerContext) -> Any:
    """A tracer holds on to the task's methods, which a test may patch from one `drain()` to the next."""
    if task not in context.tracers:
        _divert_sending(task)
        # Sentry and others wrap this function in its module, so it is looked up there.
        build: Any = trace.build_tracer
        options = {"Info": _trace_info, "eager": not context.stores_results, "app": task.app}
        context.tracers[task] = build(task.name, task, _Loader(task.app.loader), **options)
    return context.tracers[task]


@cache  # once for each task
def _divert_sending(task: Any) -> None:
    task.signature_from_request = partial(_signature_from_request, task, task.signature_from_request)
    task.on_replace = partial(_on_replace, task, task.on_replace)


def _signature_from_request(task: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`retry` sends what this gives."""
    signature, found = original(*args, **kwargs), _trace_of(task)
    is_retry = "retries" in kwargs and "apply_async" not in vars(signature)
    return divert(signature, found.on_next) if found and is_retry else signature


def _on_replace(task: Any, original: Callable[..., Any], sig: Any) -> Any:
    found = _trace_of(task)
    return original(divert(sig, found.on_next) if found and "apply_async" not in vars(sig) else sig)


@signals.task_postrun.connect
def _note_end(task: Any, retval: Any, state: str | None, **_: Any) -> None:
    if found := _trace_of(task):
        found.state, found.returned, found.has_chain = state, retval, bool(task.request.chain)
        found.on_end(found.error)


def _hide_result(record: logging.LogRecord) -> bool:
    found = _current.get()
    if found and found.hides_result and isinstance(record.args, dict) and "return_value" in record.args:
        record.args["return_value"] = _HIDDEN
    return True


logging.getLogger(trace.__name__).addFilter(_hide_result)
