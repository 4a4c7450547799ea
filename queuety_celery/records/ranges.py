"""Ranges: the rows through which slots take work and report it without the run's lock."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from .branches import Attempt, HandedOff, Outcome, Timings
from .runs import RunStatus, StepId, StepStatus


class RangeState(StrEnum):
    """A range goes through these in order, once. The first three are free."""

    READY = "ready"
    OFFERED = "offered"  # a slot may take it, and a wake-up for it is on its way
    SENT = "sent"  # in place of those two: the message of its one branch, a Celery task, is on its way
    LEASED = "leased"
    REPORTED = "reported"  # its outcomes wait to be counted, and it is then deleted


class RangeKind(StrEnum):
    FRESH = "fresh"  # first attempts at `size` branches in a row, which have no rows yet
    LISTED = "listed"  # the attempts that it lists
    READ = "read"  # the read of a source's next page
    CHECK = "check"  # a call of the step's `hold_while`


class Holder(NamedTuple):
    """Who takes a lease."""

    token: str  # new for each request, so that a slot can find a lease whose reply it never got
    task_id: str
    process: str


@dataclass(frozen=True, slots=True)
class Report:
    """What became of a lease. A branch that has no outcome and is not in `keep` is handed back unstarted."""

    number: int  # of the range
    token: str
    outcomes: tuple[Outcome, ...] = ()
    stalled: bool = False  # the rest were handed back because one was slow; an interim report may have counted some
    keep: frozenset[int] | None = None  # given in an interim report, after which the lease goes on
    timings: Timings = field(default_factory=dict, repr=False)


@dataclass(slots=True)
class Range:
    """Some branches of one step run, which one slot takes together and runs in order."""

    run_id: int
    step_number: int
    number: int
    state: RangeState
    route: str
    kind: RangeKind
    first: int  # the index of its first branch, or of its page
    size: int
    listed: tuple[Attempt, ...] = ()  # unless it is fresh
    token: str | None = None
    task_id: str | None = None
    holder: str | None = None
    leased_at: float | None = None
    expires_at: float | None = None  # the end of its lease, or the time of its report
    overdue: bool = False
    succeeded: int = 0  # the successes that its report has stored
    max_attempts: int | None = None  # the option when it was cut; None in format 2
    is_message: bool = False  # it began as sent
    report: Report | None = None  # of a reported range, unless all its branches are stored successes

    @property
    def step_id(self) -> StepId:
        return StepId(self.run_id, self.step_number)

    @property
    def is_free(self) -> bool:
        return self.state is not RangeState.LEASED and self.state is not RangeState.REPORTED

    @property
    def is_read(self) -> bool:
        return self.kind is RangeKind.READ

    @property
    def is_check(self) -> bool:
        return self.kind is RangeKind.CHECK

    @property
    def has_branches(self) -> bool:
        return self.kind is RangeKind.FRESH or self.kind is RangeKind.LISTED

    @property
    def attempts(self) -> Sequence[Attempt]:
        is_fresh = self.kind is RangeKind.FRESH
        return list(map(Attempt, range(self.first, self.first + self.size))) if is_fresh else self.listed

    @property
    def attempt_numbers(self) -> dict[int, int]:
        """By branch, where it may not be 1."""
        return {attempt.branch: attempt.number for attempt in self.listed}

    @property
    def handed_off(self) -> int:
        """The branches that its report, which has yet to be counted, leaves running."""
        return sum(type(outcome) is HandedOff for outcome in self.report.outcomes) if self.report else 0

    def is_leased_to(self, report: Report) -> bool:
        return (self.state, self.number, self.token) == (RangeState.LEASED, report.number, report.token)


class RangeSummary(NamedTuple):
    """What a step's ranges look like to a slot that could take none."""

    accepting: bool
    has_uncut_work: bool
    states: frozenset[RangeState]
    generation: str | None  # of the wake-ups that are still valid

    @property
    def has_offer(self) -> bool:
        return self.accepting and RangeState.OFFERED in self.states


class LeaseStatus(NamedTuple):
    """How a live lease's step and run are doing."""

    step: StepStatus
    run: RunStatus
