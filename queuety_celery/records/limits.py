"""What runs share: the caps of concurrency keys, and the backlog of each queue."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(slots=True, kw_only=True)
class Share:
    """How much of a `concurrency_key`'s cap one step run holds and wants. It has a share while either is above 0."""

    run_id: int
    step_number: int
    key: str
    cap: int
    held: int = 0  # at least its ranges that are offered or leased
    wanted: int = 0
    queued_at: float  # its position among those that share the key
    turn_began_at: float | None = None  # its first lease since then


class Backlog(NamedTuple):
    """The unfinished branches on one route or queue."""

    due: int = 0
    running: int = 0
    waiting: int = 0
    oldest_due_seconds: float | None = None

    def plus(self, other: "Backlog") -> "Backlog":
        ages = [part.oldest_due_seconds for part in (self, other) if part.oldest_due_seconds is not None]
        counts = self.due + other.due, self.running + other.running, self.waiting + other.waiting
        return Backlog(*counts, max(ages, default=None))
