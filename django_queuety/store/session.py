"""Sending SQL to one connection, and what differs between the databases."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from django import db
from django.db.backends.base.base import BaseDatabaseWrapper

from queuety_celery.errors import DatabaseUnavailable, LimitExceeded, SetupError

Statement: TypeAlias = tuple[str, Sequence[Any]]

_ROWS_PER_INSERT = 200
# A statement with more text than this is sent at once, so that large values do not pile up.
_WAITING_BYTES = 128 * 1024


class Dialect(NamedTuple):
    begin: str
    now: str
    for_update: str
    ignore_duplicate: str
    on_duplicate: str  # takes the key's columns
    incoming: str  # in `on_duplicate`, a column of the row that was to be inserted


_STANDARD = ("ON CONFLICT DO NOTHING", "ON CONFLICT ({}) DO UPDATE SET", 'EXCLUDED."{}"')
_DIALECTS = {
    "postgresql": Dialect(
        "BEGIN ISOLATION LEVEL READ COMMITTED", "date_part('epoch', clock_timestamp())", " FOR UPDATE", *_STANDARD
    ),
    "sqlite": Dialect("BEGIN IMMEDIATE", "((julianday('now') - 2440587.5) * 86400.0)", "", *_STANDARD),
    "mysql": Dialect(
        "BEGIN",
        "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6)",
        " FOR UPDATE",
        "ON DUPLICATE KEY UPDATE id = id",
        "ON DUPLICATE KEY UPDATE",
        'VALUES("{}")',
    ),
}


def dialect_of(connection: BaseDatabaseWrapper) -> Dialect:
    if connection.vendor not in _DIALECTS:
        raise SetupError(f"django_queuety needs PostgreSQL, MariaDB, MySQL or SQLite, not {connection.display_name}.")
    return _DIALECTS[connection.vendor]


@lru_cache(512)
def _with_backticks(sql: str) -> str:
    return sql.replace('"', "`")


def marks(values: Sequence[object]) -> str:
    return ", ".join(["%s"] * len(values))


def _text_bytes(params: Sequence[Any]) -> int:
    return sum([len(param) for param in params if type(param) is str])


class Session:
    """On PostgreSQL, writes wait and travel with the next statement, which saves most of the round trips."""

    def __init__(self, connection: BaseDatabaseWrapper, cursor: Any, packet_bytes: int | None) -> None:
        self.connection = connection
        self.vendor = connection.vendor
        self.dialect = dialect_of(connection)
        self._cursor = cursor
        self._packet_bytes = packet_bytes
        self._pipelines = self.vendor == "postgresql" and not connection.settings_dict["OPTIONS"].get(
            "server_side_binding"
        )
        # psycopg2 keeps only the last statement's result.
        self._keeps_results = self._pipelines and connection.Database.__name__ == "psycopg"  # type: ignore[attr-defined]
        self._statements: list[str] = []
        self._params: list[Any] = []

    def write(self, sql: str, params: Sequence[Any] = ()) -> None:
        self._statements.append(sql)
        self._params += params
        if not self._pipelines or _text_bytes(params) > _WAITING_BYTES:
            self.flush()

    def flush(self, results: int = 1) -> None:
        """Send what waits, and leave the cursor at the first of the last `results` statements."""
        if not self._statements:
            return
        statements, params = self._statements, self._params
        self._statements, self._params = [], []
        sql = ";".join(statements)
        if self._packet_bytes:
            sql = _with_backticks(sql)
            if _text_bytes(params) > self._packet_bytes:
                # Sent, it would drop the connection and look like an outage for ever.
                raise LimitExceeded("The run's state has too many keys for the database's max_allowed_packet.")
        self._cursor.execute(sql, params)
        if self._keeps_results:
            for _ in statements[results:]:
                self._cursor.nextset()

    def roll_back(self) -> bool:
        """Abandon the transaction, if there is one, and say whether the connection still works."""
        self._statements, self._params = [], []
        try:
            self.connection.connection.rollback()
            self._cursor.execute("SELECT 1")
            self._cursor.fetchall()
        except Exception:
            return False
        return True

    def rows(self, sql: str, params: Sequence[Any] = ()) -> Sequence[tuple[Any, ...]]:
        self.count(sql, params)
        rows: Sequence[tuple[Any, ...]] = self._cursor.fetchall()
        return rows

    def rows_of_each(self, queries: Sequence[Statement]) -> list[Sequence[tuple[Any, ...]]]:
        """Run the queries one after another, in a single round trip where that is possible."""
        if not self._keeps_results:
            return [self.rows(*query) for query in queries]
        for sql, params in queries:
            self._statements.append(sql)
            self._params += params
        self.flush(len(queries))
        results = [self._cursor.fetchall()]
        for _ in queries[1:]:
            self._cursor.nextset()
            results.append(self._cursor.fetchall())
        return results

    def column(self, sql: str, params: Sequence[Any] = ()) -> list[Any]:
        return [row[0] for row in self.rows(sql, params)]

    def count(self, sql: str, params: Sequence[Any] = ()) -> int:
        """Run the statement now, and say how many rows it matched."""
        self._statements.append(sql)
        self._params += params
        self.flush()
        return int(self._cursor.rowcount)

    def insert_for_id(self, sql: str, params: Sequence[Any]) -> int:
        if self.vendor == "postgresql":
            return int(self.rows(f"{sql} RETURNING id", params)[0][0])
        self.count(sql, params)
        return int(self._cursor.lastrowid)

    def insert_rows(self, into: str, rows: Sequence[Sequence[Any]], suffix: str = "") -> None:
        if not rows:
            return
        row_marks = f"({marks(rows[0])})"
        if self.vendor != "postgresql":
            # SQLite's driver reuses one prepared statement; MySQL's packs the rows into a few.
            sql = f"INSERT INTO {into} VALUES {row_marks} {suffix}"
            self._cursor.executemany(_with_backticks(sql) if self._packet_bytes else sql, rows)
            return
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            chunk = rows[start : start + _ROWS_PER_INSERT]
            values = ", ".join([row_marks] * len(chunk))
            self.write(f"INSERT INTO {into} VALUES {values} {suffix}", list(chain.from_iterable(chunk)))


class Conflict(DatabaseUnavailable):
    """A deadlock or the like: the transaction is gone, and trying again at once should work."""


def _code(error: db.Error) -> object:
    cause = error.__cause__
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None) or next(iter(error.args), "")


@contextmanager
def translated_errors(connection: BaseDatabaseWrapper) -> Iterator[None]:
    try:
        with connection.wrap_database_errors:
            yield
    except db.Error as error:
        code = _code(error)
        if code in ("42P01", 1146) or str(code).startswith("no such table"):
            option = "" if connection.alias == db.DEFAULT_DB_ALIAS else f" --database {connection.alias}"
            raise SetupError(f"The workflow tables do not exist. Run `manage.py migrate{option}`.") from error
        # Only the first line: the rest may quote the statement, and so the state.
        summary = str(error).partition("\n")[0]
        if (
            code in ("40P01", "40001", 1020, 1205, 1213)
            or str(code).endswith("is locked")
            or "table is locked" in str(code)
        ):
            raise Conflict(summary) from error
        # The last two: ended for idling in a transaction, and connected to a demoted primary.
        if isinstance(error, db.OperationalError | db.InterfaceError) or code in ("25P03", "25006"):
            raise DatabaseUnavailable(summary) from error
        raise
