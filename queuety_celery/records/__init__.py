"""The values that cross between the engine, the store and the workers. Times are the database's, in seconds.

Users' values stay out of reprs, because error trackers record the repr of every local variable.
"""

from .branches import (
    IN_A_RANGE,
    Attempt,
    AttemptInfo,
    BranchRow,
    BranchStatus,
    Deferred,
    Failed,
    FailedAttempt,
    Failure,
    Outcome,
    Stored,
    Succeeded,
    Superseded,
)
from .ranges import Holder, Outlook, Range, RangeState, RateLimit, Report, Standing
from .runs import (
    FINISHED,
    FlowState,
    Hook,
    Notification,
    NotificationKind,
    Pass,
    Rerun,
    Run,
    RunEvent,
    RunEventKind,
    RunOutcome,
    RunStatus,
    StepId,
    StepRun,
    StepStatus,
    Track,
)
from .values import Aggregate, Page, Paged, PagedList, Ref, Refs, Segment

__all__ = [
    "FINISHED", "IN_A_RANGE", "Aggregate", "Attempt", "AttemptInfo", "BranchRow", "BranchStatus", "Deferred", "Failed",
    "FailedAttempt", "Failure", "FlowState", "Holder", "Hook", "Notification", "NotificationKind", "Outcome", "Outlook",
    "Page", "Paged", "PagedList", "Pass", "Range", "RangeState", "RateLimit", "Ref", "Refs", "Report", "Rerun", "Run",
    "RunEvent", "RunEventKind", "RunOutcome", "RunStatus", "Segment", "Standing", "StepId", "StepRun", "StepStatus",
    "Stored", "Succeeded", "Superseded", "Track",
]  # fmt: skip
