"""How long a slot keeps taking work before it goes back to Celery."""

import math
import random
import time
from collections.abc import Callable

from .. import threads
from .pool_process import child_limits

# After this long a slot lets other tasks and a shutdown have their turn.
SHORTEST = 0.15
LONGEST = 0.8
_BATCHES_PER_SLICE = 8
# If it is known that nothing else is waiting, going back would only leave the slot idle for a moment.
_UNCONTESTED = 30


class Slice:
    """Decides when a task gives its slot back. This kind does so only when closed, or at half of the time limit."""

    def __init__(self, time_limit: float = math.inf) -> None:
        self.started = time.monotonic()
        self.closed = False
        self._time_limit = time_limit

    @property
    def is_over(self) -> bool:
        if self.closed or threads.is_exiting() or child_limits.reached():
            return True
        age = time.monotonic() - self.started
        return age > self._time_limit / 2 or self._must_yield(age)

    def _must_yield(self, age: float) -> bool:
        return False

    def note_batch(self, seconds: float) -> None:
        pass


class OneLease(Slice):
    """A slice that is over as soon as its slot has taken work."""

    def _must_yield(self, age: float) -> bool:
        return True


class SharedSlice(Slice):
    """A slice of a slot that other tasks may be waiting for."""

    def __init__(self, time_limit: float, others_may_wait: Callable[[], bool]) -> None:
        super().__init__(time_limit)
        self._others_may_wait = others_may_wait
        self._seconds = SHORTEST
        # Slots that began together would otherwise end together, and queue for their next messages.
        self._share = random.uniform(0.5, 1)

    def _must_yield(self, age: float) -> bool:
        if age < self._seconds * self._share:
            return False
        # Celery counts a time limit from the start of the task, which must then be near the start of each branch.
        return age > _UNCONTESTED * self._share or self._time_limit < math.inf or self._others_may_wait()

    def note_batch(self, seconds: float) -> None:
        """Let it hold a few batches that take this long."""
        self._seconds = max(self._seconds, min(seconds * _BATCHES_PER_SLICE, LONGEST))
