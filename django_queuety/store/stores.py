"""The two ways to reach the database: the caller's own connection, and a small pool that only we use."""

import contextlib
import math
import os
import random
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from django.apps import apps
from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from queuety_celery.backend import get_backend
from queuety_celery.errors import UsageError
from queuety_celery.store import Reader, Transaction

from ..managers import database_alias
from .reader import SqlReader
from .session import Conflict, Session, translated_errors
from .transaction import SqlTransaction

T = TypeVar("T")

SLOT_CONNECTIONS = 4
_CONFLICT_TRIES = 8
# The drivers would wait for minutes, during which a keeper could not renew its leases on a server that is back.
_CONNECT_SECONDS = 5
# For the rest of the statement that carries a value.
_PACKET_MARGIN = 128 * 1024
_packet_bytes: dict[str, int] = {}


def _session(connection: BaseDatabaseWrapper, cursor: Any) -> Session:
    if connection.vendor == "mysql" and connection.alias not in _packet_bytes:
        cursor.execute("SELECT @@max_allowed_packet")
        _packet_bytes[connection.alias] = cursor.fetchone()[0]
    return Session(connection, cursor, _packet_bytes.get(connection.alias) if connection.vendor == "mysql" else None)


def _retrying_conflicts(attempt: Callable[[], T]) -> T:
    for tries in range(1, _CONFLICT_TRIES):
        with contextlib.suppress(Conflict):
            return attempt()
        time.sleep(random.uniform(0, 0.005 * 2**tries))
    return attempt()


def _run(session: Session, work: Callable[[Transaction], T]) -> T:
    tx = SqlTransaction(session)
    result = work(tx)
    tx.save()
    return result


class _Store(ABC):
    @abstractmethod
    def read(self, work: Callable[[Reader], T]) -> T: ...

    def text_limit(self) -> tuple[int, str]:
        connection = connections[database_alias()]
        if connection.vendor != "mysql":
            return 10**9 - _PACKET_MARGIN, f"{connection.display_name}'s limit of 1 GB"
        if connection.alias not in _packet_bytes:
            self.read(lambda reader: None)
        limit = _packet_bytes[connection.alias]
        return limit - _PACKET_MARGIN, f"the database's max_allowed_packet, {limit:,} bytes"


@contextmanager
def write_transaction(connection: BaseDatabaseWrapper) -> Iterator[None]:
    with transaction.atomic(using=connection.alias):
        if connection.vendor == "sqlite":
            # A transaction that reads first can fail at once when it comes to write, whatever the timeout.
            with connection.cursor() as cursor:
                cursor.execute("UPDATE queuety_budget SET id = id WHERE 0")
        yield


class AfterCommit:
    """Our on_commit callback. `drain()` finds these in a test's transaction, which never commits."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self.spent = False

    def __call__(self) -> None:
        if not self.spent:
            self.spent = True
            self._callback()


class SharedStore(_Store):
    def __init__(self, *, commits_at_once: bool = False) -> None:
        # In a user's transaction, which may go on for long, the time is not ours to limit.
        self._commits_at_once = commits_at_once

    def read(self, work: Callable[[Reader], T]) -> T:
        connection = connections[database_alias()]

        def attempt() -> T:
            with translated_errors(connection), connection.cursor() as cursor:
                return work(SqlReader(_session(connection, cursor)))

        return attempt() if connection.in_atomic_block else _retrying_conflicts(attempt)

    def write(self, work: Callable[[Transaction], T], after_commit: Callable[[T], None] | None = None) -> T:
        if not apps.ready:
            raise UsageError(
                "A run was dispatched or steered while Django was starting, so every command and worker would do it "
                "again. Move the call out of module level, into a view, a task or a command."
            )
        connection = connections[database_alias()]
        is_outermost = not self.in_transaction()

        def attempt() -> T:
            with translated_errors(connection), write_transaction(connection), connection.cursor() as cursor:
                session = _session(connection, cursor)
                if is_outermost or self._commits_at_once:
                    _limit_idle_time(session)
                result = _run(session, work)
                session.flush()
            return result

        # A deadlock takes the caller's transaction with it, so only the caller can try again.
        if is_outermost:
            result = _retrying_conflicts(attempt)
            if after_commit:
                after_commit(result)
            return result
        result = attempt()
        if after_commit and connection.in_atomic_block:
            connection.on_commit(AfterCommit(lambda: after_commit(result)))
        return result

    def in_transaction(self) -> bool:
        connection = connections[database_alias()]
        return connection.in_atomic_block or (connection.connection is not None and not connection.autocommit)


class Pool:
    """Connections that Django's registry does not know of. They keep no session state that matters, for PgBouncer."""

    def __init__(self) -> None:
        self._idle: deque[tuple[Session, float]] = deque()
        self._inherited: list[object] = []
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._disown)

    def _disown(self) -> None:
        # Closing them, as collecting them would, ends the parent's sessions too.
        self._inherited.append(self._idle)
        self._idle = deque()

    @contextmanager
    def borrow(self) -> Iterator[Session]:
        try:
            session, _ = self._idle.pop()
        except IndexError:
            session = self._connect()
        try:
            with translated_errors(session.connection):
                yield session
        except BaseException:
            if session.roll_back():
                self._idle.append((session, time.monotonic()))
            else:
                self._close(session)
                self.close_idle(0)  # whatever broke this one has probably broken the others
            raise
        self._idle.append((session, time.monotonic()))

    def _connect(self) -> Session:
        connection = connections[database_alias()].copy()
        connection.settings_dict["AUTOCOMMIT"] = True
        for option in ("pool", "server_side_binding", "isolation_level"):
            connection.settings_dict["OPTIONS"].pop(option, None)
        if connection.vendor == "mysql":
            connection.settings_dict["OPTIONS"] |= {"isolation_level": "read committed", "charset": "utf8mb4"}
        if connection.vendor != "sqlite":
            connection.settings_dict["OPTIONS"].setdefault("connect_timeout", _CONNECT_SECONDS)
        connection.inc_thread_sharing()
        with translated_errors(connection):
            connection.ensure_connection()
            # Not Django's wrapper, which under DEBUG would keep thousands of large statements in memory.
            session = _session(connection, connection.create_cursor())
            if getattr(connection, "mysql_is_mariadb", False):
                session.write(f"SET SESSION idle_transaction_timeout = {_frozen_seconds()}")
        return session

    def close_idle(self, seconds: float) -> None:
        with contextlib.suppress(IndexError):
            while self._idle[0][1] <= time.monotonic() - seconds:
                self._close(self._idle.popleft()[0])

    @staticmethod
    def _close(session: Session) -> None:
        with contextlib.suppress(Exception):
            session.connection.close()


def _frozen_seconds() -> int:
    """When the database should end a silent transaction of ours, so that a frozen worker frees its run's lock."""
    return max(math.ceil(get_backend().settings.lease_seconds), 2)


def _limit_idle_time(session: Session) -> None:
    if session.vendor == "postgresql":
        session.write(f"SET LOCAL idle_in_transaction_session_timeout = {_frozen_seconds() * 1000}")


class PrivateStore(_Store):
    def __init__(self, pool: Pool, *, bounded: bool) -> None:
        self._pool = pool
        self._bounded = bounded
        self._gates: dict[int, AbstractContextManager[Any]] = {}

    def _gate(self) -> AbstractContextManager[Any]:
        """Makes the slots of a threads or gevent pool share a few connections."""
        if not self._bounded:
            return contextlib.nullcontext()
        if (pid := os.getpid()) not in self._gates:
            # SQLite's writers would only take turns by sleeping.
            size = 1 if connections[database_alias()].vendor == "sqlite" else SLOT_CONNECTIONS
            self._gates.setdefault(pid, threading.Semaphore(size))
        return self._gates[pid]

    def read(self, work: Callable[[Reader], T]) -> T:
        def attempt() -> T:
            with self._gate(), self._pool.borrow() as session:
                return work(SqlReader(session))

        return _retrying_conflicts(attempt)

    def write(self, work: Callable[[Transaction], T], after_commit: Callable[[T], None] | None = None) -> T:
        def attempt() -> T:
            with self._gate(), self._pool.borrow() as session:
                session.write(session.dialect.begin)
                _limit_idle_time(session)
                result = _run(session, work)
                session.count("COMMIT")
                return result

        result = _retrying_conflicts(attempt)
        if after_commit:
            after_commit(result)
        return result

    def in_transaction(self) -> bool:
        return False
