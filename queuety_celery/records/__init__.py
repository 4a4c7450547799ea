"""The values that cross between the engine, the store and the workers. Times are the database's, in seconds.

Users' values stay out of reprs, because error trackers record the repr of every local variable.
"""

from .branches import (
    IN_A_RANGE,
    Attempt,
    AttemptInfo,
    BranchRow,
    BranchStatus,
    ChunkFailed,
    Deferred,
    Failed,
    FailedAttempt,
    Failure,
    Outcome,
    Skipped,
    Stored,
    Succeeded,
    Superseded,
)
from .ranges import Holder, LeaseStatus, Range, RangeState, RangeSummary, RateLimit, Report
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
from .sources import MAX_SOURCE_ITEMS, PageRead, SourceState
from .values import Aggregate, Items, Page, Paged, PagedList, Ref, Refs, Segment, SourceItems

__all__ = [
    "FINISHED", "IN_A_RANGE", "MAX_SOURCE_ITEMS", "Aggregate", "Attempt", "AttemptInfo", "BranchRow", "BranchStatus",
    "ChunkFailed", "Deferred", "Failed", "FailedAttempt", "Failure", "FlowState", "Holder", "Hook", "Items",
    "LeaseStatus", "Notification", "NotificationKind", "Outcome", "Page", "PageRead", "Paged", "PagedList", "Pass",
    "Range", "RangeState", "RangeSummary", "RateLimit", "Ref", "Refs", "Report", "Rerun", "Run", "RunEvent",
    "RunEventKind", "RunOutcome", "RunStatus", "Segment", "Skipped", "SourceItems", "SourceState", "StepId", "StepRun",
    "StepStatus", "Stored", "Succeeded", "Superseded", "Track",
]  # fmt: skip
