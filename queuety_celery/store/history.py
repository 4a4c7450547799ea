"""The statements on a run's history."""

import json
from collections.abc import Sequence
from typing import Any

from ..records.actors import Via
from ..records.runs import Intervention, StepId
from .session import Session

_COLUMNS = 'id, "time", action, step, "by", details, via'
# The History page of 0.2.0 fails on any other action, unless the line has a `by`, for which it leaves the line out.
_KNOWN_TO_0_2_0 = ("update", "skip", "retry_branches")


def _load(row: Sequence[Any]) -> Intervention:
    line_id, time, action, step, by, details, via = row
    return Intervention(line_id, time, action, step, by if via in (None, Via.ADMIN) else "", json.loads(details), via)


class HistoryQueries:
    _db: Session

    def history(self, run_id: int, limit: int | None = None) -> list[Intervention]:
        """All lines or the latest, oldest first."""
        sql = f'SELECT {_COLUMNS} FROM queuety_intervention WHERE run_id = %s ORDER BY "time" DESC, id DESC'
        rows = self._db.rows(sql if limit is None else f"{sql} LIMIT {limit:d}", [run_id])
        return list(map(_load, reversed(rows)))

    def skip_of(self, step: StepId, index: int) -> Intervention | None:
        line_id = 'SELECT skip_id FROM queuety_branch WHERE run_id = %s AND visit = %s AND "index" = %s'
        rows = self._db.rows(f"SELECT {_COLUMNS} FROM queuety_intervention WHERE id = ({line_id})", [*step, index])
        return _load(rows[0]) if rows else None


class HistoryWrites:
    _db: Session

    def put_intervention(self, run_id: int, line: Intervention) -> None:
        """Insert it, or replace the details of the one that has its id."""
        by = line.by or ("" if line.action in _KNOWN_TO_0_2_0 else f"({line.via})")
        row = (run_id, line.id, line.time, line.action, line.step, by, json.dumps(line.details), line.via)
        replacing = f"{self._db.on_duplicate.format('id')} details = {self._db.incoming.format('details')}"
        self._db.insert_rows(f"queuety_intervention (run_id, {_COLUMNS})", [row], replacing)

    def mark_skipped_by(self, step: StepId, indexes: Sequence[int], line_id: str) -> None:
        self._db.write(f"UPDATE queuety_branch SET skip_id = %s WHERE {self._db.at_indexes(step, indexes)}", [line_id])
