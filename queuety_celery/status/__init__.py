"""Reading runs: their status and progress, why they stand still, their branches, and sums over all of them."""

from .blocking import Blocked
from .branches import BranchInfo, branch_infos, branch_rows, workflow_branches
from .lookup import checked_id, load_run, moment, values_of
from .progress import Progress, branch_counts
from .runs import (
    HistoryEntry,
    StatusSnapshot,
    WorkflowStatus,
    find_workflows,
    status_snapshot,
    status_snapshots,
    workflow_history,
    workflow_result,
    workflow_status,
)
from .stats import Stats, workflow_stats

__all__ = [
    "Blocked",
    "BranchInfo",
    "HistoryEntry",
    "Progress",
    "Stats",
    "StatusSnapshot",
    "WorkflowStatus",
    "branch_counts",
    "branch_infos",
    "branch_rows",
    "checked_id",
    "find_workflows",
    "load_run",
    "moment",
    "status_snapshot",
    "status_snapshots",
    "values_of",
    "workflow_branches",
    "workflow_history",
    "workflow_result",
    "workflow_stats",
    "workflow_status",
]
