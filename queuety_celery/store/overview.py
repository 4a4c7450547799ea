"""The queries behind statuses, the search for runs and the stats."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ..records.limits import Backlog
from ..records.refs import digest
from ..records.runs import Run, RunStatus, StepId, StepRun
from .range_rows import HAS_BRANCHES
from .session import Rows, Session, marks, numbers
from .tables import RUNS, STEPS

UNFINISHED = "status IN ('running', 'waiting', 'paused')"
# The ranges of the step run `s`. The lower bound spares the index entries of deleted ones.
RANGES_OF_S = (
    'FROM queuety_range g WHERE g.run_id = s.run_id AND g.step_number = s."number" AND g."number" >= s.oldest_range'
)
# The branches that run in the leased range `g`: a whole chunk, one of a batch, and none in a read or a check.
RUNNING_IN_G = f'CASE WHEN NOT {HAS_BRANCHES} THEN 0 WHEN s.in_chunks THEN g."size" ELSE 1 END'
_QUEUED = "FROM queuety_branch b WHERE b.run_id = {} AND b.visit = {} AND b.status = 'pending' AND b.due_at >= 0"
# A worker that has crashed, or cannot reach the database, may be back within this time.
_RESTART_SECONDS = 300


class RunFilter(NamedTuple):
    """What `Reader.find_runs` looks for. A part that is empty matches every run."""

    name: str | None
    statuses: Collection[RunStatus]
    tags: Mapping[str, str]
    children: bool = True


class WaitingChild(NamedTuple):
    """An unfinished child whose current step may be waiting for something."""

    step: StepRun  # with its running branches in `in_flight`
    parent: StepId
    needs_person: bool  # it is paused, or cannot be read
    handed_off: int  # its branches that run outside a slot
    last_due: float | None  # of its queued rows
    definition: str  # these three are its run's
    path: str
    overrides: str | None


class Overview:
    def __init__(self, session: Session) -> None:
        self._db = session
        self._now = session.now
        self._has_worker: dict[str | None, bool] = {}  # asked once for a list of runs

    def find_runs(self, wanted: RunFilter, before: int, limit: int) -> list[int]:
        """Newest first, from below the id `before`. Some databases also give names and tags that differ in case."""
        tables, key = ["queuety_run r"], "t0.run_id" if wanted.tags else "r.id"
        conditions, params = [f"{key} < %s", "NOT r.pruned"], list[object]([before])
        for number, tag in enumerate(wanted.tags.items()):
            tables.append(f"queuety_tag t{number} ON t{number}.run_id = r.id")
            conditions.append(f"t{number}.name = %s AND t{number}.value = %s")
            params += tag
        if wanted.name is not None:
            conditions.append("r.name = %s")
            params.append(wanted.name)
        if statuses := [status.value for status in wanted.statuses]:
            conditions.append(f"r.status IN ({marks(statuses)})")
            params += statuses
        if not wanted.children:
            conditions.append("r.parent_id IS NULL")
        sql = f"SELECT r.id FROM {' JOIN '.join(tables)} WHERE {' AND '.join(conditions)} ORDER BY {key} DESC LIMIT %s"
        return self._db.column(sql, [*params, limit])

    def has_worker(self, queue: str | None) -> bool:
        """Whether a live worker consumes the queue, or with None any queue."""
        if queue not in self._has_worker:
            which, params = ("", []) if queue is None else ("AND queue = %s", [digest(queue)])
            sql = f"SELECT 1 FROM queuety_consumer WHERE expires_at > {self._now} {which} LIMIT 1"
            self._has_worker[queue] = bool(self._db.rows(sql, params))
        return self._has_worker[queue]

    def has_older_worker(self, queue: str | None) -> bool:
        """Whether a worker of 0.2.0 consumes it, or may soon. That would run a task without looking at its ticket."""
        which, params = ("", []) if queue is None else ("AND queue = %s", [digest(queue)])
        is_recent = f"expires_at > {self._now} - {_RESTART_SECONDS}"
        sql = f"SELECT 1 FROM queuety_consumer WHERE {is_recent} AND NOT reads_tickets {which} LIMIT 1"
        return bool(self._db.rows(sql, params))

    @property
    def _is_live(self) -> str:
        return f"g.state = 'leased' AND NOT g.overdue AND g.expires_at > {self._now}"

    def activity(self, step: StepRun) -> tuple[int, float, int]:
        """Its live leases, the mean of the times at which they were taken, and its branches outside a slot."""
        of_step = 'g.run_id = %s AND g.step_number = %s AND g."number" >= %s'
        handed_off = 'SELECT in_flight FROM queuety_step WHERE run_id = %s AND "number" = %s'
        ((count, mean, outside),) = self._db.rows(
            f"SELECT COUNT(*), AVG(g.leased_at), ({handed_off}) FROM queuety_range g "
            f"WHERE {of_step} AND {self._is_live}",
            [*step.id, *step.id, step.oldest_range],
        )
        return count, float(mean or 0), outside or 0

    def due_times(self, step: StepRun, first: int) -> list[float]:
        """Those of so many of its queued rows, earliest first, and then that of the last."""
        sql = f"SELECT b.due_at {_QUEUED.format('%s', '%s')} ORDER BY b.due_at"
        queries = [(f"{sql} {order} LIMIT {count:d}", step.id) for order, count in (("", first), ("DESC", 1)) if count]
        return [due_at for rows in self._db.rows_of_each(queries) for (due_at,) in rows]

    def waiting_children(self, parents: Collection[StepId]) -> list[WaitingChild]:
        """It looks at each unfinished child of these steps, so the caller must know that they are few enough."""
        children = (
            "SELECT id AS child, step_number AS at_step, parent_id, parent_step, definition, path, overrides, "
            "status = 'paused' OR problem IS NOT NULL AS needs_person FROM queuety_run "
            # The limit keeps the subquery whole, so that it is read first.
            f"WHERE parent_id IN ({numbers([run_id for run_id, _ in parents])}) AND {UNFINISHED} LIMIT {2**62}"
        )
        may_wait = (
            "needs_person OR s.queued > 0 OR s.in_flight > 0 OR s.is_limited OR s.kind = 'wait_for_signal' "
            "OR s.source IS NOT NULL OR COALESCE(s.wake_at, s.quiet_until, s.missing_since) IS NOT NULL"
        )
        queued = _QUEUED.format("s.run_id", 's."number"')
        rows = self._db.rows(
            f"SELECT {STEPS.columns}, parent_id, parent_step, needs_person, "
            f"CASE WHEN s.is_limited THEN (SELECT SUM({RUNNING_IN_G}) {RANGES_OF_S} AND g.state = 'leased') END, "
            f"CASE WHEN s.queued > 1 THEN (SELECT b.due_at {queued} ORDER BY b.due_at DESC LIMIT 1) END, "
            f"definition, path, overrides FROM ({children}) children "
            f'JOIN queuety_step s ON s.run_id = child AND s."number" = at_step WHERE {may_wait}'
        )
        found = []
        for row in rows:
            parent_id, parent_step, needs_person, running, *rest = row[-8:]
            if (parent := StepId(parent_id, parent_step)) in parents:
                step = STEPS.load(row)
                found.append(WaitingChild(step, parent, bool(needs_person), step.in_flight, *rest))
                step.in_flight += int(running or 0)
        return found

    def has_live_lease_below(self, run_id: int) -> bool:
        """Whether a child of the run has one, or for a root, any descendant."""
        # From the leases, of which a cluster has few, and not from the children.
        is_below = "(SELECT r.parent_id = %s OR r.root_id = %s FROM queuety_run r WHERE r.id = g.run_id)"
        sql = f"SELECT 1 FROM queuety_range g WHERE {self._is_live} AND {is_below} LIMIT 1"
        return bool(self._db.rows(sql, [run_id] * 2))

    def some_children(self, run_id: int, limit: int) -> list[Run]:
        """Up to `limit` for each unfinished status."""
        sql = f"{RUNS.select} WHERE parent_id = %s AND status = %s LIMIT %s"
        queries = [(sql, [run_id, status.value, limit]) for status in RunStatus if not status.finished]
        return [RUNS.load(row) for rows in self._db.rows_of_each(queries) for row in rows]

    def backlogs(self, default_route: str) -> dict[str, Backlog]:
        """By route."""
        now, greatest = f"(SELECT {self._now})", self._db.greatest
        is_free = "g.state IN ('ready', 'offered', 'sent')"
        due_rows = (
            'SELECT COUNT(*) FROM queuety_branch b WHERE b.run_id = s.run_id AND b.visit = s."number" '
            f"AND b.status = 'pending' AND b.due_at BETWEEN 0 AND {now}"
        )
        # A row for each step: all that is in no range, and what of that is due. An overdue timer needs a worker too.
        outside = (
            "SELECT COALESCE(s.route, r.route, %s) AS route, s.due_since AS since, "
            's."end" - s."cursor" + s.queued AS branches, '
            "CASE WHEN r.status <> 'running' OR s.is_limited OR s.missing_since IS NOT NULL THEN 0 "
            f'ELSE s."end" - s."cursor" + CASE WHEN s.next_due <= {now} THEN ({due_rows}) ELSE 0 END END AS due, '
            f"CASE WHEN r.due_at <= {now} AND r.route IS NULL AND r.status <> 'paused' "
            "THEN CASE WHEN r.due_at > 0 THEN r.due_at ELSE s.started_at END END AS overdue_since, "
            "s.route IS NOT NULL OR r.status = 'running' AS has_branches "
            'FROM queuety_run r JOIN queuety_step s ON s.run_id = r.id AND s."number" = r.step_number '
            f"WHERE r.{UNFINISHED} AND s.status = 'open'"
        )
        due = f"{greatest}(due, CASE WHEN overdue_since IS NULL THEN 0 ELSE 1 END)"
        queries = [
            (
                f"SELECT route, SUM({due}), 0, "
                f"SUM(CASE WHEN has_branches THEN {greatest}(branches - {due}, 0) ELSE 0 END), "
                # The limit keeps the subquery whole, so that its rows are counted once.
                f"{now} - MIN(COALESCE(since, overdue_since)) FROM ({outside} LIMIT {2**62}) steps GROUP BY route",
                [default_route],
            ),
            (
                "SELECT g.route, "
                f"""SUM(CASE WHEN g.state = 'leased' AND {HAS_BRANCHES} THEN g."size" - {RUNNING_IN_G} """
                f"""WHEN {is_free} AND NOT (g.state = 'ready' AND s.is_limited) THEN g."size" ELSE 0 END), """
                f"SUM(CASE WHEN g.state = 'leased' THEN {RUNNING_IN_G} ELSE 0 END), "
                """SUM(CASE WHEN g.state = 'ready' AND s.is_limited THEN g."size" ELSE 0 END), """
                f"{now} - MIN(CASE WHEN {is_free} THEN s.due_since END) FROM queuety_range g "
                'JOIN queuety_step s ON s.run_id = g.run_id AND s."number" = g.step_number GROUP BY g.route',
                [],
            ),
        ]
        found: dict[str, Backlog] = defaultdict(Backlog)
        for rows in self._db.rows_of_each(queries):
            for route, *counts, age in rows:
                found[route] = found[route].plus(Backlog(*map(int, counts), None if age is None else float(age)))  # type: ignore[call-arg]
        return {route: backlog for route, backlog in found.items() if any(backlog[:3])}

    def run_counts(self) -> dict[str, dict[RunStatus, int]]:
        """By the workflow's name."""
        counts: dict[str, dict[RunStatus, int]] = defaultdict(dict)
        sql = "SELECT name, status, pruned, COUNT(*) FROM queuety_run GROUP BY name, status, pruned"
        for name, status, is_pruned, count in self._db.rows(sql):
            if not is_pruned:
                counts[name][RunStatus(status)] = count
        return dict(counts)

    def hold_counts(self) -> Rows:
        """The name of a workflow, a reason, and how many of its running runs are held for that."""
        reason = (
            "CASE WHEN s.hold_message IS NOT NULL THEN 'held' WHEN s.outage_seconds IS NOT NULL THEN 'outage' "
            f"WHEN s.hold_reason = 'rate_limit' AND s.quiet_until > {self._now} THEN 'rate_limit' END"
        )
        steps = (
            f"SELECT r.name, {reason} AS reason FROM queuety_run r JOIN queuety_step s ON s.run_id = r.id "
            "AND s.\"number\" = r.step_number WHERE r.status = 'running' AND s.status = 'open'"
        )
        return self._db.rows(
            f"SELECT name, reason, COUNT(*) FROM ({steps}) steps WHERE reason IS NOT NULL GROUP BY 1, 2"
        )

    def late_counts(self) -> dict[str, int]:
        """By the workflow's name, the unfinished runs that are past their `warn_after`."""
        sql = f"SELECT name, COUNT(*) FROM queuety_run WHERE {UNFINISHED} AND late_at <= {self._now} GROUP BY name"
        return dict(self._db.rows(sql))

    def failure_ages(self) -> dict[str, float]:
        """By the workflow's name, the seconds since the end of its latest run that is still failed."""
        failed = "FROM queuety_run WHERE status = 'failed' AND NOT pruned"
        rows = self._db.rows(f"SELECT name, {self._now} - MAX(finished_at) {failed} GROUP BY name")
        return {name: float(seconds) for name, seconds in rows}
