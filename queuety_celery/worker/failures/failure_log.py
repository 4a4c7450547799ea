"""Telling the log and Sentry about failed attempts, without flooding either."""

import logging
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from ... import threads
from ...engine.transaction import Effects
from ...records.branches import AttemptInfo, Failure
from . import sentry
from .exception_reading import Description, original

logger = logging.getLogger("queuety")
T = TypeVar("T")

PERIOD_SECONDS = 60
_LOGGED_IN_FULL = 5
_SENT_TO_SENTRY = 100
_WORKER_LOST = "WorkerLost"


@dataclass(slots=True)
class _Period(Generic[T]):
    ends: float
    allowance: int
    latest: T
    seen: int = 0


class Throttle(Generic[T]):
    """Admits the first few events of each kind and counts the rest. Threads and greenlets may share it.

    The first `allowance` events of a kind are admitted. More are admitted only after a period with no more than that.
    """

    def __init__(self, allowance: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._allowance = allowance
        self._clock = clock
        self._lock = threads.new_lock()
        self._periods: dict[Hashable, _Period[T]] = {}

    def admits(self, kind: Hashable, event: T) -> bool:
        with self._lock:
            period = self._periods.get(kind)
            if period is None:
                period = self._periods[kind] = _Period(self._clock() + PERIOD_SECONDS, self._allowance, event)
            period.seen += 1
            period.latest = event
            return period.seen <= period.allowance

    def take_counts(self, *, force: bool = False) -> list[tuple[int, T]]:
        """End the periods that are over, or all. Gives how many events each held back, and the latest of them."""
        now, counts = self._clock(), []
        with self._lock:
            for kind, period in list(self._periods.items()):
                if not force and now < period.ends:
                    continue
                if period.seen > period.allowance:
                    counts.append((period.seen - period.allowance, period.latest))
                if period.seen > self._allowance:
                    self._periods[kind] = _Period(now + PERIOD_SECONDS, 0, period.latest)
                else:
                    del self._periods[kind]
        return counts


class _Entry(NamedTuple):
    attempt: AttemptInfo
    error_type: str
    level: int
    template: str = ""  # of its traceback

    @property
    def kind(self) -> Hashable:
        # Without the run, or a fan-out of child runs would be a kind for each item.
        return self.attempt.workflow, self.attempt.step, self.error_type, self.level, self.template

    def summary(self, count: int) -> str:
        attempt = self.attempt
        return (
            f"Workflow {attempt.workflow}, step {attempt.step}: {count:,} more attempt(s) failed with "
            f"{self.error_type}, most recently {attempt.subject} of run {attempt.run_id}."
        )


def _level(attempt: AttemptInfo, failure: Failure) -> int:
    if attempt.is_check:
        return logging.WARNING
    is_error = not (attempt.tolerates_failure or attempt.may_be_split) if failure.permanent else attempt.is_last
    return logging.ERROR if is_error else logging.WARNING


def _where(attempt: AttemptInfo) -> str:
    return f"Run {attempt.run_id} ({attempt.workflow}), step {attempt.step}"


def _log(level: int, message: str, *arguments: object, error: BaseException | None = None) -> None:
    if logger.isEnabledFor(level):
        exc_info = None if error is None else Description(error).exc_info()
        with suppress(Exception):  # a broken log filter must not cost a batch its outcomes
            logger.log(level, message, *arguments, exc_info=exc_info, extra={sentry.REPORTED: level >= logging.ERROR})


class FailureLog:
    """Owns the counts of one process's failures, or one `drain()`'s. Any thread may call it.

    The first few failures of each kind are reported in full, and the rest as a count, by `flush`.
    """

    def __init__(self) -> None:
        self._lines = Throttle[_Entry](_LOGGED_IN_FULL)
        self._events = Throttle[_Entry](_SENT_TO_SENTRY)
        self._sentry = sentry.Reporter()

    def record(self, error: BaseException | None, failure: Failure, attempt: AttemptInfo) -> None:
        """Call this inside the attempt's `sentry.attempt_scope`, if it has one that is still open.

        There is no `error` if the attempt has failed outside any slot.
        """
        error = None if error is None else original(error)
        entry = _Entry(attempt, failure.error_type, _level(attempt, failure), failure.traceback)
        if self._is_for_sentry(entry):
            if error is None:
                message = f"{_where(attempt)}, {attempt.subject}: failed with {failure.error_type}."
                self._sentry.send_message(message, failure.error_type, attempt)
            else:
                self._sentry.send_error(error, attempt)
        if not self._lines.admits(entry.kind, entry):
            return
        if attempt.is_check:
            message = "Run %s (%s), step %s is held, since its hold_while failed with %s."
            _log(entry.level, message, attempt.run_id, attempt.workflow, attempt.step, failure.error_type, error=error)
        else:
            _log(
                entry.level,
                "Run %s (%s), step %s, %s: attempt %s of %s failed with %s.%s",
                *(attempt.run_id, attempt.workflow, attempt.step, attempt.subject),
                *(attempt.number, attempt.max_attempts, failure.error_type),
                " It gets no more." if failure.permanent and not (attempt.is_last or attempt.may_be_split) else "",
                error=error,
            )

    def _is_for_sentry(self, entry: _Entry) -> bool:
        return sentry.is_active() and entry.level == logging.ERROR and self._events.admits(entry.kind, entry)

    def record_effects(self, effects: Effects) -> None:
        """Report what a transaction has found: its own lines, and the attempts that no slot has seen fail."""
        for level, line in effects.log_lines:
            with suppress(Exception):  # not `_log`, since Sentry hears of these only through the log
                logger.log(level, "%s", line)
        for attempts, worker in effects.lost:
            self.record_lost(attempts, worker)
        for attempt, failure in effects.failed_outside:
            self.record(None, failure, attempt)

    def record_lost(self, attempts: Sequence[AttemptInfo], worker: str) -> None:
        """Report the attempts of one lease whose worker died, once they have been counted."""
        first, last_attempts = attempts[0], [attempt for attempt in attempts if attempt.is_last]
        for attempt in last_attempts:
            if self._is_for_sentry(_Entry(attempt, _WORKER_LOST, logging.ERROR)):
                message = f"{_where(attempt)}, {attempt.subject}: worker lost ({worker}) in its last attempt."
                self._sentry.send_message(message, _WORKER_LOST, attempt)
        held = first.subject if first.is_read else f"{len(attempts)} branch(es), from index {first.branch}"
        level = logging.ERROR if last_attempts else logging.WARNING
        _log(level, "%s: worker lost (%s) while it held %s.", _where(first), worker, held)

    def flush(self, force: bool = False) -> None:
        """Report the counts that are due. Call it about once a second, and with `force` when work ends."""
        for count, entry in self._events.take_counts(force=force):
            if sentry.is_active():
                self._sentry.send_message(entry.summary(count), f"more of {entry.error_type}", entry.attempt)
        for count, entry in self._lines.take_counts(force=force):
            _log(entry.level, "%s", entry.summary(count))
