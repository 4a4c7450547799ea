"""Keeping what one attempt does to Django's database connections away from the next."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

from django import db
from django.conf import settings
from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from .databases import database_of
from .managers import database_alias
from .session_watch import SessionWatch

logger = logging.getLogger("queuety")
T = TypeVar("T")

# Celery would have replaced a connection between tasks this far apart, and a server may have closed it.
_PING_AFTER_SECONDS = 1


class WorkerConnections:
    """Looks after one slot's connections: replaces any that an attempt has broken, and resets any it has changed."""

    savepoint = None

    def __enter__(self) -> Self:
        # A transaction that is already open belongs to the project's own hooks around the task.
        self._sessions = [SessionWatch(own) for own in connections.all() if not own.in_atomic_block]
        self._checked_at = time.monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._checked_at = time.monotonic()
            self.after_attempt(False)  # for what an interruption has kept from its own check
        finally:
            for session in self._sessions:
                session.stop()

    def after_attempt(self, was_stopped: bool) -> None:
        now = time.monotonic()
        has_idled, self._checked_at = now > self._checked_at + _PING_AFTER_SECONDS, now
        for session in self._sessions:
            connection = session.connection
            session.restore_tenant()
            if connection.connection is None:
                continue
            if was_stopped or not _is_sound(connection, has_idled) or not session.restore():
                session.is_changed = True
                _discard(connection)


def _is_sound(connection: BaseDatabaseWrapper, has_idled: bool) -> bool:
    if connection.in_atomic_block or connection.autocommit != connection.settings_dict["AUTOCOMMIT"]:
        logger.warning("A handler left a transaction open on the database %r. It was rolled back.", connection.alias)
        return False
    try:
        if not database_of(connection).is_open_and_idle(connection.connection):
            return False
    except Exception:
        return False
    if connection.errors_occurred or has_idled:
        connection.errors_occurred = False
        return connection.is_usable()
    return True


class CallersConnections(contextlib.nullcontext["CallersConnections"]):
    """In eager mode and `drain()` the connections are the caller's. Only its transaction needs protecting."""

    def __init__(self) -> None:
        super().__init__(self)

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[None]:
        """Roll back to here after a database error. Other errors keep the handler's writes, as on a worker."""
        if not connections[alias := database_alias()].in_atomic_block:
            yield
            return
        raised = None
        with transaction.atomic(using=alias):
            try:
                yield
            except db.Error:
                raise
            except BaseException as error:
                raised = error
        if raised is not None:
            raise raised

    def after_attempt(self, was_stopped: bool) -> None:
        pass


def as_current_tenant(function: Callable[[], T]) -> Callable[[], T]:
    """django-tenants keeps the schema on the connection, and an async handler's queries use another thread's."""
    public = getattr(settings, "PUBLIC_SCHEMA_NAME", "public")
    own: Any = connections.all(initialized_only=True)
    chosen = {
        connection.alias: (connection.tenant, connection.include_public_schema)
        for connection in own
        if hasattr(connection, "set_tenant") and connection.schema_name != public
    }

    def call() -> T:
        with contextlib.ExitStack() as stack:
            for alias, tenant in chosen.items():
                connection: Any = connections[alias]
                stack.callback(connection.set_tenant, connection.tenant, connection.include_public_schema)
                connection.set_tenant(*tenant)
            return function()

    return call if chosen else function


def _discard(connection: BaseDatabaseWrapper) -> None:
    # Inside an atomic block, or after a close within one, Django would refuse to reconnect.
    connection.in_atomic_block = connection.needs_rollback = connection.closed_in_transaction = False
    with contextlib.suppress(db.Error):
        connection.close()


def close_thread() -> None:
    for connection in connections.all(initialized_only=True):
        if connection.connection is not None:
            _discard(connection)
