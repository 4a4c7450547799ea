"""The statements on a step run's branches, under its run's lock."""

from collections.abc import Collection, Sequence

from ..records import refs, tracebacks
from ..records.branches import BlockReason, BranchRow, BranchStatus, FailedAttempt
from ..records.runs import StepRun
from ..records.values import Page
from .branch_rows import BRANCH, BranchRows
from .reader import OF_STEP, Reader, cursors_digest
from .session import marks, numbers
from .tables import BRANCHES

_SEARCHED_LENGTH = 500
_QUEUED = f"{OF_STEP} AND status = 'pending' AND due_at >= 0"


def searchable(error_type: str, message: str) -> tuple[str, str]:
    """An error's digest and text, for the admin. A search that had to lower each row would be far slower."""
    text = f"{error_type}: {message}".lower()[:_SEARCHED_LENGTH]
    return refs.digest(text), text


class BranchWrites(Reader, BranchRows):
    def add_cursor(self, family: int, step: StepRun, cursor: str, page: int, kept: int) -> None:
        """Record the cursor with which the step's source has read this page, and forget all but the last `kept`."""
        self.add_pages(family, [Page(cursors_digest(step), page, page, refs.digest(cursor))])
        if page >= kept:
            sql = 'DELETE FROM queuety_value WHERE run_id = %s AND digest = %s AND "last" = %s'
            self._db.write(sql, [family, cursors_digest(step), page - kept])

    def refresh_next_due(self, step: StepRun) -> None:
        """After a change to its queued rows."""
        sql = f"SELECT due_at FROM queuety_branch WHERE {_QUEUED} ORDER BY due_at LIMIT 1"
        rows = self._rows(sql, step.id) if step.queued else ()
        step.next_due = rows[0][0] if rows else None

    def due_branch_at(self, step: StepRun, now: float, fraction: float) -> BranchRow | None:
        """The one that lies this far through the rows that are due."""
        where = f"{_QUEUED} AND due_at <= %s"
        (count,) = self._db.column(f"SELECT COUNT(*) FROM queuety_branch WHERE {where}", [*step.id, now])
        place = f'ORDER BY due_at, "index" LIMIT 1 OFFSET {int(fraction * max(count - 1, 0))}'
        return next(iter(self._select(BRANCHES, f"{where} {place}", *step.id, now)), None)

    def put_changed(self, step: StepRun, rows: Sequence[BranchRow]) -> None:
        """Store rows that the step has counted out, or that are new, and count them in."""
        for row in rows:
            step.count_in(row)
        self.put_branches(step.id, rows)
        self.refresh_next_due(step)

    def attempts_before(self, step: StepRun, since: float, error_types: Sequence[str]) -> dict[int, int]:
        """For each branch that has failed with one of these errors since then, the attempts that it had used before."""
        where = f'{OF_STEP} AND "index" >= 0 AND failed_at >= %s AND error_type IN ({marks(error_types)})'
        sql = f'SELECT "index", MIN("number") - 1 FROM queuety_failed_attempt WHERE {where} GROUP BY "index"'
        return dict(self._db.rows(sql, [*step.id, since, *error_types]))

    def delete_branches(self, step: StepRun, spans: Sequence[range]) -> None:
        for span in spans:
            if len(span) > 1:
                sql = f'DELETE FROM queuety_branch WHERE {OF_STEP} AND "index" BETWEEN %s AND %s'
                self._db.write(sql, [*step.id, span.start, span.stop - 1])
        if singles := [span.start for span in spans if len(span) == 1]:
            self._db.write(f"DELETE FROM queuety_branch WHERE {self._db.at_indexes(step.id, singles)}")

    def delete_items_without_rows(self, family: int, step: StepRun, digest: str, ends: range) -> None:
        """Delete the pages whose last index is in `ends`, and none of whose indexes has a branch row."""
        self._db.write(
            'DELETE FROM queuety_value WHERE run_id = %s AND digest = %s AND "last" >= %s AND "last" < %s '
            "AND NOT EXISTS (SELECT 1 FROM queuety_branch b WHERE b.run_id = %s AND b.visit = %s "
            'AND b."index" BETWEEN queuety_value."first" AND queuety_value."last")',
            [family, digest, ends.start, ends.stop, *step.id],
        )

    def set_due(
        self, step: StepRun, indexes: Collection[int], due_at: float, waits_for: BlockReason | None = None
    ) -> None:
        where = self._db.at_indexes(step.id, indexes)
        self._db.write(
            f"UPDATE queuety_branch SET due_at = %s, waits_for = %s WHERE {where}",
            [due_at, waits_for and waits_for.value],
        )
        self.refresh_next_due(step)

    def add_failed_attempts(self, family: int, step: StepRun, attempts: Sequence[FailedAttempt], now: float) -> None:
        templates = {attempt.failure.traceback for attempt in attempts}
        pages = {template: tracebacks.template_page(template) for template in templates if template}
        self.add_pages(family, sorted(pages.values()))  # in one order, since sibling runs insert the same ones
        rows = []
        for index, number, task_id, why in attempts:
            traceback = tracebacks.row_text(why, pages[why.traceback]) if why.traceback else ""
            rows.append((step.run_id, step.number, index, number, task_id, why.error_type, why.message, traceback, now))
        self._db.insert_rows(
            'queuety_failed_attempt (run_id, visit, "index", "number", task_id, error_type, error_message, '
            "traceback, failed_at)",
            rows,
        )
        texts = dict(searchable(why.error_type, why.message) for *_, why in attempts)
        self._db.insert_rows(
            'queuety_error_text (run_id, digest, "text")',
            [(step.run_id, *text) for text in texts.items()],
            self._db.ignore_duplicate,
        )

    def supersede_queued(self, step: StepRun) -> None:
        self._db.write(f"UPDATE queuety_branch SET status = 'superseded', due_at = 0 WHERE {_QUEUED}", step.id)

    def hasten_queued(self, step: StepRun, seconds: float) -> None:
        due_at = f"CASE WHEN due_at < {self._now} + {seconds} THEN 0 ELSE due_at - {seconds} END"
        self._db.write(f"UPDATE queuety_branch SET due_at = {due_at} WHERE {_QUEUED}", step.id)
        self.refresh_next_due(step)

    def shorten_waits(self, step: StepRun, waits_for: BlockReason | None, latest: Sequence[float]) -> bool:
        """Make the rows that wait for this due by `latest[attempts - 1]`, or by the last of those; say if any were."""
        by_attempts = " ".join(f"WHEN {attempts} THEN {time!r}" for attempts, time in enumerate(latest, 1))
        due_at = f"CASE attempts {by_attempts} ELSE {latest[-1]!r} END"
        shortened = self._db.count(
            f"UPDATE queuety_branch SET due_at = {due_at} WHERE {OF_STEP} AND status = 'pending' "
            f"AND due_at > {min(latest)!r} AND due_at > {due_at} AND COALESCE(waits_for, '') = %s",
            [*step.id, str(waits_for or "")],
        )
        self.refresh_next_due(step)
        return shortened > 0

    def revive(self, step: StepRun, status: BranchStatus, limit: int) -> int:
        """Queue up to `limit` rows of this status that have used attempts, with none used; say how many."""
        sql = f"SELECT id FROM queuety_branch WHERE {OF_STEP} AND status = %s AND due_at >= 0 AND attempts > 0 LIMIT %s"
        if ids := self._db.column(sql, [*step.id, status.value, limit]):
            afresh = "status = 'pending', attempts = 0, deferrals = 0, due_at = 0, chunk_limit = NULL"
            self._db.write(f"UPDATE queuety_branch SET {afresh} WHERE id IN ({numbers(ids)})")
        return len(ids)

    def copy_branches(self, source: StepRun, target: StepRun, statuses: Collection[BranchStatus]) -> int:
        """Queue a row in `target` for each row of `source` with one of these statuses; say how many.

        Each keeps its child, its `call_error` and its message, unless it succeeded.
        """
        listed = [status.value for status in statuses]
        return self._db.count(
            f"INSERT INTO {BRANCH}, child_id, call_error, message) "
            "SELECT %s, %s, 'pending', 0, isolated, 0, NULL, \"index\", 0, "
            "CASE WHEN status <> 'succeeded' THEN child_id END, CASE WHEN status <> 'succeeded' THEN call_error END, "
            "message "
            f"FROM queuety_branch WHERE {OF_STEP} AND status IN ({marks(listed)})",
            [*target.id, *source.id, *listed],
        )
