"""The heartbeat thread, which renews leases and notices cancellation. It takes no run's lock."""

import contextlib
import time
from collections.abc import Collection

from ... import threads
from ...backend import get_backend
from ...errors import DatabaseUnavailable
from ...records import StepStatus
from ...store import Store
from ..lease import Lease

_CHECK_SECONDS = 0.25


class Heartbeat:
    """Renews the leases of this process from a background thread, which sleeps while there are none."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._leases: set[Lease] = set()
        self._asleep = True
        self._loop = threads.Loop("heartbeat", self._tick)

    def hold(self, lease: Lease) -> None:
        self._leases.add(lease)
        if self._asleep:
            self._loop.wake()

    def release(self, lease: Lease) -> None:
        self._leases.discard(lease)

    def _tick(self) -> float | None:
        self._asleep = True
        if not self._leases:
            return None
        self._asleep = False
        now = time.monotonic()
        renewal = get_backend().settings.renewal_seconds
        pause = min(_CHECK_SECONDS, renewal / 2)
        leases = self._leases.copy()
        # Most leases end too soon to need a query.
        if (wait := min((lease.taken_at for lease in leases), default=now) + pause - now) > 0:
            return wait
        with contextlib.suppress(DatabaseUnavailable):
            if any(now > lease.renewed_at + renewal for lease in leases):
                older = [lease for lease in leases if now >= lease.taken_at + pause]
                self._store.write_unlocked(lambda db: db.renew([lease.range for lease in older]))
                for lease in older:
                    lease.renewed_at = now
            notice_cancellation(self._store, leases)
        return pause


def notice_cancellation(store: Store, leases: Collection[Lease]) -> None:
    lease_statuses = store.read(lambda reader: reader.lease_statuses([lease.range for lease in leases]))
    for lease in leases:
        status = lease_statuses.get((lease.range.step_id, lease.range.number))
        lease.lost = status is None or status.step is StepStatus.SUCCEEDED
        lease.cancelled = status is None or status.step in (StepStatus.SUCCEEDED, StepStatus.CANCELLED)
