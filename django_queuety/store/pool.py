"""The connections that only we use. Handlers cannot harm them, and Celery does not close them after each task."""

import contextlib
import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TypeVar

from django import db
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from queuety_celery import threads
from queuety_celery.backend import get_backend
from queuety_celery.errors import DatabaseUnavailable, StatementFailed

from ..databases import Database, database_of, open_session
from ..managers import database_alias
from .errors import ReadOnly, summary, translation

T = TypeVar("T")

# What a pooling backend overrides in order to lend its connections.
_LENDING = ("get_new_connection", "pool", "close", "_close", "_set_autocommit")


def frozen_seconds() -> int:
    """When the database should end a silent transaction of ours, so that a frozen worker frees what it has locked."""
    return max(math.ceil(get_backend().settings.lease_seconds), 2)


def _is_pool(cls: type) -> bool:
    """The name tells it from a backend that opens and closes something else with each connection, such as a tunnel."""
    name, defined = f"{cls.__module__}.{cls.__name__}".lower(), vars(cls).keys()
    return "pool" in name and "get_new_connection" in defined and not defined.isdisjoint({"close", "_close"})


def pooling_classes(backend: type) -> list[type]:
    """Those of a backend's classes that belong to a pooling package. Django's own pool is only an option."""
    packages = {cls.__module__.partition(".")[0] for cls in backend.__mro__ if _is_pool(cls)}
    return [cls for cls in backend.__mro__ if cls.__module__.partition(".")[0] in packages]


def _without_pool(backend: type[BaseDatabaseWrapper]) -> type[BaseDatabaseWrapper]:
    """The backend with all that its other classes add, such as credentials, tenants or PostGIS."""
    if not (pooling := pooling_classes(backend)):
        return backend
    first, order = pooling[0], backend.__mro__
    below = [cls for cls in order[order.index(first) :] if cls not in pooling]
    plain = {name: vars(cls)[name] for cls in reversed(below) for name in _LENDING if name in vars(cls)}
    # It comes just before the pool's classes, so that is where a subclass's super() arrives.
    bypass = type(backend.__name__, (first,), plain)
    return bypass if backend is first else type(backend.__name__, (backend, bypass), {})


def _close(connection: BaseDatabaseWrapper) -> None:
    # So that even a pool which was not recognised gets none of our settings.
    database_of(connection).hang_up(connection.connection)
    with contextlib.suppress(Exception):
        connection.close()


class Pool:
    """Owns this process's idle sessions. Behind PgBouncer they keep no state."""

    def __init__(self) -> None:
        # A gevent socket belongs to the thread that made it, so under gevent each thread has its own.
        self._by_thread: defaultdict[int, deque[tuple[Database, float]]] = defaultdict(deque)
        self._inherited: list[object] = []
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._disown)

    def _disown(self) -> None:
        # Closing them, as collecting them would, ends the parent's sessions too.
        self._inherited.append(self._by_thread)
        self._by_thread = defaultdict(deque)

    @property
    def _idle(self) -> deque[tuple[Database, float]]:
        return self._by_thread[threads.native_id() if threads.is_green() else 0]

    def use(self, work: Callable[[Database], T]) -> T:
        session = self._take()
        try:
            with session.connection.wrap_database_errors:
                result = work(session)
        except db.Error as error:
            translated = translation(error, session.connection) or StatementFailed(summary(error))
            if not self._take_back(session, is_useless=isinstance(translated, ReadOnly)):
                translated = DatabaseUnavailable(summary(error))
            raise translated from error
        except BaseException:
            self._take_back(session)
            raise
        self._idle.append((session, time.monotonic()))
        return result

    def _take(self) -> Database:
        try:
            session, idle_since = self._idle.pop()
        except IndexError:
            return self._connect()
        if time.monotonic() < idle_since + frozen_seconds() / 2:
            return session
        _close(session.connection)  # MariaDB or MySQL is about to, or already has
        return self._take()

    def _take_back(self, session: Database, *, is_useless: bool = False) -> bool:
        if not is_useless and session.roll_back():
            self._idle.append((session, time.monotonic()))
            return True
        _close(session.connection)
        self.close_idle(0)  # whatever broke this one has probably broken the others
        return False

    def _connect(self) -> Database:
        own = connections[database_alias()]
        # Not own.copy(), whose deep copy fails on an SSLContext.
        options = dict(own.settings_dict["OPTIONS"])
        for option in ("pool", "MAX_CONNS", "REUSE_CONNS", "server_side_binding", "isolation_level"):
            options.pop(option, None)
        options = database_of(own).private_options(options)
        backend = _without_pool(type(own))
        connection = backend(own.settings_dict | {"AUTOCOMMIT": True, "OPTIONS": options}, own.alias)
        connection.inc_thread_sharing()
        try:
            with connection.wrap_database_errors:
                connection.ensure_connection()
                # Not Django's wrapper, which under DEBUG would keep thousands of large statements in memory.
                session = open_session(connection, connection.create_cursor())
                session.make_private(frozen_seconds())
        except db.Error as error:
            _close(connection)
            raise DatabaseUnavailable(summary(error)) from error
        return session

    def close_idle(self, seconds: float) -> None:
        for idle in list(self._by_thread.values()):
            with contextlib.suppress(IndexError):
                while idle[0][1] <= time.monotonic() - seconds:
                    _close(idle.popleft()[0].connection)
