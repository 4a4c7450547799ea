"""The ways to reach the database: the caller's own connection, and the pool that only we use."""

import contextlib
import os
import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from django.apps import apps
from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from queuety_celery.errors import UsageError
from queuety_celery.store import Reader, Transaction, UnlockedWrites

from ..managers import database_alias
from .errors import Conflict, translated_errors
from .pool import Pool, frozen_seconds
from .reader import SqlReader
from .session import READ_COMMITTED, Session, known_packet_bytes
from .transaction import SqlTransaction
from .unlocked_writes import SqlUnlockedWrites

T = TypeVar("T")

SLOT_CONNECTIONS = 6
_CONFLICT_TRIES = 8
# For the rest of the statement that carries a value.
_PACKET_MARGIN = 128 * 1024


def _retrying_conflicts(attempt: Callable[[], T]) -> T:
    for tries in range(1, _CONFLICT_TRIES):
        try:
            return attempt()
        except Conflict:
            time.sleep(random.uniform(0, 0.005 * 2**tries))
    return attempt()


def _run(session: Session, work: Callable[[Transaction], T], *, old_snapshot: bool = False) -> T:
    db = SqlTransaction(session, reads_old_snapshot=old_snapshot)
    result = work(db)
    db.save()
    return result


def limit_idle_time(session: Session) -> None:
    if session.vendor == "postgresql" and not session.is_direct:
        session.write(f"SET LOCAL idle_in_transaction_session_timeout = {frozen_seconds() * 1000}")


def _in_transaction(session: Session, work: Callable[[], T]) -> T:
    session.write(session.dialect.begin)
    limit_idle_time(session)
    result = work()
    session.write("COMMIT")
    session.flush()
    return result


class _Store(ABC):
    @abstractmethod
    def read(self, work: Callable[[Reader], T]) -> T: ...

    def text_limit(self) -> tuple[int, str]:
        connection = connections[database_alias()]
        if connection.vendor != "mysql":
            return 10**9 - _PACKET_MARGIN, f"{connection.display_name}'s limit of 1 GB"
        while not (limit := known_packet_bytes(connection.alias)):
            self.read(lambda reader: None)
        return limit - _PACKET_MARGIN, f"the database's max_allowed_packet, {limit:,} bytes"


@contextmanager
def write_transaction(connection: BaseDatabaseWrapper, on_commit: Callable[[], None] | None = None) -> Iterator[None]:
    with transaction.atomic(using=connection.alias):
        if on_commit and not connection.savepoint_ids:  # inside another transaction there is no commit to hear of
            connection.on_commit(on_commit)
        if connection.vendor == "sqlite":
            # A transaction that reads first can fail at once when it comes to write, whatever the timeout.
            with translated_errors(connection), contextlib.closing(connection.create_cursor()) as cursor:
                cursor.execute("UPDATE queuety_named_lock SET id = id WHERE 0")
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
    """Uses the calling thread's own connection, and so joins its transaction."""

    def read(self, work: Callable[[Reader], T]) -> T:
        connection = connections[database_alias()]

        def attempt() -> T:
            with translated_errors(connection), connection.cursor() as cursor:
                return work(SqlReader(Session(connection, cursor)))

        return attempt() if connection.in_atomic_block else _retrying_conflicts(attempt)

    def write_unlocked(self, work: Callable[[UnlockedWrites], T], *, autocommit: bool = False) -> T:
        return self._transact(lambda session, is_ours: work(SqlUnlockedWrites(session)))

    def write(self, work: Callable[[Transaction], T], after_commit: Callable[[T], None] | None = None) -> T:
        if not apps.ready:
            raise UsageError(
                "A run was dispatched or steered while Django was starting, so every command and worker would do it "
                "again. Move the call out of module level, into a view, a task or a command."
            )
        result = self._transact(
            lambda session, is_ours: _run(session, work, old_snapshot=not is_ours and self._has_snapshot(session))
        )
        if after_commit:
            self._after_commit(lambda: after_commit(result))
        return result

    def _transact(self, work: Callable[[Session, bool], T]) -> T:
        connection = connections[database_alias()]
        is_ours = not self.in_transaction()

        def attempt() -> T:
            with translated_errors(connection), connection.cursor() as cursor:
                session = Session(connection, cursor)
                if session.pipelines and not self.in_transaction():
                    return with_own_commit(session)
                return in_atomic_block(session)

        def with_own_commit(session: Session) -> T:
            """Django would make a round trip for BEGIN, and another for COMMIT."""
            try:
                return _in_transaction(session, lambda: work(session, True))
            except BaseException:
                if not session.roll_back():
                    connection.close()
                raise

        def in_atomic_block(session: Session) -> T:
            with write_transaction(connection):
                # In a user's transaction, which may go on for long, neither the level nor the time is ours to set.
                if is_ours and connection.vendor != "sqlite":
                    session.write(READ_COMMITTED)
                    limit_idle_time(session)
                result = work(session, is_ours)
                session.flush()
            return result

        # A deadlock takes the caller's transaction with it, so only the caller can try again.
        return _retrying_conflicts(attempt) if is_ours else attempt()

    def _has_snapshot(self, session: Session) -> bool:
        """Whether the user's transaction is at REPEATABLE READ or above."""
        if session.vendor == "sqlite":  # nobody else has written since it took the lock
            return False
        if session.vendor == "postgresql":
            level = session.column("SHOW transaction_isolation")[0]
        else:
            is_mariadb = getattr(session.connection, "mysql_is_mariadb", False)
            level = session.column("SELECT @@tx_isolation" if is_mariadb else "SELECT @@transaction_isolation")[0]
        return "committed" not in level.lower()

    def _after_commit(self, callback: Callable[[], None]) -> None:
        connection = connections[database_alias()]
        if not self.in_transaction():
            callback()
        elif connection.in_atomic_block:
            connection.on_commit(AfterCommit(callback))

    def in_transaction(self) -> bool:
        connection = connections[database_alias()]
        return connection.in_atomic_block or (connection.connection is not None and not connection.autocommit)


class InlineStore(SharedStore):
    """For work in the caller's own thread, which nobody else changes, and whose transaction may never commit."""

    def _has_snapshot(self, session: Session) -> bool:
        return False

    def _after_commit(self, callback: Callable[[], None]) -> None:
        callback()


class PrivateStore(_Store):
    """Uses the pool. If it is `bounded`, the slots of a threads or gevent worker share a few connections."""

    def __init__(self, pool: Pool, *, bounded: bool) -> None:
        self._pool = pool
        self._bounded = bounded
        self._gates: dict[int, AbstractContextManager[Any]] = {}

    def _gate(self) -> AbstractContextManager[Any]:
        if not self._bounded:
            return contextlib.nullcontext()
        if (pid := os.getpid()) not in self._gates:
            # SQLite's writers would only take turns by sleeping.
            size = 1 if connections[database_alias()].vendor == "sqlite" else SLOT_CONNECTIONS
            self._gates.setdefault(pid, threading.Semaphore(size))
        return self._gates[pid]

    def _use(self, work: Callable[[Session], T]) -> T:
        def attempt() -> T:
            with self._gate():
                return self._pool.use(work)

        return _retrying_conflicts(attempt)

    def read(self, work: Callable[[Reader], T]) -> T:
        return self._use(lambda session: work(SqlReader(session)))

    def write_unlocked(self, work: Callable[[UnlockedWrites], T], *, autocommit: bool = False) -> T:
        def without_begin(session: Session) -> T:
            if autocommit and session.vendor == "mysql":
                return work(SqlUnlockedWrites(session))
            if not session.pipelines:
                return _in_transaction(session, lambda: work(SqlUnlockedWrites(session)))
            session.preamble = READ_COMMITTED
            result = work(SqlUnlockedWrites(session))
            session.flush()
            session.preamble = None
            return result

        return self._use(without_begin)

    def write(self, work: Callable[[Transaction], T], after_commit: Callable[[T], None] | None = None) -> T:
        result = self._use(lambda session: _in_transaction(session, lambda: _run(session, work)))
        if after_commit:
            after_commit(result)
        return result

    def in_transaction(self) -> bool:
        return False
