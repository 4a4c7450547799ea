"""How long a slot keeps taking work before it goes back to Celery."""

import math
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ... import threads
from ..pool.pool_process import child_limits
from ..pool.waiting_tasks import nothing_waits, others_may_wait

# After this long a slot lets other tasks and a shutdown have their turn.
SHORTEST = 0.15
LONGEST = 0.8
_BATCHES_PER_SLICE = 8
# If it is known that nothing else is waiting, going back would only leave the slot idle for a moment.
_UNCONTESTED = 30
_SUSPICION_SECONDS = 1


class Slice:
    """Decides when a task gives its slot back. This kind does so only when closed, or at half of the time limit."""

    def __init__(self, time_limit: float = math.inf) -> None:
        self.started = time.monotonic()
        self.closed = False
        self.fatal: BaseException | None = None
        self._time_limit = time_limit
        self._may_yield = True

    def abort(self, fatal: BaseException) -> None:
        """End it for what must reach the pool, such as KeyboardInterrupt, once the attempts are on record."""
        self.closed, self.fatal = True, fatal

    @property
    def is_over(self) -> bool:
        if self.closed or threads.is_exiting() or child_limits.reached():
            return True
        age = time.monotonic() - self.started
        return age > self._time_limit / 2 or (self._may_yield and self._must_yield(age))

    @contextmanager
    def without_yielding(self) -> Iterator[None]:
        """Let other tasks wait through this block. A shutdown or one of Celery's limits still ends the slice."""
        self._may_yield = False
        try:
            yield
        finally:
            self._may_yield = True

    def _must_yield(self, age: float) -> bool:
        return False

    def note_batch(self, seconds: float) -> None:
        pass

    def suspects_lost_wake_ups(self) -> bool:
        """Whether the slot has worked for a while, and no message of any kind is on its way to its worker."""
        return False


class OneLease(Slice):
    """A slice that is over as soon as its slot has taken work."""

    def _must_yield(self, age: float) -> bool:
        return True


class SharedSlice(Slice):
    """A slice of a slot that other tasks may be waiting for."""

    _suspected_at = 0.0  # by any slot of this process

    def __init__(self, time_limit: float, run_id: int) -> None:
        super().__init__(time_limit)
        self._run_id = run_id
        self._seconds = SHORTEST
        # Slots that began together would otherwise end together, and queue for their next messages.
        self._share = random.uniform(0.5, 1)

    def _must_yield(self, age: float) -> bool:
        if age < self._seconds * self._share:
            return False
        # Celery counts a time limit from the start of the task, which must then be near the start of each branch.
        return age > _UNCONTESTED * self._share or self._time_limit < math.inf or others_may_wait(self._run_id)

    def note_batch(self, seconds: float) -> None:
        """Let it hold a few batches that take this long."""
        self._seconds = max(self._seconds, min(seconds * _BATCHES_PER_SLICE, LONGEST))

    def suspects_lost_wake_ups(self) -> bool:
        now = time.monotonic()
        if now < max(self.started, SharedSlice._suspected_at) + _SUSPICION_SECONDS or not nothing_waits():
            return False
        SharedSlice._suspected_at = now
        return True
