"""The watchdog thread, which notices stalled batches and attempts to stop. It never waits for the database."""

import math
import time
from typing import Protocol

from ... import threads
from ..lease import START_WINDOW

# No batch stalls sooner after it begins, so it need not wake the thread.
_LONGEST_SLEEP = START_WINDOW
_GUARD_SECONDS = 0.01
# It stays ready for this long after a use, since waking it for each branch would cost more.
_LINGER_SECONDS = 1


class Watched(Protocol):
    def inspect(self, now: float) -> float:
        """Called on the watchdog's thread. Returns when it will next have waited too long."""


class Watchdog:
    """Owns the set of executors that need watching, and sleeps until one of them could need something."""

    def __init__(self) -> None:
        self._watched: dict[Watched, bool] = {}  # whether each has attempts that may have to be stopped
        self._last_used = self._last_guarded = -math.inf
        self._sleep = math.inf  # the longest that the thread may now be asleep
        self._loop = threads.Loop("watchdog", self._tick)

    def watch(self, watched: Watched, *, is_guarded: bool) -> None:
        self._watched[watched] = is_guarded
        self._last_used = time.monotonic()
        if is_guarded:
            self._last_guarded = self._last_used
        if self._sleep > (_GUARD_SECONDS if is_guarded else _LONGEST_SLEEP):
            self._loop.wake()

    def release(self, watched: Watched) -> None:
        self._watched.pop(watched, None)

    def stop(self) -> None:
        self._loop.stop()

    def _tick(self) -> float | None:
        # Set before looking, so that one added meanwhile wakes the thread.
        self._sleep = math.inf
        now, watched = time.monotonic(), self._watched.copy()
        if not watched and now > self._last_used + _LINGER_SECONDS:
            return None
        is_guarding = any(watched.values()) or now < self._last_guarded + _LINGER_SECONDS
        self._sleep = _GUARD_SECONDS if is_guarding else _LONGEST_SLEEP
        next_look = min([now + self._sleep, *(one.inspect(now) for one in watched)])
        return max(next_look - now, _GUARD_SECONDS)
