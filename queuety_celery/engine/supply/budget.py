"""May anything start, and how much? This is pure arithmetic on a step's cap, its rate limit and its hold."""

import math
from dataclasses import dataclass, replace

from ...records.branches import BlockReason, Hold
from . import rate_limits


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What a step may start at one moment."""

    now: float
    cap: float = math.inf  # its `max_concurrency`, or its share of one
    placed_hold: Hold | None = None  # by an earlier transaction; it may have ended
    interval: float | None = None  # from one start to the next, if they are paced
    next_start: float = 0

    def places(self, in_use: int) -> float:
        """How many more ranges or children may be under way. It is negative once the cap has been lowered."""
        return self.cap - in_use

    @property
    def starts(self) -> float:
        """How many calls the rate limit has in reach."""
        if self.interval is None:
            return math.inf
        if (spare := rate_limits.LOOKAHEAD - max(self.next_start - self.now, 0)) < 0:
            return 0
        return int(spare / self.interval) + 1 if self.interval else math.inf

    def ranges_in_reach(self, calls_in_a_range: int) -> float:
        return self.starts and max(self.starts / calls_in_a_range, 1)

    def after_starts(self, count: int) -> "Budget":
        return replace(self, next_start=max(self.next_start, self.now) + count * (self.interval or 0))

    def hold(self, in_use: int) -> Hold | None:
        """Why nothing may start, if that is so. With every place in use a step is not held: those may be passed on."""
        if self.placed_hold and self.placed_hold.lasts_past(self.now):
            return self.placed_hold
        if not self.starts:
            return Hold(BlockReason.RATE_LIMIT, self.next_start - rate_limits.WAKE_EARLY)
        if not self.cap or self.places(in_use) < 0:
            return Hold(BlockReason.CONCURRENCY)
        return None
