"""The ways to reach the database: the caller's own connection, and the pool that only we use."""

import contextlib
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

from django.apps import apps
from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from queuety_celery.backend import get_backend
from queuety_celery.errors import UsageError
from queuety_celery.store import Reader, Store, Transaction, UnlockedWrites

from ..databases import Database, database_of, open_session
from ..managers import database_alias
from .errors import Conflict, translated_errors
from .pool import Pool, frozen_seconds

T = TypeVar("T")

_CONFLICT_TRIES = 8


def _retrying_conflicts(attempt: Callable[[], T]) -> T:
    for tries in range(1, _CONFLICT_TRIES):
        try:
            return attempt()
        except Conflict:
            time.sleep(random.uniform(0, 0.005 * 2**tries))
    return attempt()


def _run(session: Database, work: Callable[[Transaction], T], *, old_snapshot: bool = False) -> T:
    db = Transaction(session, get_backend().settings.lease_seconds, reads_old_snapshot=old_snapshot)
    result = work(db)
    db.save()
    return result


def _run_unlocked(session: Database, work: Callable[[UnlockedWrites], T]) -> T:
    return work(UnlockedWrites(session, get_backend().settings.lease_seconds))


@contextmanager
def write_transaction(connection: BaseDatabaseWrapper, on_commit: Callable[[], None] | None = None) -> Iterator[None]:
    with transaction.atomic(using=connection.alias):
        if on_commit and not connection.savepoint_ids:  # inside another transaction there is no commit to hear of
            connection.on_commit(on_commit)
        with translated_errors(connection):
            database_of(connection).prepare_to_write(connection)
        yield


@contextmanager
def handlers_session(schema: str | None) -> Iterator[Database]:
    connection = connections[database_alias()]
    connection.validate_no_broken_transaction()
    # Not Django's wrapper, which under DEBUG would fill the project's query log.
    with connection.wrap_database_errors, contextlib.closing(connection.create_cursor()) as cursor:
        session = open_session(connection, cursor, schema)
        if not connection.savepoint_ids:  # else the transaction is a test's
            session.limit_idle_time(frozen_seconds())
        yield session
        session.flush()


class AfterCommit:
    """Our on_commit callback. `drain()` finds these in a test's transaction, which never commits."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self.spent = False

    def __call__(self) -> None:
        if not self.spent:
            self.spent = True
            self._callback()


class SharedStore(Store):
    """Uses the calling thread's own connection, and so joins its transaction."""

    def __init__(self, *, is_inline: bool) -> None:
        # For work in the caller's own thread, which nobody else changes, and whose transaction may never commit.
        self._is_inline = is_inline

    def read(self, work: Callable[[Reader], T]) -> T:
        connection = connections[database_alias()]

        def attempt() -> T:
            with translated_errors(connection), connection.cursor() as cursor:
                return work(Reader(open_session(connection, cursor)))

        return attempt() if connection.in_atomic_block else _retrying_conflicts(attempt)

    def write_unlocked(self, work: Callable[[UnlockedWrites], T], *, autocommit: bool = False) -> T:
        return self._transact(lambda session, is_ours: _run_unlocked(session, work))

    def write(self, work: Callable[[Transaction], T], after_commit: Callable[[T], None] | None = None) -> T:
        if not apps.ready:
            raise UsageError(
                "A run was dispatched or steered while Django was starting, so every command and worker would do it "
                "again. Move the call out of module level, into a view, a task or a command."
            )

        def run(session: Database, is_ours: bool) -> T:
            return _run(session, work, old_snapshot=not (is_ours or self._is_inline) and session.has_snapshot())

        result, connection = self._transact(run), connections[database_alias()]
        if after_commit and (self._is_inline or not self.in_transaction()):
            after_commit(result)
        elif after_commit and connection.in_atomic_block:
            connection.on_commit(AfterCommit(partial(after_commit, result)))
        return result

    def _transact(self, work: Callable[[Database, bool], T]) -> T:
        connection = connections[database_alias()]

        def attempt() -> T:
            with translated_errors(connection), connection.cursor() as cursor:
                session = open_session(connection, cursor)
                if self.in_transaction():  # it may go on for long, and neither its level nor its time is ours to set
                    with write_transaction(connection):
                        result = work(session, False)
                        session.flush()
                    return result
                try:
                    return session.in_transaction(lambda: work(session, True), frozen_seconds())
                except BaseException:
                    if not session.roll_back():
                        connection.close()
                    raise

        # A deadlock takes the caller's transaction with it, so only the caller can try again.
        return attempt() if self.in_transaction() else _retrying_conflicts(attempt)

    def in_transaction(self) -> bool:
        connection = connections[database_alias()]
        return connection.in_atomic_block or (connection.connection is not None and not connection.autocommit)


class PrivateStore(Store):
    """Uses the pool. If it is `bounded`, the slots of a threads or gevent worker share a few connections."""

    def __init__(self, pool: Pool, *, bounded: bool) -> None:
        self._pool = pool
        self._bounded = bounded
        self._gates: dict[int, AbstractContextManager[Any]] = {}

    def _use(self, work: Callable[[Database], T]) -> T:
        if (pid := os.getpid()) not in self._gates:
            most = database_of(connections[database_alias()]).concurrent_writers
            self._gates.setdefault(pid, threading.Semaphore(most) if self._bounded else contextlib.nullcontext())

        def attempt() -> T:
            with self._gates[pid]:
                return self._pool.use(work)

        return _retrying_conflicts(attempt)

    def read(self, work: Callable[[Reader], T]) -> T:
        def read(session: Database) -> T:
            return work(Reader(session))

        if database_of(connections[database_alias()]).concurrent_writers == 1:
            # An atomic handler reads while it has the one write lock, which the slot inside the gate may be awaiting.
            return _retrying_conflicts(lambda: self._pool.use(read))
        return self._use(read)

    def write_unlocked(self, work: Callable[[UnlockedWrites], T], *, autocommit: bool = False) -> T:
        def transact(session: Database) -> T:
            run = partial(_run_unlocked, session, work)
            return session.in_short_transaction(run, frozen_seconds(), autocommit=autocommit)

        return self._use(transact)

    def write(self, work: Callable[[Transaction], T], after_commit: Callable[[T], None] | None = None) -> T:
        result = self._use(lambda session: session.in_transaction(lambda: _run(session, work), frozen_seconds()))
        if after_commit:
            after_commit(result)
        return result

    def in_transaction(self) -> bool:
        return False
