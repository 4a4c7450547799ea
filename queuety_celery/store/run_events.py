"""The statements on the events between runs, and on children."""

from collections.abc import Collection

from ..records.branches import BranchStatus
from ..records.runs import Run, RunEvent, RunEventKind, StepRun
from .overview import UNFINISHED
from .reader import Reader
from .session import marks, numbers
from .tables import RUNS

EVENT = 'queuety_run_event (run_id, kind, sender_id, "time", overrides)'


class RunEvents(Reader):
    def has_event(self, run_id: int, kind: RunEventKind) -> bool:
        sql = "SELECT 1 FROM queuety_run_event WHERE run_id = %s AND kind = %s LIMIT 1"
        return bool(self._rows(sql, [run_id, kind.value]))

    def take_events(self, run_id: int, limit: int) -> list[RunEvent]:
        """Remove and return the oldest events for this run."""
        columns = 'id, kind, sender_id, "time", overrides'
        sql = f"SELECT {columns} FROM queuety_run_event WHERE run_id = %s ORDER BY id LIMIT %s"
        if rows := self._db.rows(sql, [run_id, limit]):
            self._db.write(f"DELETE FROM queuety_run_event WHERE id IN ({numbers([row[0] for row in rows])})")
        return [RunEvent(RunEventKind(kind), *rest) for _, kind, *rest in rows]

    def send(self, run_id: int, event: RunEvent) -> None:
        self._db.insert_rows(EVENT, [(run_id, event.kind.value, *event[1:])])

    def send_to_children(self, event: RunEvent, step: StepRun, statuses: Collection[BranchStatus]) -> None:
        listed = [status.value for status in statuses]
        # A run that retries failures also points at the children of the run that it came from.
        self._db.write(
            f"INSERT INTO {EVENT} SELECT b.child_id, %s, b.run_id, NULL, %s "
            "FROM queuety_branch b JOIN queuety_run child ON child.id = b.child_id AND child.parent_id = b.run_id "
            f"WHERE b.run_id = %s AND b.visit = %s AND b.status IN ({marks(listed)})",
            [event.kind.value, event.overrides, *step.id, *listed],
        )

    def send_to_unfinished_parent(self, event: RunEvent) -> None:
        is_awaited = f"id = %s AND parent_id IN (SELECT id FROM queuety_run WHERE {UNFINISHED})"
        self._send_to_selected("parent_id", is_awaited, event)

    def send_to_cancellable_children(self, event: RunEvent) -> None:
        self._send_to_selected("id", "parent_id = %s AND status NOT IN ('completed', 'cancelled')", event)

    def _send_to_selected(self, recipient: str, where: str, event: RunEvent) -> None:
        sql = f"INSERT INTO {EVENT} SELECT {recipient}, %s, %s, NULL, NULL FROM queuety_run WHERE {where}"
        self._db.write(sql, [event.kind.value, event.sender_id, event.sender_id])

    def recipients(self, sender_id: int, limit: int) -> list[int]:
        return self._db.column("SELECT run_id FROM queuety_run_event WHERE sender_id = %s LIMIT %s", [sender_id, limit])

    def settled_children(self, run_ids: Collection[int]) -> list[Run]:
        """Those that have finished and have no event waiting."""
        return self._select(
            RUNS,
            f"id IN ({numbers(run_ids)}) AND NOT {UNFINISHED} "
            "AND NOT EXISTS (SELECT 1 FROM queuety_run_event e WHERE e.run_id = queuety_run.id "
            "AND e.kind NOT IN ('finished', 'turn')) ORDER BY finished_at",
        )

    def failed_children(self, run_id: int, after: int, limit: int) -> list[Run]:
        """By id, from the first above `after`."""
        where = "parent_id = %s AND status = 'failed' AND id > %s ORDER BY id LIMIT %s"
        return self._select(RUNS, where, run_id, after, limit)

    def has_work_under_way(self, run_id: int) -> bool:
        """Whether the run has a range, an unfinished child, or a child that has yet to read its events."""
        # One statement, since a child reads its event and becomes unfinished in one transaction.
        (busy,) = self._db.column(
            f"SELECT EXISTS (SELECT 1 FROM queuety_range WHERE run_id = %s{self._latest}) "
            f"OR EXISTS (SELECT 1 FROM queuety_run WHERE parent_id = %s AND {UNFINISHED}{self._latest}) "
            "OR EXISTS (SELECT 1 FROM queuety_run_event WHERE sender_id = %s "
            f"AND kind NOT IN ('finished', 'turn'){self._latest})",
            [run_id] * 3,
        )
        return bool(busy)
