"""Ranges: the rows through which slots take work and report it without the run's lock."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from .branches import Attempt, Outcome, Stored, Timings, first_attempts
from .runs import RunStatus, StepId, StepStatus


class RangeState(StrEnum):
    """A range goes through these in order, once. The first two are free."""

    READY = "ready"
    OFFERED = "offered"  # a slot may take it, and a wake-up for it is on its way
    LEASED = "leased"
    REPORTED = "reported"  # its outcomes wait to be counted, and it is then deleted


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
    first: int
    size: int
    listed: tuple[Attempt, ...] | None = None  # None for first attempts at `size` indexes from `first`
    token: str | None = None
    task_id: str | None = None
    holder: str | None = None
    leased_at: float | None = None
    expires_at: float | None = None  # the end of its lease, or the time of its report
    overdue: bool = False
    succeeded: int = 0  # the successes that its report has stored
    report: Report | None = None  # of a reported range, unless all its branches are among those
    max_attempts: int | None = None  # the option when it was cut; None in format 2

    @property
    def step_id(self) -> StepId:
        return StepId(self.run_id, self.step_number)

    @property
    def is_free(self) -> bool:
        return self.state is RangeState.READY or self.state is RangeState.OFFERED

    @property
    def is_read(self) -> bool:
        """Whether it stands for the read of a source's next page."""
        return self.first < 0

    @property
    def attempts(self) -> Sequence[Attempt]:
        return list(self.each_attempt())

    def each_attempt(self) -> Iterable[Attempt]:
        return first_attempts(range(self.first, self.first + self.size)) if self.listed is None else self.listed

    def is_all_stored(self, report: Report) -> bool:
        outcomes = report.outcomes
        return len(outcomes) == self.size and not report.stalled and all(type(one) is Stored for one in outcomes)


class RangeSummary(NamedTuple):
    """What a step's ranges look like to a slot that could take none."""

    accepting: bool
    has_uncut_work: bool
    states: frozenset[RangeState]
    group_id: str | None  # of the wake-ups that are still valid

    @property
    def has_offer(self) -> bool:
        return self.accepting and RangeState.OFFERED in self.states


class LeaseStatus(NamedTuple):
    """How a live lease's step and run are doing."""

    step: StepStatus
    run: RunStatus
