"""The last statements of an `atomic=True` handler's transaction. `queuety_celery.store.AtomicWriter` describes them."""

import contextlib
from collections.abc import Iterator

from django.db import IntegrityError, connections

from queuety_celery.records import Attempt, Range, StepId, Succeeded

from ..managers import database_alias
from . import branch_rows
from .leases import of_step
from .session import Session
from .stores import limit_idle_time


class SqlAtomicWriter:
    """Writes on the handler's own connection, whose search path the handler may have changed."""

    def __init__(self, schema: str | None) -> None:
        self._schema = schema

    @contextlib.contextmanager
    def _session(self) -> Iterator[Session]:
        connection = connections[database_alias()]
        connection.validate_no_broken_transaction()
        # Not Django's wrapper, which under DEBUG would fill the project's query log.
        with connection.wrap_database_errors, contextlib.closing(connection.create_cursor()) as cursor:
            session = Session(connection, cursor, self._schema)
            yield session
            session.flush()

    def store_success(self, leased: Range, family: int, attempt: Attempt, success: Succeeded) -> bool:
        step, attempts = leased.step_id, [attempt] if attempt.has_row else None
        with self._session() as session:
            # A share lock: at REPEATABLE READ, a stronger one would fail once the heartbeat had renewed the lease.
            stands = (
                f'SELECT 1 FROM queuety_range WHERE {of_step(step)} AND "number" = {leased.number:d} '
                f"AND token = %s{session.dialect.for_share}"
            )
            if len(connections[database_alias()].savepoint_ids) == 0:  # else the transaction is a test's
                limit_idle_time(session)
            branch_rows.add_pages(session, family, success.pages)
            if session.vendor == "postgresql":
                sql, params = branch_rows.insert_successes(
                    step, leased.task_id, [success], attempts, f"EXISTS ({stands})"
                )
                return session.count(sql, [*params, leased.token]) > 0
            if getattr(session.connection, "mysql_is_mariadb", False) and session.connection.mysql_version >= (11, 6):  # type: ignore[attr-defined]
                stands = f"SET STATEMENT innodb_snapshot_isolation = OFF FOR {stands}"
            if not session.rows(stands, [leased.token]):
                return False
            branch_rows.add_successes(session, step, leased.task_id, [success], attempts)
            return True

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
