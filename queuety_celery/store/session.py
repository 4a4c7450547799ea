"""Sending SQL to one connection, in the way that most databases take it. Each database's class changes what it must."""

from collections.abc import Callable, Collection, Sequence
from itertools import chain, repeat
from typing import Any, ClassVar, TypeAlias

from ..records.runs import StepId

Statement: TypeAlias = tuple[str, Sequence[Any]]
Rows: TypeAlias = Sequence[tuple[Any, ...]]
# Given SQL that is true if they are to take effect, it sends some writes.
Writes: TypeAlias = Callable[[str], None]

_PARAMS_PER_INSERT = 999  # the most that every SQLite takes


class Frequent(str):
    """SQL that runs for each item or step, and whose best plan is the same whatever its parameters."""


class DuplicateKey(Exception):
    """Another row has this unique key."""


def marks(values: Sequence[object]) -> str:
    return ", ".join(["%s"] * len(values))


def of_step(step: StepId, table: str) -> str:
    return f"run_id = {step.run_id:d} AND {'visit' if table == 'queuety_branch' else 'step_number'} = {step.number:d}"


def numbers(values: Collection[int]) -> str:
    return ", ".join([f"{value:d}" for value in values])


class Session:
    """Owns one cursor. A write may wait and travel with the next statement, so end with a read or with `flush`."""

    now: ClassVar[str]  # in seconds since 1970
    statement_age: ClassVar[str] = "0"  # which is how long the statement has waited for a lock
    greatest: ClassVar[str] = "GREATEST"
    big_integer: ClassVar[str] = "BIGINT"
    for_update: ClassVar[str] = ""  # weak enough for a project's foreign keys to our rows, and for `for_share`
    for_delete: ClassVar[str] = ""
    for_share: ClassVar[str] = ""  # keeps a row from being deleted
    past_snapshot: ClassVar[str] = ""  # makes a query see the latest rows, whatever its transaction's snapshot
    ignore_duplicate: ClassVar[str] = "ON CONFLICT DO NOTHING"
    on_duplicate: ClassVar[str] = "ON CONFLICT ({}) DO UPDATE SET"  # takes the key's columns
    incoming: ClassVar[str] = 'EXCLUDED."{}"'  # in `on_duplicate`, a column of the row that was to be inserted
    skip_locked = ""
    statement_limit = 10**9, "the database's limit of 1 GB"  # with its name

    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor

    def _send(self, sql: str, params: Sequence[Any]) -> None:
        self._cursor.execute(sql, params)

    def execute(self, sql: str, params: Sequence[Any] = ()) -> Any:
        """Run it now, and give the cursor with its result."""
        self._send(sql, params)
        return self._cursor

    def write(self, sql: str, params: Sequence[Any] = ()) -> None:
        self.execute(sql, params)

    def flush(self) -> None:
        pass

    def rows(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        rows: Rows = self.execute(sql, params).fetchall()
        return rows

    def rows_of_each(self, queries: Sequence[Statement]) -> list[Rows]:
        """Run the queries one after another, in a single round trip where that is possible."""
        return [self.rows(*query) for query in queries]

    def column(self, sql: str, params: Sequence[Any] = ()) -> list[Any]:
        return [row[0] for row in self.rows(sql, params)]

    def count(self, sql: str, params: Sequence[Any] = ()) -> int:
        """Run the statement now, and say how many rows it matched."""
        return int(self.execute(sql, params).rowcount)

    def update_then(self, update: Statement, writes: Writes) -> None:
        """The writes take effect only if the update matches a row."""
        if self.count(*update):
            writes("TRUE")

    def write_if_found(self, query: Statement, writes: Writes) -> bool:
        """The writes take effect only if the locking query finds a row."""
        if is_found := bool(self.rows(*query)):
            writes("TRUE")
        return is_found

    def insert_for_id(self, sql: str, params: Sequence[Any]) -> int:
        """Raises `DuplicateKey`."""
        raise NotImplementedError

    def insert_rows(self, into: str, rows: Sequence[Sequence[Any]], suffix: str = "") -> None:
        if rows:
            self._insert_values(into, marks(rows[0]), rows, suffix)

    def insert_columns(
        self, into: str, row: Statement, columns: Sequence[tuple[str, Sequence[Any]]], where: str, suffix: str
    ) -> None:
        """Insert a row for each position in the columns, each of which is given with its SQL type.

        `row` is the SQL of one row's values: first its own parameters, and then a `{}` for each column, in order.
        `where` is what a `Writes` is given.
        """
        values = zip(*map(repeat, row[1]), *(column for _, column in columns), strict=False)
        self._insert_values(into, row[0].format(*["%s"] * len(columns)), list(values), suffix)

    def _insert_values(self, into: str, row_sql: str, rows: Sequence[Sequence[Any]], suffix: str) -> None:
        at_once = _PARAMS_PER_INSERT // len(rows[0])
        for start in range(0, len(rows), at_once):
            some = rows[start : start + at_once]
            values = "), (".join([row_sql] * len(some))
            self.write(Frequent(f"INSERT INTO {into} VALUES ({values}) {suffix}"), list(chain.from_iterable(some)))

    def update_unlocked(
        self,
        table: str,
        scope: Statement,
        key: str,
        where: Statement,
        assignments: Statement,
        limit: int | None = None,
        returning: Statement | None = None,
    ) -> Rows:
        """Update the first rows by `key` that match and that nobody has locked. `scope` and `key` identify a row.

        `returning` starts with `key`, and holds no column that is assigned.
        """
        at_most = f" LIMIT {limit}" if limit else ""
        first = (
            f"FROM {table} WHERE {scope[0]} AND {where[0]} ORDER BY {key}{at_most}{self.for_update}{self.skip_locked}"
        )
        update = f"UPDATE {table} SET {assignments[0]} WHERE", assignments[1]
        return self._update_found(update, (first, [*scope[1], *where[1]]), scope, key, returning, limit == 1)

    def _update_found(
        self, update: Statement, found: Statement, scope: Statement, key: str, returning: Statement | None, is_one: bool
    ) -> Rows:
        columns, more = returning or (key, ())
        if rows := self.rows(f"SELECT {columns} {found[0]}", [*more, *found[1]]):
            keys = numbers([row[0] for row in rows])
            self.write(f"{update[0]} {scope[0]} AND {key} IN ({keys})", [*update[1], *scope[1]])
        return rows

    def book(self, update: str, where: str, key: str, *, wait_before: str, wait_after: str) -> float | None:
        """Update one rate limit, and give the wait, which is expressed in its old values and in its new ones."""
        if not self.count(f"{update} {where}", [key]):
            return None
        return float(self.column(f'SELECT {wait_after} FROM queuety_rate_limit WHERE "key" = %s', [key])[0])

    def key_groups(self, keys: Sequence[int]) -> Sequence[Sequence[int]]:
        """The numbers of ranges, divided into those that one locking statement may name."""
        return [keys]

    def at_indexes(self, step: StepId, indexes: Collection[int], table: str = "queuety_branch") -> str:
        """The condition for the rows of these branches."""
        return f'{of_step(step, table)} AND "index" IN ({numbers(indexes)})'

    def check_deferred_constraints(self) -> None:
        """On a database that can check them for this transaction's rows alone."""

    def schema(self) -> str | None:
        """Where the tables are, on a database on which a handler can change where they are looked for."""
        return None
