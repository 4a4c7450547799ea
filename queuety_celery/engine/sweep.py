"""Finding work that is due, lost or unannounced. Any number of sweepers may run at once."""

import math
import time
from dataclasses import dataclass
from functools import partial

from ..backend import get_backend
from ..records.refs import digest
from ..records.runs import Run
from ..store import Transaction
from .engine import Engine

_FIRST_PROBE_SECONDS = 2
_LAST_PROBE_SECONDS = 600
# A commit can show up this long after the time that it wrote, and only now and then much later.
_LATE_COMMIT_SECONDS = 5
_FULL_SCAN_SECONDS = 30
_FOR_EVER = 1e11
# A busy run's own slots count its reports sooner than this.
_REPORT_PATIENCE = 0.25
_BACKLOG_LOCK = digest("backlog")
_BACKLOG_PATIENCE = 5
_CLOCK = digest("clock")
_CLOCK_STAMP_SECONDS = 5
# No start is booked this far ahead, and few transactions last this long.
_CLOCK_SPARE_SECONDS = 2


@dataclass(slots=True)
class Swept:
    """What one sweep has found."""

    reaped: int = 0  # step runs with a lease that had run out, or a report that nobody had counted
    due: int = 0  # runs with a timer or an event
    resent: int = 0  # runs whose wake-ups were replaced
    more: bool = False


class Sweeper:
    """Processes the runs that the database shows to need it, `limit` at a time for each reason."""

    def __init__(self, engine: Engine, limit: int) -> None:
        self._engine = engine
        self._store = engine.store
        self._limit = limit
        # While some session holds an old snapshot, the index keeps every range since. These say where to start in it.
        self._ranges_since = self._full_scan_at = -math.inf

    def check_clock(self) -> None:
        """Sweepers keep a stamp of the database's time. If that is ahead, the clock has been set back.

        The repair leaves it a little ahead, and so is repeated for what was locked or not yet committed.
        """
        stamp, now = self._store.read(lambda reader: reader.stamp_and_now(_CLOCK))

        def renew(db: Transaction) -> None:
            db.stamp_name(_CLOCK, max(db.lock_name(_CLOCK), now))

        if stamp > now:
            self._store.write_unlocked(lambda db: db.follow_clock_back(_CLOCK_SPARE_SECONDS))
        elif stamp < now - _CLOCK_STAMP_SECONDS:
            self._store.write(renew)

    def sweep_ranges(self, swept: Swept) -> None:
        now = time.monotonic()
        if now > self._full_scan_at:
            self._ranges_since, self._full_scan_at = now - _FOR_EVER, now + _FULL_SCAN_SECONDS
        expired = self._store.read(
            lambda reader: reader.expired_ranges(now - self._ranges_since, _REPORT_PATIENCE, 10 * self._limit)
        )
        self._ranges_since = now - max((step.age for step in expired), default=0) - _LATE_COMMIT_SECONDS
        # After an outage the sweeper can reach the database before the heartbeats do, so they get time to renew.
        grace = max(get_backend().settings.renewal_seconds, 1)
        for step in expired:
            if step.has_unmarked_lease:
                self._store.write_unlocked(lambda db: db.mark_overdue(step.id, grace))  # noqa: B023
            if step.can_be_counted:
                swept.reaped += self._engine.process(*step.id)

    def sweep_runs(self, swept: Swept, *, newest: bool) -> None:
        due = self._store.read(lambda reader: reader.due_runs(self._limit, newest=newest))
        processed = sum(map(self._engine.process, due))
        swept.due += processed
        swept.more |= processed >= self._limit // 2

    def claim_backlog(self, *, renew: bool = False) -> bool:
        """Whether no slot has lately been working through the runs that are due. If so, the caller must start one."""

        def claim(db: Transaction) -> bool:
            now = db.now()
            is_free = db.lock_name(_BACKLOG_LOCK) + _BACKLOG_PATIENCE < now
            if is_free or renew:
                db.stamp_name(_BACKLOG_LOCK, now)
            return is_free

        return self._store.write(claim)

    def release_backlog(self) -> None:
        self._store.write(lambda db: db.stamp_name(_BACKLOG_LOCK, 0))

    def stale_routes(self) -> tuple[list[str], float]:
        """The routes with wake-ups that have gone unanswered for a while, and the time.

        A lost message and a queued one look alike, so they are replaced only on evidence. If the queue is empty, ours
        was lost or is in a busy worker's prefetch. If it is not, a probe joins it: whatever was sent before the probe
        and has not started when it does is not coming.
        """
        routes = [route for route, is_stale in self._store.read(lambda reader: reader.routes()).items() if is_stale]
        return routes, self._store.read(lambda reader: reader.now()) if routes else 0

    def check_route(self, route: str, cutoff: float, swept: Swept, *, is_empty: bool) -> bool:
        """Act on the length of a stale route's queue, and say whether to send a probe."""
        return self.resend(route, cutoff, swept) if is_empty else self._book_probe(route, cutoff)

    def _book_probe(self, route: str, now: float) -> bool:
        """Whether a probe is due. Each waits as long again as the route's oldest run had when the last one went.

        The time of the last is in the database, so that all sweepers share it and a short-lived one knows it.
        """

        def book(db: Transaction) -> bool:
            for _, since in db.stale_runs(route, now, 1):
                last = max(db.lock_name(name := digest("probe", route)), since)
                if now >= last + min(max(last - since, _FIRST_PROBE_SECONDS), _LAST_PROBE_SECONDS):
                    db.stamp_name(name, now)
                    return True
            return False

        return self._store.write(book)

    def resend(self, route: str, cutoff: float, swept: Swept) -> bool:
        """Replace the route's wake-ups that were overdue at `cutoff`, and say whether more runs wait for that."""
        stale = self._store.read(lambda reader: reader.stale_runs(route, cutoff, self._limit))
        is_stale = partial(_is_stale, route=route, cutoff=cutoff)
        resent = sum(self._engine.process(run_id, resend=is_stale) for run_id, _ in stale)
        swept.resent += resent
        return resent > 0 and len(stale) == self._limit


def _is_stale(run: Run, route: str, cutoff: float) -> bool:
    return run.route == route and run.stale_at is not None and run.stale_at <= cutoff
