"""What the task behind `Workflow.s()` does: it starts a run, which then takes its place."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from celery.exceptions import Ignore

from .. import api
from ..definition import registry
from ..engine.dispatch import new_run
from ..errors import IdempotencyConflict, UsageError
from ..status.runs import workflow_status
from ..values.state import without_aggregates
from ..worker.delivery.delivery import delivery_of
from .continuation import Continuation, with_continuation
from .fan_out import run_here
from .relaying import through_child
from .sending import call_id
from .signatures import SETTINGS, chord


def _start_state(name: str, state: Mapping[str, Any], earlier_results: Sequence[Any]) -> Mapping[str, Any]:
    for result in earlier_results:
        if not isinstance(result, Mapping | None):
            raise UsageError(
                f"The task before workflow {name!r} returned a value of type {type(result).__name__}, and only a dict "
                "can join the state. Return a dict or None, or use .si() to ignore it."
            )
        state = {**state, **(result or {})}
    return state


def take_place_of(task: Any, earlier_results: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    request = task.request
    if "workflow" not in keywords:  # as 0.2.0 sent a chord that was part of a canvas
        settings = {name: keywords[name] for name in ("mode", "quorum", "name", "tags", "options")}
        return task.replace(
            chord(keywords["header"], keywords["body"], args=earlier_results, kwargs={SETTINGS: settings})
        )
    state = _start_state(keywords["workflow"], keywords["state"], earlier_results)
    definition = registry.lookup(keywords["workflow"])
    if request.is_eager or request.called_directly:
        return without_aggregates(run_here(lambda _: api.dispatch_definition(definition, state, None, None, None)))
    if delivery := delivery_of(task):

        def start() -> None:
            delivery.start_child(call_id(request), lambda packer: new_run(packer, definition, state, {}, {}))

        return without_aggregates(workflow_status(through_child(delivery, call_id(request), start).id).state)
    # With this key, a second delivery finds the run that the first has made.
    with suppress(IdempotencyConflict):
        continued = with_continuation(definition, Continuation.of_task(request))
        api.dispatch_definition(continued, state, f"task:{call_id(request)}", None, None)
    raise Ignore
