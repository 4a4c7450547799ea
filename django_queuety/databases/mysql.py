"""MariaDB and MySQL."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, TypeVar

from django import db

from queuety_celery.errors import LimitExceeded
from queuety_celery.store.session import Statement, Writes

from .base import LARGE_STATEMENT_BYTES, PLAIN_STATEMENTS, READ_COMMITTED, Database, text_bytes

T = TypeVar("T")

_ERRORS = {
    "no table": {1146},
    "no column": {1054},
    "conflict": {1020, 1205, 1213},
    "read only": {1290, 1792, 1836},
    "lost": {1040, 1044, 1045, 1047, 1049, 1053, 1203, 1226, 1927, 4031, *range(1152, 1162), *range(2000, 3000)},
}
# Names, and whether only writing to them runs the code.
_RISKY_NAMES = """
WITH views AS (SELECT table_name, view_definition FROM information_schema.views WHERE table_schema = DATABASE())
SELECT routine_name, false FROM information_schema.routines WHERE routine_schema = DATABASE()
UNION SELECT event_object_table, true FROM information_schema.triggers WHERE event_object_schema = DATABASE()
-- A definition quotes the name of a stored function, and is empty for a user who may not see it.
UNION SELECT table_name, NOT (view_definition REGEXP '^$|`[(]|get_lock' OR EXISTS (
    SELECT 1 FROM views other WHERE INSTR(views.view_definition, CONCAT('`', other.table_name, '`')))) FROM views
-- What other databases hold is not looked at.
UNION SELECT schema_name, false FROM information_schema.schemata
    WHERE schema_name NOT IN (DATABASE(), 'information_schema')
UNION SELECT 'get_lock', false
"""

_packet_bytes: dict[str, int] = {}  # by alias


class MySQL(Database):
    now = "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6)"
    statement_age = "(GREATEST(TIMESTAMPDIFF(MICROSECOND, NOW(6), SYSDATE(6)), 0) / 1e6)"
    big_integer = "SIGNED"
    for_update = for_delete = " FOR UPDATE"
    for_share = past_snapshot = " LOCK IN SHARE MODE"
    ignore_duplicate = "ON DUPLICATE KEY UPDATE id = id"
    on_duplicate = "ON DUPLICATE KEY UPDATE"
    incoming = 'VALUES("{}")'
    # Its SET LOCAL lasts for the session, and its drivers cannot tell of an open transaction. := sets a variable.
    plain_statements = rf"(?![\s\S]*:=)(?:{PLAIN_STATEMENTS})"
    risky_names_query = _RISKY_NAMES

    def __init__(self, connection: Any, cursor: Any, schema: str | None = None) -> None:
        super().__init__(connection, cursor, schema)
        self._is_private = False
        if connection.alias not in _packet_bytes:
            cursor.execute("SELECT @@max_allowed_packet")
            _packet_bytes[connection.alias] = cursor.fetchone()[0]
        limit = _packet_bytes[connection.alias]
        self.statement_limit = limit, f"the database's max_allowed_packet, {limit:,} bytes"

    # Statements

    def _send(self, sql: str, params: Sequence[Any]) -> None:
        if text_bytes(params) > self.statement_limit[0]:
            # Sent, it would drop the connection and look like an outage for ever.
            raise LimitExceeded("The run's state has too many keys for the database's max_allowed_packet.")
        super()._send(sql.replace('"', "`"), params)

    def _insert_values(self, into: str, row_sql: str, rows: Sequence[Sequence[Any]], suffix: str) -> None:
        if len(rows) > 1 and text_bytes(list(chain.from_iterable(rows))) > LARGE_STATEMENT_BYTES:
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                self._insert_values(into, row_sql, half, suffix)
        else:
            super()._insert_values(into, row_sql, rows, suffix)

    def write_if_found(self, query: Statement, writes: Writes) -> bool:
        if self.connection.mysql_is_mariadb and self.connection.mysql_version >= (11, 6):
            query = f"SET STATEMENT innodb_snapshot_isolation = OFF FOR {query[0]}", query[1]
        return super().write_if_found(query, writes)

    def book(self, update: str, where: str, key: str, *, wait_before: str, wait_after: str) -> float | None:
        """It has no RETURNING, but its reply can carry one positive number. Its `now` is the statement's start."""
        carried = f"LAST_INSERT_ID(ROUND(({wait_before} - {self.statement_age} + 1) * 1e6))"
        number = self.execute(f"{update} + 0 * {carried} {where}", [key]).lastrowid
        return number / 1e6 - 1 if number else None

    def key_groups(self, keys: Sequence[int]) -> Sequence[Sequence[int]]:
        """Given several, it may search the whole table, and wait for any range that is locked, even another run's."""
        return [[key] for key in keys]

    # Transactions

    def make_private(self, idle_seconds: int) -> None:
        self._is_private = True
        # MySQL has no timeout for transactions alone. This one also ends a session that is idle in our pool.
        self.write(f"SET SESSION wait_timeout = {idle_seconds}")

    def begin(self, idle_seconds: int) -> None:
        if not self._is_private:
            self.write(READ_COMMITTED)
        self.write("BEGIN")

    def in_short_transaction(self, work: Callable[[], T], idle_seconds: int, *, autocommit: bool) -> T:
        return work() if autocommit else self.in_transaction(work, idle_seconds)

    def has_snapshot(self) -> bool:
        variable = "tx_isolation" if self.connection.mysql_is_mariadb else "transaction_isolation"
        return "COMMITTED" not in self.column(f"SELECT @@{variable}")[0]

    @classmethod
    def locks_show_latest_rows(cls, connection: Any) -> bool:
        return bool(connection.isolation_level == "read committed")

    # Errors and connections

    @classmethod
    def error_kind(cls, error: db.Error) -> str | None:
        return next((kind for kind, codes in _ERRORS.items() if error.args and error.args[0] in codes), None)

    @classmethod
    def private_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        return super().private_options(options) | {"isolation_level": "read committed", "charset": "utf8mb4"}

    @classmethod
    def is_open_and_idle(cls, driver: Any) -> bool:
        return bool(driver.open)

    @classmethod
    def concatenation(cls, parts: Sequence[str]) -> str:
        return f"CONCAT({', '.join(parts)})"
