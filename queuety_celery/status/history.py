"""What has been done to a run, and by whom."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from operator import methodcaller
from typing import Any

from ..backend import get_backend
from .lookup import load_run


@dataclass(frozen=True, kw_only=True)
class HistoryEntry:
    """One call of `update_workflow`, `skip_branches` or `retry_branches` that changed something."""

    time: datetime
    action: str
    step: str
    by: str | None  # the user, if it was done in the admin
    details: Mapping[str, Any]


def workflow_history(run_id: int) -> list[HistoryEntry]:
    """Oldest first."""
    run = load_run(run_id)
    return [
        HistoryEntry(
            time=datetime.fromtimestamp(intervention.time, UTC),
            action=intervention.action,
            step=intervention.step,
            by=intervention.by or None,
            details=intervention.details,
        )
        for intervention in get_backend().shared_store.read(methodcaller("interventions", run.id))
    ]
