"""A range that a slot holds, and what it needs to know to run it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..definition.steps import Call
from ..engine.engine import Assignment
from ..engine.supply.rate_limits import Booking
from ..records.branches import Attempt, Outcome, Timings
from ..records.ranges import Range, Report

# A branch starts within this long of a look at its step, which is how a pause, a cancel or a decided race reaches it.
START_WINDOW = 0.09


@dataclass(eq=False)
class Lease:
    """One leased range. The slot owns it, but for the last three fields, which the heartbeat writes."""

    assignment: Assignment
    range: Range
    booking: Booking | None = None
    costs: dict[int, float] = field(default_factory=dict)  # by branch, for those that are to start under a cost_limit
    left_out: list[Outcome] = field(default_factory=list)  # of the branches that are not
    taken_at: float = field(default_factory=time.monotonic)
    confirmed_at: float = field(default_factory=time.monotonic)  # when the step was last known to want it

    renewed_at: float = field(default_factory=time.monotonic)
    cancelled: bool = False  # its step is decided or its run cancelled
    cannot_count: bool = False  # it has been lost, or other branches have won its race

    @property
    def call(self) -> Call:
        spec, range_ = self.assignment.spec, self.range
        return spec.call(range_.first) if range_.is_message else spec.call_for(range_.kind, range_.first)

    @property
    def attempts_to_start(self) -> Sequence[Attempt]:
        attempts = self.range.attempts
        return [own for own in attempts if own.branch in self.costs] if self.call.options.cost_limit else attempts

    def report(
        self,
        *outcomes: Outcome,
        stalled: bool = False,
        keep: frozenset[int] | None = None,
        timings: Timings | None = None,
    ) -> Report:
        return Report(
            self.range.number, self.range.token or "", (*self.left_out, *outcomes), stalled, keep, timings or {}
        )
