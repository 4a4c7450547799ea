"""What the engine needs of a database. Private: the Django app has the one implementation.

A store obeys and decides nothing, and sees values only as text.

Lock order: one run's row; then that run's steps, ranges and branches; then concurrency keys, by name. No transaction
locks two runs that others can see. `UnlockedWrites` locks no run, and never waits for a range that it does not hold.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from .records import (
    Backlog,
    BlockReason,
    BranchRow,
    BranchStatus,
    FailedAttempt,
    Holder,
    Intervention,
    LeaseStatus,
    Page,
    Range,
    RangeSummary,
    RateLimit,
    Report,
    Run,
    RunEvent,
    RunEventKind,
    RunOutcome,
    RunStatus,
    Share,
    StepId,
    StepRun,
    Succeeded,
    Timing,
    Timings,
)

T = TypeVar("T")


class DuplicateKey(Exception):
    """Another run has this idempotency key."""


class RunBusy(Exception):
    """Another transaction holds the run's lock, and the caller would not wait."""


class Locked(NamedTuple):
    """A run whose lock is held, as it was read."""

    run: Run
    step: StepRun  # its current one
    now: float
    has_events: bool


class LastSeen(NamedTuple):
    """What a slot knows of its run, and the range that it is about to report, if it holds just one."""

    run: Run
    step: StepRun
    leased: Range | None


class Taken(NamedTuple):
    """The ranges that a slot has leased without the run's lock."""

    ranges: Sequence[Range] = ()
    wants_refill: bool = False  # one of them is the step's `refill_at`
    group_id: str | None = None  # the step's, which changes with its options

    def by_holder(self, holders: Sequence[Holder]) -> list["Taken"]:
        """What each has got, if they all asked for one range. The first sees to the refill."""
        own = {one.token: [one] for one in self.ranges}
        return [
            Taken(own.get(one.token, ()), self.wants_refill and one is holders[0], self.group_id) for one in holders
        ]


class StepToSweep(NamedTuple):
    """A step run with leases that have ended, or reports that have waited."""

    step: StepId
    age: float
    has_unmarked_lease: bool
    can_be_counted: bool


class RunFilter(NamedTuple):
    """What `Reader.find_runs` looks for. A part that is empty matches every run."""

    name: str | None
    statuses: Collection[RunStatus]
    tags: Mapping[str, str]
    children: bool = True


class Reader(Protocol):
    """Queries that change nothing."""

    def now(self) -> float: ...
    def run(self, run_id: int) -> Run | None: ...
    def runs(self, run_ids: Collection[int]) -> list[Run]: ...
    def is_unfinished(self, run_id: int) -> bool: ...
    def run_with_key(self, idempotency: str) -> Run | None: ...
    def unfinished_twin(self, name: str, fingerprint_start: str) -> int | None:
        """A run that is unfinished, or whose branches or descendants may still run."""

    def unfinished_runs(self) -> list[int]: ...
    def step(self, run_id: int, number: int) -> StepRun | None: ...
    def run_and_step(self, step: StepId) -> tuple[Run, StepRun] | None: ...
    def steps(self, run_id: int, name: str | None = None) -> list[StepRun]:
        """Newest first."""

    def live_steps(self, wanted: Collection[StepId]) -> dict[StepId, StepRun]:
        """For people: with running branches in `in_flight`, and successes that are yet to be counted in `succeeded`."""

    def ranges(self, step: StepRun) -> list[Range]:
        """By number."""

    def branches(self, step: StepRun, status: BranchStatus | None, start: int, limit: int) -> list[BranchRow]:
        """By index, from index `start`."""

    def branches_at(self, step: StepRun, indexes: Collection[int]) -> list[BranchRow]:
        """By index."""

    def due_branches(self, step: StepRun, now: float | None, limit: int) -> list[BranchRow]:
        """Queued rows, earliest first: those due by `now`, or all."""

    def troubled_branches(self, step: StepRun, error_type: str | None) -> list[int]:
        """The indexes of the failed rows, and then of the pending ones that have failed or been deferred."""

    def outputs(self, step: StepRun, start: int, stop: int) -> Sequence[tuple[int, int, str]]:
        """The index, id and output of the successes in this range of indexes, in order."""

    def pages(self, family: int, digest: str, element: int, limit: int) -> list[Page]:
        """In order, from the page that holds `element`."""

    def has_cursor(self, family: int, step: StepRun, cursor: str) -> bool:
        """Whether it is among those that `add_cursor` has kept."""

    def stamp_and_now(self, name: str) -> tuple[float, float]:
        """The time that `stamp_name` last gave it, or 0, and the present time."""

    def rate_limit(self, key: str) -> RateLimit: ...
    def is_accepting(self, step: StepId) -> bool:
        """Whether slots may take the step's ranges, and so start its branches."""

    def range_summary(self, step: StepId) -> RangeSummary: ...
    def leased_with(self, token: str) -> list[Range]: ...
    def lease_statuses(self, leased: Collection[Range]) -> dict[tuple[StepId, int], LeaseStatus]:
        """By step and number, for those that are still leased."""

    def schema(self) -> str | None:
        """Where the tables are, on a database on which a handler can change where they are looked for."""

    def routes_in_use(self) -> list[str]:
        """Those on which some run has wake-ups waiting."""

    def stale_routes(self) -> list[str]: ...
    def stale_runs(self, route: str, cutoff: float, limit: int) -> Sequence[tuple[int, float]]:
        """Their ids and `stale_at`, oldest first."""

    def unreported_runs(self, limit: int) -> list[RunOutcome]: ...
    def due_runs(self, limit: int, *, newest: bool) -> list[int]:
        """Runs with a timer that is due or an event to read. Those that are locked or put off are left out."""

    def expired_ranges(self, lookback: float, limit: int) -> list[StepToSweep]:
        """Oldest first, from that many seconds ago. Runs that are put off are left out."""

    def find_runs(self, wanted: RunFilter, before: int, limit: int) -> list[int]:
        """Newest first, from below the id `before`. Some databases also give names and tags that differ in case."""

    def interventions(self, run_id: int) -> list[Intervention]:
        """Oldest first."""

    def has_worker(self, queue: str | None) -> bool:
        """Whether a live worker consumes the queue, or with None any queue."""

    def live_leases(self, step: StepRun) -> tuple[int, float]:
        """How many have not run out, and the mean of the times at which they were taken."""

    def leases(self) -> list[Range]:
        """Those of all runs, newest first. There are no more of them than slots hold."""

    def has_live_lease_below(self, run_id: int) -> bool:
        """Whether a child of the run has one, or for a root, any descendant."""

    def some_children(self, run_id: int, limit: int) -> list[Run]:
        """Up to `limit` for each unfinished status."""

    def backlogs(self) -> dict[str, Backlog]:
        """By route."""

    def run_counts(self) -> dict[str, dict[RunStatus, int]]:
        """By the workflow's name."""

    def failure_ages(self) -> dict[str, float]:
        """By the workflow's name, the seconds since the end of its latest run that is still failed."""


class UnlockedWrites(Protocol):
    """What slots and background threads change without the run's lock. Each call is safe to repeat."""

    def report(
        self,
        step: StepId,
        family: int,
        reported: Sequence[tuple[Range, Report]],
        *,
        store: bool,
        offer: bool,
        leaving: bool,
    ) -> str | None:
        """End those of the leases that still stand, and leave their reports to be counted.

        store: write the successes' rows now, which is right only if they are sure to count.
        offer: for each lease that ends, offer the next ready range.
        leaving: if that has offered any, return the group id that a wake-up for it needs.
        """

    def store_success(self, leased: Range, family: int, success: Succeeded, timing: Timing) -> bool:
        """Write one branch's row while its lease goes on. False if the lease has ended."""

    def take(self, step: StepId, holders: Sequence[Holder], route: str | None, group_id: str | None) -> Taken:
        """Lease an offered range to each, in order, if the step allows it and still has any group id that is given."""

    def renew(self, leased: Collection[Range]) -> None: ...
    def mark_overdue(self, step: StepId, grace: float) -> None: ...
    def mark_lost(self, task_id: str, process: str) -> None: ...
    def book_starts(self, key: str, interval: float, count: int, lookahead: float) -> float | None:
        """Seconds until the first of `count` evenly spaced starts; None, and no booking, if that is too far off.

        On a server, one statement books them and tells the time, so that no distance can make the answer late.
        """

    def hold_starts(self, key: str, seconds: float) -> None: ...
    def note_worker(self, name: str, queues: Collection[str], seconds: float) -> None:
        """Say that the worker consumes these queues and no others, and may be taken to for that long."""

    def follow_clock_back(self, spare: float) -> None:
        """Bring back the times that are further ahead than anything could have set them, to `spare` seconds over that.

        Those that change only under a run's lock are left to the run, which is told that its turn is now.
        """

    def put_off(self, run_id: int, problem: str) -> bool:
        """Leave a run alone for a time that grows while the problem lasts. True if this problem is new."""

    def mark_reported(self, runs: Sequence[RunOutcome]) -> int:
        """Clear each run's `report_due` if it is still as given, and otherwise see that it is set.

        Returns how many were not locked.
        """

    def postpone_report(self, run: RunOutcome) -> None:
        """Leave the run out of `unreported_runs` for a few seconds."""


class AtomicWriter(Protocol):
    """The last statements of an `atomic=True` handler's transaction.

    They update no row that anyone else does, so they work at any isolation level.
    """

    def store_successes(self, leased: Range, family: int, successes: Sequence[Succeeded], timing: Timing) -> bool:
        """False if the lease has ended. Otherwise it cannot end until the transaction does."""

    def take_winning_place(self, step: StepId, first: int, last: int) -> int | None:
        """The first of these places in a race that nobody has, if there is one."""


class Transaction(Reader, Protocol):
    """Runs, steps and new ranges that it hands out or is given are saved at the commit, if they have changed."""

    @property
    def reads_old_snapshot(self) -> bool:
        """Whether this is a user's transaction that may not see what slots have done since it began."""

    def lock(self, run_id: int, *, wait: bool, last_seen: LastSeen | None = None) -> Locked | None:
        """None if the run does not exist. `last_seen` only saves reading what has not changed, and a round trip."""

    def lock_step(self, run_id: int, number: int) -> StepRun: ...
    def lock_name(self, name: str) -> float:
        """Hold a lock of this name until the commit. Returns the time that `stamp_name` last gave it."""

    def stamp_name(self, name: str, time: float) -> None: ...
    def add_run(self, run: Run) -> None:
        """Sets `run.id`, and `created_at` if that is 0, or raises `DuplicateKey`."""

    def expect_runs(self, count: int) -> None:
        """Say that up to this many runs with no idempotency key will be added, so that they can be stored together."""

    def add_step(self, step: StepRun) -> None: ...
    def add_pages(self, family: int, pages: Sequence[Page]) -> None: ...
    def add_cursor(self, family: int, step: StepRun, cursor: str, page: int, kept: int) -> None:
        """Record the cursor with which the step's source has read this page, and forget all but the last `kept`."""

    def lock_unread(self, run_id: int, *, wait: bool) -> bool:
        """Lock a run without reading it, and say whether it is there to be cancelled."""

    def abandon(self, run_id: int, error: str) -> None:
        """Cancel it, delete its ranges and events, and tell its parent and children."""

    def has_event(self, run_id: int, kind: RunEventKind) -> bool: ...

    def add_range(self, new: Range) -> None: ...
    def offer(self, step: StepRun, route: str, count: int) -> None: ...
    def take_offered(self, step: StepRun, holder: Holder, route: str | None, count: int) -> Sequence[Range]: ...
    def lock_free_ranges(self, step: StepRun, known: Sequence[Range]) -> set[int]: ...
    def lock_range(self, known: Range) -> Range | None:
        """As it is now; None if it is gone or another transaction holds it."""

    def shrink_range(self, leased: Range) -> None: ...
    def drop_ranges(self, step: StepRun, dropped: Sequence[Range]) -> None: ...
    def last_in_rate_queue(self, step: StepRun, queue: str) -> tuple[int, float] | None:
        """The run id and `quiet_until` of the other step that waits longest, and has not been told a new turn."""

    def lift_hold(self, key: str, ends_by: float) -> bool:
        """End a `RetryAfter`'s hold on a rate limit, unless it lasts longer than that."""

    def tell_rate_queues(self, prefix: str, event: RunEvent) -> None:
        """Send it to each run that waits in a rate queue whose name starts so."""

    def shares_of(self, run_id: int) -> list[Share]: ...
    def shares_in_line(self, key: str, limit: int) -> tuple[list[Share], int]:
        """The first by `queued_at`, and the places that all the key's shares hold. The key must be locked."""

    def put_share(self, share: Share) -> None: ...
    def drop_share(self, share: Share) -> None: ...
    def put_intervention(self, run_id: int, intervention: Intervention) -> None:
        """Insert it, or replace the one that has its id."""

    def next_due(self, step: StepRun) -> float | None: ...
    def add_successes(self, step: StepRun, task_id: str, successes: Sequence[Succeeded], timings: Timings) -> None:
        """Insert branches that succeeded at their first attempt."""

    def put_branches(self, step: StepRun, rows: Sequence[BranchRow]) -> None:
        """Insert or update. A row keeps its task, child and times until given others, and its error until success."""

    def delete_branches(self, step: StepRun, spans: Sequence[range]) -> None: ...
    def delete_items_without_rows(self, family: int, step: StepRun, digest: str, ends: range) -> None:
        """Delete the pages whose last index is in `ends`, and none of whose indexes has a branch row."""

    def set_due(
        self, step: StepRun, indexes: Collection[int], due_at: float, waits_for: BlockReason | None = None
    ) -> None: ...
    def add_failed_attempts(
        self, family: int, step: StepRun, attempts: Sequence[FailedAttempt], now: float
    ) -> None: ...
    def supersede_queued(self, step: StepRun) -> None: ...
    def hasten_queued(self, step: StepRun, seconds: float) -> None: ...
    def shorten_waits(self, step: StepRun, waits_for: BlockReason | None, latest: Sequence[float]) -> None:
        """Make the rows that wait for this due by `latest[attempts - 1]`, or by the last of those times."""

    def revive(self, step: StepRun, status: BranchStatus, limit: int) -> int:
        """Queue up to `limit` rows of this status that have used attempts, with none used; say how many."""

    def copy_branches(self, source: StepRun, target: StepRun, statuses: Collection[BranchStatus]) -> int:
        """Queue a row in `target` for each row of `source` with one of these statuses; say how many.

        Each keeps its child and its `call_error`, unless it succeeded.
        """

    def take_events(self, run_id: int, limit: int) -> list[RunEvent]:
        """Remove and return the oldest events for this run."""

    def send(self, run_id: int, event: RunEvent) -> None: ...
    def send_to_children(self, event: RunEvent, step: StepRun, statuses: Collection[BranchStatus]) -> None: ...
    def recipients(self, sender_id: int, limit: int) -> list[int]: ...
    def settled_children(self, run_ids: Collection[int]) -> list[Run]:
        """Those that have finished and have no event waiting."""

    def failed_children(self, run_id: int, after: int, limit: int) -> list[Run]:
        """By id, from the first above `after`."""

    def has_unfinished_children(self, run_id: int) -> bool: ...
    def has_work_under_way(self, run_id: int) -> bool:
        """Whether the run has a range, an unfinished child, or a child that has yet to read its events."""


class Store(Protocol):
    """One way to reach the database. Each `work` may be called again, after a deadlock."""

    def read(self, work: Callable[[Reader], T]) -> T: ...
    def write_unlocked(self, work: Callable[[UnlockedWrites], T], *, autocommit: bool = False) -> T:
        """On PostgreSQL each call that gives a result is one round trip and commits, with the calls before it.

        With `autocommit`, no round trip for a COMMIT follows on a worker's connection to MariaDB or MySQL either.
        """

    def write(self, work: Callable[[Transaction], T], after_commit: Callable[[T], None] | None = None) -> T: ...
    def in_transaction(self) -> bool: ...
    def text_limit(self) -> tuple[int, str]:
        """The longest text that the database takes, and the name of that limit."""
