"""What the engine needs of a database. Private: the Django app has the one implementation.

A store obeys and decides nothing, and sees values only as text.

Lock order: one run's row; then that run's visits, claims and branches; then a rate budget. No transaction locks
two runs that others can see.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol, TypeVar

from .records import (
    BranchRow,
    BranchStatus,
    Budget,
    Claim,
    FailedAttempt,
    Letter,
    Notice,
    Page,
    Run,
    Standing,
    Succeeded,
    Visit,
)

T = TypeVar("T")


class DuplicateKey(Exception):
    """Another run has this idempotency key."""


class Locked(NamedTuple):
    run: Run
    visit: Visit  # its current one
    now: float
    claims: list[Claim]  # those of the given tokens that still stand


class Reader(Protocol):
    """Single statements that need no run's lock."""

    def now(self) -> float: ...
    def run(self, run_id: int) -> Run | None: ...
    def run_with_key(self, idempotency: str) -> Run | None: ...
    def unfinished_twin(self, name: str, fingerprint_start: str) -> int | None: ...
    def unfinished_runs(self) -> list[int]: ...
    def visit(self, run_id: int, number: int) -> Visit | None: ...
    def visits(self, run_id: int, name: str | None = None) -> list[Visit]:
        """Newest first."""

    def claims_on(self, visit: Visit) -> list[Claim]: ...
    def branches(self, visit: Visit, status: BranchStatus | None, start: int, limit: int) -> list[BranchRow]:
        """By index, from index `start`."""

    def due_branches(self, visit: Visit, now: float | None, limit: int) -> list[BranchRow]:
        """Queued rows, earliest first: those due by `now`, or all."""

    def outputs(self, visit: Visit, start: int, stop: int) -> Sequence[tuple[int, int, str]]:
        """The index, id and output of the successes in this range of indexes, in order."""

    def pages(self, family: int, digest: str, element: int, limit: int) -> list[Page]:
        """In order, from the page that holds `element`."""

    # The keeper's
    def renew(self, tokens: Collection[str], seconds: float) -> None: ...
    def standings(self, tokens: Collection[str]) -> dict[str, Standing]: ...

    # The sweeper's
    def expired_claims(self, limit: int) -> list[Claim]: ...
    def mark_overdue(self, tokens: Collection[str], grace: float) -> None: ...
    def mark_lost(self, task_id: str, holder: str) -> None: ...
    def due_runs(self, limit: int) -> list[int]:
        """Runs whose due time has come, or that have letters."""

    def stale_routes(self) -> list[str]: ...
    def stale_runs(self, route: str, cutoff: float, limit: int) -> list[int]: ...
    def unreported_runs(self, limit: int) -> list[Run]: ...
    def postpone_report(self, run: Run) -> None:
        """Leave the run out of `unreported_runs` for a few seconds."""

    def mark_reported(self, run: Run) -> None:
        """Clear the run's `report_due` if it is still as in `run`; otherwise see that it is set."""


class Transaction(Reader, Protocol):
    """Runs, visits and budgets that it hands out or is given are saved at the commit, if they have changed."""

    def lock(self, run_id: int, tokens: Sequence[str] = (), *, wait: bool = True) -> Locked | None:
        """None if the run does not exist, or is busy and not waited for."""

    def lock_visit(self, run_id: int, number: int) -> Visit: ...
    def lock_claim(self, token: str) -> Claim | None: ...
    def lock_budget(self, key: str) -> Budget: ...

    def add_run(self, run: Run) -> None:
        """Sets `run.id`, or raises `DuplicateKey`."""

    def add_visit(self, visit: Visit) -> None: ...
    def add_pages(self, family: int, pages: Sequence[Page]) -> None: ...
    def add_claim(self, claim: Claim) -> None: ...
    def shrink_claim(self, claim: Claim) -> None: ...
    def drop_claim(self, claim: Claim) -> None: ...

    def next_due(self, visit: Visit) -> float | None: ...
    def add_successes(self, visit: Visit, task_id: str, successes: Sequence[Succeeded]) -> None:
        """Insert branches that succeeded at their first attempt: the hot path."""

    def put_branches(self, visit: Visit, rows: Sequence[BranchRow]) -> None:
        """Insert or update. A row keeps its task and child unless given others, and its error until it succeeds."""

    def add_failed_attempts(self, family: int, visit: Visit, attempts: Sequence[FailedAttempt], now: float) -> None: ...
    def supersede_queued(self, visit: Visit) -> None: ...
    def hasten_queued(self, visit: Visit) -> None: ...
    def revive(self, visit: Visit, status: BranchStatus, limit: int) -> int:
        """Queue up to `limit` rows of this status that have used attempts, with none used; say how many."""

    def copy_failures(self, source: Visit, target: Visit) -> None:
        """Queue a row in `target` for each failed branch of `source`."""

    def letters(self, run_id: int, limit: int) -> list[Letter]:
        """Take the oldest letters to this run."""

    def send(self, notice: Notice, sender_id: int, run_id: int) -> None: ...
    def send_to_children(self, notice: Notice, visit: Visit, statuses: Collection[BranchStatus]) -> None: ...
    def addressees(self, sender_id: int, limit: int) -> list[int]: ...
    def settled_children(self, run_ids: Collection[int]) -> list[Run]:
        """Those that have finished and have no letter waiting."""

    def failed_children(self, run_id: int, after: int, limit: int) -> list[Run]:
        """By id, from the first above `after`."""

    def branches_at(self, visit: Visit, indexes: Collection[int]) -> list[BranchRow]: ...
    def has_work_under_way(self, run_id: int) -> bool:
        """Whether the run has a claim, an unfinished child, or a child that has yet to read its letters."""


class Store(Protocol):
    def read(self, work: Callable[[Reader], T]) -> T: ...
    def write(self, work: Callable[[Transaction], T], after_commit: Callable[[T], None] | None = None) -> T:
        """Run `work` in a transaction; perhaps again, after a deadlock."""

    def in_transaction(self) -> bool: ...
    def text_limit(self) -> tuple[int, str]:
        """The longest text that the database takes, and the name of that limit."""
