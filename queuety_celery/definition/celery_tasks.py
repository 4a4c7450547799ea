"""Celery tasks as handlers: the stored form of a signature, and the options that a task brings."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from celery import Task
from celery.canvas import Signature
from celery.exceptions import NotRegistered
from celery.utils.functional import maybe_list
from celery.utils.time import rate
from kombu.utils import json

from ..errors import DefinitionError, PermanentError
from ..values import codec
from .handlers import Handler
from .options import MAX_NAME_LENGTH, checked, is_rate

BRANCH_TASK = "queuety.branch"
RUN_TASK = "queuety.run"
HIDDEN_ARGUMENTS = {"argsrepr": "(...)", "kwargsrepr": "{...}"}  # what logs and events show
MEMBER = "member"  # in place of a method, for a handler that makes the call which its item describes
_ROUTING = ("queue", "exchange", "routing_key", "priority")
_LIMITS = {"soft_time_limit": "soft_timeout", "time_limit": "timeout"}
_CALLBACKS = ("link", "link_error")
# The last two are what `freeze()` leaves, and concern a result that is never stored.
_HONOURED = {*_ROUTING, *_LIMITS, *_CALLBACKS, "task_id", "reply_to", "ignore_result"}
_MAX_BOUND_BYTES = 1024 * 1024


def is_task(target: object) -> bool:
    return isinstance(target, Task | Signature)


def task_of(signature: Any) -> Any:
    """The task that a signature calls. What we could not honour is refused here."""
    if signature.subtask_type or signature.task == RUN_TASK:
        kind = signature.subtask_type or "workflow or chord"
        raise DefinitionError(f"A {kind} cannot be a branch: only a single task can. Use a child workflow for more.")
    if refused := [name for name, value in signature.options.items() if name not in _HONOURED and value is not None]:
        raise DefinitionError(f"{signature.task} has the option {refused[0]!r}, which a branch cannot honour.")
    try:
        return signature.type
    except NotRegistered:
        raise DefinitionError(f"The task {signature.task} is not registered here. Import its module first.") from None


def as_json(value: Any, what: str) -> str:
    """For signatures that Celery will send later."""
    try:
        return str(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise DefinitionError(f"{what} cannot be stored as JSON: {error}") from None


def stored_call(signature: Any, first: Sequence[Any] = ()) -> dict[str, Any]:
    """What `TaskRunner` needs of a signature, with `first` before its own arguments unless it is immutable."""
    call = {"task": signature.task, "args": [*(() if signature.immutable else first), *signature.args]}
    if signature.kwargs:
        call["kwargs"] = signature.kwargs
    if signature.id:
        call["id"] = signature.id
    for name in _CALLBACKS:
        if callbacks := maybe_list(signature.options.get(name)):
            call[name] = as_json(callbacks, f"The {name} of {signature.task}")
    return call


def check_arguments(task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raises TypeError, as `apply_async` would."""
    if task.typing and (header := getattr(task, "__header__", None)):
        header(*args, **kwargs)


def options_of(task: Any, signature: Any, args: Sequence[Any]) -> dict[str, Any]:
    """As arguments for `Options`. Only the task itself can ask for a retry, and only `acks_late` for a restart."""
    found: dict[str, Any] = {"retry_on": (), **route_of(task, signature, args)}
    if not task.acks_late:
        found["max_attempts"] = 1
    if rate(task.rate_limit) and not task.app.conf.worker_disable_rate_limits:
        found["rate_limit"] = task.rate_limit if is_rate(task.rate_limit) else f"{rate(task.rate_limit) * 3600:f}/h"
        found["rate_key"] = f"task:{task.name}"[:MAX_NAME_LENGTH]
    for name, option in _LIMITS.items():
        if seconds := signature.options.get(name) or getattr(task, name):
            _check_limit(task, name, seconds)
            found[option] = seconds
    return found


def route_of(task: Any, signature: Any, args: Sequence[Any]) -> dict[str, Any]:
    """Not by Celery's `route`, which would add the queue to those that a worker consumes."""
    own = {name: signature.options.get(name, getattr(task, name, None)) for name in _ROUTING}
    own = {name: value for name, value in own.items() if value is not None}
    routed = task.app.amqp.router.lookup_route(task.name, args, signature.kwargs, own, task) or {}
    route = ({"queue": routed} if isinstance(routed, str) else routed) | own
    queue = getattr(route.get("queue"), "name", route.get("queue"))
    if not queue and (route.get("exchange") or route.get("routing_key")):
        raise DefinitionError(f"{task.name} is routed by exchange or routing key. Name its queue with .set(queue=...).")
    found = {"queue": queue, "priority": route.get("priority")}
    return checked({name: value for name, value in found.items() if value is not None}, task.name)


def _check_limit(task: Any, name: str, seconds: float) -> None:
    slot = task.app.tasks[BRANCH_TASK]
    if seconds > (most := getattr(slot, name) or task.app.conf[f"task_{name}"] or math.inf):
        raise DefinitionError(
            f"{task.name} has a {name} of {seconds:g} s, but it would run inside {BRANCH_TASK}, which has {most:g} s. "
            f'Raise that with task_annotations = {{"{BRANCH_TASK}": {{"{name}": ...}}}}.'
        )


def check_attempts(name: str, own: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    if own.get("max_attempts") == 1 and (given.get("max_attempts", 1) > 1 or given.get("retry_on")):
        raise DefinitionError(
            f"{name} does not have acks_late, so it is started again only if it asks. "
            "Give the task autoretry_for or acks_late, in place of max_attempts and retry_on here."
        )


def describe_task(target: Any, method: str) -> tuple[Handler, dict[str, Any]]:
    """As `describe`, for a task or its signature."""
    signature = target if isinstance(target, Signature) else target.s()
    task = task_of(signature)
    if method not in ("handle", "handle_item"):
        raise DefinitionError(f"{task.name} is a Celery task, which cannot be a reducer or take chunks.")
    if signature.id:
        raise DefinitionError(f"{task.name} has a task_id, but each of its branches needs an id of its own.")
    if signature.immutable and method == "handle_item":
        raise DefinitionError(f"{task.name} is immutable, so it would never get its item. Use .s() in place of .si().")
    call = stored_call(signature) | ({"immutable": True} if signature.immutable else {})
    try:
        check_arguments(task, stored_call(signature, [None])["args"], signature.kwargs)
        bound = codec.encode(call, task.name, _MAX_BOUND_BYTES)
    except PermanentError as error:
        raise DefinitionError(str(error)) from None
    except TypeError as error:
        first = "" if signature.immutable else f" with the {'state' if method == 'handle' else 'item'} first"
        raise DefinitionError(f"{task.name} cannot be called{first}: {error}.") from None
    handler = Handler(path=task.name, method=method, is_class=False, is_async=False, is_task=True, bound=bound)
    return handler, options_of(task, signature, signature.args)
