"""Child runs that a slot has started and will run itself, which saves a message for each."""

import math
import time
from collections import deque

from .context import WorkerContext
from .lease import Lease

# After this long, as when one of them turns out to be slow, the rest go to other slots.
_LONGEST_WAIT = 0.3


class KeptChildren:
    """Owns the leases of those that the slot has yet to run. The watchdog inspects it while there are any."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._leases: deque[Lease] = deque()
        self._deadline = 0.0
        self._is_given_up = False

    def __bool__(self) -> bool:
        return bool(self._leases)

    def add(self, lease: Lease) -> None:
        if all(known.range.step_id != lease.range.step_id for known in self._leases):
            self._deadline = time.monotonic() + _LONGEST_WAIT
            self._leases.append(lease)
            self._context.hold(lease)
            self._context.watchdog.watch(self, is_guarded=False)

    def take(self) -> tuple[Lease, bool]:
        """The next, and whether it may still be run. If not, it must be handed back."""
        lease = self._leases.popleft()
        if not self._leases:
            self._context.watchdog.release(self)
        return lease, not self._is_given_up

    def inspect(self, now: float) -> float:
        if now > self._deadline and not self._is_given_up:
            self._is_given_up = True  # before the copy, so that none is both run and handed back
            for lease in self._leases.copy():
                self._context.report_interim(lease, lease.report)
        return math.inf if self._is_given_up else self._deadline
