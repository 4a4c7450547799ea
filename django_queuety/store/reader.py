"""The statements that need no run's lock. `queuety_celery.store.Reader` describes them."""

from collections.abc import Collection, Sequence
from typing import Any

from queuety_celery.definition.options import is_name
from queuety_celery.records import BranchRow, BranchStatus, Claim, Page, Run, RunStatus, Standing, StepStatus, Visit

from .session import Session, marks
from .tables import BRANCHES, CLAIMS, RUNS, VISITS, R, Table

UNFINISHED = "status IN ('running', 'waiting', 'paused')"
OF_VISIT = "run_id = %s AND visit = %s"


class SqlReader:
    def __init__(self, session: Session) -> None:
        self._db = session
        self._now = session.dialect.now
        # A whole number, so that PostgreSQL can compare it with an index.
        self._microseconds = f"CAST({self._now} * 1e6 AS {'SIGNED' if session.vendor == 'mysql' else 'BIGINT'})"

    def _select(self, table: Table[R], where: str, *params: Any) -> list[R]:
        return [table.load(row) for row in self._db.rows(f"{table.select} WHERE {where}", params)]

    def now(self) -> float:
        return float(self._db.column(f"SELECT {self._now}")[0])

    def run(self, run_id: int) -> Run | None:
        return next(iter(self._select(RUNS, "id = %s AND NOT pruned", run_id)), None)

    def run_with_key(self, idempotency: str) -> Run | None:
        return next(iter(self._select(RUNS, "idempotency = %s", idempotency)), None)

    def unfinished_twin(self, name: str, fingerprint_start: str) -> int | None:
        sql = f"SELECT id FROM queuety_run WHERE name = %s AND {UNFINISHED} AND fingerprint LIKE %s LIMIT 1"
        return next(iter(self._db.column(sql, [name, f"{fingerprint_start}%"])), None)

    def unfinished_runs(self) -> list[int]:
        return self._db.column(f"SELECT id FROM queuety_run WHERE {UNFINISHED} ORDER BY id")

    def visit(self, run_id: int, number: int) -> Visit | None:
        return next(iter(self._select(VISITS, 'run_id = %s AND "number" = %s', run_id, number)), None)

    def visits(self, run_id: int, name: str | None = None) -> list[Visit]:
        if name is None:
            return self._select(VISITS, 'run_id = %s ORDER BY "number" DESC', run_id)
        if not is_name(name):  # PostgreSQL would refuse even to look for a NUL
            return []
        named = self._select(VISITS, 'run_id = %s AND name = %s ORDER BY "number" DESC', run_id, name)
        return [visit for visit in named if visit.name == name]  # MariaDB ignores case

    def claims_on(self, visit: Visit) -> list[Claim]:
        return self._select(CLAIMS, OF_VISIT, visit.run_id, visit.number)

    def branches(self, visit: Visit, status: BranchStatus | None, start: int, limit: int) -> list[BranchRow]:
        which = "" if status is None else f"AND status = '{status}'"
        if status not in (None, BranchStatus.PENDING):
            which += " AND due_at = 0"  # true of them all, and it lets the status index give the order
        where = f'{OF_VISIT} {which} AND "index" >= %s ORDER BY "index" LIMIT %s'
        return self._select(BRANCHES, where, visit.run_id, visit.number, start, limit)

    def due_branches(self, visit: Visit, now: float | None, limit: int) -> list[BranchRow]:
        where = f"{OF_VISIT} AND status = 'pending' AND due_at <= %s ORDER BY due_at, \"index\" LIMIT %s"
        return self._select(BRANCHES, where, visit.run_id, visit.number, 1e300 if now is None else now, limit)

    def outputs(self, visit: Visit, start: int, stop: int) -> Sequence[tuple[Any, ...]]:
        return self._db.rows(
            f"SELECT \"index\", id, output FROM queuety_branch WHERE {OF_VISIT} AND status = 'succeeded' "
            'AND due_at = 0 AND "index" >= %s AND "index" < %s ORDER BY "index"',
            [visit.run_id, visit.number, start, stop],
        )

    def pages(self, family: int, digest: str, element: int, limit: int) -> list[Page]:
        rows = self._db.rows(
            'SELECT "first", "last", "text" FROM queuety_value '
            'WHERE run_id = %s AND digest = %s AND "last" >= %s ORDER BY "last" LIMIT %s',
            [family, digest, element, limit],
        )
        return [Page(digest, *row) for row in rows]

    def renew(self, tokens: Collection[str], seconds: float) -> None:
        listed = sorted(tokens)
        self._db.count(
            f"UPDATE queuety_claim SET expires_at = {self._now} + %s, overdue = FALSE WHERE token IN ({marks(listed)})",
            [seconds, *listed],
        )

    def standings(self, tokens: Collection[str]) -> dict[str, Standing]:
        listed = list(tokens)
        rows = self._db.rows(
            "SELECT c.token, s.status, r.status FROM queuety_claim c JOIN queuety_run r ON r.id = c.run_id "
            f'JOIN queuety_step s ON s.run_id = c.run_id AND s."number" = c.visit WHERE c.token IN ({marks(listed)})',
            listed,
        )
        return {token: Standing(StepStatus(step), RunStatus(run)) for token, step, run in rows}

    def expired_claims(self, limit: int) -> list[Claim]:
        return self._select(CLAIMS, f"expires_at <= {self._now} LIMIT %s", limit)

    def mark_overdue(self, tokens: Collection[str], grace: float) -> None:
        listed = sorted(tokens)
        self._db.count(
            f"UPDATE queuety_claim SET overdue = TRUE, expires_at = {self._now} + %s "
            f"WHERE token IN ({marks(listed)}) AND NOT overdue AND expires_at <= {self._now}",
            [grace, *listed],
        )

    def mark_lost(self, task_id: str, holder: str) -> None:
        self._db.count(
            "UPDATE queuety_claim SET overdue = TRUE, expires_at = 0 WHERE task_id = %s AND holder = %s",
            [task_id, holder],
        )

    def due_runs(self, limit: int) -> list[int]:
        # The time is a subquery so that PostgreSQL reads it once, and can use the index.
        # The lower bound makes it do so even on a table that it has yet to analyse.
        sql = f"SELECT id FROM queuety_run WHERE due_at BETWEEN 0 AND (SELECT {self._now}) ORDER BY due_at LIMIT %s"
        due = self._db.column(sql, [limit])
        addressed = self._db.column("SELECT run_id FROM queuety_letter ORDER BY id LIMIT %s", [limit])
        return list(dict.fromkeys(due + addressed))

    def stale_routes(self) -> list[str]:
        # One index probe for each route, however long its backlog.
        sql = (
            f"SELECT route, stale_at <= {self._now} FROM queuety_run WHERE route > %s ORDER BY route, stale_at LIMIT 1"
        )
        stale, route = [], ""
        while rows := self._db.rows(sql, [route]):
            route, is_stale = rows[0]
            if is_stale:
                stale.append(route)
        return stale

    def stale_runs(self, route: str, cutoff: float, limit: int) -> list[int]:
        sql = "SELECT id FROM queuety_run WHERE route = %s AND stale_at <= %s ORDER BY stale_at LIMIT %s"
        return self._db.column(sql, [route, cutoff, limit])

    def unreported_runs(self, limit: int) -> list[Run]:
        return self._select(RUNS, f"report_due <= (SELECT {self._microseconds}) ORDER BY report_due LIMIT %s", limit)

    def postpone_report(self, run: Run) -> None:
        self._db.count(f"UPDATE queuety_run SET report_due = {self._microseconds} + 5000000 WHERE id = %s", [run.id])

    def mark_reported(self, run: Run) -> None:
        self._db.count(
            "UPDATE queuety_run SET report_due = CASE WHEN report_due = %s THEN NULL "
            "ELSE COALESCE(report_due, %s) END WHERE id = %s",
            [run.report_due, (run.report_due or 0) + 1, run.id],
        )
