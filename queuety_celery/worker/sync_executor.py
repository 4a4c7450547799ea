"""Running a lease's branches one after another, for a plain function."""

import contextvars
import logging
import math
import threading
import time

from .. import threads
from ..backend import get_backend
from ..errors import AttemptTimeout, Interrupted
from ..records import Attempt, Deferred, Failed, Outcome, Report, Stored, Succeeded, Superseded
from . import error_outcomes, interrupts
from .context import WorkerContext
from .exception_reading import Description
from .handler_call import HandlerCall
from .interrupts import Guard
from .lease import START_WINDOW, Lease
from .pool_process import child_limits

logger = logging.getLogger("queuety")

_MAX_REPORT_BYTES = 4 * 1024 * 1024
# How long a handler gets to unwind from its timeout before the failure is recorded without it.
_UNWIND_SECONDS = 0.1


class _RollBack(Exception):
    pass


class SyncExecutor:
    """Owns the progress through one lease. The slot's thread runs it and the watchdog inspects it, under one mutex."""

    def __init__(self, context: WorkerContext, call: HandlerCall, lease: Lease) -> None:
        self.lease = lease
        self._context = context
        self._call = call
        self._options = options = lease.call.options
        self._is_guarded = bool(options.timeout or options.interrupt)
        self._can_raise = self._is_guarded and interrupts.prepare()
        self._start_by = max(lease.confirmed_at, lease.booking.first if lease.booking else 0) + START_WINDOW
        self._slept = 0.0

        self._mutex = threads.new_lock()
        self._outcomes: list[Outcome] = []
        self._running: Attempt | None = None
        self._guard: Guard | None = None
        self._stalled = False  # the watchdog has handed back what had not started
        self._timed_out = False  # the watchdog has recorded a timeout without waiting for the handler

    def run(self) -> float:
        """Returns the seconds that the branches took."""
        began, watchdog = time.monotonic(), self._context.watchdog
        if self._is_guarded or self.lease.range.size > 1:
            watchdog.watch(self)
        try:
            self._run_all()
        finally:
            watchdog.release(self)
        seconds = time.monotonic() - began - self._slept
        if self._outcomes:
            self._context.batch_sizer.observe(self.lease.call, len(self._outcomes), seconds)
        return seconds

    def _run_all(self) -> None:
        call, booking = self._call, self.lease.booking
        attempt_once = self._attempt_atomically if self._options.atomic else self._attempt
        size = 0
        for attempt in self.lease.range.attempts:
            item_text = call.item_text(attempt.branch)
            if booking and not self._wait_for_start():
                return
            outcome = attempt_once(attempt, item_text)
            if type(outcome) is Succeeded:
                size += len(outcome.output)
            elif isinstance(outcome, Failed):
                size += (
                    len(outcome.failure.message) + len(outcome.failure.details or "") + len(outcome.failure.traceback)
                )
                if call.spare_failures < 0:
                    return
            elif outcome is None or isinstance(outcome, Superseded) or (booking and isinstance(outcome, Deferred)):
                return  # in the last case, its rate limit must be held back before anything else starts
            if size > _MAX_REPORT_BYTES or call.fatal is not None or child_limits.reached():
                return

    def _wait_for_start(self) -> bool:
        booking, position = self.lease.booking, len(self._outcomes)
        assert booking
        if (seconds := booking.seconds_until(position)) > 0:
            time.sleep(seconds)
            self._slept += seconds
        return not booking.is_missed(position)

    def _attempt(self, attempt: Attempt, item_text: str) -> Outcome | None:
        if not self._begin(attempt):
            return None
        outcome = contextvars.copy_context().run(
            self._call.attempt, attempt, item_text, self._is_cancelled, self._guard
        )
        self._end(outcome)
        return outcome

    def _is_cancelled(self) -> bool:
        return self.lease.cancelled or self._timed_out

    def _begin(self, attempt: Attempt) -> bool:
        """False if the branch must be handed back."""
        with self._mutex:
            if self._outcomes and (self._stalled or time.monotonic() > self._start_by):
                return False
            self._running = attempt
            if self._is_guarded:
                deadline = time.monotonic() + (self._options.timeout or math.inf)
                self._guard = Guard(deadline, self._can_raise, threading.get_ident())
        return True

    def _end(self, outcome: Outcome) -> None:
        with self._mutex:
            if not self._timed_out:
                self._outcomes.append(outcome)
            guard, self._running, self._guard = self._guard, None, None
        self._call.care.after_attempt(guard is not None and guard.raised)

    def _attempt_atomically(self, attempt: Attempt, item_text: str) -> Outcome | None:
        """The handler's writes and the row of its success share one transaction."""
        call = self._call
        outcome: Outcome | None = None
        commits: list[bool] = []
        try:
            # Waiting for the transaction, as on SQLite, is no part of the attempt's time.
            with get_backend().atomic(on_commit=lambda: commits.append(True)):
                if self._begin(attempt):
                    arguments = (attempt, item_text, self._is_cancelled, self._guard)
                    outcome = contextvars.copy_context().run(call.attempt, *arguments)
                if isinstance(outcome, Succeeded):
                    outcome = self._store(attempt, outcome)
                if not isinstance(outcome, Stored):
                    raise _RollBack
        except _RollBack:
            pass
        except BaseException as error:
            if commits and not error_outcomes.is_fatal(error):
                run, step = self.lease.assignment.run, self.lease.assignment.step
                message = "Run %s (%s), step %s, branch %s: an on_commit callback raised. The branch has succeeded."
                logger.error(
                    message, run.id, run.name, step.name, attempt.branch, exc_info=Description(error).exc_info()
                )
            elif not commits:
                # If the commit did go through, the engine finds the branch's row and ignores this.
                outcome = call.failed(error, attempt, self._guard)
            else:
                call.fatal = error
        if outcome is not None:
            self._end(outcome)
        return outcome

    def _store(self, attempt: Attempt, success: Succeeded) -> Outcome:
        with self._mutex:
            if self._timed_out:
                return success  # `_end` drops it
            self._guard = None
        return (
            Stored(attempt.branch)
            if self._call.store_atomically(self.lease, attempt, success)
            else Superseded(attempt.branch)
        )

    def final_report(self) -> Report:
        with self._mutex:
            return self.lease.report(*self._outcomes, stalled=self._stalled)

    def _interim_report(self) -> Report:
        """Everything but the attempt under way. The final report will repeat it, harmlessly."""
        with self._mutex:
            keep = frozenset([self._running.branch] if self._running and not self._timed_out else [])
            return self.lease.report(*self._outcomes, stalled=True, keep=keep)

    def inspect(self, now: float) -> None:
        with self._mutex:
            attempt, guard = self._running, self._guard
            if attempt is None:
                return
            has_stalled = self.lease.range.size > 1 and not self._stalled and now > self._start_by
            self._stalled |= has_stalled
            if guard and guard.stop is None:
                if now > guard.deadline:
                    guard.stop = error_outcomes.timed_out(self._options.timeout)
                elif self.lease.lost and self._options.interrupt:
                    guard.stop = Interrupted("another branch has decided the step")
        if has_stalled:
            self._context.report_interim(self.lease, self._interim_report)
        if guard and guard.stop is not None:
            interrupts.send(guard)
            if (
                isinstance(guard.stop, AttemptTimeout)
                and now > guard.deadline + _UNWIND_SECONDS
                and not self._timed_out
            ):
                self._record_timeout(attempt, guard)

    def _record_timeout(self, attempt: Attempt, guard: Guard) -> None:
        """For a handler that is still running. It keeps its lease, and so its place under a cap, until it returns."""
        error = error_outcomes.timed_out(self._options.timeout).with_traceback(interrupts.whereabouts(guard))
        outcome = error_outcomes.outcome_of(error, attempt.branch, attempt.deferrals)
        assert isinstance(outcome, Failed)
        with self._mutex:
            if self._guard is not guard or not guard.reporting.acquire(blocking=False):
                return
            self._timed_out = self._stalled = True
            self._outcomes.append(outcome)
        self._context.report_interim(self.lease, self._interim_report)
        self._context.failure_log.record(error, outcome.failure, self._call.attempt_info(attempt))
