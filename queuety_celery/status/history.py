"""What has been done to a run, and by whom."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ..records.runs import Intervention, StepId
from .lookup import load_run, read


@dataclass(frozen=True, kw_only=True)
class HistoryEntry:
    """One action that changed a run."""

    time: datetime
    action: str
    step: str
    by: str | None  # the user, if it was done in the admin
    via: str | None  # "admin", "command", "python" or "parent"; None if 0.2.0 recorded it
    details: Mapping[str, Any]


def _entry(line: Intervention) -> HistoryEntry:
    time = datetime.fromtimestamp(line.time, UTC)
    return HistoryEntry(
        time=time, action=line.action, step=line.step, by=line.by or None, via=line.via, details=line.details
    )


def workflow_history(run_id: int) -> list[HistoryEntry]:
    """Oldest first."""
    return history_of(load_run(run_id).id)


def history_of(run_id: int, limit: int | None = None) -> list[HistoryEntry]:
    """All entries or the latest, oldest first. The run need not be readable."""
    return list(map(_entry, read(lambda reader: reader.history(run_id, limit))))


def skip_of(step: StepId, index: int) -> HistoryEntry | None:
    """The action that skipped this branch. None too if 0.2.0 did, or if its row left the step's source."""
    line = read(lambda reader: reader.skip_of(step, index))
    return line and _entry(line)
