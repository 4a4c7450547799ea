"""Reporting to Sentry, in a project that has set up sentry-sdk 2 or 3. This module never imports it first.

Nothing here raises.
"""

import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

from ... import threads
from ...records.branches import AttemptInfo
from ...telemetry import Harmless
from .exception_reading import Description, traceback_of

# The attribute that marks a log record whose subject is reported from here, and must not become a second event.
REPORTED = "_queuety_reported"
_OURS = frozenset({"queuety_celery", "django_queuety"})
_WORKER = "queuety_celery.worker."
_PLUMBING = sys.stdlib_module_names | {"asgiref"}
_IMPORTED_BY = os.getpid()
_harmless = Harmless("Sentry")

# The exceptions that have been sent during this attempt, by the handler or a middleware.
_sent: ContextVar[list[BaseException] | None] = ContextVar("queuety_sent_to_sentry", default=None)


def _sdk() -> Any:
    return sys.modules.get("sentry_sdk")


def is_active() -> bool:
    """Ask once for each batch, and enter an `attempt_scope` only if so."""
    sdk = _sdk()
    if hasattr(sdk, "get_client"):
        with _harmless:
            if sdk.get_client().is_active():
                _install(sdk.Scope.get_global_scope())
                if (pid := os.getpid()) != _IMPORTED_BY:
                    _prime_sender(pid)
                return True
    return False


@cache
def _prime_sender(pid: int) -> None:
    """Once in each forked process, give the SDK's sending queue a job that can wait.

    If the parent has sent anything, as Celery's does when a child dies, the queue still counts the parent's thread as
    waiting. The first job wakes only that, and stays in the queue until a second comes.
    """
    with _harmless:
        _sdk().flush(timeout=0.001)


@cache
def _install(global_scope: Any) -> None:
    global_scope.add_event_processor(_process)


def _process(event: dict[str, Any], hint: dict[str, Any]) -> dict[str, Any] | None:
    if getattr(hint.get("log_record"), REPORTED, False):
        return None
    if (sent := _sent.get()) is not None and hint.get("exc_info"):
        sent.append(hint["exc_info"][1])
    values = [value for part in ("exception", "threads") for value in (event.get(part) or {}).get("values", ())]
    stacks = [value["stacktrace"].get("frames", []) for value in values if isinstance(value.get("stacktrace"), dict)]
    for stack in stacks:
        _drop_our_variables(stack)
    frames = [frame for stack in stacks for frame in stack]
    if sent is not None or any((frame.get("module") or "").startswith(_WORKER) for frame in frames):
        _drop_arguments(frames, (hint.get("exc_info") or [None] * 3)[1])
    return event


def _drop_arguments(frames: list[dict[str, Any]], error: BaseException | None) -> None:
    """An item is an argument of the handler, and of all that it is passed to. What the project's code assigns stays."""
    # All are taken out first, since Sentry sends the event as it stands if this raises.
    taken = [(frame, frame.pop("vars")) for frame in frames if "vars" in frame]
    assigned = {
        (frame.f_code.co_name, frame.f_globals.get("__name__"), line): _assigned_in(frame.f_code)
        for link in (() if error is None else Description(error).errors())
        for frame, line in traceback.walk_tb(traceback_of(link))
        if not _is_library(frame)
    }
    for frame, variables in taken:
        if names := assigned.get((frame.get("function", ""), frame.get("module"), frame.get("lineno", 0))):
            frame["vars"] = {name: value for name, value in variables.items() if name in names}


def _is_library(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in _PLUMBING or "-packages" in frame.f_code.co_filename


def _assigned_in(code: CodeType) -> set[str]:
    positional, rest, keywords = inspect.getargs(code)
    return {*code.co_varnames, *code.co_cellvars} - {*positional, rest, keywords}


def _drop_task_arguments(event: dict[str, Any], _hint: object) -> dict[str, Any]:
    """Sentry's Celery integration copies them, and those of a task that is a handler are its item or the state."""
    if isinstance(job := event.get("extra", {}).get("celery-job"), dict):
        event["extra"]["celery-job"] = {"task_name": job.get("task_name")}
    return event


def _drop_our_variables(frames: list[dict[str, Any]]) -> None:
    """Our frames hold items, state and outputs, and so do those that we call, such as the JSON encoder's."""
    is_ours = False
    for frame in frames:
        package = (frame.get("module") or "").partition(".")[0]
        is_ours = package in _OURS or (is_ours and package in _PLUMBING)
        if is_ours:
            frame.pop("vars", None)


@contextmanager
def attempt_scope(attempt: AttemptInfo) -> Iterator[None]:
    """Give an attempt its own user, tags and breadcrumbs, as Sentry does for a Celery task.

    Put it outside all middleware, and record the attempt's failure before leaving it.
    """
    token, isolation = _sent.set([]), ExitStack()
    with _harmless:
        scope = isolation.enter_context(_sdk().isolation_scope())
        # The current scope's processors run last, after the one that adds the arguments.
        _sdk().Scope.get_current_scope().add_event_processor(_drop_task_arguments)
        scope.clear_breadcrumbs()
        scope.set_tag("workflow", attempt.workflow)
        scope.set_tag("step", attempt.step)
        scope.set_tag("run_id", attempt.run_id)
        place = {"page": attempt.branch + 1} if attempt.is_read else {"index": attempt.branch}
        scope.set_context("branch", place | {"attempt": attempt.number})
    try:
        yield
    finally:
        _sent.reset(token)
        with _harmless:
            isolation.close()


class Reporter:
    """Sends events from any thread. Make it in the thread that runs handlers, and call it only if `is_active()`."""

    def __init__(self) -> None:
        self._hub = sys.modules["gevent"].get_hub() if threads.is_green() else None

    def send_error(self, error: BaseException, attempt: AttemptInfo) -> None:
        sent = _sent.get()
        with _harmless:
            if sent is None:
                # A copy, because it may be sent after it is logged, and Sentry drops an exception that it has seen.
                self._send_apart(attempt, partial(_sdk().capture_exception, Description(error).exc_info(copy=True)))
            elif all(earlier is not error for earlier in sent):
                _sdk().capture_exception(Description(error).exc_info())

    def send_message(self, message: str, topic: str, attempt: AttemptInfo) -> None:
        """Sentry groups the messages of one topic and step."""
        fingerprint = ["queuety", topic, attempt.workflow, attempt.step]
        event = {"level": "error", "message": message, "fingerprint": fingerprint}
        self._send_apart(attempt, partial(_sdk().capture_event, event))

    def _send_apart(self, attempt: AttemptInfo, capture: Callable[[], object]) -> None:
        def send() -> None:
            with attempt_scope(attempt), _harmless:
                capture()

        if self._hub is None or self._hub is sys.modules["gevent"].get_hub():
            send()
        else:
            # Sentry starts its sender on first use. As a greenlet of a background thread, that would never run.
            self._hub.loop.run_callback_threadsafe(sys.modules["gevent"].spawn, send)
