"""The heartbeat thread, which renews leases and notices cancellation. It takes no run's lock."""

import contextlib
import time
from collections.abc import Collection

from ...backend import get_backend
from ...errors import DatabaseUnavailable
from ...records.runs import StepStatus
from ...store import Store
from ..lease import Lease

_CHECK_SECONDS = 0.25


def beat(store: Store, held: set[Lease]) -> float:
    """Look after the leases that a process's slots hold, and give the seconds until the next beat."""
    now, leases = time.monotonic(), held.copy()
    renewal = get_backend().settings.renewal_seconds
    pause = min(_CHECK_SECONDS, renewal / 2)
    # Most leases end too soon to need a query.
    if (wait := min((lease.taken_at for lease in leases), default=now) + pause - now) > 0:
        return wait
    with contextlib.suppress(DatabaseUnavailable):
        if any(now > lease.renewed_at + renewal for lease in leases):
            older = [lease for lease in leases if now >= lease.taken_at + pause]
            store.write_unlocked(lambda db: db.renew([lease.range for lease in older]))
            for lease in older:
                lease.renewed_at = now
        notice_cancellation(store, leases)
    return pause


def notice_cancellation(store: Store, leases: Collection[Lease]) -> None:
    lease_statuses = store.read(lambda reader: reader.lease_statuses([lease.range for lease in leases]))
    for lease in leases:
        status = lease_statuses.get((lease.range.step_id, lease.range.number))
        lease.cannot_count = status is None or status.step is StepStatus.SUCCEEDED
        lease.cancelled = status is None or status.step in (StepStatus.SUCCEEDED, StepStatus.CANCELLED)
