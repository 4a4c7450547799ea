"""Durable fan-out workflows for Celery. Add "django_queuety" to INSTALLED_APPS to store them.

The terms in this code, such as slot, range and step run, are defined in docs/how-it-works.md and CONTRIBUTING.md.
"""

from .api import (
    cancel_workflow,
    pause_workflow,
    resume_workflow,
    retry_branches,
    retry_failed,
    retry_workflow,
    signal_workflow,
    skip_branches,
    start_workflow,
    update_workflow,
)
from .builder import Workflow, workflow
from .callbacks import complete_branch, fail_branch
from .canvas import chord, group
from .definition.completion import ForEachMode
from .definition.handlers import ChunkHandler, ForEachHandler, ForEachReducer, Source, Step, paged
from .definition.options import StepOptions
from .definition.overrides import UpdateOptions
from .definition.pending import Pending
from .definition.steps import END
from .errors import (
    AttemptTimeout,
    DatabaseUnavailable,
    DefinitionError,
    IdempotencyConflict,
    Interrupted,
    InvalidItem,
    InvalidOutput,
    InvalidTransition,
    LimitExceeded,
    PermanentError,
    QueuetyError,
    ReadOnlyState,
    ResultTimeout,
    RetryAfter,
    RunNotFound,
    SetupError,
    StatementFailed,
    UnknownWorkflow,
    UnreadableRun,
    UnstorableValue,
    UsageError,
    WaitOver,
    WorkflowCancelled,
    WorkflowFailed,
)
from .records.branches import BlockReason, BranchStatus
from .records.limits import Backlog
from .records.runs import RunStatus
from .status.actions import Action
from .status.blocking import Blocked
from .status.branches import BranchInfo, workflow_branches
from .status.history import HistoryEntry, workflow_history
from .status.needs import Need
from .status.progress import Progress
from .status.retries import Retried
from .status.runs import WorkflowStatus, find_workflows, workflow_result, workflow_status
from .status.stats import Stats, workflow_stats
from .worker.attempt.current import Current, current

__all__ = [
    "END",
    "Action",
    "AttemptTimeout",
    "Backlog",
    "BlockReason",
    "Blocked",
    "BranchInfo",
    "BranchStatus",
    "ChunkHandler",
    "Current",
    "DatabaseUnavailable",
    "DefinitionError",
    "ForEachHandler",
    "ForEachMode",
    "ForEachReducer",
    "HistoryEntry",
    "IdempotencyConflict",
    "Interrupted",
    "InvalidItem",
    "InvalidOutput",
    "InvalidTransition",
    "LimitExceeded",
    "Need",
    "Pending",
    "PermanentError",
    "Progress",
    "QueuetyError",
    "ReadOnlyState",
    "ResultTimeout",
    "Retried",
    "RetryAfter",
    "RunNotFound",
    "RunStatus",
    "SetupError",
    "Source",
    "StatementFailed",
    "Stats",
    "Step",
    "StepOptions",
    "UnknownWorkflow",
    "UnreadableRun",
    "UnstorableValue",
    "UpdateOptions",
    "UsageError",
    "WaitOver",
    "Workflow",
    "WorkflowCancelled",
    "WorkflowFailed",
    "WorkflowStatus",
    "cancel_workflow",
    "chord",
    "complete_branch",
    "current",
    "fail_branch",
    "find_workflows",
    "group",
    "paged",
    "pause_workflow",
    "resume_workflow",
    "retry_branches",
    "retry_failed",
    "retry_workflow",
    "signal_workflow",
    "skip_branches",
    "start_workflow",
    "update_workflow",
    "workflow",
    "workflow_branches",
    "workflow_history",
    "workflow_result",
    "workflow_stats",
    "workflow_status",
]
