"""A task's result as the next task would get it from Celery, which is by way of the result serializer."""

from collections.abc import Mapping
from typing import Any

from celery import Celery
from kombu import serialization

from ...definition.steps import Call, Parallel, StepSpec

# In the state of a chord's or a group's run.
HEADER, RESULTS, RESULT = "header", "results", "result"
_PICKLE = "application/x-python-serialize"
_PICKLED = "queuety:pickled"


def as_stored(app: Celery, result: Any) -> Any:
    """What the serializer gives back. A pickle may hold anything, and so stays as it is."""
    content_type, encoding, data = serialization.dumps(app.backend.prepare_value(result), app.conf.result_serializer)
    return {_PICKLED: data} if content_type == _PICKLE else serialization.loads(data, content_type, encoding)


def as_returned(app: Celery, stored: Any) -> Any:
    """A pickle is opened only if the project's result backend would open it."""
    if not (isinstance(stored, dict) and isinstance(stored.get(_PICKLED), bytes)):
        return stored
    accepted = serialization.prepare_accept_content(app.conf.result_accept_content or app.conf.accept_content)
    return serialization.loads(stored[_PICKLED], _PICKLE, "binary", accept=accepted)


def results_in(app: Celery, state: Mapping[str, Any]) -> list[Any]:
    """Those of the members that have succeeded, in the header's order. In format 2 they may be under several keys."""
    entries = [entry for key in state if key.startswith(RESULTS) for entry in state[key]["results"]]
    entries.sort(key=lambda entry: entry["item"].get("position", 0))
    return [as_returned(app, entry["output"]) for entry in entries]


def state_key(spec: StepSpec, index: int) -> str:
    """Where the task of a step stores what it returns. In a parallel step that is its own name."""
    if not isinstance(spec, Parallel):
        return spec.name
    names = [work.handler.name for work in spec.works if isinstance(work, Call)][: index + 1]
    return names[-1] if names.count(names[-1]) == 1 else f"{names[-1]}_{names.count(names[-1])}"
