"""Calling a signature as Celery would, and keeping its message in place of publishing it.

Publish hooks and `apply_async` overrides read their caller's context, which is gone when the message is sent.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

from celery import Celery
from celery.backends.rpc import RPCBackend
from kombu import Queue, serialization

from ..definition.celery_tasks import HIDDEN_ARGUMENTS, RELAY_TASK, all_tasks, first_task, route_of, task_of
from ..errors import SetupError, UsageError
from .task_messages import FILLS_HEADER, RecordedMessage, declaration_of

# It is given a signature, and then what that signature's `apply_async` was given.
Send = Callable[..., Any]
# The broker would drop an expired message unseen, and it is we who retry a publish.
_LEFT_OUT = ("expiration", "retry", "retry_policy")


def divert(signature: Any, send: Send) -> Any:
    """Have `send` called in place of this object's `apply_async`, once. Its clones are not affected."""

    def apply_async(args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        del signature.apply_async
        return send(signature, args, kwargs, **options)

    signature.apply_async = apply_async
    return signature


def send_head(signature: Any, args: Any, kwargs: Any, options: Mapping[str, Any], send: Send) -> Any:
    """Let Celery take a chain apart, and call `send` for the task, group or chord that it would send first."""
    if signature.subtask_type != "chain":
        return send(signature, args, kwargs, **options)

    def prepare_steps(*given: Any, **named: Any) -> Any:
        del signature.prepare_steps
        tasks, results = signature.prepare_steps(*given, **named)
        for first in tasks[-1:]:
            divert(first, send)
        return tasks, results

    signature.prepare_steps = prepare_steps
    return signature.apply_async(args, kwargs, **options)


def _begins_with_a_task(signature: Any) -> bool:
    if signature.subtask_type == "chain":
        return any(_begins_with_a_task(signature.app.signature(first)) for first in list(signature.tasks)[:1])
    return not signature.subtask_type


def check_followable(signature: Any) -> None:
    """For a branch whose result counts."""
    if signature.subtask_type and signature.app.conf.task_protocol == 1:
        raise SetupError(
            f"A {signature.subtask_type} can be part of a branch only with task_protocol = 2, which is Celery's "
            "default. In protocol 1, a chain's next task cannot be told from a callback."
        )


def _in_protocol_2(app: Celery, body: dict[str, Any]) -> Any:
    """Every worker reads that, and only there does it pass a message's headers on."""
    same: dict[str, Any] = {
        name: body.get(name) for name in ("eta", "expires", "retries", "group_index", "chord", "callbacks", "errbacks")
    }
    same |= dict(zip(("time_limit", "soft_time_limit"), body["timelimit"], strict=True), group_id=body["group"])
    return app.amqp.as_task_v2(body["id"], body["task"], body["args"], body["kwargs"], **same)


def _on_task_call(original: Callable[..., Any], producer: Any, task_id: str) -> None:
    """Recording needs no result backend, which subscribes here. `get()` does that again when it is called."""
    if not isinstance(producer, Recorder):
        original(producer, task_id)


class Recorder:
    """Stands in for Celery's producer, and owns what one call has published to it."""

    def __init__(self, app: Celery, step_route: str) -> None:
        self._app = app
        self._step_route = step_route
        self._published: list[RecordedMessage] = []
        self._first_argument: list[Any] = []
        self.connection = app.producer_pool.connections.connection  # Celery asks it only what kind it is
        backend: Any = app.backend
        if "on_task_call" not in vars(backend):
            backend.on_task_call = partial(_on_task_call, backend.on_task_call)
        # Its results are lost unless the caller's queue is there before them.
        self._reply_queues = [declaration_of(backend.binding)] if isinstance(backend, RPCBackend) else []

    def publish(self, body: Any, *, headers: Any = None, declare: Any = None, **options: Any) -> None:
        """Called by Celery, for a task and then for its event."""
        if isinstance(body, dict) and "timelimit" in body:
            made = _in_protocol_2(self._app, body)
            body, headers = made.body, made.headers | dict(headers or {})
        serializer = options.pop("serializer", None)
        options["content_type"], options["content_encoding"], data = serialization.dumps(body, serializer)
        options["exchange"] = getattr(options.get("exchange"), "name", options.get("exchange"))
        if not self._published:
            self._first_argument = list(body[0][:1])
        message = RecordedMessage(
            headers=dict(headers or {}),
            body=data,
            options={name: value for name, value in options.items() if value is not None and name not in _LEFT_OUT},
            declare=[*map(declaration_of, declare or ()), *self._reply_queues],
            queue=next((entity.name for entity in declare or () if isinstance(entity, Queue)), None),
            step_route=self._step_route,
        )
        self._published.append(message)

    def record(self, signature: Any, args: Sequence[Any], kwargs: Any, options: Mapping[str, Any]) -> RecordedMessage:
        """The one message that starts the signature."""
        if message := self.record_task(signature, args, kwargs, options):
            return message
        relay = self._relay(signature, args, kwargs, options)
        # A chord's body takes the root of a member, and this one's first task will be its own.
        return relay if relay.headers["parent_id"] else relay.with_headers(root_id=first_task(signature).id)

    def record_task(
        self, signature: Any, args: Sequence[Any], kwargs: Any, options: Mapping[str, Any]
    ) -> RecordedMessage | None:
        """None unless it begins with a single task, whose `apply_async` publishes at once."""
        if self._app.conf.task_always_eager or not _begins_with_a_task(signature):
            return None

        def send(head: Any, *given: Any, **named: Any) -> Any:
            return head.apply_async(*given, **named | {"producer": self})

        return self._taken(partial(send_head, signature, args, kwargs, options, send))

    def record_with_placeholder(
        self, signature: Any, placeholder: Any, options: Mapping[str, Any], *, is_sent_later: bool
    ) -> RecordedMessage:
        """For a signature whose first argument only the worker that runs it can make."""
        head = first_task(signature)
        has_times = any(
            given.get(name) for name in ("countdown", "expires") for given in (signature.options, head.options)
        )
        is_early = is_sent_later and (has_times or getattr(task_of(head), "expires", None))
        message = None if is_early else self.record_task(signature, (placeholder,), {}, options)
        if message and head.immutable:
            return message
        if not message or self._first_argument != [placeholder]:  # an override may have packed the arguments up
            message = self._relay(signature, (placeholder,), {}, options)
        return message.with_headers(**{FILLS_HEADER: True})

    def _relay(self, signature: Any, args: Sequence[Any], kwargs: Any, options: Mapping[str, Any]) -> RecordedMessage:
        """The message for a task of ours, which makes the call when it runs."""
        app, keywords = self._app, {"signature": signature, "kwargs": kwargs or {}, "options": dict(options)}
        route = route_of(first_task(signature)) | {name: options[name] for name in ("queue",) if options.get(name)}
        asked = {
            part.options.get("serializer") or getattr(task_of(part), "serializer", None)
            for part in all_tasks(signature)
        }
        route |= {"serializer": "pickle"} if "pickle" in asked else {}  # any other would change its arguments
        own = {"producer": self, "add_to_parent": False, **route, **HIDDEN_ARGUMENTS}
        message = None
        if not app.conf.task_always_eager:
            message = self._taken(partial(app.tasks[RELAY_TASK].apply_async, tuple(args), keywords, **own))
        if not message:  # the project's base class may put every call off until the commit
            made = app.amqp.create_task_message(
                str(uuid4()), RELAY_TASK, args, keywords, ignore_result=True, **HIDDEN_ARGUMENTS
            )
            message = self._taken(partial(app.amqp.send_task_message, self, RELAY_TASK, made, **route))
        assert message
        return message

    def _taken(self, call: Callable[[], object]) -> RecordedMessage | None:
        self._published = published = list[RecordedMessage]()
        call()
        if not published:
            return None
        if sum("task" in message.headers for message in published) > 1:
            raise UsageError(f"The apply_async of {published[0].task} sends several messages, and a branch has one.")
        return replace(published[0], event=vars(published[1])) if len(published) > 1 else published[0]
