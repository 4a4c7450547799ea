"""The watchdog thread, which notices stalled batches and attempts to stop. It never waits for the database."""

import math
import time
from collections.abc import Callable

from ... import threads
from ..lease import START_WINDOW

# No batch stalls sooner after it begins, so it need not wake the thread.
_LONGEST_SLEEP = START_WINDOW
_GUARD_SECONDS = 0.01

# An executor's method, called on the watchdog's thread with the time. It gives when it will next have waited too long.
Inspect = Callable[[float], float]


class Watchdog:
    """Owns the set of executors that need watching, and sleeps until one of them could need something."""

    def __init__(self) -> None:
        self._watched: dict[Inspect, bool] = {}  # whether each has attempts that may have to be stopped
        self._sleep = math.inf  # the longest that the thread may now be asleep
        self._loop = threads.Loop("watchdog", self._tick)

    def watch(self, watched: Inspect, *, is_guarded: bool) -> None:
        self._watched[watched] = is_guarded
        if self._sleep > (_GUARD_SECONDS if is_guarded else _LONGEST_SLEEP):
            self._loop.wake()

    def release(self, watched: Inspect) -> None:
        self._watched.pop(watched, None)

    def stop(self) -> None:
        self._loop.stop()

    def _tick(self) -> float | None:
        # Set before looking, so that one added meanwhile wakes the thread.
        self._sleep = math.inf
        now, watched = time.monotonic(), self._watched.copy()
        if not watched:
            return None
        self._sleep = _GUARD_SECONDS if any(watched.values()) else _LONGEST_SLEEP
        next_look = min([now + self._sleep, *(inspect(now) for inspect in watched)])
        return max(next_look - now, _GUARD_SECONDS)
