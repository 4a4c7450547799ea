"""Telling a canvas how its run has ended, as the run's own last step or hook, so that no crash can lose it.

Stored definitions name the three handlers here by their import paths.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from celery import Task
from celery.app import trace
from celery.app.task import Context
from celery.exceptions import ChordError, Ignore
from kombu.exceptions import EncodeError
from kombu.utils import json

from ..definition.celery_tasks import RUN_TASK, as_json
from ..definition.handlers import Handler
from ..definition.options import Options
from ..definition.steps import Call, Then
from ..definition.workflow import Definition
from ..errors import PermanentError, WorkflowCancelled, WorkflowFailed
from ..transport.broker import celery_app
from ..values.state import State, without_aggregates
from ..worker.attempt.current import current
from ..worker.attempt.task_runner import traced
from .members import results_in

CONTINUE_TASK = "queuety.continue"
_PLACE_IN_CANVAS = (
    *("id", "root_id", "parent_id", "reply_to", "correlation_id", "ignore_result"),
    *("group", "group_index", "chord", "chain", "callbacks", "errbacks"),
)
# Enough for the broker or the result backend to be down for well over an hour.
_PATIENT = Options(max_attempts=200, backoff=(1, 2, 5, 10, 30))


class Continuation(NamedTuple):
    """What waits for a run."""

    request: dict[str, Any]  # of the task whose place the run takes
    body: Any = None  # a chord's
    is_body_ready: bool = False  # it has its id and callbacks, and nothing follows it

    @classmethod
    def of_task(cls, request: Any, body: Any) -> "Continuation":
        return cls({name: request.get(name) for name in _PLACE_IN_CANVAS}, body)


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
    routed = _PATIENT if position is None else list(definition.steps[position].all_options)[-1]
    options = replace(_PATIENT, queue=routed.queue, priority=routed.priority)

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


def result_of(state: State, *, is_chord: bool) -> Any:
    return results_in(state) if is_chord else without_aggregates(state)


def _load(text: str) -> Continuation:
    request, body, is_ready = json.loads(text)
    return Continuation(
        {"task": RUN_TASK, "delivery_info": {}, **request}, body and celery_app().signature(body), is_ready
    )


def continue_canvas(text: str, state: State) -> None:
    (request, body, is_body_ready), app = _load(text), celery_app()
    result = result_of(state, is_chord=body is not None)
    try:
        if is_body_ready:
            body.apply_async((result,))
        else:
            tracer = trace.build_tracer(CONTINUE_TASK, app.tasks[CONTINUE_TASK], eager=True, propagate=True, app=app)
            traced(tracer, (result, body), {}, request)
    except (EncodeError, TypeError) as error:
        raise PermanentError(f"The next task of the canvas cannot be given the result: {error}") from error


def fail_canvas(text: str, state: Mapping[str, Any]) -> None:
    _report(_load(text), WorkflowFailed(current().run_id, current().error or ""))


def cancel_canvas(text: str, state: Mapping[str, Any]) -> None:
    _report(_load(text), WorkflowCancelled(current().run_id))


def _report(continuation: Continuation, error: Exception) -> None:
    request, body, _ = continuation
    backend: Any = celery_app().backend
    if body is not None:
        body.freeze(request["id"])
        error = ChordError(str(error))
        try:
            raise error
        except ChordError:  # Celery reads the traceback from the exception that is being handled
            backend.chord_error_from_stack(body, error)
    backend.mark_as_failure(request["id"], error, request=Context(request, args=(), kwargs={}))
