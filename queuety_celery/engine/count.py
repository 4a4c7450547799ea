"""The counting callback: store each outcome once, and add it to its visit's counters."""

from collections.abc import Sequence

from ..definition.steps import Call
from ..records import (
    AttemptInfo,
    BranchRow,
    BranchStatus,
    Claim,
    Deferred,
    EventKind,
    Failed,
    FailedAttempt,
    Failure,
    Held,
    Report,
    StepStatus,
    Succeeded,
    Visit,
)
from . import pacing
from .turn import Turn

# Slow items tend to come together, so the first few behind one are spread over other slots.
_SPREAD_AFTER_STALL = 8
WORKER_LOST = Failure("WorkerLost", "worker lost: its process died or fell silent while it held this branch")


class Tally:
    """Collects changes to one visit's branches, and writes them together."""

    def __init__(self, turn: Turn, visit: Visit, task_id: str | None = None) -> None:
        self._turn = turn
        self._visit = visit
        self._task_id = task_id
        self._node = turn.node_of(visit)
        self._enough = self._node.rule.enough(visit.total)
        self._first_time_successes: list[Succeeded] = []
        self._rows: list[BranchRow] = []
        self._failed_attempts: list[FailedAttempt] = []

    @property
    def _decided(self) -> bool:
        return self._visit.succeeded >= self._enough or self._visit.status is StepStatus.SUCCEEDED

    def succeed(self, held: Held, success: Succeeded) -> None:
        visit = self._visit
        if self._decided:
            self._row(held, BranchStatus.SUPERSEDED)
            return
        visit.succeeded += 1
        if visit.winner is None:
            visit.winner = held.branch
            self._turn.sole_output = (visit.number, success.output)
        if success.pages:
            self._turn.tx.add_pages(self._turn.run.family, success.pages)
        if held.has_row or self._task_id is None:
            self._row(held, BranchStatus.SUCCEEDED).output = success.output
        else:
            self._first_time_successes.append(success)

    def fail(self, held: Held, failure: Failure, retry_in: float | None = None) -> None:
        if self._decided:
            self._row(held, BranchStatus.SUPERSEDED)
            return
        if retry_in is None:
            row = self._row(held, BranchStatus.FAILED)
            self._visit.failed += 1
            if self._node.fans_out:
                self._turn.emit(EventKind.BRANCH_FAILED, str(failure), self._visit.name, held.branch)
        else:
            row = self.queue(held, retry_in)
        row.error_type, row.error_message, row.details = failure.error_type, failure.message, failure.details
        self._failed_attempts.append(FailedAttempt(held.branch, held.attempt, self._task_id, failure))

    def queue(self, held: Held, delay: float = 0) -> BranchRow:
        if self._decided:
            return self._row(held, BranchStatus.SUPERSEDED)
        visit = self._visit
        row = self._row(held, BranchStatus.PENDING)
        row.due_at = self._turn.now + delay if delay else 0
        visit.queued += 1
        visit.next_due = row.due_at if visit.next_due is None else min(visit.next_due, row.due_at)
        return row

    def hand_back(self, held: Held) -> None:
        self.queue(held._replace(attempt=held.attempt - 1)).task_id = None

    def _row(self, held: Held, status: BranchStatus) -> BranchRow:
        row = BranchRow(
            index=held.branch,
            status=status,
            attempts=held.attempt,
            deferrals=held.deferrals,
            alone=held.alone,
            task_id=self._task_id,
        )
        self._rows.append(row)
        return row

    def save(self) -> None:
        tx, visit = self._turn.tx, self._visit
        if self._first_time_successes and self._task_id:
            tx.add_successes(visit, self._task_id, self._first_time_successes)
        tx.put_branches(visit, self._rows)
        tx.add_failed_attempts(self._turn.run.family, visit, self._failed_attempts, self._turn.now)


def count_reports(turn: Turn, reports: Sequence[Report]) -> int:
    """Apply the reports whose claims still stand, and say how many successes were counted."""
    claims = {claim.token: claim for claim in turn.claims}
    return sum(_count(turn, claims[report.token], report) for report in reports if report.token in claims)


def reap(turn: Turn, token: str) -> bool:
    """Charge each branch of an abandoned claim one attempt: any of them may have started."""
    claim = turn.tx.lock_claim(token)
    if not (claim and claim.overdue and claim.expires_at <= turn.now):
        return False
    outcomes = tuple(Failed(held.branch, WORKER_LOST, lost=True) for held in claim.held)
    _count(turn, claim, Report(token, outcomes))
    return True


def _count(turn: Turn, claim: Claim, report: Report) -> int:
    visit = turn.visit_number(claim.visit)
    tally = Tally(turn, visit, claim.task_id)
    succeeded = visit.succeeded
    # An outcome counts only while the claim holds its branch, so a report may safely be repeated.
    holding = {held.branch: held for held in claim.held}
    for outcome in report.outcomes:
        if held := holding.pop(outcome.branch, None):
            if isinstance(outcome, Succeeded):
                tally.succeed(held, outcome)
            else:
                _count_setback(turn, visit, tally, held, outcome)
    unstarted = [held for branch, held in holding.items() if branch not in report.keep]
    for position, held in enumerate(unstarted):
        spread = report.stalled and position < _SPREAD_AFTER_STALL
        tally.hand_back(held._replace(alone=True) if spread else held)
    tally.save()

    if report.outcomes:
        visit.missing_since = None
        if isinstance(report.outcomes[0], Failed) and report.outcomes[0].lost:
            _note_loss(turn, visit, claim)
    visit.places -= claim.places - report.places
    claim.held = tuple(held for branch, held in holding.items() if branch in report.keep)
    claim.places = report.places
    if claim.places:
        turn.tx.shrink_claim(claim)
    else:
        turn.tx.drop_claim(claim)
    return visit.succeeded - succeeded


def _count_setback(turn: Turn, visit: Visit, tally: Tally, held: Held, outcome: Failed | Deferred) -> None:
    call = turn.node_of(visit).work(held.branch)
    assert isinstance(call, Call)
    if isinstance(outcome, Deferred):
        tally.queue(held._replace(attempt=held.attempt - 1, deferrals=held.deferrals + 1), outcome.seconds)
        pacing.hold_back(turn, visit, call.options, outcome.seconds)
    elif outcome.failure.permanent or held.attempt >= call.options.max_attempts:
        tally.fail(held, outcome.failure)
    elif outcome.lost:
        # One of them may be what kills workers; alone, it cannot take the others with it again.
        tally.fail(held._replace(alone=True), outcome.failure, retry_in=0)
    else:
        tally.fail(held, outcome.failure, retry_in=call.options.delay_after(held.attempt))


def _note_loss(turn: Turn, visit: Visit, claim: Claim) -> None:
    call = turn.node_of(visit).work(claim.held[0].branch)
    assert isinstance(call, Call)
    attempts = [
        AttemptInfo(
            run_id=turn.run.id,
            workflow=turn.run.name,
            step=visit.name,
            index=held.branch,
            number=held.attempt,
            max_attempts=call.options.max_attempts,
        )
        for held in claim.held
    ]
    turn.effects.lost.append((attempts, claim.holder))
