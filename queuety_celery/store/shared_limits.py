"""The statements on the rates and caps that runs share."""

from typing import Any

from ..records.limits import Share
from ..records.runs import RunEvent, StepRun
from .reader import Reader
from .run_events import EVENT
from .session import Session
from .tables import SHARES

# Whether a run has yet to read that its turn at a rate limit has moved.
HAS_NEW_TURN = "EXISTS (SELECT 1 FROM queuety_run_event e WHERE e.run_id = {} AND e.kind = 'turn' AND e.time >= 0)"


def add_rate_limit(session: Session, key: str) -> None:
    session.insert_rows('queuety_rate_limit ("key", last_start, held_until)', [(key, 0, 0)], session.ignore_duplicate)


class SharedLimits(Reader):
    def last_in_rate_queue(self, step: StepRun, queue: str) -> tuple[Any, ...] | None:
        """The run id and `held_until` of the other step that waits longest, and has not been told a new turn."""
        rows = self._db.rows(
            "SELECT run_id, quiet_until FROM queuety_step s WHERE rate_queue = %s AND run_id <> %s "
            f"AND NOT {HAS_NEW_TURN.format('s.run_id')} ORDER BY quiet_until DESC LIMIT 1",
            [queue, step.run_id],
        )
        return rows[0] if rows else None

    def lift_hold(self, key: str, ends_by: float) -> bool:
        """End a `RetryAfter`'s hold on a rate limit, unless it lasts longer than that."""
        sql = 'UPDATE queuety_rate_limit SET held_until = 0 WHERE "key" = %s AND held_until > 0 AND held_until <= %s'
        return self._db.count(sql, [key, ends_by]) > 0

    def tell_rate_queues(self, prefix: str, event: RunEvent) -> None:
        """Send it to each run that waits in a rate queue whose name starts so."""
        self._db.write(
            f"INSERT INTO {EVENT} SELECT run_id, %s, %s, %s, NULL FROM queuety_step WHERE rate_queue BETWEEN %s AND %s",
            [event.kind.value, event.sender_id, event.time, prefix, f"{prefix}g"],  # names are hexadecimal
        )

    def lock_spending(self, key: str) -> str | None:
        """What `put_spending` last stored for a `cost_limit`. A transaction that takes this lock takes no other."""
        sql = f'SELECT spending FROM queuety_rate_limit WHERE "key" = %s{self._db.for_update}'
        while not (found := self._db.column(sql, [key])):
            add_rate_limit(self._db, key)
        return found[0] or None

    def put_spending(self, key: str, spending: str, needed_until: float) -> None:
        sql = 'UPDATE queuety_rate_limit SET spending = %s, held_until = %s WHERE "key" = %s'
        self._db.write(sql, [spending, needed_until, key])

    def shares_of(self, run_id: int) -> list[Share]:
        return self._select(SHARES, "run_id = %s", run_id)

    def shares_in_line(self, key: str, limit: int) -> tuple[list[Share], int]:
        """The first by `queued_at`, and the places that all the key's shares hold. The key must be locked."""
        first, held = self._db.rows_of_each(
            [
                (f'{SHARES.select} WHERE "key" = %s ORDER BY queued_at, run_id LIMIT %s', [key, limit]),
                ('SELECT SUM(held) FROM queuety_share WHERE "key" = %s AND held > 0', [key]),
            ]
        )
        return list(map(SHARES.load, first)), int(held[0][0] or 0)

    def put_share(self, share: Share) -> None:
        sql, params = SHARES.insert(share)
        dialect, columns = self._db, ("key", "cap", "held", "wanted", "queued_at", "turn_began_at")
        assignments = ", ".join(f'"{name}" = {dialect.incoming.format(name)}' for name in columns)
        self._db.write(f"{sql} {dialect.on_duplicate.format('run_id, step_number')} {assignments}", params)

    def drop_share(self, share: Share) -> None:
        sql = "DELETE FROM queuety_share WHERE run_id = %s AND step_number = %s"
        self._db.write(sql, [share.run_id, share.step_number])
