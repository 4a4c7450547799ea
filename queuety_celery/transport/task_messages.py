"""The messages of the Celery tasks that are branches, as they were recorded. Their bodies are never decoded here."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Self
from uuid import uuid4

from celery import Celery
from celery.utils.time import maybe_make_aware
from kombu import Exchange, Queue, binding, serialization
from kombu.utils import json

from ..definition.celery_tasks import BRANCH_TASK, FAIL_TASK, HIDDEN_ARGUMENTS
from ..definition.options import Options

# A wake-up that carries a task's message has it under this key, beside the callbacks and the chain.
CARRIED = "queuety_message"
FILLS_HEADER = "queuety_fills"  # the worker puts in the first argument, in place of the one that the message has
FAILS_HEADER = "queuety_fails"  # on a notice, the name of the task whose message it was
_DELAYING_EXCHANGE = "celery_delayed_27"  # with quorum queues, the broker itself keeps a message until its time


def declaration_of(entity: Any) -> dict[str, Any]:
    """A queue, an exchange or a binding as plain data, without what is unset."""
    found = {name: value for name, value in entity.as_dict().items() if value is not None}
    if found.get("exchange") is not None:
        found["exchange"] = declaration_of(found["exchange"])
    if bindings := found.pop("bindings", None):
        found["bindings"] = list(map(declaration_of, bindings))
    return found


def _declared(declaration: dict[str, Any], kind: Any = None) -> Any:
    parts = dict(declaration)
    if "exchange" in parts:
        parts["exchange"] = Exchange(**parts["exchange"])
    if "bindings" in parts:
        parts["bindings"] = [_declared(inner, binding) for inner in parts["bindings"]]
    return (kind or (Exchange if "type" in parts else Queue))(**parts)


@dataclass(frozen=True, kw_only=True, repr=False)
class RecordedMessage:
    """What Celery would have given its producer, once the project's hooks and serializer had had their turn."""

    headers: dict[str, Any]
    body: str | bytes
    options: dict[str, Any]  # the other arguments of `Producer.publish`
    declare: list[dict[str, Any]]  # its own queue comes first
    queue: str | None  # None for a route by exchange and routing key
    step_route: str = Options().route  # as it was then; the message follows a later change of it
    event: dict[str, Any] | None = None  # the fields of the "task-sent" event that goes with it

    def dumps(self) -> str:
        return str(json.dumps(vars(self)))

    @classmethod
    def loads(cls, text: str) -> Self:
        return cls(**json.loads(text))

    @property
    def task(self) -> str:
        return str(self.headers["task"])

    @property
    def route(self) -> str:
        return Options(queue=self.queue, priority=self.options.get("priority")).route

    @property
    def encoding(self) -> tuple[str, str]:
        return self.options["content_type"], self.options["content_encoding"]

    def seconds_until_due(self, now: float) -> float:
        eta = self.headers.get("eta")
        if not eta or self.options["exchange"] == _DELAYING_EXCHANGE:
            return 0
        return max(maybe_make_aware(datetime.fromisoformat(eta)).timestamp() - now, 0)

    def with_headers(self, **headers: Any) -> Self:
        return replace(self, headers=self.headers | headers)

    def to_queue(self, app: Celery, name: str) -> Self:
        """By the nameless exchange, which reaches a queue whatever its bindings are."""
        if name == self.queue:
            return self
        # Looking a new name up would add it to the queues that a worker consumes.
        queues: Any = app.amqp.queues
        queue = queues[name] if name in queues else queues.new_missing(name)
        declare = [declaration_of(queue), *self.declare[1 if self.queue else 0 :]]
        return replace(self, queue=name, declare=declare, options=self.options | {"exchange": "", "routing_key": name})

    def as_notice(self) -> Self:
        """The same for a task of ours that only fails, so that Celery does all that it would for a failure of this."""
        timeless = dict.fromkeys(("eta", "expires", "shadow")) | {"timelimit": [None, None], FILLS_HEADER: False}
        notice = self.with_headers(task=FAIL_TASK, **timeless, **HIDDEN_ARGUMENTS, **{FAILS_HEADER: self.task})
        return replace(notice, event=None)

    def in_wake_up(self, app: Celery, run_id: int) -> Self:
        """A worker of 0.2.0 takes this for a wake-up of a run that it cannot read, and does not run the task."""
        task_id = str(uuid4())
        body: Any = (run_id, self.route), {}, {CARRIED: self.dumps()}
        content_type, content_encoding, data = serialization.dumps(body, app.conf.task_serializer)
        headers = {"lang": "py", "task": BRANCH_TASK, "id": task_id, "timelimit": self.headers["timelimit"]}
        options = self.options | {"content_type": content_type, "content_encoding": content_encoding}
        return replace(self, headers=headers | HIDDEN_ARGUMENTS, body=data, options=options)

    def publish(self, producer: Any) -> None:
        declare = list(map(_declared, self.declare))
        producer.publish(self.body, headers=dict(self.headers), declare=declare, retry=False, **self.options)
        if self.event:
            type(self)(**self.event).publish(producer)

    def as_request(self) -> dict[str, Any]:
        """What a worker would make of it, but for what is in its body."""
        options = self.options
        delivery = {name: options.get(name) for name in ("exchange", "routing_key", "priority")}
        properties = {name: options.get(name) for name in ("reply_to", "correlation_id")}
        return (
            self.headers | properties | {"properties": properties, "delivery_info": delivery | {"redelivered": False}}
        )
