"""The queries that change nothing."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any, NamedTuple

from ..records import refs
from ..records.branches import BranchRow, BranchStatus
from ..records.ranges import LeaseStatus, Range, RangeState, RangeSummary
from ..records.runs import Run, RunOutcome, RunStatus, StepId, StepRun, StepStatus
from ..records.values import Page
from .failures import FailureQueries
from .history import HistoryQueries
from .overview import RANGES_OF_S, RUNNING_IN_G, UNFINISHED
from .range_rows import RANGES_OF_STEP, SELECT_RANGES, load_range, ranges_query
from .session import Frequent, Rows, Session, numbers
from .tables import BRANCHES, RUNS, STEPS, R, Table

OF_STEP = "run_id = %s AND visit = %s"
_ONE_STEP = f'{STEPS.select} WHERE run_id = %s AND "number" = %s'
_IS_PUT_OFF = "EXISTS (SELECT 1 FROM queuety_run r WHERE r.id = {} AND r.problem IS NOT NULL)"
_CONDITIONS_PER_QUERY = 200
# Rows that show work in a run that may have ended, each with the column that names that run.
_SIGNS_OF_WORK = (
    ("id", f"queuety_run WHERE {UNFINISHED} AND parent_id IS NOT NULL"),
    ("run_id", "queuety_range WHERE state = 'leased'"),
    ("run_id", "queuety_handoff WHERE expires_at >= 0"),
    ("run_id", "queuety_run_event WHERE kind IN ('retry', 'cancel')"),
)


class StepToSweep(NamedTuple):
    """A step run with leases that have ended, or reports that have waited."""

    id: StepId
    age: float
    has_unmarked_lease: bool
    can_be_counted: bool


def cursors_digest(step: StepRun) -> str:
    """Names the stored list that has the digest of each of a source's latest cursors."""
    return refs.digest("cursors", str(step.run_id), str(step.number))


class Reader(FailureQueries, HistoryQueries):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        # Added to a query so that it sees the latest rows, where a transaction would otherwise read its snapshot.
        self._latest = ""
        self.statement_limit = session.statement_limit

    def _select(self, table: Table[R], where: str, *params: Any) -> list[R]:
        return [table.load(row) for row in self._rows(f"{table.select} WHERE {where}", params)]

    def _select_ranges(self, where: str, *params: Any) -> list[Range]:
        return list(map(load_range, self._rows(f"{SELECT_RANGES} WHERE {where}", params)))

    def _rows(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        return self._db.rows(sql + self._latest, params)

    def now(self) -> float:
        return float(self._db.column(f"SELECT {self._now}")[0])

    def stamp_and_now(self, name: str) -> tuple[float, float]:
        """The time that `stamp_name` last gave it, or 0, and the present time."""
        sql = f"SELECT (SELECT stamp FROM queuety_named_lock WHERE name = %s), {self._now}"
        ((stamp, now),) = self._db.rows(sql, [name])
        return float(stamp or 0), float(now)

    def run(self, run_id: int) -> Run | None:
        return next(iter(self._select(RUNS, "id = %s AND NOT pruned", run_id)), None)

    def runs(self, run_ids: Collection[int]) -> list[Run]:
        return self._select(RUNS, f"id IN ({numbers(run_ids)}) AND NOT pruned") if run_ids else []

    def secret_of(self, run: Run) -> str:
        """What signs its tokens. Only a root's key is never shown: a child's is that of its parent's branch."""
        return (self.run(run.root_id) or run).key if run.root_id else run.key

    def is_unfinished(self, run_id: int) -> bool:
        return bool(self._rows(f"SELECT 1 FROM queuety_run WHERE id = %s AND {UNFINISHED}", [run_id]))

    def run_with_key(self, idempotency: str) -> Run | None:
        return next(iter(self._select(RUNS, "idempotency = %s", idempotency)), None)

    def unfinished_twin(self, name: str, fingerprint_start: str) -> int | None:
        """A run that is unfinished, or whose branches or descendants may still run."""
        is_twin, params = "name = %s AND fingerprint LIKE %s", [name, f"{fingerprint_start}%"]
        if found := self._rows(f"SELECT id FROM queuety_run WHERE {is_twin} AND {UNFINISHED} LIMIT 1", params):
            return int(found[0][0])
        # From the work, of which there is little, and not from the finished runs. It is one statement, since a run
        # reads an event and becomes unfinished in one transaction.
        at_work = " UNION ".join(f"SELECT {key} AS busy FROM {rows}" for key, rows in _SIGNS_OF_WORK)
        families = f"SELECT busy, COALESCE(root_id, id) AS family FROM ({at_work}) work JOIN queuety_run ON id = busy"
        below = f"SELECT id, busy FROM ({families}) families JOIN queuety_run ON id = family WHERE {is_twin}"
        # An old snapshot may show work that has ended. Looking past it takes locks, so only these are checked.
        still = " OR ".join(
            f"EXISTS (SELECT 1 FROM {rows} AND {key} = %s{self._latest})" for key, rows in _SIGNS_OF_WORK
        )
        for twin, busy in self._db.rows(below, params):
            if self._db.column(f"SELECT {still}", [busy] * len(_SIGNS_OF_WORK))[0]:
                return int(twin)
        return None

    def problem_of(self, run_id: int) -> Rows:
        """A row, if the run exists, with its `problem`, its `problem_since` and the time."""
        return self._db.rows(f"SELECT problem, problem_since, {self._now} FROM queuety_run WHERE id = %s", [run_id])

    def unsettled_runs(self) -> list[int]:
        """Those that are unfinished or have a timer, as a failed one does for its pending branches."""
        return self._db.column(f"SELECT id FROM queuety_run WHERE {UNFINISHED} OR due_at IS NOT NULL ORDER BY id")

    def step(self, run_id: int, number: int) -> StepRun | None:
        rows = self._db.rows(Frequent(_ONE_STEP + self._latest), [run_id, number])
        return STEPS.load(rows[0]) if rows else None

    def steps(self, run_id: int, name: str | None = None) -> list[StepRun]:
        """Newest first."""
        if name is None:
            return self._select(STEPS, 'run_id = %s ORDER BY "number" DESC', run_id)
        if not name.isprintable():  # PostgreSQL would refuse even to look for a NUL
            return []
        named = self._select(STEPS, 'run_id = %s AND name = %s ORDER BY "number" DESC', run_id, name)
        return [step for step in named if step.name == name]  # MariaDB ignores case

    def run_and_step(self, step: StepId) -> tuple[Run, StepRun] | None:
        of_run = Frequent(f"{RUNS.select} WHERE id = %s AND NOT pruned"), [step.run_id]
        runs, steps = self._db.rows_of_each([of_run, (Frequent(_ONE_STEP), step)])
        return (RUNS.load(runs[0]), STEPS.load(steps[0])) if runs and steps else None

    def live_steps(self, wanted: Collection[StepId]) -> dict[StepId, StepRun]:
        """For people: with running branches in `in_flight`, and successes that are yet to be counted in `succeeded`."""
        if not wanted:
            return {}
        by_number: dict[int, list[int]] = defaultdict(list)
        for run_id, number in wanted:
            by_number[number].append(run_id)
        which = " OR ".join(
            f'("number" = {number:d} AND run_id IN ({numbers(ids)}))' for number, ids in by_number.items()
        )
        rows = self._db.rows(
            f"SELECT {STEPS.columns}, (SELECT SUM(g.succeeded) {RANGES_OF_S} AND g.state = 'reported'), "
            f"(SELECT MAX(g.expires_at) {RANGES_OF_S} AND g.state = 'reported' AND g.succeeded > 0), "
            f"(SELECT SUM({RUNNING_IN_G}) {RANGES_OF_S} AND g.state = 'leased') FROM queuety_step s WHERE {which}"
        )
        steps = list(map(STEPS.load, rows))
        for step, (*_, uncounted, reported_at, running) in zip(steps, rows, strict=True):
            step.succeeded += int(uncounted or 0)
            step.progressed_at = max(step.progressed_at or 0, reported_at or 0) or None
            step.in_flight += int(running or 0)
        return {step.id: step for step in steps}

    def ranges(self, step: StepRun) -> list[Range]:
        """By number."""
        return list(map(load_range, self._db.rows(ranges_query(), [*step.id, step.oldest_range])))

    def latest_ranges(self, step: StepRun) -> list[Range]:
        """Unlike `ranges`, it looks past an old snapshot, and then keeps them locked."""
        return self._select_ranges(f'{RANGES_OF_STEP} AND "number" >= %s', *step.id, step.oldest_range)

    def branches(
        self, step: StepRun, status: BranchStatus | None, start: int, limit: int, cut: int = 0
    ) -> list[BranchRow]:
        """By index, from index `start`. With `cut`, only that much of each output and of its details is read."""
        which = "" if status is None else f"AND status = '{status}'"
        if status not in (None, BranchStatus.PENDING):
            which += " AND due_at = 0"  # true of them all, and it lets the status index give the order
        where = f'{OF_STEP} {which} AND "index" >= %s ORDER BY "index" LIMIT %s'
        return self._select_branches(where, [*step.id, start, limit], cut)

    def branches_at(self, step: StepRun, indexes: Collection[int], cut: int = 0) -> list[BranchRow]:
        """By index."""
        where = f'{self._db.at_indexes(step.id, indexes)} ORDER BY "index"'
        return self._select_branches(where, (), cut) if indexes else []

    def _select_branches(self, where: str, params: Sequence[Any], cut: int) -> list[BranchRow]:
        select = (
            re.sub('"(output|details|message)"', rf"SUBSTR(\1, 1, {cut:d})", BRANCHES.select)
            if cut
            else BRANCHES.select
        )
        return list(map(BRANCHES.load, self._rows(f"{select} WHERE {where}", params)))

    def due_branches(
        self, step: StepRun, now: float | None, limit: int, *, has_message: bool | None = None
    ) -> list[BranchRow]:
        """Queued rows, earliest first: those due by `now`, or all."""
        which = {None: "", True: "AND message IS NOT NULL", False: "AND message IS NULL"}[has_message]
        where = f"{OF_STEP} AND status = 'pending' AND due_at BETWEEN 0 AND %s {which}"
        latest = 1e300 if now is None else now
        return self._select(BRANCHES, f'{where} ORDER BY due_at, "index" LIMIT %s', *step.id, latest, limit)

    def troubled_branches(self, step: StepRun, error_type: str | None, status: BranchStatus | None = None) -> list[int]:
        """The indexes of the failed rows, and then of the pending ones that have failed or been deferred."""
        sql, params = f'SELECT "index" FROM queuety_branch WHERE {OF_STEP}', list[object](step.id)
        if error_type is not None:
            sql, params = f"{sql} AND error_type = %s", [*params, error_type]
        conditions = {
            BranchStatus.FAILED: "status = 'failed'",
            BranchStatus.PENDING: "status = 'pending' AND (error_type IS NOT NULL OR deferrals > 0)",
        }
        wanted = [condition for kind, condition in conditions.items() if status in (None, kind)]
        return [index for condition in wanted for index in self._db.column(f"{sql} AND {condition}", params)]

    def outputs(self, step: StepRun, start: int, stop: int) -> Sequence[tuple[Any, ...]]:
        """The index, id and output of the successes in this range of indexes, in order."""
        where = f'{OF_STEP} AND status = \'succeeded\' AND due_at = 0 AND "index" >= %s AND "index" < %s'
        sql = f'SELECT "index", id, output FROM queuety_branch WHERE {where} ORDER BY "index"{self._latest}'
        return self._db.rows(Frequent(sql), [*step.id, start, stop])

    def pages(self, family: int, digest: str, element: int, limit: int) -> list[Page]:
        """In order, from the page that holds `element`."""
        where = 'run_id = %s AND digest = %s AND "last" >= %s ORDER BY "last"'
        sql = f'SELECT "first", "last", "text" FROM queuety_value WHERE {where} LIMIT {limit:d}{self._latest}'
        rows = self._db.rows(Frequent(sql), [family, digest, element])
        return [Page(digest, *row) for row in rows]

    def has_cursor(self, family: int, step: StepRun, cursor: str) -> bool:
        """Whether it is among those that `add_cursor` has kept."""
        sql = 'SELECT 1 FROM queuety_value WHERE run_id = %s AND digest = %s AND "text" = %s LIMIT 1'
        return bool(self._rows(sql, [family, cursors_digest(step), refs.digest(cursor)]))

    def rate_limit(self, key: str) -> tuple[Any, ...]:
        """The last start that it has allowed, and the time until which a `RetryAfter` holds it."""
        rows = self._db.rows('SELECT last_start, held_until FROM queuety_rate_limit WHERE "key" = %s', [key])
        return rows[0] if rows else (0, 0)

    def range_summary(self, step: StepId) -> RangeSummary:
        states = ", ".join(f"EXISTS (SELECT 1 {RANGES_OF_S} AND g.state = '{state}')" for state in RangeState)
        columns = f'group_id, take_from IS NOT NULL, "cursor" < "end" OR next_due <= {self._now}, {states}'
        rows = self._db.rows(
            Frequent(f'SELECT {columns} FROM queuety_step s WHERE run_id = %s AND "number" = %s'), step
        )
        group_id, accepting, has_uncut_work, *present = rows[0] if rows else (None, False, False)
        return RangeSummary(bool(accepting), bool(has_uncut_work), frozenset(compress(RangeState, present)), group_id)

    def leased_with(self, token: str) -> list[Range]:
        return self._select_ranges("state = 'leased' AND token = %s ORDER BY run_id, \"number\"", token)

    def leases(self) -> list[Range]:
        """Those of all runs, newest first. There are no more of them than slots hold."""
        return self._select_ranges("state = 'leased' ORDER BY leased_at DESC")

    def runs_with_sent_ranges(self) -> list[int]:
        return self._db.column("SELECT DISTINCT run_id FROM queuety_range WHERE state = 'sent' ORDER BY run_id")

    def lease_statuses(self, leased: Collection[Range]) -> dict[tuple[StepId, int], LeaseStatus]:
        """By step and number, for those that are still leased."""
        by_step: dict[StepId, list[int]] = defaultdict(list)
        for range_ in leased:
            by_step[range_.step_id].append(range_.number)
        conditions = [
            f'(g.run_id = {run_id:d} AND g.step_number = {number:d} AND g."number" IN ({numbers(own)}))'
            for (run_id, number), own in by_step.items()
        ]
        return {
            (StepId(run_id, step_number), number): LeaseStatus(StepStatus(step), RunStatus(run))
            for start in range(0, len(conditions), _CONDITIONS_PER_QUERY)
            for run_id, step_number, number, step, run in self._db.rows(
                'SELECT g.run_id, g.step_number, g."number", s.status, r.status FROM queuety_range g '
                'JOIN queuety_step s ON s.run_id = g.run_id AND s."number" = g.step_number '
                f"JOIN queuety_run r ON r.id = g.run_id "
                f"WHERE {' OR '.join(conditions[start : start + _CONDITIONS_PER_QUERY])}"
            )
        }

    def schema(self) -> str | None:
        """Where the tables are, on a database on which a handler can change where they are looked for."""
        return self._db.schema()

    def expired_ranges(self, lookback: float, report_age: float, limit: int) -> list[StepToSweep]:
        """Oldest first, from `lookback` seconds ago. Younger reports, and runs that are put off, are left out."""
        # The time is a subquery so that PostgreSQL reads it once, and can use the index.
        now = f"(SELECT {self._now})"
        expired = f"FROM queuety_range g WHERE expires_at BETWEEN {now} - %s AND {now}"
        rows = self._db.rows(
            f"SELECT run_id, step_number, {now} - MIN(expires_at), "
            "MAX(CASE WHEN state = 'leased' AND NOT overdue THEN 1 ELSE 0 END), "
            "MAX(CASE WHEN state = 'reported' OR overdue THEN 1 ELSE 0 END) "
            f"{expired} GROUP BY run_id, step_number "
            f"HAVING (MIN(expires_at) < {now} - {report_age!r} OR MIN(state) = 'leased') "
            f"AND NOT {_IS_PUT_OFF.format('g.run_id')} ORDER BY 3 DESC LIMIT %s",
            [lookback, limit],
        )
        return [
            StepToSweep(StepId(run_id, number), float(age), bool(unmarked), bool(countable))
            for run_id, number, age, unmarked, countable in rows
        ]

    def due_runs(self, limit: int, *, newest: bool) -> list[int]:
        """Runs with a timer that is due or an event to read. Those that are locked or put off are left out."""
        order = "DESC" if newest else ""
        # The lower bound makes PostgreSQL use the index even on a table that it has yet to analyse.
        due_sql = (
            f"SELECT id FROM queuety_run WHERE due_at BETWEEN 0 AND (SELECT {self._now}) ORDER BY due_at {order} "
            f"LIMIT %s{self._db.skip_locked and self._db.for_update + self._db.skip_locked}"
        )
        events_sql = (
            f"SELECT run_id FROM queuety_run_event e GROUP BY run_id HAVING NOT {_IS_PUT_OFF.format('e.run_id')} "
            f"ORDER BY MIN(id) {order} LIMIT %s"
        )
        due, with_events = self._db.rows_of_each([(due_sql, [limit]), (events_sql, [limit])])
        return list(dict.fromkeys(run_id for (run_id,) in (*due, *with_events)))

    def routes(self) -> dict[str, bool]:
        """Those on which some run has wake-ups waiting, and whether any is stale. Each takes one look at an index."""
        first = "FROM queuety_run WHERE route > %s ORDER BY route, stale_at LIMIT 1"
        found: dict[str, bool] = {}
        while rows := self._db.rows(f"SELECT route, stale_at <= {self._now} {first}", [next(reversed(found), "")]):
            found[rows[0][0]] = bool(rows[0][1])
        return found

    def stale_runs(self, route: str, cutoff: float, limit: int) -> Rows:
        """Their ids and `stale_at`, oldest first."""
        sql = "SELECT id, stale_at FROM queuety_run WHERE route = %s AND stale_at <= %s ORDER BY stale_at LIMIT %s"
        return self._db.rows(sql, [route, cutoff, limit])

    def unreported_runs(self, limit: int) -> list[RunOutcome]:
        microseconds = f"CAST({self._now} * 1e6 AS {self._db.big_integer})"  # whole, so that an index can serve
        rows = self._db.rows(
            "SELECT id, name, status, error, task_id, report_due, flow LIKE '%%hands_off%%' FROM queuety_run "
            f"WHERE report_due <= (SELECT {microseconds}) ORDER BY report_due LIMIT %s",
            [limit],
        )
        return [RunOutcome(run_id, name, RunStatus(status), *rest) for run_id, name, status, *rest in rows]
