"""The last statements of an `atomic=True` handler's transaction. `AtomicWriter` describes them."""

import contextlib
from collections.abc import Iterator, Sequence

from django.db import IntegrityError, connections

from queuety_celery.records import Range, StepId, Succeeded, Timing
from queuety_celery.store.branch_rows import BranchRows

from ..databases import Database, open_session
from ..managers import database_alias
from .pool import frozen_seconds


class SqlAtomicWriter:
    """Writes on the handler's own connection, whose search path the handler may have changed."""

    def __init__(self, schema: str | None) -> None:
        self._schema = schema
        self._connection = connections[database_alias()]

    @contextlib.contextmanager
    def _session(self) -> Iterator[Database]:
        connection = self._connection
        connection.validate_no_broken_transaction()
        # Not Django's wrapper, which under DEBUG would fill the project's query log.
        with connection.wrap_database_errors, contextlib.closing(connection.create_cursor()) as cursor:
            yield (session := open_session(connection, cursor, self._schema))
            session.flush()

    def store_successes(self, leased: Range, family: int, successes: Sequence[Succeeded], timing: Timing) -> bool:
        with self._session() as session:
            if not self._connection.savepoint_ids:  # else the transaction is a test's
                session.limit_idle_time(frozen_seconds())
            return BranchRows(session).put_while_leased(leased, family, successes, timing)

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
