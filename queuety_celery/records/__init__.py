"""The values that cross between the engine, the store and the workers. Times are the database's, in seconds.

Users' values stay out of reprs, because error trackers record the repr of every local variable.
"""

from .branches import (
    IN_A_RANGE,
    Attempt,
    AttemptInfo,
    BlockReason,
    BranchRow,
    BranchStatus,
    ChunkFailed,
    Deferred,
    Failed,
    FailedAttempt,
    Failure,
    Hold,
    Outcome,
    Skipped,
    Stored,
    Succeeded,
    Superseded,
    Timing,
    Timings,
    in_seconds,
)
from .limits import Backlog, RateLimit, Share
from .ranges import Holder, LeaseStatus, Range, RangeKind, RangeState, RangeSummary, Report
from .runs import (
    FINISHED,
    FlowState,
    Hook,
    Intervention,
    Notification,
    NotificationKind,
    Pass,
    ProgressSample,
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
from .sources import MAX_SOURCE_ITEMS, PageRead, SourceState, read_index
from .values import Aggregate, Items, Page, Paged, PagedList, Ref, Refs, Segment, SourceItems
