"""The values that cross between the engine, the store and the workers. Times are the database's, in seconds.

Users' values stay out of reprs, because error trackers record the repr of every local variable.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import NamedTuple, TypeAlias


@dataclass(frozen=True, slots=True)
class Paged:
    """A long value that is not a list. It is stored as one page."""

    digest: str
    size: int  # of its text


class Segment(NamedTuple):
    """Consecutive elements of a list, stored as the pages that have this digest."""

    digest: str
    length: int


@dataclass(frozen=True, slots=True)
class PagedList:
    """A long list. One that was made by appending shares its first segments with the list that it came from."""

    segments: tuple[Segment, ...]
    size: int  # of its text

    @property
    def length(self) -> int:
        return sum(segment.length for segment in self.segments)

    def locate(self, index: int) -> tuple[str, int]:
        """The digest of the segment that holds an element, and the element's position in that segment."""
        for digest, length in self.segments:
            if index < length:
                return digest, index
            index -= length
        raise IndexError(index)


@dataclass(frozen=True, slots=True)
class Aggregate:
    """A fan-out's result, which is built from its branch rows when it is read."""

    run_id: int
    number: int  # of the step run
    settled: bool
    key: str


# Where a value is. A short value's ref is its own text.
Ref: TypeAlias = str | Paged | PagedList | Aggregate
# Never changed in place, so records can share one and the store can tell when it differs.
Refs: TypeAlias = dict[str, Ref]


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


class BranchStatus(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    SUPERSEDED = "superseded"


class Track(StrEnum):
    """Which of a definition's lists a step belongs to."""

    MAIN = "main"
    UNDO = "undo"
    ON_FAILURE = "on_failure"
    ON_CANCEL = "on_cancel"


class Stop(NamedTuple):
    """A hook that a stopping run has yet to call."""

    track: Track
    position: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Journey:
    """What a run remembers of its way, for compensation, hooks, signals and its parent."""

    undo: int | None = None  # the newest visit that can be undone; each names the one before
    signals: dict[str, Ref | None] = field(default_factory=dict)  # an early payload; None once waited for
    written: tuple[str, ...] = ()  # the keys that a child has written
    ending: RunStatus | None = None  # set once the run has begun to fail or be cancelled
    cause: str | None = None
    stopped_at: int | None = None  # the visit that was under way then
    cleanup: tuple[Stop, ...] | None = None  # None until running branches have been waited for
    undone: bool = False
    undone_below: bool = False  # a descendant has been compensated
    cancel_next: bool = False


@dataclass(slots=True, kw_only=True)
class Run:
    id: int = 0
    name: str
    status: RunStatus = RunStatus.RUNNING
    task_id: str
    key: str  # seeds the keys of its branches
    definition: str  # the digest of the root's stored definition
    path: str = ""  # the way from that definition to a child's
    state: Refs = field(repr=False)
    context: Ref = field(repr=False)
    journey: Journey = field(default_factory=Journey, repr=False)
    error: str | None = None
    current_step: str = ""
    visit: int = 0
    visits: int = 0
    transitions: int = 0
    fan_out_visit: int | None = None
    fingerprint: str = ""
    idempotency: str | None = None
    root_id: int | None = None
    parent_id: int | None = None
    parent_visit: int | None = None
    parent_index: int | None = None
    source_id: int | None = None  # the run whose failures this one retries
    created_at: float
    finished_at: float | None = None
    deadline: float | None = None
    due_at: float | None = None
    route: str | None = None  # where its unanswered messages went
    stale_at: float | None = None  # when to suspect that they are lost
    report_due: int | None = None  # set while the result backend is behind
    pruned: bool = False

    @property
    def family(self) -> int:
        """The run that owns the stored values which this one shares."""
        return self.root_id or self.id


class Message(NamedTuple):
    """A published branch task that has not started. After `expires` it no longer counts as on its way."""

    id: str
    route: str
    expires: float | None = None


@dataclass(slots=True, kw_only=True)
class Visit:
    """One pass through one step. Branches from `cursor` to `end` have never been taken, and have no rows."""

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
    items: Ref | None = field(default=None, repr=False)
    mode: str
    quorum: int | None = None
    opened: bool = True
    undo_before: int | None = None
    total: int = 0
    cursor: int = 0
    end: int = 0
    succeeded: int = 0
    failed: int = 0
    queued: int = 0  # rows with status pending
    places: int = 0  # handlers and children at work
    winner: int | None = None
    next_due: float | None = None  # of the queued rows
    wake_at: float | None = None  # the end of a delay or a wait
    quiet_until: float | None = None  # no messages before this
    missing_since: float | None = None  # when workers first failed to import the handler
    reviving: bool = False  # a retry has more rows to reset
    messages: tuple[Message, ...] = ()
    resends: int = 0
    started_at: float
    finished_at: float | None = None

    @property
    def unfinished(self) -> int:
        return self.total - self.succeeded - self.failed

    @property
    def untaken(self) -> int:
        return self.end - self.cursor

    @property
    def group_id(self) -> str:
        """Of its branch tasks, in Celery."""
        return f"{self.key}-{self.run_id}-{self.started_at * 1e6:.0f}"

    def branch_key(self, index: int) -> str:
        return f"{self.key}-{index}"


@dataclass(frozen=True, slots=True)
class Failure:
    """Why an attempt failed. Every field survives a trip through JSON."""

    error_type: str
    message: str
    traceback: str = ""  # a template, as `values.tracebacks` describes
    details: str | None = field(default=None, repr=False)
    permanent: bool = False
    traceback_messages: Sequence[str] = ()  # what fills the template

    def __str__(self) -> str:
        return f"{self.error_type}: {self.message}"


@dataclass(frozen=True, slots=True, kw_only=True)
class AttemptInfo:
    """What the log and Sentry are told about an attempt."""

    run_id: int
    workflow: str
    step: str
    index: int
    number: int
    max_attempts: int
    tolerates_failure: bool = False  # the step is ALL_SETTLED, and one more failure would not pass its limit

    @property
    def is_last(self) -> bool:
        return self.number >= self.max_attempts


@dataclass(slots=True, kw_only=True)
class BranchRow:
    index: int
    status: BranchStatus
    attempts: int = 0
    deferrals: int = 0
    alone: bool = False
    due_at: float = 0
    task_id: str | None = None
    child_id: int | None = None
    output: str | None = None
    error_type: str | None = None
    error_message: str | None = None
    details: str | None = None
    id: int | None = None


class FailedAttempt(NamedTuple):
    branch: int
    number: int
    task_id: str | None
    failure: Failure


class Held(NamedTuple):
    """A branch in a claim."""

    branch: int
    attempt: int = 1
    deferrals: int = 0
    alone: bool = False
    has_row: bool = False


@dataclass(slots=True, kw_only=True)
class Claim:
    """A slot's right to report on some branches, for as long as its lease is renewed."""

    token: str
    run_id: int
    visit: int
    held: tuple[Held, ...]
    places: int
    task_id: str
    holder: str
    expires_at: float
    overdue: bool = False


class Page(NamedTuple):
    """Part of a stored value: elements `first` to `last` of a list, or all of anything else."""

    digest: str
    first: int
    last: int
    text: str


class Succeeded(NamedTuple):
    branch: int
    output: str
    pages: tuple[Page, ...] = ()


class Failed(NamedTuple):
    branch: int
    failure: Failure
    lost: bool = False


class Deferred(NamedTuple):
    branch: int
    seconds: float


Outcome: TypeAlias = Succeeded | Failed | Deferred


@dataclass(frozen=True, slots=True)
class Report:
    """What became of a claim. A branch that has no outcome and is not in `keep` is handed back unstarted."""

    token: str
    outcomes: tuple[Outcome, ...] = ()
    keep: frozenset[int] = frozenset()
    places: int = 0  # handlers still running under this claim
    stalled: bool = False  # handed back because a neighbour was slow


class MissingHandler(NamedTuple):
    """Why a slot handed a whole claim back."""

    visit: int
    problem: str


class Standing(NamedTuple):
    """How a live claim's step and run are doing."""

    step: StepStatus
    run: RunStatus


@dataclass(slots=True)
class Budget:
    """The state of one rate limit."""

    key: str
    next_start: float = 0
    next_turn: float = 0  # waiting runs are woken one after another, not all at once


class Notice(StrEnum):
    """What one run tells another. No transaction locks two runs, so it travels as a row."""

    FINISHED = "finished"
    CANCEL = "cancel"
    PAUSE = "pause"
    RESUME = "resume"
    RETRY = "retry"


class Letter(NamedTuple):
    id: int
    notice: Notice
    sender_id: int


class EventKind(Enum):
    COMPLETED = auto()
    FAILED = auto()
    CANCELLED = auto()
    BRANCH_FAILED = auto()


@dataclass(frozen=True, slots=True)
class Event:
    kind: EventKind
    run_id: int
    name: str
    error: str | None
    step: str | None = None
    index: int | None = None
