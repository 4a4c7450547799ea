"""What the outcome of an attempt means for its branch, be it from a slot or from outside."""

from ...definition.steps import Call
from ...records.branches import (
    Attempt,
    BlockReason,
    Deferred,
    Failed,
    HandedOff,
    Outcome,
    Skipped,
    Stored,
    Succeeded,
    Superseded,
)
from .tally import Tally


class AttemptCounter:
    """Turns the outcomes of one handler's attempts into changes to their branches, which it leaves in a `Tally`."""

    def __init__(self, tally: Tally, call: Call, leased_under: int | None = None) -> None:
        """`leased_under` is what `max_attempts` was when the attempts were handed out."""
        self._tally = tally
        self._call = call
        self._options = call.options
        self._leased_under = leased_under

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

    def retry_delay(self, attempt: Attempt, failed: Failed) -> float | None:
        """None if this attempt was the last."""
        if failed.failure.retry_in is not None:
            return failed.failure.retry_in
        if failed.failure.permanent or attempt.number >= self.max_attempts(attempt, is_lost=failed.lost):
            return None
        if failed.lost:
            return 0
        return (self._tally.shared_backoff if self._options.chunk_size else self._options.delay_after)(attempt.number)

    def max_attempts(self, attempt: Attempt, *, is_lost: bool) -> int:
        """A lost lease is charged to branches that may never have started, which a lower limit since must not fail."""
        return max(self._call.max_attempts(attempt), (is_lost and self._leased_under) or 0)
