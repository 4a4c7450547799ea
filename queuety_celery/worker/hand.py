"""A claim in a slot's hand. The slot and the watchdog both take branches from it, under one mutex."""

import time

from .. import threads
from ..definition.completion import ForEachMode
from ..engine.claim import Grant
from ..records import AttemptInfo, Held, Outcome, Report
from .interrupts import Guard

# After this long a batch starts nothing more, which is how a pause, a cancel or a decided race reaches it.
START_WINDOW = 0.09


class Hand:
    def __init__(self, grant: Grant) -> None:
        self.grant = grant
        self.taken_at = time.monotonic()
        self.renewed_at = self.taken_at
        self.start_by = grant.made_at + START_WINDOW
        self.mutex = threads.new_lock()
        self.outcomes: list[Outcome] = []
        self.running: Held | None = None
        self.guard: Guard | None = None
        self.stalled = False  # the watchdog has taken what had not started
        self.cancelled = False
        self.final_failures = 0
        self.lost = False  # its outcomes can no longer count
        self.timed_out = False  # the watchdog has recorded a timeout without waiting for the handler
        self.cancelled_by: type[BaseException] | None = None  # why its async attempts were cancelled

    def is_cancelled(self) -> bool:
        return self.cancelled or self.timed_out

    def attempt_info(self, held: Held) -> AttemptInfo:
        grant = self.grant
        settles = grant.node.rule.mode == ForEachMode.ALL_SETTLED
        return AttemptInfo(
            run_id=grant.run.id,
            workflow=grant.run.name,
            step=grant.visit.name,
            index=held.branch,
            number=held.attempt,
            max_attempts=grant.call.options.max_attempts,
            tolerates_failure=settles and self.final_failures < grant.spare_failures,
        )

    def seconds_to_start(self, position: int) -> float:
        """How long the branch at this position must wait for its rate limit."""
        booking = self.grant.booking
        if booking is None:
            return 0
        if position == 0:
            booking.note_ready()
        return max(booking.seconds_until(position), 0)

    def interim_report(self) -> Report:
        """Everything but the attempt under way. The slot's own report will repeat it, harmlessly."""
        with self.mutex:
            keep = frozenset([self.running.branch] if self.running and not self.timed_out else [])
            return Report(self.grant.token, tuple(self.outcomes), keep, places=1, stalled=True)

    def final_report(self) -> Report:
        with self.mutex:
            return Report(self.grant.token, tuple(self.outcomes), stalled=self.stalled)
