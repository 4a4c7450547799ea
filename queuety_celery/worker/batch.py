"""Running a claim's branches one after another, for a synchronous handler."""

import contextvars
import math
import threading
import time

from ..backend import get_backend
from ..records import Deferred, Held, Outcome, Report, Succeeded
from . import interrupts
from .hand import Hand
from .interrupts import Guard
from .job import Job
from .line import Line
from .pool_process import child_limits

_MAX_REPORT_BYTES = 4 * 1024 * 1024
_LONGEST_SLICE = 0.8


class _NotCounted(Exception):
    pass


class Batch:
    def __init__(self, line: Line, job: Job, hand: Hand) -> None:
        self._line = line
        self._job = job
        self._hand = hand
        self._options = hand.grant.call.options
        self._guarded = bool(self._options.timeout or self._options.interrupt)
        self._can_raise = self._guarded and interrupts.prepare()
        self._tidy = None if line.station.inline else get_backend().connection_tidier()
        self._slept = 0.0

    def run(self) -> Hand | None:
        """Run the claim, report it, and give the next one."""
        if self._options.atomic:
            return self._run_atomically()
        hand, grant = self._hand, self._hand.grant
        began = time.monotonic()
        spare_failures, size, booking = grant.spare_failures, 0, grant.booking
        for position, held in enumerate(grant.held):
            item_text = self._job.item_text(held.branch)
            if booking:
                self._wait_for_start(position)
            started = self._start(position, held)
            if started is None:
                break
            outcome = contextvars.copy_context().run(self._job.attempt, hand, held, item_text)
            self._end(outcome, started)
            if isinstance(outcome, Succeeded):
                size += len(outcome.output)
            elif isinstance(outcome, Deferred):
                if booking:  # its budget must be held back before anything else starts
                    break
            elif outcome.failure.permanent:
                spare_failures -= 1
            if size > _MAX_REPORT_BYTES or spare_failures < 0 or self._job.fatal is not None or child_limits.reached():
                break
        if hand.outcomes:
            seconds = time.monotonic() - began - self._slept
            self._line.station.pace.observe(grant.call, len(hand.outcomes), seconds)
            self._line.stretch(seconds, _LONGEST_SLICE)
        return self._report()

    def _report(self, *others: Report) -> Hand | None:
        self._line.closed |= self._job.fatal is not None
        return self._line.report([self._hand.final_report(), *others])

    def _wait_for_start(self, position: int) -> None:
        if seconds := self._hand.seconds_to_start(position):
            time.sleep(seconds)
            self._slept += seconds

    def _start(self, position: int, held: Held) -> float | None:
        """The time at which the branch starts, or None if it must be handed back."""
        hand, booking = self._hand, self._hand.grant.booking
        if booking and booking.is_missed(position):
            return None
        now = time.monotonic()
        with hand.mutex:
            if hand.stalled or (position and now > hand.start_by):
                return None
            hand.running = held
            if self._guarded:
                hand.guard = Guard(now + (self._options.timeout or math.inf), self._can_raise, threading.get_ident())
        return now

    def _end(self, outcome: Outcome, started: float) -> None:
        hand = self._hand
        with hand.mutex:
            if not hand.timed_out:
                hand.outcomes.append(outcome)
            guard, hand.running, hand.guard = hand.guard, None, None
        if self._tidy:
            self._tidy(time.monotonic() - started, guard is not None and guard.raised)

    def _run_atomically(self) -> Hand | None:
        """The handler's writes and the record of its success share one transaction."""
        line, job, hand = self._line, self._job, self._hand
        (held,) = hand.grant.held
        item_text = job.item_text(held.branch)
        self._wait_for_start(0)
        outcome: Outcome | None = None
        started: float | None = time.monotonic()
        try:
            # Waiting for the transaction, as on SQLite, is no part of the attempt's time.
            with get_backend().atomic():
                started = self._start(0, held)
                if started is None:
                    raise _NotCounted
                outcome = contextvars.copy_context().run(job.attempt, hand, held, item_text)
                if not isinstance(outcome, Succeeded):
                    raise _NotCounted
                with hand.mutex:
                    if hand.timed_out:
                        raise _NotCounted
                    hand.guard = None
                report = Report(hand.grant.token, (outcome,))
                exchange = line.report_within(line.station.atomic_engine, report)
                if not exchange.counted:
                    raise _NotCounted
        except _NotCounted:
            pass
        except Exception as error:
            # If the commit did go through, the claim is gone and this failure is ignored.
            outcome = job.failed(error, hand, held)
        else:
            self._end(outcome, started)
            return line.settle([report], exchange.grant)
        if outcome and started:
            self._end(outcome, started)
        return self._report(line.unknown_claim())
