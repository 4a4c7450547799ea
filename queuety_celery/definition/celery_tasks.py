"""Celery tasks as handlers: the stored form of a signature, and the options that a task brings."""

from collections.abc import Iterator, Mapping
from typing import Any

from celery import Task
from celery.canvas import Signature
from celery.utils.functional import maybe_list
from celery.utils.time import rate
from kombu.utils import json

from ..errors import DefinitionError, PermanentError
from ..values import codec
from .handlers import Handler
from .options import MAX_NAME_LENGTH, checked, is_rate

BRANCH_TASK = "queuety.branch"
RUN_TASK = "queuety.run"
RELAY_TASK = "queuety.relay"
FAIL_TASK = "queuety.fail"
HIDDEN_ARGUMENTS = {"argsrepr": "(...)", "kwargsrepr": "{...}"}  # what logs and events show
# In place of a handler's method: the members of a chord or group, a chord's body, and the news that it will not run.
MEMBER, BODY, NOTICE = "member", "body", "notice"
RESULT_IDS = "result_ids"  # in a member's item, those of the tasks that end it
_ROUTING = ("queue", "exchange", "routing_key", "priority")
_CALLBACKS = ("link", "link_error")
_MAX_BOUND_BYTES = 1024 * 1024


def is_task(target: object) -> bool:
    return isinstance(target, Task | Signature)


def task_of(signature: Any) -> Any:
    """The task that a signature calls, or None if it is known here only by its name."""
    try:
        return signature.type
    except KeyError:
        return None


def parts_of(canvas: Any) -> list[Any]:
    """Its own objects, and not copies. A chord's body is the last."""
    parts = list(getattr(canvas.tasks, "tasks", canvas.tasks))  # a frozen chord's header is a group
    return [
        part if isinstance(part, Signature) else canvas.app.signature(part)
        for part in [*parts, *([canvas.body] if canvas.subtask_type == "chord" else [])]
        if part is not None
    ]


def all_tasks(signature: Any) -> Iterator[Any]:
    """The signatures of single tasks in a canvas, in order."""
    for part in parts_of(signature) if signature.subtask_type else ():
        yield from all_tasks(part)
    if not signature.subtask_type:
        yield signature


def first_task(signature: Any) -> Any:
    """The one in a canvas that is sent first, or an empty canvas itself."""
    return next(all_tasks(signature), signature)


def last_tasks(signature: Any) -> list[Any]:
    """Those whose results are the canvas's."""
    if not signature.subtask_type:
        return [signature]
    parts = parts_of(signature)[0 if signature.subtask_type == "group" else -1 :]
    return [last for part in parts for last in last_tasks(part)]


def may_restart(task: Any) -> bool:
    """Whether its author allows it to start again after a crash."""
    return bool(task and (task.acks_late or getattr(task, "retry_on_worker_lost", False)))


def as_json(value: Any, what: str) -> str:
    """For signatures that Celery will send later."""
    try:
        return str(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise DefinitionError(f"{what} cannot be stored as JSON: {error}") from None


def _stored_call(signature: Any) -> dict[str, Any]:
    call = {"task": signature.task, "args": list(signature.args)}
    if signature.kwargs:
        call["kwargs"] = signature.kwargs
    if signature.immutable:
        call["immutable"] = True
    for name in _CALLBACKS:
        if callbacks := maybe_list(signature.options.get(name)):
            call[name] = as_json(callbacks, f"The {name} of {signature.task}")
    # The queue and the priority become the step's, and `reply_to` is of the process that has frozen the signature.
    elsewhere = (*_CALLBACKS, "queue", "priority", "reply_to")
    if options := {name: value for name, value in signature.options.items() if name not in elsewhere}:
        call["options"] = as_json(options, f"The options of {signature.task}")
    return call


def signature_of(app: Any, call: Mapping[str, Any]) -> Any:
    """For a handler's stored call, or for a chord's member as format 2 stored it."""
    options = json.loads(call.get("options", "{}")) | {
        name: json.loads(call[name]) for name in _CALLBACKS if name in call
    }
    if "id" in call:
        options["task_id"] = call["id"]
    return app.signature(
        call["task"], call["args"], call.get("kwargs"), options, immutable=call.get("immutable", False)
    )


def options_of(task: Any) -> dict[str, Any]:
    """As arguments for `Options`. Only the task itself can ask for a retry, and only `acks_late` for a restart."""
    found: dict[str, Any] = {"retry_on": ()}
    if task and not may_restart(task):
        found["max_attempts"] = 1
    if task and rate(task.rate_limit) and not task.app.conf.worker_disable_rate_limits:
        found["rate_limit"] = task.rate_limit if is_rate(task.rate_limit) else f"{rate(task.rate_limit) * 3600:f}/h"
        found["rate_key"] = f"task:{task.name}"[:MAX_NAME_LENGTH]
    return found


def _routing(signature: Any) -> dict[str, Any]:
    """Not by Celery's `route`, which would add the queue to those that a worker consumes."""
    task = task_of(signature)
    own = {name: signature.options.get(name, getattr(task, name, None)) for name in _ROUTING}
    own = {name: value for name, value in own.items() if value is not None}
    routed = signature.app.amqp.router.lookup_route(signature.task, signature.args, signature.kwargs, own, task) or {}
    return ({"queue": routed} if isinstance(routed, str) else routed) | own


def route_of(signature: Any) -> dict[str, Any]:
    """Its queue and priority, as far as it has any."""
    route = _routing(signature)
    found = {"queue": getattr(route.get("queue"), "name", route.get("queue")), "priority": route.get("priority")}
    return {name: value for name, value in found.items() if value is not None}


def is_routed_by_exchange(signature: Any) -> bool:
    route = _routing(signature)
    return bool(route.get("exchange") or route.get("routing_key"))


def check_task_options(name: str, options: Mapping[str, Any]) -> None:
    """Refuse what cannot be done for a task that Celery runs."""
    for option in ("atomic", "interrupt"):
        if options.get(option):
            raise DefinitionError(
                f"{name} is a Celery task, which cannot have {option}=True, since Celery runs it and we do not. "
                f"Make the handler a plain function, or set {option}=False."
            )
    if options.get("cost"):
        raise DefinitionError(f"{name} is a Celery task, which cannot have a cost. Make the handler a plain function.")


def check_attempts(name: str, own: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    if own.get("max_attempts") == 1 and (given.get("max_attempts", 1) > 1 or given.get("retry_on")):
        raise DefinitionError(
            f"{name} does not have acks_late, so it is started again only if it asks. "
            "Give the task autoretry_for or acks_late, in place of max_attempts and retry_on here."
        )


def describe_task(target: Any, method: str) -> tuple[Handler, dict[str, Any]]:
    """As `describe`, for a task or its signature."""
    signature = target if isinstance(target, Signature) else target.s()
    task, name = task_of(signature), str(signature.task)
    if signature.subtask_type or name == RUN_TASK:
        kind = signature.subtask_type or "workflow's signature"
        raise DefinitionError(f"A {kind} cannot be a handler: only a single task can. Use a child workflow for more.")
    if method not in ("handle", "handle_item"):
        raise DefinitionError(f"{name} is a Celery task, which cannot be a reducer or take chunks.")
    if signature.id:
        raise DefinitionError(f"{name} has a task_id, but each of its branches needs an id of its own.")
    if signature.immutable and method == "handle_item":
        raise DefinitionError(f"{name} is immutable, so it would never get its item. Use .s() in place of .si().")
    try:
        if task and task.typing and (check_arguments := getattr(task, "__header__", None)):  # as `apply_async` does
            check_arguments(*([] if signature.immutable else [None]), *signature.args, **signature.kwargs)
        bound = codec.encode(_stored_call(signature), name, _MAX_BOUND_BYTES)
    except PermanentError as error:
        raise DefinitionError(str(error)) from None
    except TypeError as error:
        first = "" if signature.immutable else f" with the {'state' if method == 'handle' else 'item'} first"
        raise DefinitionError(f"{name} cannot be called{first}: {error}.") from None
    handler = Handler(path=name, method=method, is_class=False, is_async=False, is_task=True, bound=bound)
    return handler, options_of(task) | checked(route_of(signature), name)
