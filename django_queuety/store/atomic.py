"""The last statements of an `atomic=True` handler's transaction. `queuety_celery.store.AtomicWriter` describes them."""

import contextlib
from collections.abc import Iterator, Sequence

from django.db import IntegrityError, connections

from queuety_celery.records import Range, StepId, Succeeded, Timing

from ..managers import database_alias
from . import branch_rows
from .session import Session
from .stores import limit_idle_time
from .unlocked_writes import store_while_leased


class SqlAtomicWriter:
    """Writes on the handler's own connection, whose search path the handler may have changed."""

    def __init__(self, schema: str | None) -> None:
        self._schema = schema
        self._connection = connections[database_alias()]
        self._open: Session | None = None
        self._driver: object = None

    @contextlib.contextmanager
    def _session(self) -> Iterator[Session]:
        connection = self._connection
        connection.validate_no_broken_transaction()
        with connection.wrap_database_errors:
            if self._driver is not connection.connection or self._open is None:
                # Not Django's wrapper, which under DEBUG would fill the project's query log.
                self._open = Session(connection, connection.create_cursor(), self._schema)
            self._driver = None  # until it is known that no statement is left waiting
            yield self._open
            self._open.flush()
            self._driver = connection.connection

    def store_successes(self, leased: Range, family: int, successes: Sequence[Succeeded], timing: Timing) -> bool:
        attempts = branch_rows.attempts_of([leased], successes)
        with self._session() as session:
            if not self._connection.savepoint_ids:  # else the transaction is a test's
                limit_idle_time(session)
            return store_while_leased(session, leased, family, successes, attempts, timing)

    def take_winning_place(self, step: StepId, first: int, last: int) -> int | None:
        # An insert waits for another of the same place, and sees it whatever the isolation level.
        for place in range(first, last + 1):
            try:
                with self._session() as session:
                    session.count("SAVEPOINT winning_place")
                    session.insert_rows("queuety_winner (run_id, step_number, place)", [(*step, place)])
            except IntegrityError:
                with self._session() as session:
                    session.write("ROLLBACK TO SAVEPOINT winning_place")
            else:
                return place
        return None
