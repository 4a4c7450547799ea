"""Runs, their steps, and what runs tell each other and the project."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple
from uuid import uuid4

from .branches import BlockReason, BranchRow, BranchStatus, Hold
from .outages import Streak
from .sources import SourceState
from .values import Items, Ref, Refs


class RunStatus(StrEnum):
    RUNNING = "running"
    WAITING = "waiting"
    PAUSED = "paused"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        return self in FINISHED


FINISHED = frozenset({RunStatus.COMPLETED, RunStatus.FAILED, RunStatus.CANCELLED})


class StepStatus(StrEnum):
    OPEN = "open"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Track(StrEnum):
    """Which of a definition's lists a step belongs to."""

    MAIN = "main"
    UNDO = "undo"
    ON_FAILURE = "on_failure"
    ON_CANCEL = "on_cancel"


class Hook(NamedTuple):
    """A hook that a stopping run has yet to call."""

    track: Track
    position: int


class Pass(NamedTuple):
    """An earlier step run whose unsuccessful branches are to be run again."""

    run_id: int
    number: int
    undone: bool = False  # it was compensated, so its successes are run again too


class Rerun(NamedTuple):
    """Which passes a run made by `retry_failed` repeats, and where it leaves their loop."""

    position: int  # of the for_each
    passes: tuple[Pass, ...]  # those that it has yet to open
    loop_end: int  # the last position of the loop that the for_each is in
    exit: int | None  # where the first run went when it left that loop
    has_left: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class FlowState:
    """What a run needs besides its current step to find its way: compensations, hooks, signals and reruns."""

    undo: int | None = None  # the newest step run that can be undone; each names the one before
    signals: dict[str, Ref | None] = field(default_factory=dict)  # an early payload; None once waited for
    written: tuple[str, ...] = ()  # the keys that a child has written
    ending: RunStatus | None = None  # set once the run has begun to fail or be cancelled
    cause: str | None = None
    stopped_at: int | None = None  # the step run that was under way then
    cleanup: tuple[Hook, ...] | None = None  # None until running branches have been waited for
    undone: bool = False
    undone_below: bool = False  # a descendant has been compensated
    cancel_next: bool = False
    has_told_canvas: bool = False  # of its failure, before it was cancelled
    rerun: Rerun | None = None
    dry_run: bool = False
    pause_after: int | None = None  # the number of items in its trial, until that has ended
    has_ended_trial: bool = False  # it is paused for that reason
    hands_off: bool = False  # it has had pending branches or sent tasks; 0.2.0 cannot read this, and so sets it aside


@dataclass(slots=True, kw_only=True)
class Run:
    """One execution of a workflow."""

    id: int = 0
    name: str
    status: RunStatus = RunStatus.RUNNING
    task_id: str = field(default_factory=lambda: str(uuid4()))
    key: str = field(default_factory=lambda: uuid4().hex, repr=False)  # seeds the keys and tokens of its branches
    definition: str  # the digest of the root's stored definition
    path: str = ""  # the way from that definition to a child's
    state: Refs = field(repr=False)
    context: Ref = field(repr=False)
    flow: FlowState = field(default_factory=FlowState, repr=False)
    overrides: str | None = None  # the options that have been changed since the dispatch, as JSON
    tags: dict[str, str] | None = field(default=None, repr=False)
    trace: str | None = None  # the dispatcher's span, as JSON of W3C Trace Context headers
    error: str | None = None
    current_step: str = ""
    step_number: int = 0  # of the current step run
    step_count: int = 0
    transitions: int = 0
    fan_out_number: int | None = None  # of the latest for_each or parallel
    fingerprint: str = ""
    idempotency: str | None = None
    root_id: int | None = None
    parent_id: int | None = None
    parent_step: int | None = None
    parent_index: int | None = None
    retried_run_id: int | None = None  # the run whose failures this one retries
    created_at: float = 0
    finished_at: float | None = None
    retried_at: float | None = None
    deadline: float | None = None
    late_at: float | None = None  # by `warn_after`
    is_late: bool = False  # it was unfinished then, and the project has been told
    due_at: float | None = None  # its earliest timer
    route: str | None = None  # where its unanswered wake-ups went
    stale_at: float | None = None  # when to suspect that they are lost
    result_sync_due: int | None = None  # set while the result backend is behind
    problem: str | None = None  # why a worker could not process it, and put it off
    problem_since: float | None = None
    has_shares: bool = False  # under a concurrency_key
    pruned: bool = False
    revision: int = 0  # 0.2.0 takes a run and its steps for unchanged while this is the same; nothing else reads it

    @property
    def family(self) -> int:
        """The run that owns the stored values which this one shares."""
        return self.root_id or self.id


class RunOutcome(NamedTuple):
    """What the result backend is told of a run."""

    id: int
    name: str
    status: RunStatus
    error: str | None
    task_id: str
    result_sync_due: int
    hands_off: bool  # as in its `FlowState`


class StepId(NamedTuple):
    run_id: int
    number: int


class ProgressSample(NamedTuple):
    """How many of a step run's branches had ended by some time."""

    time: float
    done: int


@dataclass(slots=True, kw_only=True)
class StepRun:
    """One pass through one step. It changes only under its run's lock.

    Branches from `cursor` to `end` are in no range yet, and have no rows. In a trial, `end` stops short of `total`.
    """

    run_id: int
    number: int
    track: Track
    position: int
    name: str
    kind: str
    key: str
    status: StepStatus = StepStatus.OPEN
    state: Refs = field(repr=False)
    writes: Refs | None = field(default=None, repr=False)
    items: Items | None = field(default=None, repr=False)
    source: SourceState | None = field(default=None, repr=False)
    keeps_results: bool = True
    mode: str
    quorum: int | None = None
    opened: bool = True
    undo_before: int | None = None
    total: int = 0
    original_total: int | None = None  # in a rerun, that of the step run which it began with
    cursor: int = 0
    end: int = 0
    succeeded: int = 0
    failed: int = 0
    skipped: int = 0
    taken_ahead: tuple[int, ...] | None = None  # the indexes beyond `cursor` that were skipped or probed, in order
    failed_calls: int = 0  # those since the last success that are evidence of an outage
    streak: Streak | None = None
    outage_seconds: float | None = None  # while it waits out an outage, how long it had waited by the last probe
    checked_at: float | None = None  # when its `hold_while` last answered
    hold_message: str | None = field(default=None, repr=False)  # the answer, if that was to wait
    queued: int = 0  # pending rows that are in no range
    retrying: int = 0  # those of them that have been tried
    in_flight: int = 0  # branches that run outside a slot; `Reader.live_steps` adds those that slots are running
    hands_off: bool = False  # a handler has returned `Pending`, or an answer has come before it could
    last_error: str | None = field(default=None, repr=False)
    deciding_error: str | None = field(default=None, repr=False)  # of a branch, if failed branches have failed it
    winner: int | None = None
    next_due: float | None = None  # of the queued rows
    wake_at: float | None = None  # the end of a delay or a wait, or no later than the timeout of any pending branch
    held_until: float | None = None  # these two are its `hold`
    hold_reason: BlockReason | None = None
    rate_queue: str | None = None  # names the queue in which it waits for a shared rate limit
    missing_since: float | None = None  # when workers first failed to import the handler
    reviving: bool = False  # a retry has more rows to reset
    range_size: int | None = None  # the branches in a range, once a slot has said
    oldest_range: int = 0  # its ranges have numbers from this up to `next_range`
    next_range: int = 0
    take_from: int | None = None  # no free range has a lower number; None while slots may take none
    refill_at: int | None = None  # the slot that takes this range has more cut and offered
    # New when its options change or its offers are withdrawn. Older wake-ups take nothing.
    generation: str = field(default_factory=lambda: uuid4().hex)
    resends: int = 0
    # These four repeat what its options and ranges say, so that one query can sum up every queue.
    route: str | None = None
    is_limited: bool = False  # by a cap or a rate
    in_chunks: bool = False
    due_since: float | None = None  # since when it has had branches that wait only for a slot
    checkpoints: tuple[ProgressSample, ...] | None = None  # its rate is measured from the first
    progressed_at: float | None = None  # when a branch last ended
    started_at: float
    finished_at: float | None = None
    seconds_failed: float = 0  # from each failure to its retry

    @property
    def id(self) -> StepId:
        return StepId(self.run_id, self.number)

    @property
    def done(self) -> int:
        return self.succeeded + self.failed + self.skipped

    @property
    def unfinished(self) -> int:
        return self.total - self.done

    @property
    def has_more_pages(self) -> bool:
        """Whether `total` may still grow."""
        return self.source is not None and self.source.cursor is not None

    @property
    def may_get_more_items(self) -> bool:
        """Not once a trial has all of its own."""
        return self.has_more_pages and self.end == self.total

    @property
    def moved_at(self) -> float:
        return max(self.started_at, self.progressed_at or 0)

    @property
    def uncut(self) -> int:
        return self.end - self.cursor - len(self.taken_ahead or ())

    @property
    def is_accepting(self) -> bool:
        """Whether slots may take its ranges without the run's lock."""
        return self.take_from is not None

    @property
    def hold(self) -> Hold | None:
        """What keeps the whole step from starting anything. Format 2 stored no reason."""
        # 0.2.0 ends these holds by clearing only the time.
        is_held = self.held_until or self.hold_reason not in (None, BlockReason.RATE_LIMIT, BlockReason.MISSING_HANDLER)
        return Hold(self.hold_reason or BlockReason.RATE_LIMIT, self.held_until) if is_held else None

    @hold.setter
    def hold(self, hold: Hold | None) -> None:
        self.hold_reason, self.held_until = hold or (None, None)

    def count_in(self, row: BranchRow) -> None:
        """Add a row to the counters. Successes are counted apart, since slots write their rows."""
        self._count(row, 1)

    def count_out(self, row: BranchRow) -> None:
        """Before the row is changed."""
        self._count(row, -1)

    def _count(self, row: BranchRow, change: int) -> None:
        if row.status is BranchStatus.FAILED:
            self.failed += change
        elif row.status is BranchStatus.SKIPPED:
            self.skipped += change
        elif row.status is BranchStatus.RUNNING:
            self.in_flight += change
        elif row.is_queued:
            self.queued += change
            self.retrying += change * row.was_tried

    def take_from_cursor(self, count: int) -> range:
        taken = range(self.cursor, min(self.cursor + count, self.end, *(self.taken_ahead or ())[:1]))
        self.cursor = taken.stop
        self._pass_taken()
        return taken

    def take_ahead(self, indexes: Iterable[int]) -> None:
        self.taken_ahead = tuple(sorted({*indexes, *(self.taken_ahead or ())})) or None
        self._pass_taken()

    def _pass_taken(self) -> None:
        """Keep the cursor off the branches that were taken before their turn."""
        if ahead := self.taken_ahead:
            passed = next((count for count, index in enumerate(ahead) if index != self.cursor + count), len(ahead))
            self.cursor, self.taken_ahead = self.cursor + passed, ahead[passed:] or None

    def branch_key(self, index: int) -> str:
        return f"{self.key}-{index}"


class RunEventKind(StrEnum):
    FINISHED = "finished"
    CANCEL = "cancel"
    ABANDON = "abandon"  # a cancel that holds even if the run cannot be read
    PAUSE = "pause"
    RESUME = "resume"
    RETRY = "retry"
    EARLIER_TURN = "turn"  # at a shared rate limit or cap, which the sender no longer needs
    UPDATE = "update"  # its options have changed, or are to
    LIFT_HOLD = "lift_hold"  # on its rate limit, if that ends by the event's time


class RunEvent(NamedTuple):
    """What one run tells another. No transaction locks two runs, so it travels as a row."""

    kind: RunEventKind
    sender_id: int
    time: float | None = None
    overrides: str | None = None


class Intervention(NamedTuple):
    """A line of a run's history."""

    id: str
    time: float
    action: str
    step: str
    by: str  # a user of the admin, or empty
    details: dict[str, Any]
    via: str | None = None  # a `Via`. 0.2.0 stored none.


class NotificationKind(StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LATE = "late"
    BRANCH_FAILED = "branch_failed"


class Notification(NamedTuple):
    """What the project is told after a commit. Django sends it as a signal."""

    kind: NotificationKind
    run_id: int
    name: str
    error: str | None
    step: str | None = None
    step_number: int | None = None
    branch: int | None = None
