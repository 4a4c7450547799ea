"""Storing each branch's outcome once, and adding it to its step run's counters."""

import math
from collections.abc import Iterable, Sequence

from ..records import (
    Attempt,
    BlockReason,
    BranchRow,
    BranchStatus,
    FailedAttempt,
    Failure,
    Notification,
    NotificationKind,
    Range,
    Report,
    StepRun,
    StepStatus,
    Succeeded,
    Timing,
    Timings,
    in_seconds,
)
from ..values.sequences import spans
from . import sources
from .transaction import RunTransaction

_LAST_ERROR_LENGTH = 500


class Tally:
    """Collects changes to one step run's branches and counters, and writes them together."""

    def __init__(self, txn: RunTransaction, step: StepRun) -> None:
        # Of the outcomes that it is given from now on.
        self.task_id: str | None = None
        self.timings: Timings = {}
        self.call_errors: dict[int, str] = {}
        self._txn = txn
        self._step = step
        self._done_before = step.done
        self._spec = txn.spec_of(step)
        self._enough = self._spec.rule.enough(step.total) if self._spec.rule.is_race else math.inf
        self._first_time_successes: dict[str, list[Succeeded]] = {}
        self._first_timings: dict[int, Timing] = {}
        self._rows: list[BranchRow] = []
        self._failed_attempts: list[FailedAttempt] = []
        self._forgotten: list[int] = []

    @property
    def _decided(self) -> bool:
        return self._step.succeeded >= self._enough or self._step.status is StepStatus.SUCCEEDED

    def count_stored(self, first: int, count: int = 1) -> None:
        self._step.succeeded += count
        self._step.failed_calls = self._step.failed_probes = 0
        if self._step.winner is None:
            self._step.winner = first

    def forget(self, branches: Iterable[int]) -> None:
        """Delete the rows of these ended branches, if the step keeps no results."""
        if not self._step.keeps_results:
            self._forgotten += branches

    def skip(self, attempt: Attempt) -> None:
        if self._decided:
            self.supersede(attempt)
            return
        self._step.skipped += 1
        self.forget((attempt.branch,) if attempt.has_row else ())
        if self._step.keeps_results:
            self._row(attempt._replace(number=attempt.number - 1), BranchStatus.SKIPPED)

    def succeed(self, attempt: Attempt, success: Succeeded) -> None:
        if self._decided:
            self.supersede(attempt)
            return
        if not self._step.keeps_results:
            self.count_stored(attempt.branch)
            self.forget((attempt.branch,))
        elif attempt.has_row or self.task_id is None:
            self._count_successes([success])
            self._row(attempt, BranchStatus.SUCCEEDED).output = success.output
        else:
            timing = self.timings.get(attempt.branch)
            self._add_first_rows(self.task_id, [success], {attempt.branch: timing} if timing else {})

    def succeed_together(self, leased: Range, report: Report) -> bool:
        """Count a report of nothing but first-time successes without a look at each. False if it is another kind."""
        successes = [outcome for outcome in report.outcomes if type(outcome) is Succeeded]
        is_plain = len(successes) == leased.size and leased.listed is None and report.keep is None
        if not (is_plain and leased.task_id and self._step.keeps_results) or self._spec.rule.is_race or self._decided:
            return False
        self._add_first_rows(leased.task_id, successes, report.timings)
        return True

    def _add_first_rows(self, task_id: str, successes: list[Succeeded], timings: Timings) -> None:
        self._count_successes(successes)
        self._first_time_successes.setdefault(task_id, []).extend(successes)
        self._first_timings.update(timings)

    def _count_successes(self, successes: list[Succeeded]) -> None:
        self.count_stored(successes[0].branch, len(successes))
        self._txn.sole_output = (self._step.number, successes[-1].output)
        self._txn.db.add_pages(self._txn.run.family, [page for success in successes for page in success.pages])

    def fail(self, attempt: Attempt, failure: Failure, retry_in: float | None = None) -> None:
        if self._decided:
            self.supersede(attempt)
            return
        self._failed_attempts.append(FailedAttempt(attempt.branch, attempt.number, self.task_id, failure))
        self._step.last_error = str(failure)[:_LAST_ERROR_LENGTH]
        if retry_in is not None:
            row = self.queue(attempt, retry_in)
        elif attempt.branch < 0:
            sources.fail(self._step, failure)
            return
        else:
            row = self._row(attempt, BranchStatus.FAILED)
            self._step.failed += 1
            self._notify_of_failure(attempt, failure)
        if row:
            row.error_type, row.error_message, row.details = failure.error_type, failure.message, failure.details

    def _notify_of_failure(self, attempt: Attempt, failure: Failure) -> None:
        run, step = self._txn.run, self._step
        if self._spec.fans_out:
            where = (step.name, step.number, attempt.branch)
            failed = Notification(NotificationKind.BRANCH_FAILED, run.id, run.name, str(failure), *where)
            self._txn.effects.notifications.append(failed)

    def queue(self, attempt: Attempt, delay: float = 0, waits_for: BlockReason | None = None) -> BranchRow | None:
        """Gives its row, if it is a branch that still waits and not the read of a source."""
        step, due_at = self._step, self._txn.now + delay if delay else 0
        if self._decided:
            self.supersede(attempt)
            return None
        if attempt.branch < 0:
            sources.queue_read(step, attempt, due_at, is_deferred=waits_for is not None)
            return None
        row = self._row(attempt, BranchStatus.PENDING)
        row.due_at, row.waits_for = due_at, waits_for
        step.queued += 1
        step.retrying += row.was_tried
        step.next_due = due_at if step.next_due is None else min(step.next_due, due_at)
        return row

    def supersede(self, attempt: Attempt) -> None:
        if attempt.branch >= 0:
            self._row(attempt, BranchStatus.SUPERSEDED)

    def hand_back(self, attempt: Attempt) -> None:
        task_id, self.task_id = self.task_id, None  # that task has not started it
        self.queue(attempt._replace(number=attempt.number - 1))
        self.task_id = task_id

    def hand_back_ranges(self, unstarted: Sequence[Range]) -> None:
        """Those that were cut last go back to the cursor, which needs no rows."""
        for one in sorted(unstarted, key=lambda one: -one.first):
            if one.listed is None and one.first + one.size == self._step.cursor:
                self._step.cursor = one.first
            else:
                for attempt in one.attempts:
                    self.hand_back(attempt)

    def _row(self, attempt: Attempt, status: BranchStatus) -> BranchRow:
        row = BranchRow(
            index=attempt.branch,
            status=status,
            attempts=attempt.number,
            deferrals=attempt.deferrals,
            isolated=attempt.isolated,
            chunk_limit=attempt.chunk_limit,
            task_id=self.task_id,
            call_error=self.call_errors.get(attempt.branch),
        )
        row.started_at, row.duration = in_seconds(self.timings.get(attempt.branch))
        self._rows.append(row)
        return row

    def save(self, ended_at: float | None = None) -> None:
        """`ended_at` is when the last of the branches ended, if that was before now."""
        db, step = self._txn.db, self._step
        if step.done != self._done_before:
            step.progressed_at = max(ended_at or self._txn.now, step.progressed_at or 0)
        for task_id, successes in self._first_time_successes.items():
            db.add_successes(step, task_id, successes, self._first_timings)
        db.put_branches(step, self._rows)
        db.delete_branches(step, spans(self._forgotten))
        if self._failed_attempts:
            db.add_failed_attempts(self._txn.run.family, step, self._failed_attempts, self._txn.now)
