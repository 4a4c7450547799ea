"""Talking to the broker: sending messages, revoking them and measuring queues."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from celery import Celery, current_app
from kombu.exceptions import ChannelError

from ..definition.celery_tasks import BRANCH_TASK
from .messages import TaskMessage
from .routing import Destination, destination
from .task_messages import RecordedMessage

T = TypeVar("T")

# Celery's own `revoke` knows no groups, and writes each id to the result backend from every worker's main loop.
REVOKE_COMMAND = "queuety_revoke"
_SOCKET_SECONDS = 5
# By driver type. Other transports may pass what they do not know to a library that refuses it.
_TIMEOUT_OPTIONS = {"redis": ("socket_timeout", "socket_connect_timeout"), "amqp": ("read_timeout", "write_timeout")}


class _NoResult:
    """Stands in for `AsyncResult`, which would set up the result backend."""

    def __init__(self, task_id: str) -> None:
        self.id = task_id


def celery_app() -> Celery:
    """The current app itself, since the proxy would mean another app in another thread."""
    app: Celery = current_app.amqp.app
    return app


class Broker:
    """One thread's own connection to the broker, with timeouts."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._producer: Any = None

    def __enter__(self) -> "Broker":
        return self

    def __exit__(self, *_: object) -> None:
        if self._producer is not None:
            self._producer.connection.release()

    def send_tasks(self, messages: Sequence[TaskMessage]) -> None:
        self._send([partial(self._publish, message, destination(self._app, message.route)) for message in messages])

    def send_recorded(self, messages: Sequence[RecordedMessage]) -> None:
        self._send([message.publish for message in messages])

    def _send(self, publishers: Sequence[Callable[[Any], None]]) -> None:
        """In order, and to Redis in one round trip from kombu 5.7 on. After a reconnection some may go twice."""

        def publish_all(producer: Any) -> None:
            with producer.batch() if len(publishers) > 1 and hasattr(producer, "batch") else contextlib.nullcontext():
                for publish in publishers:
                    publish(producer)

        self._connected(publish_all)

    def revoke(self, group_ids: Sequence[str]) -> None:
        """Have the workers that are online discard these groups' messages. Never send to such a group again."""

        def broadcast(producer: Any) -> None:
            if self._app.conf.worker_enable_remote_control and producer.connection.supports_exchange_type("fanout"):
                mailbox = self._app.control.Mailbox(
                    self._app.conf.control_exchange,
                    type="fanout",
                    connection=producer.connection,
                    serializer=self._app.conf.task_serializer,
                )
                mailbox.abcast(REVOKE_COMMAND, {"group_ids": list(group_ids)})

        self._connected(broadcast)

    def depth(self, route: str) -> int | None:
        """How many messages wait in the route's queue, if that is known, not counting prefetched ones."""
        if (queue := destination(self._app, route).queue) is None:
            return None

        def count(producer: Any) -> int:
            if producer.connection.transport.driver_type == "redis":
                # Declaring creates nothing there, and a passive declare overlooks `global_keyprefix`.
                return int(producer.channel.queue_declare(queue.name).message_count)
            with producer.connection.channel() as channel:
                try:
                    return int(channel.queue_declare(queue.name, passive=True).message_count)
                except ChannelError:  # nothing has been sent to it since the broker lost it
                    return 0

        return self._connected(count)

    def _publish(self, message: TaskMessage, to: Destination, producer: Any) -> None:
        # `send_task` is what tracers wrap. A Celery group would subscribe to each member in the result backend.
        self._app.send_task(
            message.name,
            message.args,
            dict(message.kwargs),
            group_id=message.group_id,
            producer=producer,
            retry=False,
            task_type=self._app.tasks[BRANCH_TASK],  # or Celery would put the task's own queue before the route's
            ignore_result=True,
            add_to_parent=False,
            router=to,  # type: ignore[arg-type]
            result_cls=_NoResult,  # type: ignore[arg-type]
        )

    def _connected(self, work: Callable[[Any], T]) -> T:
        if self._producer is not None:
            # An idle connection may have been dropped; only a new one shows that the broker is down.
            with contextlib.suppress(Exception):
                return work(self._producer)
            broken, self._producer = self._producer, None
            with contextlib.suppress(Exception):
                broken.connection.collect()
        connection: Any = self._app.connection_for_write()
        timeouts = _TIMEOUT_OPTIONS.get(connection.get_transport_cls().driver_type, ())
        defaults = dict.fromkeys(timeouts, _SOCKET_SECONDS) | {"max_retries": 0}
        connection.transport_options = defaults | connection.transport_options
        # Each address of a failover list gets one try.
        connection.ensure_connection(max_retries=max(len(connection.alt) - 1, 0), interval_start=0, interval_step=0)
        self._producer = self._app.amqp.Producer(connection, auto_declare=False)
        return work(self._producer)
