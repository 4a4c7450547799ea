"""Storing each branch's outcome once, and adding it to its step run's counters."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

from ...records.branches import (
    Attempt,
    BlockReason,
    BranchRow,
    BranchStatus,
    Continued,
    Deferred,
    Failed,
    FailedAttempt,
    Failure,
    Hold,
    Outcome,
    Succeeded,
    Timing,
    Timings,
    in_seconds,
    timing_of,
)
from ...records.ranges import Range, RangeKind
from ...records.runs import NotificationKind, StepRun, StepStatus
from ...records.sources import read_index
from ...values.sequences import spans
from ..transaction import RunTransaction
from . import sources

_LAST_ERROR_LENGTH = 500


class Tally:
    """Collects changes to one step run's branches and counters, and writes them together."""

    def __init__(self, txn: RunTransaction, step: StepRun) -> None:
        # Of the outcomes that it is given from now on.
        self.task_id: str | None = None
        self.timings: Timings = {}
        self.messages: dict[int, str] = {}
        self._call_errors: dict[int, str] = {}
        self._txn = txn
        self._step = step
        self._done_before = step.done
        self._spec = txn.spec_of(step)
        self._enough = self._spec.rule.enough(step.total) if self._spec.rule.is_race else math.inf
        # Without a random part for each, the items of a chunk come due together and make a chunk again.
        self.shared_backoff = cache(lambda failures: self._spec.call_options(0).delay_after(failures))
        self._successes: dict[str | None, list[Succeeded]] = defaultdict(list)  # by task
        self._attempt_numbers: dict[int, int] = {}
        self._success_timings: dict[int, Timing] = {}
        self._unstarted: list[Range] = []
        self._rows: list[BranchRow] = []
        self._failed_attempts: list[FailedAttempt] = []
        self._unkept: list[int] = []
        self._timeouts: dict[int, float] = {}

    def _is_too_late(self, attempt: Attempt) -> bool:
        """If the step is decided, the branch is stored as superseded."""
        if is_decided := self._step.succeeded >= self._enough or self._step.status is StepStatus.SUCCEEDED:
            self.supersede(attempt)
        return is_decided

    def count_stored(self, first: int, count: int = 1) -> None:
        self._step.succeeded += count
        self._step.failed_calls = 0
        if self._step.winner is None:
            self._step.winner = first

    def drop_unkept_rows(self, branches: Iterable[int]) -> None:
        """Delete the rows of these ended branches, if the step keeps no results."""
        if not self._step.keeps_results:
            self._unkept += branches

    def skip(self, attempt: Attempt) -> None:
        if self._is_too_late(attempt):
            return
        if self._step.keeps_results:
            self._row(attempt.unstarted(), BranchStatus.SKIPPED)
        else:
            self._step.skipped += 1
            self.drop_unkept_rows((attempt.branch,) if attempt.has_row else ())

    def succeed(self, attempt: Attempt, success: Succeeded) -> None:
        if self._is_too_late(attempt):
            return
        self.count_stored(attempt.branch)
        self.drop_unkept_rows((attempt.branch,))
        if self._step.keeps_results:
            self._successes[self.task_id].append(success)
            self._txn.last_outputs[self._step.number] = success.output
            self._attempt_numbers[attempt.branch] = attempt.number
            if timing := self.timings.get(attempt.branch):
                self._success_timings[attempt.branch] = timing

    def fail(self, attempt: Attempt, failure: Failure, retry_in: float | None = None) -> None:
        """With `retry_in`, the branch gets another attempt after that many seconds."""
        if self._is_too_late(attempt):
            return
        self._record_failure(attempt.branch, attempt.number, failure)
        if retry_in is None:
            row = self._row(attempt, BranchStatus.FAILED)
            if self._spec.fans_out:
                self._txn.notify(NotificationKind.BRANCH_FAILED, str(failure), self._step, attempt.branch)
        else:
            row = self._queue(attempt, retry_in)
        row.set_error(failure)

    def excuse(self, attempt: Attempt, failure: Failure) -> None:
        """The attempt has failed, and is to be made again as if it had not."""
        if not self._is_too_late(attempt):
            self._record_failure(attempt.branch, attempt.number, failure)
            self._queue(attempt.unstarted(), 0).set_error(failure)

    def record_failed_read(self, attempt: Attempt, failure: Failure) -> None:
        self._record_failure(read_index(attempt.branch), attempt.number, failure)

    def note_call_error(self, branch: int, outcome: Outcome | None) -> None:
        """For `BranchRow.call_error`. A lost worker is none: most of its batch had ended well, or not begun."""
        if isinstance(outcome, Deferred):
            error = "RetryAfter", "the call raised RetryAfter, or a shutdown interrupted it"
            self._call_errors[branch] = json.dumps(error)
        elif (isinstance(outcome, Continued) or (isinstance(outcome, Failed) and not outcome.lost)) and outcome.failure:
            self._call_errors[branch] = json.dumps([outcome.failure.error_type, outcome.failure.message])

    def _record_failure(self, index: int, number: int, failure: Failure) -> None:
        self._failed_attempts.append(FailedAttempt(index, number, self.task_id, failure))
        self._step.last_error = str(failure)[:_LAST_ERROR_LENGTH]

    def queue(self, attempt: Attempt, delay: float = 0, waits_for: BlockReason | None = None) -> None:
        """`attempt` is the last that the branch has had."""
        if not self._is_too_late(attempt):
            self._queue(attempt, delay).waits_for = waits_for

    def _queue(self, attempt: Attempt, delay: float) -> BranchRow:
        row = self._row(attempt, BranchStatus.PENDING)
        row.due_at = self._txn.now + delay if delay else 0
        return row

    def hand_off(self, attempt: Attempt, child_id: int | None = None) -> None:
        """The branch runs outside a slot, and holds a place, until `take_back`."""
        row = self._row(attempt, BranchStatus.RUNNING)
        row.child_id, row.started_at, row.duration = child_id, row.started_at or self._txn.now, None

    def await_answer(self, attempt: Attempt, timeout: float) -> None:
        if not self._is_too_late(attempt):
            self.hand_off(attempt)
            self._step.failed_calls = 0
            self._timeouts[attempt.branch] = self._txn.now + timeout

    def take_back(self, row: BranchRow, ended_at: float | None = None) -> Attempt:
        """The attempt of a branch that has ended outside a slot. Its outcome must be given next."""
        ended_at = ended_at or self._txn.now
        self.task_id, self.timings = row.task_id, {row.index: timing_of(row.started_at or ended_at, ended_at)}
        self._step.count_out(row)
        return Attempt(row.index, max(row.attempts, 1), row.deferrals, has_row=True)

    def supersede(self, attempt: Attempt) -> None:
        self._row(attempt, BranchStatus.SUPERSEDED)

    def hand_back(self, attempt: Attempt) -> None:
        task_id, self.task_id = self.task_id, None  # that task has not started it
        self.queue(attempt.unstarted())
        self.task_id = task_id

    def hold_back(self, attempt: Attempt, until: float) -> None:
        """Its `cost_limit` has no room for it before then. The step looks again when the first such branch fits."""
        self.hand_back(attempt)
        hold, now = self._step.hold, self._txn.now
        if until > now and not (hold and now < (hold.until or 0) < until):
            self._step.hold, self._step.rate_queue = Hold(BlockReason.RATE_LIMIT, until), None

    def hand_back_ranges(self, unstarted: Sequence[Range]) -> None:
        self._unstarted += unstarted

    def _save_unstarted(self) -> None:
        """Those that were cut last go back to the cursor, which needs no rows."""
        step, self.timings = self._step, {}
        for range_ in sorted(self._unstarted, key=lambda range_: -range_.first):
            if range_.is_read:
                sources.queue_read(step, range_.listed[0].unstarted(), 0)
            elif range_.kind is RangeKind.FRESH and range_.first + range_.size == step.cursor:
                step.cursor = range_.first
            elif range_.has_branches:
                for attempt in range_.attempts:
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
            call_error=self._call_errors.get(attempt.branch),
            message=self.messages.get(attempt.branch),
        )
        row.started_at, row.duration = in_seconds(self.timings.get(attempt.branch))
        self._rows.append(row)
        self._step.count_in(row)
        return row

    def save(self, ended_at: float | None = None) -> None:
        """`ended_at` is when the last of the branches ended, if that was before now."""
        db, step = self._txn.db, self._step
        self._save_unstarted()
        if step.done != self._done_before:
            step.progressed_at = max(ended_at or self._txn.now, step.progressed_at or 0)
        for task_id, successes in self._successes.items():
            db.add_pages(self._txn.run.family, [page for success in successes for page in success.pages])
            db.put_successes(step.id, task_id, successes, self._attempt_numbers, self._success_timings)
        db.put_branches(step.id, self._rows)
        if due := [row.due_at for row in self._rows if row.is_queued]:
            step.next_due = min(due if step.next_due is None else [step.next_due, *due])
        if self._timeouts:
            self._txn.note_handoffs(step)
            db.add_timeouts(step, self._timeouts)
            step.wake_at = min(step.wake_at or math.inf, *self._timeouts.values())
        db.delete_branches(step, spans(self._unkept))
        if self._failed_attempts:
            db.add_failed_attempts(self._txn.run.family, step, self._failed_attempts, self._txn.now)
