"""What the outcome of an attempt means for its branch, be it from a slot or from outside."""

from ...definition.steps import Call
from ...records.branches import (
    Attempt,
    BlockReason,
    Continued,
    Deferred,
    Failed,
    HandedOff,
    HeldBack,
    Outcome,
    Skipped,
    Stored,
    Succeeded,
    Superseded,
)
from ...records.ranges import Range
from .tally import Tally


class AttemptCounter:
    """Turns the outcomes of one handler's attempts into changes to their branches, which it leaves in a `Tally`."""

    def __init__(self, tally: Tally, call: Call, range_: Range | None = None) -> None:
        self._tally = tally
        self._options = call.options
        self._leased_under = range_.max_attempts if range_ else None
        self._is_message = bool(range_ and range_.is_message)

    def count_outcome(self, attempt: Attempt, outcome: Outcome) -> None:
        tally = self._tally
        if isinstance(outcome, Succeeded):
            tally.succeed(attempt, outcome)
        elif isinstance(outcome, Stored):
            tally.count_stored(attempt.branch)
            if attempt.has_row or self._options.atomic:
                tally.drop_unkept_rows((attempt.branch,))
        elif isinstance(outcome, Superseded):
            tally.supersede(attempt)
        elif isinstance(outcome, Skipped):
            tally.skip(attempt)
        elif isinstance(outcome, HandedOff):
            tally.await_answer(attempt, outcome.timeout)
        elif isinstance(outcome, Continued):
            self._count_continued(attempt, outcome)
        elif isinstance(outcome, HeldBack):
            tally.hold_back(attempt, outcome.until)
        elif isinstance(outcome, Deferred):
            tally.queue(attempt.deferred(), outcome.seconds, BlockReason.RETRY_AFTER)
        elif isinstance(outcome, Failed):
            retry_in, attempt = self.retry_delay(attempt, outcome), attempt._replace(chunk_limit=None)
            if outcome.failure.retry_in is not None:
                attempt = attempt._replace(deferrals=attempt.deferrals + 1)
            elif outcome.lost and retry_in is not None:
                # One of them may be what kills workers; alone, it cannot take the others with it again.
                attempt = attempt._replace(isolated=True)
            tally.fail(attempt, outcome.failure, retry_in)

    def _count_continued(self, attempt: Attempt, outcome: Continued) -> None:
        self._tally.messages[attempt.branch] = outcome.message
        if outcome.failure:
            self._tally.fail(attempt, outcome.failure, outcome.seconds)
        else:  # the next task of a chain has attempts of its own
            latest = Attempt(attempt.branch, 0) if self._is_message else attempt.unstarted()
            self._tally.queue(latest, outcome.seconds, BlockReason.DELAY if outcome.seconds else None)

    def retry_delay(self, attempt: Attempt, failed: Failed) -> float | None:
        """None if this attempt was the last."""
        if failed.failure.retry_in is not None:
            return failed.failure.retry_in
        if failed.failure.permanent or attempt.number >= self.max_attempts(is_lost=failed.lost):
            return None
        if failed.lost:
            return 0
        return (self._tally.shared_backoff if self._options.chunk_size else self._options.delay_after)(attempt.number)

    def max_attempts(self, *, is_lost: bool) -> int:
        """A lost lease is charged to branches that may never have started, which a lower limit since must not fail."""
        if self._is_message:  # its range allows for the task's own retries, and for its `acks_late`
            return self._leased_under or 1
        return max(self._options.max_attempts, (is_lost and self._leased_under) or 0)
