"""Letting the first few events of each kind through, and counting the rest."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ... import threads

T = TypeVar("T")
PERIOD_SECONDS = 60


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
