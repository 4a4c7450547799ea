"""Branches, their attempts, and how an attempt can end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Final, NamedTuple, TypeAlias

from .sources import PageRead
from .values import Page

# The `due_at` of a pending row that has been put in a range, so that it is not put in another.
IN_A_RANGE: Final = -1


class BranchStatus(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    SUPERSEDED = "superseded"
    SKIPPED = "skipped"


class BlockReason(StrEnum):
    """Why a run, or one of its branches, is not moving."""

    NO_WORKER = "no_worker"
    QUEUED = "queued"
    MISSING_HANDLER = "missing_handler"
    UNREADABLE = "unreadable"
    BACKOFF = "backoff"
    RETRY_AFTER = "retry_after"
    RATE_LIMIT = "rate_limit"
    OUTAGE = "outage"
    HELD = "held"  # by its `hold_while`
    CONCURRENCY = "concurrency"
    CHILDREN = "children"
    CALLBACK = "callback"
    SIGNAL = "signal"
    DELAY = "delay"
    PAUSED = "paused"


class Hold(NamedTuple):
    """A reason to start nothing for now."""

    reason: BlockReason
    until: float | None = None  # when to look again; None if whatever ends it will have the run looked at

    def lasts_past(self, time: float) -> bool:
        return self.until is not None and self.until > time


# When an attempt began by its worker's clock, and how long it took, in nanoseconds. A plain tuple is the quickest.
Timing: TypeAlias = tuple[int, int]
Timings: TypeAlias = Mapping[int, Timing]  # by branch


def timing_of(began: float, ended: float) -> Timing:
    return int(began * 1e9), int((ended - began) * 1e9)


def in_seconds(timing: Timing | None) -> tuple[float | None, float | None]:
    return (None, None) if timing is None else (timing[0] / 1e9, timing[1] / 1e9)


@dataclass(slots=True, kw_only=True)
class BranchRow:
    """A branch as it is stored, which it is from the end of its first attempt."""

    index: int
    status: BranchStatus
    attempts: int = 0
    deferrals: int = 0
    isolated: bool = False
    chunk_limit: int | None = None
    due_at: float = 0
    waits_for: BlockReason | None = None  # what has set `due_at`, if that was not a backoff
    started_at: float | None = None  # of its latest attempt
    duration: float | None = None
    task_id: str | None = None
    child_id: int | None = None
    output: str | None = field(default=None, repr=False)
    error_type: str | None = None
    error_message: str | None = None
    details: str | None = field(default=None, repr=False)
    # The type and message, as JSON, from the last call that raised and may have left the project's row half changed.
    call_error: str | None = field(default=None, repr=False)
    message: str | None = field(default=None, repr=False)  # what its next attempt sends, as a `RecordedMessage`
    id: int | None = None

    @property
    def was_tried(self) -> bool:
        """Whether an attempt has ended since it was last given fresh ones."""
        return self.attempts > 0 or self.deferrals > 0

    @property
    def is_queued(self) -> bool:
        """Whether it is pending and in no range, so that no slot can change it."""
        return self.status is BranchStatus.PENDING and self.due_at != IN_A_RANGE

    def set_error(self, failure: "Failure") -> None:
        self.error_type, self.error_message, self.details = failure.error_type, failure.message, failure.details


class Attempt(NamedTuple):
    """The next try at a branch. In the range of a read, `branch` is the number of pages before its own."""

    branch: int
    number: int = 1
    deferrals: int = 0
    isolated: bool = False  # it gets a range to itself, because it may be slow or may kill its process
    has_row: bool = False
    chunk_limit: int | None = None  # the most items in its chunk, after a larger one has raised

    @property
    def is_repeat(self) -> bool:
        return self.number > 1 or self.deferrals > 0

    def unstarted(self) -> "Attempt":
        """The last attempt that its branch has had, if this one is not made."""
        return self._replace(number=self.number - 1)

    def deferred(self) -> "Attempt":
        """The same, if this one is put off at no cost."""
        return self._replace(number=self.number - 1, deferrals=self.deferrals + 1)


class AttemptInfo(NamedTuple):
    """What the log and Sentry are told about an attempt."""

    run_id: int
    workflow: str
    step: str
    branch: int  # or the page that it reads
    number: int
    max_attempts: int
    is_read: bool = False
    chunk_size: int = 1  # the branches of the call, of which `branch` is the first
    tolerates_failure: bool = False  # the step is ALL_SETTLED, and one more failure would not pass its limit
    is_check: bool = False  # the call is of the step's `hold_while`

    @property
    def may_be_split(self) -> bool:
        return self.chunk_size > 1 and self.max_attempts > 1

    @property
    def is_last(self) -> bool:
        return self.number >= self.max_attempts and not self.may_be_split

    @property
    def subject(self) -> str:
        if self.is_check:
            return "hold_while"
        if self.is_read:
            return f"page {self.branch + 1} of its source"
        return f"branch {self.branch}" if self.chunk_size == 1 else f"{self.chunk_size} branches from {self.branch}"


@dataclass(frozen=True, slots=True)
class Failure:
    """Why an attempt failed. Every field survives a trip through JSON."""

    error_type: str
    message: str
    traceback: str = ""  # a template, as `values.tracebacks` describes
    details: str | None = field(default=None, repr=False)
    permanent: bool = False
    traceback_messages: Sequence[str] = ()  # what fills the template
    retry_in: float | None = None  # in a report of format 2, the seconds after which a task has asked to be run again

    def __str__(self) -> str:
        return f"{self.error_type}: {self.message}"


class FailedAttempt(NamedTuple):
    """A failed attempt, as it is kept in a branch's history."""

    branch: int
    number: int
    task_id: str | None
    failure: Failure


class Succeeded(NamedTuple):
    branch: int
    output: str
    pages: tuple[Page, ...] = ()


class Stored(NamedTuple):
    """A success that only remains to be counted: the slot has written its row, or it is to have none."""

    branch: int


class Superseded(NamedTuple):
    """A success of an atomic handler that came too late to count, and was rolled back."""

    branch: int


class Failed(NamedTuple):
    """The outcome that a slot reports for an attempt that has failed."""

    branch: int
    failure: Failure
    lost: bool = False
    of_chunk: bool = False  # the call for its range has raised, so it stands for all that have no outcome of their own
    may_be_outage: bool = False  # its error does not speak of the item or the code


class Skipped(NamedTuple):
    """The branch's row in the project's table is gone, or no longer matches."""

    branch: int


class Deferred(NamedTuple):
    """The attempt is to be made again after some seconds, and this one is free."""

    branch: int
    seconds: float


class HeldBack(NamedTuple):
    """The attempt has not been made, since the step's `cost_limit` has no room for it before this time."""

    branch: int
    until: float


class Checked(NamedTuple):
    """The outcome of a call of `hold_while`: why the step must wait, if it must."""

    branch: int
    sentence: str | None


class HandedOff(NamedTuple):
    """The attempt goes on outside its slot, until an answer comes or these seconds have passed."""

    branch: int
    timeout: float


class Continued(NamedTuple):
    """The branch goes on with this message of a Celery task, after some seconds."""

    branch: int
    message: str
    seconds: float
    failure: Failure | None = None  # for which the task has asked to be retried


BranchOutcome: TypeAlias = (
    Succeeded | Stored | Superseded | Skipped | Failed | Deferred | HeldBack | HandedOff | Continued
)
Outcome: TypeAlias = BranchOutcome | PageRead | Checked
Answer: TypeAlias = Succeeded | Failed
