"""Telling a canvas how its run has ended, as the run's own last step or hook, so that no crash can lose it.

Stored definitions name the three handlers here by their import paths.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, cast
from uuid import uuid4

from celery import Celery, Task, states
from celery.app import trace
from celery.app.task import Context
from celery.backends.base import Backend
from celery.exceptions import ChordError, Ignore
from celery.utils.functional import maybe_list
from kombu import serialization
from kombu.exceptions import EncodeError
from kombu.utils import json

from ..definition.celery_tasks import HIDDEN_ARGUMENTS, RUN_TASK, as_json
from ..definition.handlers import Handler
from ..definition.options import Options
from ..definition.steps import Call, Then
from ..definition.workflow import Definition
from ..errors import PermanentError, WorkflowCancelled, WorkflowFailed
from ..transport import headers
from ..transport.broker import celery_app
from ..values.state import State, without_aggregates
from ..worker.attempt.current import current
from ..worker.delivery.results import results_in
from .sending import repeatable_calls

CONTINUE_TASK = "queuety.continue"
_PLACE_IN_CANVAS = (
    *("id", "root_id", "parent_id", "reply_to", "correlation_id", "ignore_result"),
    *("group", "group_index", "chord", "chain", "callbacks", "errbacks", "headers"),
)
# Enough for the broker or the result backend to be down for well over an hour.
PATIENT = Options(max_attempts=200, backoff=(1, 2, 5, 10, 30))
_is_tracing = ContextVar("queuety_is_tracing", default=False)
# The tracer would log the state, as the result.
logging.getLogger(trace.__name__).addFilter(lambda record: not _is_tracing.get())


class Continuation(NamedTuple):
    """What waits for a run."""

    request: dict[str, Any]  # of the task whose place the run takes
    body: Any = None  # that of a chord in format 2
    is_body_ready: bool = False  # it has its id and callbacks, and nothing follows it

    @classmethod
    def of_task(cls, request: Any) -> "Continuation":
        return cls({name: request.get(name) for name in _PLACE_IN_CANVAS})


class ContinueTask(Task):  # type: ignore[type-arg]
    """Resumes a Celery canvas when a run inside it has ended.

    It is never sent. Tracing it under another task's request makes Celery go on as if that one had returned.
    """

    def on_replace(self, sig: Any) -> None:
        sig.apply_async(self.request.args[:1])  # type: ignore[index]
        raise Ignore


def with_continuation(definition: Definition, continuation: Continuation) -> Definition:
    text = as_json(continuation, "What follows in the canvas")
    # On the queue of the latest step that needed a worker, since the default one may have none.
    position = definition.last_routed(len(definition.steps))
    routed = PATIENT if position is None else list(definition.steps[position].all_options)[-1]
    options = replace(PATIENT, queue=routed.queue, priority=routed.priority)

    def step(function: Callable[..., None]) -> Then:
        path = f"{__name__}:{function.__name__}"
        handler = Handler(path=path, method="handle", is_class=False, is_async=False, bound=text)
        return Then(name=handler.name, works=(Call(handler=handler, options=options),))

    return replace(
        definition,
        steps=(*definition.steps, step(continue_canvas)),
        on_failure=(*definition.on_failure, step(fail_canvas)),
        on_cancel=(*definition.on_cancel, step(cancel_canvas)),
        is_in_canvas=True,
    )


def _load(text: str) -> Continuation:
    request, body, is_ready = json.loads(text)
    return Continuation(
        {"task": RUN_TASK, "delivery_info": {}, **request}, body and celery_app().signature(body), is_ready
    )


def continue_canvas(text: str, state: State) -> None:
    (request, body, is_body_ready), app = _load(text), celery_app()
    result = without_aggregates(state) if body is None else results_in(app, state)
    waiting = [] if is_body_ready else [*(request["callbacks"] or ()), *(request["chain"] or ())[-1:]]
    following = list(map(app.signature, waiting))
    try:
        with repeatable_calls(current().key), headers.inherited(request.get("headers"), *following):
            if is_body_ready:
                body.apply_async((result,))
                return
            # Whatever can fail goes before the first message, since another attempt would send that again.
            if body is None:
                _check_encoding(app, following, result)
                _store_result(app, request, result)
            tracer = trace.build_tracer(CONTINUE_TASK, app.tasks[CONTINUE_TASK], eager=True, propagate=True, app=app)
            _is_tracing.set(True)  # in the attempt's own context
            tracer(request["id"], [result, body], {}, {**request, **HIDDEN_ARGUMENTS, "is_eager": True})
    except (EncodeError, TypeError) as error:
        raise PermanentError(f"The next task of the canvas cannot be given the result: {error}") from error


def _check_encoding(app: Celery, following: Iterable[Any], result: Any) -> None:
    for signature in map(app.signature, following):
        if signature.subtask_type:
            tasks = list(signature.tasks)  # type: ignore[attr-defined]
            _check_encoding(app, tasks[:1] if signature.subtask_type == "chain" else tasks, result)
        elif not signature.immutable:
            own = signature.options.get("serializer") or getattr(app.tasks.get(str(signature.task)), "serializer", None)
            serialization.dumps(result, own or app.conf.task_serializer)


def _store_result(app: Celery, request: dict[str, Any], state: Any) -> None:
    """Where a chain goes on, the next task has the state in its message, and nothing depends on the result backend."""
    if not request["ignore_result"]:
        with suppress(Exception) if request["chain"] else nullcontext():
            stored = None if request["chain"] else state
            app.backend.store_result(
                request["id"], stored, states.SUCCESS, request=Context(request, args=(), kwargs={})
            )


def fail_canvas(text: str, state: Mapping[str, Any]) -> None:
    continuation, error = _load(text), WorkflowFailed(current().run_id, current().error or "")
    _fail_enclosing_chord(celery_app(), continuation.request, error)
    _report(continuation, error)


def cancel_canvas(text: str, state: Mapping[str, Any]) -> None:
    _report(_load(text), WorkflowCancelled(current().run_id))


def _fail_enclosing_chord(app: Celery, request: dict[str, Any], cause: Exception) -> None:
    """A chord of Celery's own is failed without counting this member, so that it can still count a retry's success."""
    backend: Any = app.backend
    if backend.apply_chord.__func__ is Backend.apply_chord:
        return  # it counts nothing: a task polls for the members' results
    for options in (request, *(later["options"] for later in request.get("chain") or ())):
        if stored := options.pop("chord", None):
            body: Any = app.signature(stored)
            for task in body.tasks if body.subtask_type == "group" else [body]:
                if backend.get_state(task.id) != states.FAILURE:
                    fail_signature(app, task, ChordError(str(cause)))


def fail_signature(app: Celery, signature: Any, error: Exception, errbacks: Sequence[Any] | None = ()) -> None:
    """Fail its results and call its errbacks, and those given. With None, only an earlier task has errbacks called.

    Celery would also revoke a group's tasks, which a Retry must send.
    """
    signature, backend = app.signature(signature), cast(Any, app.backend)
    options = signature.options
    if errbacks is not None:
        own = maybe_list(options.get("link_error")) or []
        errbacks = [*own, *(errback for errback in errbacks if errback not in own)]
    if not signature.subtask_type:
        request = Context(
            options, id=signature.id, task=signature.task, group=options.get("group_id"), delivery_info={}
        )
        request.update(args=signature.args, kwargs=signature.kwargs, errbacks=errbacks)
        backend.mark_as_failure(signature.id or str(uuid4()), error, request=request)
        return
    parts = [signature.body] if signature.subtask_type == "chord" else list(signature.tasks)
    first = len(parts) if signature.subtask_type == "group" else 1
    for position, part in enumerate([*parts, *(options.get("chain") or ())]):
        fail_signature(app, part, error, errbacks if position < first else None)


def _report(continuation: Continuation, error: Exception) -> None:
    request, body, _ = continuation
    backend: Any = celery_app().backend
    if body is not None:
        body.freeze(request["id"])
        fail_signature(celery_app(), body, error := ChordError(str(error)))
    backend.mark_as_failure(request["id"], error, request=Context(request, args=(), kwargs={}))
