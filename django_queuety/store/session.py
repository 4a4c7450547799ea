"""Sending SQL to one connection, and what differs between the databases."""

import json
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from django.db.backends.base.base import BaseDatabaseWrapper

from queuety_celery.errors import LimitExceeded, SetupError

from .prepared import Frequent, PreparedStatements

Statement: TypeAlias = tuple[str, Sequence[Any]]
Rows: TypeAlias = Sequence[tuple[Any, ...]]

READ_COMMITTED = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
_FEW_ROWS = 3
_ROWS_PER_INSERT = 1000
_PARAMS_PER_INSERT = 999  # the most that every SQLite takes
# A statement with more text than this is sent at once, so that large values do not pile up.
_WAITING_BYTES = 128 * 1024
_packet_bytes: dict[str, int] = {}


class Dialect(NamedTuple):
    begin: str
    now: str
    greatest: str
    for_update: str  # weak enough for a project's foreign keys to our rows, and for `for_share`
    for_delete: str
    for_share: str  # keeps a row from being deleted
    ignore_duplicate: str
    on_duplicate: str  # takes the key's columns
    incoming: str  # in `on_duplicate`, a column of the row that was to be inserted


_STANDARD = ("ON CONFLICT DO NOTHING", "ON CONFLICT ({}) DO UPDATE SET", 'EXCLUDED."{}"')
_DIALECTS = {
    "postgresql": Dialect(
        "BEGIN ISOLATION LEVEL READ COMMITTED",
        "date_part('epoch', clock_timestamp())",
        "GREATEST",
        *(" FOR NO KEY UPDATE", " FOR UPDATE", " FOR KEY SHARE"),
        *_STANDARD,
    ),
    "sqlite": Dialect("BEGIN IMMEDIATE", "((julianday('now') - 2440587.5) * 86400.0)", "MAX", "", "", "", *_STANDARD),
    "mysql": Dialect(
        "BEGIN",
        "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6)",
        "GREATEST",
        *(" FOR UPDATE", " FOR UPDATE", " LOCK IN SHARE MODE"),
        *("ON DUPLICATE KEY UPDATE id = id", "ON DUPLICATE KEY UPDATE", 'VALUES("{}")'),
    ),
}


@lru_cache(512)
def _with_backticks(sql: str) -> str:
    return sql.replace('"', "`")


def marks(values: Sequence[object]) -> str:
    return ", ".join(["%s"] * len(values))


def numbers(values: Collection[int]) -> str:
    return ", ".join([f"{value:d}" for value in values])


def at_address(query: str, *, is_one: bool) -> str:
    """For PostgreSQL: matches the rows of a locking query, given from its FROM, without a second search for them."""
    return f"ctid = (SELECT ctid {query})" if is_one else f"ctid = ANY(ARRAY(SELECT ctid {query}))"


def _text_bytes(params: Sequence[Any]) -> int:
    return sum([len(param) for param in params if type(param) is str])


def known_packet_bytes(alias: str) -> int | None:
    return _packet_bytes.get(alias)


class Session:
    """Owns one cursor. On PostgreSQL, writes wait and travel with the next statement, which saves round trips."""

    def __init__(self, connection: BaseDatabaseWrapper, cursor: Any, schema: str | None = None) -> None:
        self.connection = connection
        self.vendor = connection.vendor
        if self.vendor not in _DIALECTS:
            name = connection.display_name
            raise SetupError(f"django_queuety needs PostgreSQL, MariaDB, MySQL or SQLite, not {name}.")
        self.dialect = _DIALECTS[self.vendor]
        if self.vendor == "mysql" and connection.alias not in _packet_bytes:
            cursor.execute("SELECT @@max_allowed_packet")
            _packet_bytes[connection.alias] = cursor.fetchone()[0]
        self._cursor = cursor
        self._schema = schema
        self._packet_bytes = _packet_bytes[connection.alias] if self.vendor == "mysql" else None
        self.skip_locked = " SKIP LOCKED" if connection.features.has_select_for_update_skip_locked else ""
        options = connection.settings_dict["OPTIONS"]
        self.pipelines = self.vendor == "postgresql" and not options.get("server_side_binding")
        # psycopg2 keeps only the last statement's result.
        self.keeps_results = self.pipelines and connection.Database.__name__ == "psycopg"  # type: ignore[attr-defined]
        # Outside a transaction, PostgreSQL makes one of the statements that are sent together. This goes before them.
        self.preamble: str | None = None
        self._statements: list[str] = []
        self._params: list[Any] = []
        self._is_sending = False
        self._prepared: PreparedStatements | None = None

    @property
    def is_direct(self) -> bool:
        """Whether `configure_unless_pooled` has set once what each transaction must otherwise set."""
        return self._prepared is not None

    def configure_unless_pooled(self, idle_seconds: int) -> None:
        """For a connection that only we use. A pooler, such as PgBouncer, gives it a process id that is no server's."""
        if self.pipelines and self.column("SELECT pg_backend_pid()") == [self.connection.connection.info.backend_pid]:
            self.write("SET plan_cache_mode = force_generic_plan")
            self.write("SET default_transaction_isolation = 'read committed'")
            self.write(f"SET idle_in_transaction_session_timeout = {idle_seconds * 1000}")
            self.flush()
            self._prepared = PreparedStatements(self._add)

    def _add(self, sql: str, params: Sequence[Any] = ()) -> None:
        if self._prepared and type(sql) is Frequent:
            (sql,) = self._prepared.calls([(sql, params)])
        self._statements.append(sql)
        self._params += params

    def write(self, sql: str, params: Sequence[Any] = ()) -> None:
        self._add(sql, params)
        if not self.pipelines or (self.preamble is None and _text_bytes(params) > _WAITING_BYTES):
            self.flush()

    def flush(self, results: int = 0) -> None:
        """Send what waits, and leave the cursor at the first of the last `results` statements."""
        if not self._statements:
            return
        statements, params, self._is_sending = self._statements, self._params, True
        self._statements, self._params = [], []
        if self.preamble and not self.is_direct:
            statements.insert(0, self.preamble)
        sql = ";".join(statements)
        if self._schema:
            sql = sql.replace(" queuety_", f" {self._schema.replace('%', '%%')}.queuety_")
        if self._packet_bytes:
            sql = _with_backticks(sql)
            if _text_bytes(params) > self._packet_bytes:
                # Sent, it would drop the connection and look like an outage for ever.
                raise LimitExceeded("The run's state has too many keys for the database's max_allowed_packet.")
        self._cursor.execute(sql, params)
        self._is_sending = False
        if self.keeps_results and results:
            for _ in statements[results:]:
                self._cursor.nextset()

    def roll_back(self) -> bool:
        """Abandon the transaction, if there is one, and say whether the connection still works."""
        if self._prepared and (self._statements or self._is_sending):
            self._prepared.forget()
        self._statements, self._params, self.preamble, self._is_sending = [], [], None, False
        try:
            if self.vendor == "sqlite":
                self.connection.connection.rollback()
            elif self.vendor == "postgresql":
                # psycopg2's own rollback() knows nothing of our BEGIN. Ours avoids a warning if there was none.
                is_idle = self.connection.connection.info.transaction_status == 0
                self._cursor.execute("SELECT 1" if is_idle else "ROLLBACK")
            else:
                self._cursor.execute("ROLLBACK")
        except Exception:
            return False
        return True

    def rows(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        self._add(sql, params)
        self.flush(1)
        rows: Rows = self._cursor.fetchall()
        return rows

    def rows_of_each(self, queries: Sequence[Statement]) -> list[Rows]:
        """Run the queries one after another, in a single round trip where that is possible."""
        if not self.keeps_results:
            return [self.rows(*query) for query in queries]
        calls = self._prepared.calls(queries) if self._prepared else [sql for sql, _ in queries]
        self._statements += calls
        self._params += chain.from_iterable(params for _, params in queries)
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
        self._add(sql, params)
        self.flush(1)
        return int(self._cursor.rowcount)

    def insert_for_id_and_time(self, sql: str, params: Sequence[Any]) -> tuple[int, float | None]:
        """The time is given only where that saves a round trip."""
        if self.vendor == "postgresql":
            ((new_id, now),) = self.rows(f"{sql} RETURNING id, {self.dialect.now}", params)
            return new_id, now
        self.count(sql, params)
        return int(self._cursor.lastrowid), None

    def insert_rows(self, into: str, rows: Sequence[Sequence[Any]], suffix: str = "") -> None:
        if not rows:
            return
        if self.vendor != "postgresql" or len(rows) <= _FEW_ROWS:
            self.insert_values(into, marks(rows[0]), rows, suffix)
            return
        # One parameter for many rows, since psycopg takes longer over each than PostgreSQL takes to store it.
        table, columns = into.removesuffix(")").split(" (")
        names = columns.replace('"', "").split(", ")
        sql = f"INSERT INTO {into} SELECT {columns} FROM json_populate_recordset(NULL:: {table}, %s) {suffix}"
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            records = [dict(zip(names, row, strict=True)) for row in rows[start : start + _ROWS_PER_INSERT]]
            self.write(sql, [json.dumps(records, ensure_ascii=False)])

    def insert_values(self, into: str, row_sql: str, rows: Sequence[Sequence[Any]], suffix: str = "") -> None:
        """Each of `rows` has the parameters of `row_sql`. SQLite takes twice as long over a statement for each."""
        at_once = _PARAMS_PER_INSERT // len(rows[0])
        for start in range(0, len(rows), at_once):
            some = rows[start : start + at_once]
            params = list(chain.from_iterable(some))
            if self._packet_bytes and len(some) > 1 and _text_bytes(params) > _WAITING_BYTES:
                for half in (some[: len(some) // 2], some[len(some) // 2 :]):
                    self.insert_values(into, row_sql, half, suffix)
            else:
                values = "), (".join([row_sql] * len(some))
                self.write(Frequent(f"INSERT INTO {into} VALUES ({values}) {suffix}"), params)

    def update_unlocked(
        self,
        table: str,
        scope: Statement,
        key: str,
        *,
        where: Statement,
        assignments: Statement,
        limit: int | None = None,
        returning: Statement | None = None,
    ) -> Rows:
        """Update the first rows by `key` that match and that nobody has locked. `scope` and `key` identify a row.

        `returning` starts with `key`, and holds no column that is assigned.
        """
        lock = f"{self.dialect.for_update}{self.skip_locked}"
        at_most = f" LIMIT {limit}" if limit else ""
        first = f"FROM {table} WHERE {scope[0]} AND {where[0]} ORDER BY {key}{at_most}{lock}"
        update, (columns, more) = f"UPDATE {table} SET {assignments[0]} WHERE", returning or (key, ())
        if self.vendor == "postgresql":
            sql = f"{update} {at_address(first, is_one=limit == 1)}{f' RETURNING {columns}' if returning else ''}"
            statement = Frequent(sql) if limit == 1 else sql, [*assignments[1], *scope[1], *where[1], *more]
            if returning:
                return self.rows(*statement)
            self.write(*statement)
            return []
        if rows := self.rows(f"SELECT {columns} {first}", [*more, *scope[1], *where[1]]):
            keys = numbers([row[0] for row in rows])
            self.write(f"{update} {scope[0]} AND {key} IN ({keys})", [*assignments[1], *scope[1]])
        return rows
