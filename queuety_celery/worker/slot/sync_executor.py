"""Running a lease's branches one after another, for a plain function."""

import contextvars
import logging
import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from ... import threads
from ...backend import get_backend
from ...errors import AttemptTimeout, Interrupted, LimitExceeded, StatementFailed
from ...records.branches import Continued, Deferred, Failed, HandedOff, Outcome, Stored, Succeeded, Superseded, Timing
from ...records.ranges import Report
from ..attempt.handler_call import HandlerCall
from ..attempt.invocations import Invocation
from ..context import WorkerContext
from ..failures import error_outcomes
from ..failures.exception_reading import Description
from ..lease import START_WINDOW, Lease
from ..pool import interrupts
from ..pool.interrupts import Guard
from ..pool.pool_process import child_limits
from . import clearance
from .slices import Slice

logger = logging.getLogger("queuety")

# A batch that is slower than it was sized for hands back the rest only after this long, since that is costly.
_LONGEST_BATCH = 0.3
_LATE_START = 0.01
_MAX_REPORT_BYTES = 4 * 1024 * 1024
# How long a handler gets to unwind from its timeout before the failure is recorded without it.
_UNWIND_SECONDS = 0.1


class _RollBack(Exception):
    pass


class SyncExecutor:
    """Owns the progress through one lease. The slot's thread runs it and the watchdog inspects it, under one mutex."""

    def __init__(self, context: WorkerContext, call: HandlerCall, lease: Lease, slice_: Slice) -> None:
        self.lease = lease
        self._slice = slice_
        self._context = context
        self._call = call
        self._options = options = lease.call.options
        self._is_guarded = bool(options.timeout or options.interrupt)
        self._can_raise = self._is_guarded and interrupts.prepare()
        self._start_by = max(lease.confirmed_at, lease.booking.first if lease.booking else 0) + START_WINDOW
        self._slept = 0.0
        self._commits_between = lease.assignment.spec.commits_between_branches
        self._is_batch = options.calls_for(lease.range.size) > 1

        self._mutex = threads.new_lock()
        self._outcomes: list[Outcome] = []
        self._timings: dict[int, Timing] = {}
        self._is_committing = False
        self._began_ns = 0
        self._running: Invocation | None = None
        self._running_since = 0.0
        self._guard: Guard | None = None
        self._stalled = False  # the watchdog has handed back what had not started
        self._timed_out = False  # the watchdog has recorded a timeout without waiting for the handler

    def run(self, invocations: Iterable[Invocation]) -> None:
        began = time.monotonic()
        with self._watched():
            self._run_all(invocations)
        seconds = time.monotonic() - began - self._slept
        if self._outcomes and not self._options.chunk_size:
            self._context.batch_sizer.observe(self.lease.call, len(self._outcomes), seconds)
        self._slice.note_batch(seconds)

    def weigh(self) -> None:
        """Call the `cost` function as a handler is called: inside the middleware, and within the `timeout`.

        An atomic handler's has a transaction too, which is rolled back since it holds no success.
        """
        with self._watched():
            self._attempt(self._call.weighing(self.lease))
        self.lease.left_out += self._outcomes
        if self._timed_out:
            self.lease.costs.clear()

    @contextmanager
    def _watched(self) -> Iterator[None]:
        watchdog = self._context.watchdog
        if self._is_guarded or self._is_batch:
            watchdog.watch(self._inspect, is_guarded=self._is_guarded)
        try:
            yield
        finally:
            watchdog.release(self._inspect)

    def _run_all(self, invocations: Iterable[Invocation]) -> None:
        call, booking = self._call, self.lease.booking
        size = suspects = 0
        for invocation in invocations:
            if self._commits_between and self._outcomes and not self._commit_latest():
                return
            if time.monotonic() > self._start_by and not self._may_go_on():
                return
            if booking and not self._wait_for_start():
                return
            # Only a chunk has more than one, and it is the only call of its lease.
            outcome = outcomes[0] if (outcomes := self._attempt(invocation)) else None
            if type(outcome) is Succeeded:
                size, suspects = size + len(outcome.output), 0
            elif isinstance(outcome, Continued):
                size += len(outcome.message)
            elif isinstance(outcome, Failed):
                failure = outcome.failure
                size += len(failure.message) + len(failure.details or "") + len(failure.traceback)
                if call.spare_failures < 0:
                    return
                if (suspects := suspects + outcome.may_be_outage) >= call.failures_to_report:
                    call.failures_to_report *= 8  # if this slot gets more, it is no outage, and handing back is costly
                    return
            elif type(outcome) is Stored:
                suspects = 0
            elif isinstance(outcome, HandedOff) and self._options.max_concurrency:
                return  # that branch has taken over the lease's place
            elif outcome is None or isinstance(outcome, Superseded) or (booking and isinstance(outcome, Deferred)):
                return  # in the last case, its rate limit must be held back before anything else starts
            if size > _MAX_REPORT_BYTES or self._slice.fatal is not None or child_limits.reached():
                return

    def _commit_latest(self) -> bool:
        """False if the next branch must not start, and the latest outcome is left to the report."""
        latest, lease = self._outcomes[-1], self.lease
        if self._stalled or type(latest) is not Succeeded:
            return False
        family, timing, store = lease.assignment.run.family, self._timings[latest.branch], self._context.engine.store
        self._is_committing = True
        try:
            is_stored = self._context.patiently(
                lambda: store.write_unlocked(lambda db: db.put_while_leased(lease.range, family, [latest], timing))
            )
        except (StatementFailed, LimitExceeded):
            is_stored = False
        if is_stored:
            self._outcomes[-1] = Stored(latest.branch)
        self._is_committing = False
        return is_stored

    def _may_go_on(self) -> bool:
        if not self._outcomes:
            return True
        is_overdue = self._stalled or time.monotonic() > self.lease.taken_at + _LONGEST_BATCH
        if is_overdue or not clearance.confirm(self._context, [self.lease]):
            return False
        self._start_by = self.lease.confirmed_at + START_WINDOW
        return True

    def _wait_for_start(self) -> bool:
        booking, position = self.lease.booking, len(self._outcomes)
        assert booking
        if (seconds := booking.seconds_until(position)) > 0:
            time.sleep(seconds)
            self._slept += seconds
        return not booking.is_missed(position)

    def _attempt(self, invocation: Invocation) -> Sequence[Outcome]:
        outcomes = self._call_atomically(invocation) if self._options.atomic else self._call_once(invocation)
        with self._mutex:
            if not self._timed_out:
                self._outcomes += outcomes
                timing = self._timing_so_far()
                for outcome in outcomes:
                    self._timings[outcome.branch] = timing
            guard, self._running, self._guard = self._guard, None, None
        self._call.care.after_attempt(guard is not None and guard.raised)
        return outcomes

    def _is_cancelled(self) -> bool:
        return self.lease.cancelled or self._timed_out

    def _call_once(self, invocation: Invocation) -> Sequence[Outcome]:
        """With no outcome if it is too late to start. It needs no mutex: the watchdog waits for `_running`."""
        self._running_since = now = time.monotonic()
        # Opening a transaction may have taken long.
        if threads.is_exiting() or (self._outcomes and (self._stalled or now > self._start_by + _LATE_START)):
            return ()
        if self._is_guarded:
            deadline = now + (self._options.timeout or math.inf)
            self._guard = Guard(deadline, self._can_raise, threading.get_ident())
        self._began_ns = time.time_ns()
        self._running = invocation
        return contextvars.copy_context().run(self._call.attempt, invocation, self._is_cancelled, self._guard)

    def _call_atomically(self, invocation: Invocation) -> Sequence[Outcome]:
        """The handler's writes and the rows of its successes share one transaction."""
        call, self._began_ns = self._call, time.time_ns()
        commits: list[bool] = []
        try:
            # Waiting for the transaction, as on SQLite, is no part of the attempt's time unless it fails.
            with get_backend().atomic(on_commit=lambda: commits.append(True)):
                outcomes = self._call_once(invocation)
                if not (successes := [outcome for outcome in outcomes if isinstance(outcome, Succeeded | Stored)]):
                    raise _RollBack
                if self.lease.assignment.run.flow.dry_run:  # its outcomes are reported like those of any handler
                    call.check_deferred_constraints()
                    raise _RollBack
                is_stored = self._store(successes)
                ended = Stored if is_stored else Superseded
                outcomes = [ended(end.branch) if isinstance(end, Succeeded | Stored) else end for end in outcomes]
                if not is_stored:
                    raise _RollBack
        except _RollBack:
            pass
        except BaseException as error:
            if not commits:
                # If the commit did go through, the engine finds the branch's row and ignores this.
                return call.failed(error, invocation, self._guard)
            if error_outcomes.is_fatal(error):
                self._slice.abort(error)
            else:
                info = call.attempt_info(invocation.attempts)
                message = "Run %s (%s), step %s, %s: an on_commit callback raised. The branch has succeeded."
                where = (info.run_id, info.workflow, info.step, info.subject)
                logger.error(message, *where, exc_info=Description(error).exc_info())
        return outcomes

    def _store(self, successes: Sequence[Succeeded | Stored]) -> bool:
        with self._mutex:
            if self._timed_out:
                return False  # and `_attempt` drops the outcomes
            self._guard = None
        return self._call.store_atomically(self.lease, successes, self._timing_so_far())

    def _timing_so_far(self) -> Timing:
        return self._began_ns, time.time_ns() - self._began_ns

    def final_report(self) -> Report:
        if self._is_committing:  # it was interrupted, and the report must say whether there is a row
            self._commit_latest()
        with self._mutex:
            return self.lease.report(*self._outcomes, stalled=self._stalled, timings=self._timings)

    def _interim_report(self) -> Report:
        """Everything but the attempt under way. The final report will repeat it, harmlessly."""
        with self._mutex:
            running = self._running.attempts if self._running and not self._timed_out else ()
            keep = frozenset(attempt.branch for attempt in running)
            return self.lease.report(*self._outcomes, stalled=True, keep=keep, timings=self._timings.copy())

    def _inspect(self, now: float) -> float:
        with self._mutex:
            invocation, guard = self._running, self._guard
            if invocation is None:
                return math.inf
            has_stalled = self._is_batch and not self._stalled and now > self._running_since + START_WINDOW
            self._stalled |= has_stalled
            if guard and guard.stop is None:
                if now > guard.deadline:
                    guard.stop = error_outcomes.timed_out(self._options.timeout)
                elif self.lease.cannot_count and self._options.interrupt:
                    guard.stop = Interrupted("another branch has decided the step")
        if has_stalled:
            self._context.report_interim(self.lease, self._interim_report)
        if guard and guard.stop is not None:
            interrupts.send(guard)
            is_deaf = isinstance(guard.stop, AttemptTimeout) and now > guard.deadline + _UNWIND_SECONDS
            if is_deaf and not self._timed_out:
                self._record_timeout(invocation, guard)
        return self._running_since + START_WINDOW if self._is_batch and not self._stalled else math.inf

    def _record_timeout(self, invocation: Invocation, guard: Guard) -> None:
        """For a handler that is still running. It keeps its lease, and so its place under a cap, until it returns."""
        error = error_outcomes.timed_out(self._options.timeout).with_traceback(interrupts.whereabouts(guard))
        outcome = error_outcomes.outcome_of(error, invocation.attempts[0].branch, 0, retry_on=self._options.retry_on)
        assert isinstance(outcome, Failed)
        with self._mutex:
            if self._guard is not guard or not guard.reporting.acquire(blocking=False):
                return
            self._timed_out = self._stalled = True
            self._outcomes += invocation.raised(outcome)
            self._timings |= {attempt.branch: self._timing_so_far() for attempt in invocation.attempts}
        self._context.report_interim(self.lease, self._interim_report)
        self._context.failure_log.record(error, outcome.failure, self._call.attempt_info(invocation.attempts))
