"""PostgreSQL. Writes wait and travel with the next statement, so that most exchanges take one round trip."""

import json
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Any, TypeVar

from django import db

from queuety_celery.errors import DatabaseUnavailable, SetupError
from queuety_celery.records.runs import StepId
from queuety_celery.store.session import Frequent, Rows, Statement, Writes, numbers, of_step

from .base import LARGE_STATEMENT_BYTES, PLAIN_STATEMENTS, READ_COMMITTED, Database, text_bytes
from .prepared import PreparedStatements

T = TypeVar("T")

_FEW_ROWS = 3
_ROWS_PER_INSERT = 1000
_ERRORS = {
    "no table": ("42P01",),
    "no column": ("42703",),
    "conflict": ("40P01", "40001", "55P03"),
    "read only": ("25006",),
    "lost": ("08", "57P", "53300", "25P03"),
}
# `replay_lag` is as of a replica's last reply, and stands still if that stops answering. It is NULL after an idle
# spell. A backup replays nothing, and a user without the privilege sees no state.
_REPLICA_LAGS = """
SELECT state, CASE WHEN replay_lsn >= pg_current_wal_flush_lsn() THEN 0 ELSE EXTRACT(EPOCH FROM
    COALESCE(replay_lag, CASE WHEN state = 'streaming' THEN INTERVAL '0' END)
    + GREATEST(clock_timestamp() - reply_time, INTERVAL '0')) END
FROM pg_stat_replication WHERE replay_lsn IS NOT NULL OR state IS NULL
"""
# Names, and whether only writing to them runs the code. PostgreSQL's own objects have ids below 16384.
_RISKY_NAMES = """
SET LOCAL jit = off; -- the planner expects millions of rows, and would spend seconds compiling
WITH RECURSIVE packaged AS (
    SELECT objid FROM pg_depend WHERE deptype IN ('e', 'i') AND objid >= 16384
), trees (owner, tree, on_write) AS (
    SELECT ev_class, concat(ev_qual, ev_action), ev_type <> '1' FROM pg_rewrite WHERE oid >= 16384
    UNION ALL SELECT polrelid, concat(polqual, polwithcheck), false FROM pg_policy
    UNION ALL SELECT adrelid, adbin::text, true FROM pg_attrdef
    UNION ALL SELECT conrelid, conbin::text, conrelid <> 0 FROM pg_constraint WHERE contype = 'c' AND oid >= 16384
    UNION ALL SELECT indrelid, concat(indexprs, indpred), true FROM pg_index
    UNION ALL SELECT tgrelid, tgqual::text, true FROM pg_trigger WHERE NOT tgisinternal
    UNION ALL SELECT 0, typdefaultbin::text, false FROM pg_type WHERE typdefaultbin IS NOT NULL
), uses (owner, used, on_write) AS (
    SELECT owner, (regexp_matches(tree, ':(?:\\w*funcid|\\w*fnoid|relid) (\\d+)', 'g'))[1]::oid, on_write FROM trees
    UNION ALL SELECT tgrelid, tgfoid, true FROM pg_trigger WHERE NOT tgisinternal
    UNION ALL SELECT inhparent, inhrelid, false FROM pg_inherits
    UNION ALL SELECT confrelid, conrelid, true FROM pg_constraint
        WHERE confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd')
    -- Operators, casts and domains are used without being named. Their owner, 0, stands for every statement.
    UNION ALL SELECT 0, oprcode::oid, false FROM pg_operator WHERE oid >= 16384 AND oid NOT IN (TABLE packaged)
    UNION ALL SELECT 0, castfunc, false FROM pg_cast WHERE oid >= 16384 AND oid NOT IN (TABLE packaged)
), risky (id, on_write) AS (
    -- Only PostgreSQL and its extensions are taken at their word that a function is not volatile.
    SELECT oid, false FROM pg_proc
    WHERE provolatile = 'v' AND NOT 'internal'::regtype = ANY(proargtypes) AND proname !~ (
            '^(random|clock_timestamp|gen_random_uuid|uuid_generate_v.|uuidv.|nextval|currval|lastval'
            '|pg_(sleep|notify|lock_status|(try_)?advisory_xact_lock(_shared)?))$')
        OR oid >= 16384 AND oid NOT IN (TABLE packaged)
    UNION SELECT owner, uses.on_write OR risky.on_write FROM uses JOIN risky ON used = id
)
SELECT coalesce(proname, relname, ''), on_write FROM risky
LEFT JOIN pg_proc ON pg_proc.oid = id LEFT JOIN pg_class ON pg_class.oid = id
UNION SELECT 'pg_settings', true
"""


class PostgreSQL(Database):
    now = "date_part('epoch', clock_timestamp())"
    statement_age = "date_part('epoch', clock_timestamp() - statement_timestamp())"
    for_update, for_delete, for_share = " FOR NO KEY UPDATE", " FOR UPDATE", " FOR KEY SHARE"
    plain_statements = (
        rf"{PLAIN_STATEMENTS}|merge|begin|commit|lock|notify|set\s+(?:local|constraints|transaction)(?=\s)"
    )
    risky_names_query = _RISKY_NAMES
    returns_id = True

    def __init__(self, connection: Any, cursor: Any, schema: str | None = None) -> None:
        super().__init__(connection, cursor, schema)
        self._pipelines = not connection.settings_dict["OPTIONS"].get("server_side_binding")
        # psycopg2 keeps only the last statement's result.
        self._keeps_results = self._pipelines and connection.Database.__name__ == "psycopg"
        self._waiting: list[Statement] = []
        self._parts: list[Statement] = []  # of the statement that `_chained` is putting together
        self._is_sending = False
        # Outside a transaction, PostgreSQL makes one of the statements that are sent together.
        self._commits_each_trip = False
        self._prepared: PreparedStatements | None = None  # only on a private connection with no pooler between

    # Sending

    def write(self, sql: str, params: Sequence[Any] = ()) -> None:
        (self._parts or self._waiting).append((sql, params))
        if not self._pipelines or (not self._commits_each_trip and text_bytes(params) > LARGE_STATEMENT_BYTES):
            self.flush()

    def execute(self, sql: str, params: Sequence[Any] = ()) -> Any:
        self._waiting.append((sql, params))
        self.flush(results=1)
        return self._cursor

    def rows_of_each(self, queries: Sequence[Statement]) -> list[Rows]:
        if not self._keeps_results:
            return super().rows_of_each(queries)
        self._waiting += queries
        self.flush(results=len(queries))
        return [self._cursor.fetchall() for at in range(len(queries)) if not at or self._cursor.nextset()]

    def flush(self, results: int = 0) -> None:
        """Send what waits, and leave the cursor at the first of the last `results` statements."""
        if not self._waiting:
            return
        waiting, self._waiting, self._is_sending = self._waiting, [], True
        if self._prepared:
            statements = self._prepared.calls(waiting)
        else:
            statements = [READ_COMMITTED] * self._commits_each_trip + [sql for sql, _ in waiting]
        sql, params = ";".join(statements), list(chain.from_iterable(params for _, params in waiting))
        if self._schema:
            sql = sql.replace(" queuety_", f" {self._schema.replace('%', '%%')}.queuety_")
        self._send(sql, params)
        self._is_sending = False
        for _ in statements[results:] if self._keeps_results and results else ():
            self._cursor.nextset()

    def _chained(self, first: Statement, writes: Writes) -> Statement:
        """One statement that makes the writes if `first` gives a row, and then gives one itself."""
        self._parts = parts = [first]
        try:
            writes("EXISTS (SELECT FROM part_0)")
        finally:
            self._parts = []
        named = ", ".join(f"part_{at} AS ({sql})" for at, (sql, _) in enumerate(parts))
        return Frequent(f"WITH {named} SELECT 1 FROM part_0"), list(chain.from_iterable(params for _, params in parts))

    def update_then(self, update: Statement, writes: Writes) -> None:
        self.write(*self._chained((f"{update[0]} RETURNING 1", update[1]), writes))

    def write_if_found(self, query: Statement, writes: Writes) -> bool:
        return bool(self.rows(*self._chained(query, writes)))

    # Statements

    def insert_rows(self, into: str, rows: Sequence[Sequence[Any]], suffix: str = "") -> None:
        """With one parameter for many rows, since psycopg takes longer over each than PostgreSQL takes to store it."""
        if len(rows) <= _FEW_ROWS:
            super().insert_rows(into, rows, suffix)
            return
        table, columns = into.removesuffix(")").split(" (")
        names = columns.replace('"', "").split(", ")
        sql = f"INSERT INTO {into} SELECT {columns} FROM json_populate_recordset(NULL:: {table}, %s) {suffix}"
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            records = [dict(zip(names, row, strict=True)) for row in rows[start : start + _ROWS_PER_INSERT]]
            self.write(sql, [json.dumps(records, ensure_ascii=False)])

    def insert_columns(
        self, into: str, row: Statement, columns: Sequence[tuple[str, Sequence[Any]]], where: str, suffix: str
    ) -> None:
        arrays, params = [], list(row[1])
        for kind, values in columns:  # no stored text holds a line break
            arrays.append("string_to_array(%s, chr(10))" if kind == "text" else f"%s::{kind}[]")
            params.append("\n".join(values) if kind == "text" else f"{{{json.dumps(values)[1:-1]}}}")
        names = [f"column_{at}" for at in range(len(columns))]
        given = f"unnest({', '.join(arrays)}) given ({', '.join(names)})"
        self.write(
            Frequent(f"INSERT INTO {into} SELECT {row[0].format(*names)} FROM {given} WHERE {where} {suffix}"), params
        )

    def _update_found(
        self, update: Statement, found: Statement, scope: Statement, key: str, returning: Statement | None, is_one: bool
    ) -> Rows:
        """By their addresses, which takes no second search for them."""
        rows = f"(SELECT ctid {found[0]})" if is_one else f"ANY(ARRAY(SELECT ctid {found[0]}))"
        as_sent, params = Frequent if is_one else str, [*update[1], *found[1]]
        if returning:
            return self.rows(as_sent(f"{update[0]} ctid = {rows} RETURNING {returning[0]}"), [*params, *returning[1]])
        self.write(as_sent(f"{update[0]} ctid = {rows}"), params)
        return []

    def book(self, update: str, where: str, key: str, *, wait_before: str, wait_after: str) -> float | None:
        if self._commits_each_trip:  # or every slot would wait for this row until the last one's booking was on disk
            self.write("SET LOCAL synchronous_commit = off")
        return next(iter(self.column(f"{update} {where} RETURNING {wait_after}", [key])), None)

    def at_indexes(self, step: StepId, indexes: Collection[int], table: str = "queuety_branch") -> str:
        """Until it has analysed a new run's rows, it takes them for a few, and would read them all to answer IN."""
        one = f'{of_step(step, table)} AND "index" BETWEEN i AND i'
        row = f'SELECT ctid FROM {table} WHERE {one} ORDER BY "index" LIMIT 1'
        return f"ctid = ANY(ARRAY(SELECT ({row}) FROM unnest('{{{numbers(indexes)}}}'::int[]) i))"

    def check_deferred_constraints(self) -> None:
        self.write("SET CONSTRAINTS ALL IMMEDIATE")

    def schema(self) -> str | None:
        sql = "SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = 'queuety_run'::regclass"
        return str(self.column(sql)[0])

    # Transactions

    def make_private(self, idle_seconds: int) -> None:
        """A pooler, such as PgBouncer, gives it a process id that is no server's. Nothing may be kept behind one."""
        if self._pipelines and self.column("SELECT pg_backend_pid()") == [self.connection.connection.info.backend_pid]:
            self.write("SET plan_cache_mode = force_generic_plan")
            self.write("SET default_transaction_isolation = 'read committed'")
            self.write(f"SET idle_in_transaction_session_timeout = {idle_seconds * 1000}")
            self.flush()
            self._prepared = PreparedStatements()

    def begin(self, idle_seconds: int) -> None:
        self.write("BEGIN ISOLATION LEVEL READ COMMITTED")
        self.limit_idle_time(idle_seconds)

    def limit_idle_time(self, seconds: int) -> None:
        if not self._prepared:
            self.write(f"SET LOCAL idle_in_transaction_session_timeout = {seconds * 1000}")

    def in_short_transaction(self, work: Callable[[], T], idle_seconds: int, *, autocommit: bool) -> T:
        if not self._pipelines:
            return self.in_transaction(work, idle_seconds)
        self._commits_each_trip = True
        result = work()
        self.flush()
        self._commits_each_trip = False
        return result

    def _roll_back(self) -> None:
        if self._prepared and self._is_sending:
            self._prepared.forget()
        self._waiting, self._commits_each_trip, self._is_sending = [], False, False
        # psycopg2's own rollback() knows nothing of our BEGIN. Ours avoids a warning if there was none.
        self._cursor.execute("SELECT 1" if self.is_open_and_idle(self.connection.connection) else "ROLLBACK")

    def has_snapshot(self) -> bool:
        return "committed" not in self.column("SHOW transaction_isolation")[0]

    # Errors and connections

    @classmethod
    def error_kind(cls, error: db.Error) -> str | None:
        if (code := getattr(error.__cause__, "sqlstate", None) or getattr(error.__cause__, "pgcode", None)) is None:
            return "lost" if isinstance(error, db.OperationalError) else None
        return next((kind for kind, codes in _ERRORS.items() if code.startswith(codes)), None)

    @classmethod
    def is_open_and_idle(cls, driver: Any) -> bool:
        return not driver.closed and driver.info.transaction_status == 0

    @classmethod
    def reset_statement(cls, connection: Any) -> str | None:
        if connection.settings_dict["OPTIONS"].get("prepare_threshold") is not None:
            return None  # older versions of psycopg would go on using the statements that they had prepared
        # Behind a pooler the reset would reach some other session. psycopg2 sets DateStyle if it is not ISO.
        with connection.create_cursor() as cursor:
            cursor.execute("SELECT pg_backend_pid(), reset_val FROM pg_settings WHERE name = 'DateStyle'")
            process, date_style = cursor.fetchone()
        is_direct = process == connection.connection.info.backend_pid
        return "DISCARD ALL" if is_direct and date_style.startswith("ISO") else None

    @classmethod
    def replica_lag(cls, connection: Any) -> float:
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_is_in_recovery()")
            if cursor.fetchone()[0]:
                raise SetupError(f"The database {connection.alias!r} is a replica. Ask its primary for the lag.")
            cursor.execute(_REPLICA_LAGS)
            replicas = cursor.fetchall()
        if any(state is None for state, _ in replicas):
            raise SetupError("The database's user may not see how far its replicas are. Grant it pg_read_all_stats.")
        if any(lag is None for _, lag in replicas):
            raise DatabaseUnavailable("A replica is catching up, and has yet to say how far behind it is.")
        return max((float(lag) for _, lag in replicas), default=0.0)
