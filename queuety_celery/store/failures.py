"""The queries that say what has failed, what became of it, and which runs need a person."""

from collections.abc import Collection
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

from ..batching import in_batches
from ..errors import UnreadableRun
from ..records.runs import Run, StepId, StepRun
from .overview import UNFINISHED, Overview
from .session import Rows, marks, numbers
from .tables import RUNS, STEPS

_IDS = "<ids>"
_FLOW_OF_A_DRY_RUN = '%"dry_run":true%'
_TOLERATED = "s.mode = 'all_settled' AND s.status = 'succeeded'"
_IS_PASSED = (
    'EXISTS (SELECT 1 FROM queuety_step n WHERE n.run_id = s.run_id AND n."number" > s."number" AND n.track = \'main\')'
)
# Not the losers of a race that was won, nor a wait or a hook that failed before a retry took the run further.
_HAS_FAILURES = f"s.failed > 0 AND ({_TOLERATED} OR s.status <> 'succeeded' AND NOT {_IS_PASSED})"
_STEPS_AND_RUNS = "queuety_step s JOIN queuety_run r ON r.id = s.run_id"
# The order makes a planner use the index, even where one run has most of the children.
_HAS_CHILDREN = "(SELECT c.status FROM queuety_run c WHERE c.parent_id = r.id ORDER BY c.status LIMIT 1) IS NOT NULL"
_HAS_LINKED_RUNS = "(SELECT l.id FROM queuety_run l WHERE l.source_id = r.id LIMIT 1) IS NOT NULL"
_ABOVE = "COALESCE(r.parent_id, r.source_id)"
_IS_STOPPED_CHILD = "r.parent_id IS NOT NULL AND r.status IN ('failed', 'cancelled')"
_IS_FAILED = "b.status = 'failed' AND b.due_at = 0"


class Above(StrEnum):
    """Ways to say which run is above the run `r`."""

    PARENT = "r.parent_id"
    PARENT_OR_RETRIED = _ABOVE
    # A failed or cancelled child is one failure, at its parent's branch, whatever has failed below it.
    COUNTED_IN = f"CASE WHEN NOT ({_IS_STOPPED_CHILD}) THEN {_ABOVE} END"
    PARENT_UNLESS_STOPPED = f"CASE WHEN NOT ({_IS_STOPPED_CHILD}) THEN r.parent_id END"


class Recovery(NamedTuple):
    """A failed branch whose child has since completed by a retry of its own."""

    step: StepId
    step_key: str
    branch: int
    child_id: int


class Scope(NamedTuple):
    """Some runs, and all the runs of some families."""

    run_ids: Collection[int]
    families: Collection[int]


def _within(scope: Scope | None) -> str:
    if scope is None:
        return "NOT r.pruned"
    of_families = f" OR r.root_id IN ({numbers(scope.families)})" if scope.families else ""
    return f"NOT r.pruned AND (r.id IN ({numbers(scope.run_ids)}){of_families})"


class FailureQueries(Overview):
    def _for_ids(self, ids: Collection[int], *statements: str) -> Rows:
        """The rows of the statements for any number of ids, which replace `_IDS` a batch at a time, highest first."""
        listed = sorted(ids, reverse=True)
        batches = map(numbers, in_batches(listed))
        queries = ([(sql.replace(_IDS, batch), ()) for sql in statements] for batch in batches)
        return [row for of_batch in queries for rows in self._db.rows_of_each(of_batch) for row in rows]

    def failing_steps(self, run_ids: Collection[int]) -> list[StepRun]:
        """Newest run first."""
        sql = f"SELECT {STEPS.columns} FROM queuety_step s WHERE s.run_id IN ({_IDS}) AND {_HAS_FAILURES}"
        return list(map(STEPS.load, self._for_ids(run_ids, f'{sql} ORDER BY s.run_id DESC, s."number"')))

    def readable_runs(self, ids: Collection[int], where: str = f"id IN ({_IDS})") -> dict[int, Run]:
        """One damaged run must not hide the failures of all the others."""
        runs = []
        for row in self._for_ids(ids, f"{RUNS.select} WHERE {where} AND NOT pruned ORDER BY id"):
            with suppress(UnreadableRun):
                runs.append(RUNS.load(row))
        return {run.id: run for run in runs}

    def stopped_children(self, run_ids: Collection[int]) -> dict[int, Run]:
        """Those of these runs that are failed or cancelled children."""
        sql = f"SELECT r.id FROM queuety_run r WHERE r.id IN ({_IDS}) AND {_IS_STOPPED_CHILD}"
        return self.readable_runs([run_id for (run_id,) in self._for_ids(run_ids, sql)])

    def unpruned_among(self, run_ids: Collection[int]) -> list[int]:
        return self._db.column(f"SELECT id FROM queuety_run WHERE id IN ({numbers(run_ids)}) AND NOT pruned")

    def with_runs_below(self, run_ids: Collection[int]) -> dict[int, int]:
        """The family of each of these runs that has a child or a linked run."""
        sql = f"SELECT r.id, COALESCE(r.root_id, r.id) FROM queuety_run r WHERE r.id IN ({_IDS})"
        return dict(self._for_ids(run_ids, f"{sql} AND ({_HAS_CHILDREN} OR {_HAS_LINKED_RUNS})"))

    def runs_above(self, run_ids: Collection[int], above: Above) -> Rows:
        """Pairs of one of these runs, and a run that is anywhere above it."""
        # A subquery, since for a join a planner may read all the runs.
        sql = (
            f"WITH RECURSIVE way (lowest, higher) AS (SELECT r.id, {above} FROM queuety_run r WHERE r.id IN ({_IDS}) "
            f"UNION ALL SELECT lowest, (SELECT {above} FROM queuety_run r WHERE r.id = higher) FROM way "
            "WHERE higher IS NOT NULL) SELECT lowest, higher FROM way WHERE higher IS NOT NULL"
        )
        return self._for_ids(run_ids, sql)

    def linked_runs(self, families: Collection[int]) -> tuple[dict[int, Run], list[StepRun]]:
        """Those of a family oldest first, with their step runs that repeat the failures of an earlier one."""
        runs = self.readable_runs(families, f"source_id IS NOT NULL AND root_id IN ({_IDS})")
        repeats = f"{STEPS.select} WHERE run_id IN ({_IDS}) AND original_total IS NOT NULL"
        return runs, list(map(STEPS.load, self._for_ids(runs, repeats)))

    def recoveries(self, run_ids: Collection[int]) -> list[Recovery]:
        parents = self._for_ids(run_ids, f"SELECT id FROM queuety_run r WHERE id IN ({_IDS}) AND {_HAS_CHILDREN}")
        key = 'SELECT s."key" FROM queuety_step s WHERE s.run_id = b.run_id AND s."number" = b.visit'
        sql = (
            f'SELECT b.run_id, b.visit, ({key}), b."index", c.id FROM queuety_branch b '
            f"JOIN queuety_run c ON c.id = b.child_id WHERE b.run_id IN ({_IDS}) AND {_IS_FAILED} "
            "AND c.status = 'completed'"
        )
        rows = self._for_ids([run_id for (run_id,) in parents], sql)
        return [Recovery(StepId(run_id, number), *rest) for run_id, number, *rest in rows]

    def run_in_place_of(self, child: Run) -> int | None:
        """The latest linked run that has taken over this child's branch, if any has."""
        is_taken = (
            "CASE WHEN b.id IS NULL THEN NOT f.keeps_results ELSE b.child_id <> %s OR b.child_id IS NULL "
            "OR b.status = 'pending' AND l.status <> 'cancelled' END"
        )
        sql = (
            'SELECT MAX(l.id) FROM queuety_run l JOIN queuety_step s ON s.run_id = %s AND s."number" = %s '
            'JOIN queuety_step f ON f.run_id = l.id AND f."key" = s."key" AND f.original_total IS NOT NULL '
            'LEFT JOIN queuety_branch b ON b.run_id = l.id AND b.visit = f."number" AND b."index" = %s '
            f"WHERE l.source_id IS NOT NULL AND l.root_id = %s AND l.id > s.run_id AND {is_taken}"
        )
        params = [child.parent_id, child.parent_step, child.parent_index, child.family, child.id]
        linked_id: int | None = self._db.column(sql, params)[0]
        return linked_id

    def failed_attempts(self, step: StepId, indexes: Collection[int]) -> dict[int, tuple[int, float]]:
        """By index, how many a branch has had across all its retries, and the time of the latest."""
        table = "queuety_failed_attempt"
        where = f'run_id = {step.run_id:d} AND visit = {step.number:d} AND "index" IN ({numbers(indexes)})'
        rows = self._db.rows(f'SELECT "index", COUNT(*), MAX(failed_at) FROM {table} WHERE {where} GROUP BY 1')
        return {index: (count, float(latest)) for index, count, latest in rows}

    def failures_below_roots(self, families: Collection[int]) -> Rows:
        """Rows of a run, perhaps one just below it, and a number of failed branches there, without repeated ones.

        Those of the runs below that have nothing below them in turn are summed, since there may be very many.
        """
        has_any_below = f"CASE WHEN {_HAS_CHILDREN} OR {_HAS_LINKED_RUNS} THEN r.id END"
        select = f"SELECT {_ABOVE}, {has_any_below}, SUM(s.failed)"
        return self._failing_below(select, families, "AND s.original_total IS NULL GROUP BY 1, 2")

    def failing_runs_below_roots(self, families: Collection[int]) -> dict[int, int]:
        """Each with the run above it."""
        return dict(self._failing_below(f"SELECT DISTINCT r.id, {_ABOVE}", families))

    def _failing_below(self, select: str, families: Collection[int], rest: str = "") -> Rows:
        """In parts, each of which has an index that spares it the family's many children that went well.

        A child that has failed or been cancelled is left out, since it is one failure, at its parent's branch.
        """
        unsuccessful = f"s.status <> 'succeeded' AND NOT {_IS_PASSED}"
        parts = (
            f"{_TOLERATED} AND NOT ({_IS_STOPPED_CHILD})",
            f"{unsuccessful} AND r.{UNFINISHED} AND r.source_id IS NULL",
            f"{unsuccessful} AND r.source_id IS NOT NULL",
        )
        where = f"r.root_id IN ({_IDS}) AND NOT r.pruned AND s.failed > 0"
        statements = (f"{select} FROM {_STEPS_AND_RUNS} WHERE {where} AND {part} {rest}" for part in parts)
        return self._for_ids(families, *statements)

    def runs_with_tolerated_failures(self, scope: Scope | None) -> Rows:
        """The completed ones whose failures no linked run has taken over: id, parent, retried run, any linked run."""
        # Scalar subqueries, since for an EXISTS a planner may first read every completed run or every failed branch.
        recovered = "SELECT c.id FROM queuety_run c WHERE c.id = b.child_id AND c.status = 'completed'"
        standing = (
            f'SELECT b."index" FROM queuety_branch b WHERE b.run_id = s.run_id AND b.visit = s."number" '
            f"AND {_IS_FAILED} AND ({recovered}) IS NULL ORDER BY 1 LIMIT 1"
        )
        taken_over = (
            'SELECT l.id FROM queuety_run l JOIN queuety_step f ON f.run_id = l.id AND f."number" = 1 '
            "WHERE l.source_id = r.id AND l.status <> 'cancelled' AND f.position = s.position LIMIT 1"
        )
        return self._db.rows(
            f"SELECT r.id, r.parent_id, r.source_id, {_HAS_LINKED_RUNS} FROM {_STEPS_AND_RUNS} "
            f"WHERE s.failed > 0 AND {_TOLERATED} AND r.flow NOT LIKE %s "
            f"AND r.status = 'completed' AND {_within(scope)} AND ({taken_over}) IS NULL AND ({standing}) IS NOT NULL",
            [_FLOW_OF_A_DRY_RUN],
        )

    def stuck_runs(self, scope: Scope | None, dead_routes: Collection[str], long_outage: float) -> Rows:
        """The id and parent of each that stands still for a reason which will not pass by itself."""
        is_troubled = (
            'EXISTS (SELECT 1 FROM queuety_step s WHERE s.run_id = r.id AND s."number" = r.step_number AND '
            "(s.missing_since > 0 OR s.outage_seconds >= %s AND s.hold_message IS NULL AND s.status = 'open'))"
        )
        lacks_worker, routes = f"(r.status = 'running' OR r.due_at <= {self._now})", []
        if self.has_worker(None):
            routes = list(dead_routes)
            lacks_worker = f"r.route IN ({marks(routes)})" if routes else "FALSE"
        has_lease = f"EXISTS (SELECT 1 FROM queuety_range g WHERE g.run_id = r.id AND {self._is_live})"
        return self._db.rows(
            f"SELECT r.id, r.parent_id FROM queuety_run r WHERE r.{UNFINISHED} AND {_within(scope)} AND "
            f"(r.problem IS NOT NULL OR r.status = 'running' AND {is_troubled} "
            f"OR r.status <> 'paused' AND {lacks_worker} AND NOT {has_lease})",
            [long_outage, *routes],
        )

    def late_runs(self, scope: Scope | None) -> Rows:
        """The id and parent of each that is unfinished after its `warn_after`."""
        where = f"r.{UNFINISHED} AND r.late_at <= {self._now} AND {_within(scope)}"
        return self._db.rows(f"SELECT r.id, r.parent_id FROM queuety_run r WHERE {where}")
