"""What the task behind `Workflow.s()` and `chord` does: it starts a run, which then takes its place."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from celery.exceptions import ChordError, Ignore
from celery.result import allow_join_result

from .. import api
from ..definition import registry
from ..errors import IdempotencyConflict, UsageError, WorkflowFailed
from ..status.runs import workflow_result, workflow_status
from ..worker.inline import Inline
from .continuation import Continuation, result_of, with_continuation
from .members import Plan, plan_chord
from .sending import call_id


def plan_workflow(name: str, state: Mapping[str, Any], earlier_results: Sequence[Any]) -> Plan:
    for result in earlier_results:
        if not isinstance(result, Mapping | None):
            raise UsageError(
                f"The task before workflow {name!r} returned a value of type {type(result).__name__}, and only a dict "
                "can join the state. Return a dict or None, or use .si() to ignore it."
            )
        state = {**state, **(result or {})}
    return Plan(registry.lookup(name), state)


def dispatch(plan: Plan, continuation: Continuation, key: str | None, tags: Mapping[str, object] | None) -> int:
    return api.dispatch_definition(with_continuation(plan.definition, continuation), plan.state, key, None, tags)


def take_place_of(task: Any, earlier_results: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    body, tags, request = None, None, task.request
    if "workflow" in keywords:
        plan = plan_workflow(keywords["workflow"], keywords["state"], earlier_results)
    else:
        if keywords["body"] is None:
            raise UsageError("A chord needs a body: chord(header, body).")
        body, tags = task.app.signature(keywords["body"]), keywords["tags"]
        plan = plan_chord([task.app.signature(member) for member in keywords["header"]], earlier_results, keywords)
    if request.is_eager or request.called_directly:
        return _run_here(plan, body, tags)
    # With this key, a second delivery finds the run that the first has made.
    with suppress(IdempotencyConflict):
        dispatch(plan, Continuation.of_task(request, body), f"task:{call_id(request)}", tags)
    raise Ignore


def _run_here(plan: Plan, body: Any, tags: Mapping[str, object] | None) -> Any:
    """An eager canvas goes on with what its task returns."""
    inline = Inline(raises_assertions=False)
    with inline.activated():
        run_id = api.dispatch_definition(*plan, None, None, tags)
        inline.work([run_id])
    try:
        workflow_result(run_id, timeout=0)
    except WorkflowFailed as error:
        if body is None:
            raise
        raise ChordError(str(error)) from error
    result = result_of(workflow_status(run_id).state, is_chord=body is not None)
    with allow_join_result():
        return result if body is None else body.apply((copy.deepcopy(result),)).get()
