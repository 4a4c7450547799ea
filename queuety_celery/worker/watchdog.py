"""The watchdog thread, which notices stalled batches and attempts to stop. It never waits for the database."""

import time
from typing import Protocol

from .. import threads

_WATCH_SECONDS = 0.01


class Watched(Protocol):
    def inspect(self, now: float) -> None:
        """Called every few milliseconds, on the watchdog's thread."""


class Watchdog:
    """Owns the set of executors that need watching, and sleeps while it is empty."""

    def __init__(self) -> None:
        self._watched: set[Watched] = set()
        self._last_used = 0.0
        self._asleep = True
        self._loop = threads.Loop("watchdog", self._tick)

    def watch(self, watched: Watched) -> None:
        self._watched.add(watched)
        self._last_used = time.monotonic()
        if self._asleep:
            self._loop.wake()

    def release(self, watched: Watched) -> None:
        self._watched.discard(watched)

    def stop(self) -> None:
        self._loop.stop()

    def _tick(self) -> float | None:
        # Set before looking, so that one added meanwhile wakes the thread.
        self._asleep = True
        now = time.monotonic()
        if not self._watched and now > self._last_used + 1:
            return None
        self._asleep = False
        for watched in self._watched.copy():
            watched.inspect(now)
        return _WATCH_SECONDS
