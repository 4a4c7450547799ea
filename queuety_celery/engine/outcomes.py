"""Counting: store each outcome once, and add it to its step run's counters."""

from collections.abc import Sequence

from ..definition.steps import Call
from ..records import (
    Attempt,
    AttemptInfo,
    BranchRow,
    BranchStatus,
    Deferred,
    Failed,
    FailedAttempt,
    Failure,
    Notification,
    NotificationKind,
    Outcome,
    Range,
    RangeState,
    Report,
    StepRun,
    StepStatus,
    Stored,
    Succeeded,
    Superseded,
)
from ..store import RunBusy
from .transaction import RunTransaction

# Slow items tend to come together, so the first few behind one are spread over other slots.
_SPREAD_AFTER_STALL = 8
WORKER_LOST = Failure("WorkerLost", "worker lost: its process died or fell silent while it held this branch")


class Tally:
    """Collects changes to one step run's branches and counters, and writes them together."""

    def __init__(self, txn: RunTransaction, step: StepRun) -> None:
        self.task_id: str | None = None  # of the outcomes that it is given from now on
        self._txn = txn
        self._step = step
        self._spec = txn.spec_of(step)
        self._enough = self._spec.rule.enough(step.total)
        self._first_time_successes: dict[str, list[Succeeded]] = {}
        self._rows: list[BranchRow] = []
        self._failed_attempts: list[FailedAttempt] = []

    @property
    def _decided(self) -> bool:
        return self._step.succeeded >= self._enough or self._step.status is StepStatus.SUCCEEDED

    def count_stored(self, first: int, count: int = 1) -> None:
        self._step.succeeded += count
        if self._step.winner is None:
            self._step.winner = first

    def succeed(self, attempt: Attempt, success: Succeeded) -> None:
        if self._decided:
            self.supersede(attempt)
            return
        self.count_stored(attempt.branch)
        self._txn.sole_output = (self._step.number, success.output)
        if success.pages:
            self._txn.db.add_pages(self._txn.run.family, success.pages)
        if attempt.has_row or self.task_id is None:
            self._row(attempt, BranchStatus.SUCCEEDED).output = success.output
        else:
            self._first_time_successes.setdefault(self.task_id, []).append(success)

    def fail(self, attempt: Attempt, failure: Failure, retry_in: float | None = None) -> None:
        if self._decided:
            self.supersede(attempt)
            return
        run, step = self._txn.run, self._step
        if retry_in is None:
            row = self._row(attempt, BranchStatus.FAILED)
            step.failed += 1
            if self._spec.fans_out:
                where = (step.name, step.number, attempt.branch)
                failed = Notification(NotificationKind.BRANCH_FAILED, run.id, run.name, str(failure), *where)
                self._txn.effects.notifications.append(failed)
        else:
            row = self.queue(attempt, retry_in)
        row.error_type, row.error_message, row.details = failure.error_type, failure.message, failure.details
        self._failed_attempts.append(FailedAttempt(attempt.branch, attempt.number, self.task_id, failure))

    def queue(self, attempt: Attempt, delay: float = 0) -> BranchRow:
        if self._decided:
            return self._row(attempt, BranchStatus.SUPERSEDED)
        step = self._step
        row = self._row(attempt, BranchStatus.PENDING)
        row.due_at = self._txn.now + delay if delay else 0
        step.queued += 1
        step.next_due = row.due_at if step.next_due is None else min(step.next_due, row.due_at)
        return row

    def supersede(self, attempt: Attempt) -> None:
        self._row(attempt, BranchStatus.SUPERSEDED)

    def hand_back(self, attempt: Attempt) -> None:
        self.queue(attempt._replace(number=attempt.number - 1)).task_id = None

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
            task_id=self.task_id,
        )
        self._rows.append(row)
        return row

    def save(self) -> None:
        db, step = self._txn.db, self._step
        for task_id, successes in self._first_time_successes.items():
            db.add_successes(step, task_id, successes)
        db.put_branches(step, self._rows)
        if self._failed_attempts:
            db.add_failed_attempts(self._txn.run.family, step, self._failed_attempts, self._txn.now)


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


class _RangeCounter:
    """Turns the reports on one step run's ranges into changes to its branches, and deletes the ranges that end."""

    def __init__(self, txn: RunTransaction, step: StepRun) -> None:
        self._txn = txn
        self._step = step
        self._spec = txn.spec_of(step)
        self._tally = Tally(txn, step)
        self._ended: list[Range] = []
        self._unstarted: list[Range] = []

    def count_left(self, one: Range) -> None:
        if one.report is None:
            self._tally.count_stored(one.first, one.size)
            self._end(one)
        else:
            self.count(one, one.report)

    def count_lost(self, one: Range) -> None:
        """Charge each branch of an abandoned lease one attempt: any of them may have started."""
        lost = tuple(Failed(attempt.branch, WORKER_LOST, lost=True) for attempt in one.attempts)
        self.count(one, Report(one.number, one.token or "", lost))

    def count(self, one: Range, report: Report) -> bool:
        """False if it must wait, for a transaction that may yet commit one of its branches."""
        holding = {attempt.branch: attempt for attempt in one.attempts}
        outcomes = {outcome.branch: outcome for outcome in report.outcomes if outcome.branch in holding}
        kept = [holding.pop(branch) for branch in report.keep or () if branch in holding]
        if self._call(one.first).options.atomic and not self._find_commits(one, report, holding, outcomes):
            return False

        self._tally.task_id = one.task_id
        for branch, outcome in outcomes.items():
            self._count_outcome(holding.pop(branch), outcome)
        if lost := [branch for branch, outcome in outcomes.items() if isinstance(outcome, Failed) and outcome.lost]:
            self._note_loss(one, set(lost))
        if not (outcomes or report.stalled):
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
            for row in self._txn.db.branches_at(self._step, in_doubt):
                if row.status is BranchStatus.SUCCEEDED:
                    outcomes[row.index] = Stored(row.index)
        return True

    def _count_outcome(self, attempt: Attempt, outcome: Outcome) -> None:
        tally = self._tally
        if isinstance(outcome, Succeeded):
            tally.succeed(attempt, outcome)
        elif isinstance(outcome, Stored):
            tally.count_stored(attempt.branch)
        elif isinstance(outcome, Superseded):
            tally.supersede(attempt)
        elif isinstance(outcome, Deferred):
            tally.queue(attempt._replace(number=attempt.number - 1, deferrals=attempt.deferrals + 1), outcome.seconds)
        elif (
            outcome.failure.permanent or attempt.number >= (options := self._call(attempt.branch).options).max_attempts
        ):
            tally.fail(attempt, outcome.failure)
        elif outcome.lost:
            # One of them may be what kills workers; alone, it cannot take the others with it again.
            tally.fail(attempt._replace(isolated=True), outcome.failure, retry_in=0)
        else:
            tally.fail(attempt, outcome.failure, retry_in=options.delay_after(attempt.number))

    def _call(self, branch: int) -> Call:
        call = self._spec.work(branch)
        assert isinstance(call, Call)
        return call

    def _note_loss(self, one: Range, branches: set[int]) -> None:
        run = self._txn.run
        attempts = [
            AttemptInfo(
                run_id=run.id,
                workflow=run.name,
                step=self._step.name,
                index=attempt.branch,
                number=attempt.number,
                max_attempts=self._call(attempt.branch).options.max_attempts,
            )
            for attempt in one.attempts
            if attempt.branch in branches
        ]
        self._txn.effects.lost.append((attempts, one.holder or ""))

    def _end(self, one: Range) -> None:
        self._ended.append(one)
        if self._step is self._txn.step:
            self._txn.report_times.append(min(one.expires_at or 0, self._txn.now))

    def save(self) -> None:
        self._tally.hand_back_ranges(self._unstarted)
        self._tally.save()
        self._txn.drop_ranges(self._step, self._ended)
