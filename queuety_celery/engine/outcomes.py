"""Counting the reports on ranges: what each outcome means for its branch, and what a lost lease costs."""

import json
from collections.abc import Sequence
from functools import cache

from ..definition.steps import Call
from ..records import (
    Attempt,
    AttemptInfo,
    BlockReason,
    BranchStatus,
    ChunkFailed,
    Deferred,
    Failed,
    Failure,
    Outcome,
    PageRead,
    Range,
    RangeState,
    Report,
    Skipped,
    StepRun,
    StepStatus,
    Stored,
    Succeeded,
    Superseded,
)
from ..store import RunBusy
from . import chunks, pace, sources
from .tally import Tally
from .transaction import RunTransaction

# Slow items tend to come together, so the first few behind one are spread over other slots.
_SPREAD_AFTER_STALL = 8
WORKER_LOST = Failure("WorkerLost", "worker lost: its process died or fell silent while it held this branch")


def count_ranges(txn: RunTransaction, step: StepRun, brought: Sequence[Report] = ()) -> None:
    """Count the reports that slots have left, those that the caller brings, and the leases that have run out."""
    by_number = {report.number: report for report in brought}
    left: list[Range] = []
    ending: list[tuple[Range, Report | None]] = []
    for one in txn.ranges(step):
        if one.state is RangeState.REPORTED:
            left.append(one)
        elif one.state is RangeState.LEASED:
            # A report counts only while its lease stands, so it may safely be repeated.
            if (report := by_number.get(one.number)) and report.token == one.token:
                ending.append((one, report))
            elif _has_run_out(txn, one) and (locked := txn.db.lock_range(one)) and _has_run_out(txn, locked):
                ending.append((locked, None))
    if not (left or ending):
        return

    counter = _RangeCounter(txn, step)
    pace.begin(step, min(filter(None, (one.leased_at for one in txn.ranges(step))), default=None))
    for one in sorted(left, key=lambda one: one.expires_at or 0):
        counter.count_left(one)
    for one, report in ending:
        if report is None:
            counter.count_lost(one)
        elif not counter.count(one, report):
            raise RunBusy
    counter.save()


def _has_run_out(txn: RunTransaction, one: Range) -> bool:
    return one.state is RangeState.LEASED and one.overdue and (one.expires_at or 0) <= txn.now


def _call_error(outcome: Outcome | None) -> str | None:
    """For `BranchRow.call_error`. A lost worker is none: most branches of its batch had ended well, or not begun."""
    if isinstance(outcome, Deferred):
        return json.dumps(["RetryAfter", "the call raised RetryAfter, or a shutdown interrupted it"])
    if isinstance(outcome, Failed | ChunkFailed) and not outcome.lost:
        return json.dumps([outcome.failure.error_type, outcome.failure.message])
    return None


class _RangeCounter:
    """Turns the reports on one step run's ranges into changes to its branches, and deletes the ranges that end."""

    def __init__(self, txn: RunTransaction, step: StepRun) -> None:
        self._txn = txn
        self._step = step
        self._spec = txn.spec_of(step)
        self._tally = Tally(txn, step)
        self._ended: list[Range] = []
        self._unstarted: list[Range] = []
        self._promised = 0  # the `max_attempts` under which the range at hand was leased
        # Without a random part for each, the items of a chunk come due together and make a chunk again.
        self._chunk_delay = cache(lambda failures: self._call(0).options.delay_after(failures))

    def count_left(self, one: Range) -> None:
        if one.report is None:
            self._tally.count_stored(one.first, one.size)
            if one.listed is not None:
                self._tally.forget(attempt.branch for attempt in one.listed)
            elif self._call(0).options.atomic:
                self._tally.forget(range(one.first, one.first + one.size))
            self._end(one)
        else:
            self.count(one, one.report)

    def count_lost(self, one: Range) -> None:
        """Charge one attempt to each branch of an abandoned lease that may have started and has not succeeded."""
        outcomes: list[Outcome] = [ChunkFailed(one.first, WORKER_LOST, lost=True)]
        if not self._call(one.first).options.chunk_size:
            branches = [attempt.branch for attempt in one.attempts]
            stored = dict.fromkeys(self._committed(branches) if one.size > 1 else ())
            in_doubt = [branch for branch in branches if branch not in stored]
            # Only a slot that commits between branches is given several that have one attempt.
            in_order = one.max_attempts == 1 if one.max_attempts else self._spec.commits_between_branches
            charged = in_doubt[:1] if in_order else in_doubt
            outcomes = [*map(Stored, stored), *(Failed(branch, WORKER_LOST, lost=True) for branch in charged)]
        self.count(one, Report(one.number, one.token or "", tuple(outcomes)))

    def count(self, one: Range, report: Report) -> bool:
        """False if it must wait, for a transaction that may yet commit one of its branches."""
        is_atomic = self._call(one.first).options.atomic
        if not is_atomic and self._tally.succeed_together(one, report):
            self._step.missing_since = None
            self._end(one)
            return True
        holding = {attempt.branch: attempt for attempt in one.attempts}
        outcomes = {outcome.branch: outcome for outcome in report.outcomes if outcome.branch in holding}
        if failed_chunk := next((outcome for outcome in outcomes.values() if type(outcome) is ChunkFailed), None):
            del outcomes[failed_chunk.branch]
        kept = [holding.pop(branch) for branch in report.keep or () if branch in holding]
        if is_atomic and not self._find_commits(one, report, holding, outcomes):
            return False

        self._tally.task_id, self._tally.timings = one.task_id, report.timings
        self._promised = one.max_attempts or 0
        if self._spec.can_leave_rows_half_done:
            ends = {branch: outcomes.get(branch, failed_chunk) for branch in holding}
            self._tally.call_errors |= {branch: error for branch, end in ends.items() if (error := _call_error(end))}
        lost = [holding[branch] for branch, outcome in outcomes.items() if type(outcome) is Failed and outcome.lost]
        for branch, outcome in outcomes.items():
            self._count_outcome(holding.pop(branch), outcome)
        if failed_chunk and holding:
            lost = list(holding.values()) if failed_chunk.lost else []
            if timing := report.timings.get(failed_chunk.branch):
                self._tally.timings = dict.fromkeys(holding, timing)
            self._count_failed_chunk([holding.pop(branch) for branch in list(holding)], failed_chunk)
        if lost:
            self._note_loss(one, lost)
        if not (outcomes or failed_chunk or report.stalled):
            self._unstarted.append(one)
        else:
            self._step.missing_since = None
            for position, attempt in enumerate(holding.values()):
                spread = report.stalled and position < _SPREAD_AFTER_STALL
                self._tally.hand_back(attempt._replace(isolated=True) if spread else attempt)
        if report.keep is None:
            self._end(one)
        else:
            one.listed, one.size = tuple(kept), len(kept)
            self._txn.db.shrink_range(one)
        return True

    def _find_commits(
        self, one: Range, report: Report, holding: dict[int, Attempt], outcomes: dict[int, Outcome]
    ) -> bool:
        """An atomic handler's commit may have gone through without its slot knowing. Its row then shows it."""
        if in_doubt := [branch for branch in holding if type(outcomes.get(branch)) is not Stored]:
            if report.keep is None and not self._txn.db.lock_range(one):
                return False
            outcomes |= {branch: Stored(branch) for branch in self._committed(in_doubt) if branch in holding}
        return True

    def _committed(self, branches: list[int]) -> list[int]:
        """The successes that a slot has stored while its lease went on, as the rows of these branches show them."""
        rows = [row for row in self._txn.db.branches_at(self._step, branches) if row.status is BranchStatus.SUCCEEDED]
        if self._step.keeps_results:
            return [row.index for row in rows]
        return [branch for row in rows for branch in json.loads(row.output or "[]")]  # one row lists a commit's

    def _count_outcome(self, attempt: Attempt, outcome: Outcome) -> None:
        tally = self._tally
        if isinstance(outcome, Succeeded):
            tally.succeed(attempt, outcome)
        elif isinstance(outcome, Stored):
            tally.count_stored(attempt.branch)
            if attempt.has_row or self._call(attempt.branch).options.atomic:
                tally.forget((attempt.branch,))
        elif isinstance(outcome, Superseded):
            tally.supersede(attempt)
        elif isinstance(outcome, Skipped):
            tally.skip(attempt)
        elif isinstance(outcome, Deferred):
            free = attempt._replace(number=attempt.number - 1, deferrals=attempt.deferrals + 1)
            tally.queue(free, outcome.seconds, BlockReason.RETRY_AFTER)
        elif isinstance(outcome, PageRead):
            if self._step.status is not StepStatus.SUCCEEDED:
                sources.add_page(self._txn, self._step, outcome)
        else:
            self._count_failure(attempt._replace(chunk_limit=None), outcome)

    def _count_failure(self, attempt: Attempt, failed: Failed | ChunkFailed) -> None:
        call = self._call(attempt.branch)
        options = call.options
        if (asked := failed.failure.retry_in) is not None:
            self._tally.fail(attempt._replace(deferrals=attempt.deferrals + 1), failed.failure, retry_in=asked)
        elif failed.failure.permanent or attempt.number >= self._max_attempts(attempt, failed.lost):
            self._tally.fail(attempt, failed.failure)
        elif failed.lost:
            # One of them may be what kills workers; alone, it cannot take the others with it again.
            self._tally.fail(attempt._replace(isolated=True), failed.failure, retry_in=0)
        else:
            delay = self._chunk_delay(attempt.number) if options.chunk_size else options.delay_after(attempt.number)
            self._tally.fail(attempt, failed.failure, retry_in=delay)

    def _count_failed_chunk(self, attempts: list[Attempt], failed: ChunkFailed) -> None:
        if parts := chunks.split(self._step, attempts, failed, self._max_attempts(attempts[0], failed.lost)):
            for attempt in parts:
                self._tally.hand_back(attempt)
            return
        is_at_fault = len(attempts) == 1 and not chunks.is_outage(self._step)  # so it must not spoil another chunk
        for attempt in attempts:
            self._count_outcome(attempt._replace(isolated=is_at_fault), failed)

    def _max_attempts(self, attempt: Attempt, is_lost: bool) -> int:
        """A lost lease is charged to branches that may never have started, which a lower limit since must not fail."""
        return max(self._call(attempt.branch).max_attempts(attempt), self._promised if is_lost else 0)

    def _call(self, branch: int) -> Call:
        call = self._spec.work(branch)
        assert isinstance(call, Call)
        return call

    def _note_loss(self, one: Range, lost: list[Attempt]) -> None:
        run, options = self._txn.run, self._call(one.first).options
        attempts = [
            AttemptInfo(
                run_id=run.id,
                workflow=run.name,
                step=self._step.name,
                index=attempt.branch,
                number=attempt.number,
                max_attempts=self._max_attempts(attempt, is_lost=True),
                chunk_size=len(lost) if options.chunk_size and self._max_attempts(attempt, is_lost=True) > 1 else 1,
            )
            for attempt in lost
        ]
        self._txn.effects.lost.append((attempts, one.holder or ""))

    def _end(self, one: Range) -> None:
        self._ended.append(one)
        if self._step is self._txn.step:
            self._txn.report_times.append(min(one.expires_at or 0, self._txn.now))

    def save(self) -> None:
        self._tally.timings = {}
        self._tally.hand_back_ranges(self._unstarted)
        # Reports that slots have left say when they were made. The others are made now.
        times = [min(one.expires_at or 0, self._txn.now) for one in self._ended]
        self._tally.save(max(times, default=None))
        self._txn.drop_ranges(self._step, self._ended)
