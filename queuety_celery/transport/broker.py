"""Talking to the broker. Nothing here is trusted to arrive, and nothing here may hold up its caller for long."""

import contextlib
import contextvars
import logging
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from celery import Celery, current_app
from kombu.exceptions import ChannelError

from .. import threads
from ..definition.options import celery_options
from ..records import Message

logger = logging.getLogger("queuety")
T = TypeVar("T")

BRANCH_TASK = "queuety.branch"
PROBE_TASK = "queuety.probe"
# Celery's own `revoke` also writes each id to the result backend, from every worker's main loop.
REVOKE_COMMAND = "queuety_revoke"
_SOCKET_SECONDS = 5
_CALLER_SECONDS = 0.25
_MAX_BACKLOG = 1000


class Group(NamedTuple):
    """Branch tasks for one visit. They are not tied to items: each lends a slot to whatever is due."""

    run_id: int
    group_id: str
    messages: Sequence[Message]


def celery_app() -> Celery:
    app: Celery = current_app._get_current_object()  # type: ignore[attr-defined]
    return app


def queue_name(app: Celery, route: str) -> str | None:
    """None if the project routes branch tasks by exchange and routing key, which may reach any queues."""
    options = celery_options(route)
    queue = options.get("queue") or app.amqp.router.route(options, BRANCH_TASK).get("queue")
    return queue and str(getattr(queue, "name", queue))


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

    def send(self, group: Group) -> None:
        # Celery's group.apply_async() would subscribe to each member in the result backend.
        for position, message in enumerate(group.messages):
            self._send_task(
                BRANCH_TASK,
                (group.run_id, message.route),
                message.route,
                task_id=message.id,
                group_id=group.group_id,
                group_index=position,
            )

    def probe(self, route: str, cutoff: float) -> None:
        self._send_task(PROBE_TASK, (route, cutoff), route)

    def revoke(self, task_ids: Sequence[str]) -> None:
        def broadcast(producer: Any) -> None:
            if self._app.conf.worker_enable_remote_control and producer.connection.supports_exchange_type("fanout"):
                mailbox = self._app.control.Mailbox(
                    self._app.conf.control_exchange,
                    type="fanout",
                    connection=producer.connection,
                    serializer=self._app.conf.task_serializer,
                )
                mailbox.abcast(REVOKE_COMMAND, {"task_ids": list(task_ids)})

        self._connected(broadcast)

    def depth(self, route: str) -> int | None:
        """How many messages wait in the route's queue, if that is known, not counting prefetched ones."""
        if not (queue := queue_name(self._app, route)):
            return None

        def count(producer: Any) -> int:
            # On Redis declaring creates nothing, and a passive declare overlooks `global_keyprefix`.
            passive = producer.connection.transport.driver_type != "redis"
            with producer.connection.channel() as channel:
                try:
                    return int(channel.queue_declare(queue, passive=passive).message_count)
                except ChannelError:  # nothing has been sent to it since the broker lost it
                    return 0

        return self._connected(count)

    def _send_task(self, name: str, args: tuple[Any, ...], route: str, **ids: Any) -> None:
        self._connected(
            lambda producer: self._app.send_task(
                name,
                args,
                # A probe must go where the branch tasks go, whatever the project's routes say of its name.
                route_name=BRANCH_TASK,
                producer=producer,
                retry=False,
                ignore_result=True,
                add_to_parent=False,
                expires=None,
                **ids,
                **{"priority": self._app.conf.task_default_priority} | celery_options(route),
            )
        )

    def _connected(self, work: Callable[[Any], T]) -> T:
        if self._producer is not None:
            # An idle connection may have been dropped; only a new one shows that the broker is down.
            with contextlib.suppress(Exception):
                return work(self._producer)
            broken, self._producer = self._producer, None
            with contextlib.suppress(Exception):
                broken.connection.collect()
        timeouts = dict.fromkeys(
            ("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout"), _SOCKET_SECONDS
        )
        connection = self._app.connection_for_write(
            transport_options=timeouts | {"max_retries": 0} | dict(self._app.conf.broker_transport_options)
        )
        # Each address of a failover list gets one try.
        connection.ensure_connection(max_retries=max(len(connection.alt) - 1, 0), interval_start=0, interval_step=0)
        self._producer = self._app.amqp.Producer(connection, auto_declare=False)
        return work(self._producer)


class _Parcel(NamedTuple):
    app: Celery
    context: contextvars.Context  # so that tracing sees the caller
    groups: Sequence[Group]
    revoked: Sequence[str]
    sent: threads.Bell


class Publisher:
    """Publishes from a thread of its own, so that a dead broker cannot hang a web request or a slot."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        # A forked child must neither use nor close its parent's sockets, so it keeps them alive.
        self._inherited = vars(self).copy()
        self._parcels: deque[_Parcel] = deque(maxlen=_MAX_BACKLOG)
        self._brokers: dict[Celery, Broker] = {}
        self._healthy = True
        self._complained = False
        self._loop = threads.Loop("publisher", self._send_all)

    def publish(self, groups: Sequence[Group], revoked: Sequence[str]) -> None:
        parcel = _Parcel(celery_app(), contextvars.copy_context(), groups, revoked, threads.Bell())
        worth_waiting = self._healthy
        self._parcels.append(parcel)
        self._loop.wake()
        # Waiting lets a short-lived script get its message out before it exits.
        if worth_waiting and not parcel.sent.wait(_CALLER_SECONDS):
            self._healthy = False

    def _send_all(self) -> None:
        while self._parcels:
            parcel = self._parcels.popleft()
            try:
                parcel.context.run(self._send, parcel)
            except Exception as error:
                if not self._complained:
                    logger.warning("Could not publish to the broker (%r). Workers will find the work later.", error)
                self._healthy, self._complained = False, True
            else:
                self._healthy, self._complained = True, False
            parcel.sent.ring()

    def _send(self, parcel: _Parcel) -> None:
        broker = self._brokers.get(parcel.app) or self._brokers.setdefault(parcel.app, Broker(parcel.app))
        for group in parcel.groups:
            broker.send(group)
        if parcel.revoked:
            broker.revoke(parcel.revoked)


publisher = Publisher()
