"""The engine: runs a transaction on one locked run, and carries out its effects once it has committed."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from operator import methodcaller
from typing import TypeVar

from .. import telemetry
from ..definition.overrides import definition_of
from ..definition.steps import StepSpec
from ..definition.workflow import Definition
from ..errors import DatabaseUnavailable, QueuetyError, RunNotFound, SetupError, UnreadableRun
from ..records.ranges import Range, Report
from ..records.runs import Run, StepRun
from ..store import RunBusy, Store, Transaction
from .counting.outcomes import count_ranges
from .flow.advance import advance
from .flow.children import start_children
from .steering.control import follow_abandoned_parent
from .steering.events import read_events
from .supply.cutting import BatchSizes, LeaseRequest
from .supply.replenish import supply
from .transaction import Effects, RunTransaction

logger = logging.getLogger("queuety")
T = TypeVar("T")

_LONGEST_PUT_OFF = 60


@dataclass(frozen=True)
class Assignment:
    """A step run as it was when a slot last read it. Its counters may be behind."""

    run: Run
    step: StepRun
    definition: Definition

    @cached_property
    def spec(self) -> StepSpec:
        return self.definition.spec(self.step.track, self.step.position)


# What a slot learns from a transaction on its run: the current step run, and the ranges that it has leased.
Decision = tuple[Assignment, list[Range]]


@dataclass(frozen=True)
class Engine:
    """Locks a run and updates it, for an API call such as a cancel, for a slot or for the sweeper.

    Only an API call waits for the run's lock.
    """

    store: Store
    deliver: Callable[[Effects], None]
    enforces_limits: bool = True  # in eager mode and `drain()`, rate limits and shared caps take no time

    def transact(self, work: Callable[[Transaction, Effects], T], on_commit: Callable[[T], object] | None = None) -> T:
        """`on_commit` is called before the effects, which may run the project's receivers and so take any time."""

        def with_effects(db: Transaction) -> tuple[T, Effects]:
            effects = Effects()
            return work(db, effects), effects

        def after_commit(done: tuple[T, Effects]) -> None:
            if on_commit:
                on_commit(done[0])
            telemetry.count_effects(done[1].notifications, done[1].lost, done[1].failed_outside)
            self.deliver(done[1])

        return self.store.write(with_effects, after_commit)[0]

    def steer(self, run_id: int, action: Callable[[RunTransaction], T]) -> T:
        """Bring the run up to date, apply `action`, and see to what follows from it.

        It counts no reports, since its transaction may be a user's and would keep their rows locked.
        """
        problem: str | None = None  # for which the workers have put the run off, until this has got past it

        def work(db: Transaction, effects: Effects) -> T:
            nonlocal problem
            txn = self._lock(db, effects, run_id, wait=True)
            problem = txn.run.problem
            read_events(txn)
            advance(txn)
            result = action(txn)
            advance(txn)
            supply(txn)
            problem = None
            return result

        # Outside the transaction, since only there can an outage or a deadlock be told from other errors.
        try:
            return self.transact(work)
        except Exception as error:
            if problem and not isinstance(error, QueuetyError):
                raise UnreadableRun(problem) from error
            raise

    def decide(
        self,
        run_id: int,
        step_number: int | None = None,
        batch_sizes: BatchSizes | None = None,
        *,
        report: Report | None = None,
        request: LeaseRequest | None = None,
        action: Callable[[RunTransaction], None] | None = None,
        resend: Callable[[Run], bool] | None = None,
        on_commit: Callable[[Decision], object] | None = None,
    ) -> Decision:
        """Count what slots have reported, act on the run's events and timers, and supply its step. Safe to repeat.

        The ranges of the step run `step_number` are counted too, if it has ended. `report` is on one of its leases.
        Raises `RunBusy` rather than wait.
        """

        def work(db: Transaction, effects: Effects) -> Decision:
            txn = self._lock(db, effects, run_id, wait=False)
            run, txn.may_lock_keys = txn.run, True
            # The worker that put it off may have used up its wake-ups.
            resends = run.problem is not None or bool(resend and resend(run))
            run.problem = run.problem_since = None
            if step_number and step_number != run.step_number:
                count_ranges(txn, txn.step_numbered(step_number), report)
            count_ranges(txn, txn.step, report if step_number == run.step_number else None)
            read_events(txn)
            if action:
                action(txn)
            advance(txn)
            leased = supply(txn, request, batch_sizes, start_children, resend=resends)
            return Assignment(run, txn.step, txn.definition), leased

        return self.transact(work, on_commit)

    def process(self, run_id: int, step: int | None = None, resend: Callable[[Run], bool] | None = None) -> bool:
        """`decide` for a caller with many runs to look after. False if the run is locked, and so still needs it."""
        try:
            self.decide(run_id, step, resend=resend)
        except RunBusy:
            return False
        except RunNotFound:
            pass
        except Exception as error:
            self.put_off(run_id, error)
        return True

    def put_off(self, run_id: int, error: Exception) -> None:
        """Keep a run that cannot be processed from holding up the others, and have its status say why."""
        if isinstance(error, DatabaseUnavailable | SetupError):
            raise error  # no run is to blame
        is_expected = isinstance(error, UnreadableRun)
        if isinstance(error, UnreadableRun) and self.transact(
            partial(follow_abandoned_parent, run_id=run_id, problem=error)
        ):
            return
        summary = str(error).partition("\n")[0][:500]
        problem = summary if is_expected else f"A worker failed to process it: {type(error).__name__}: {summary}"
        problem = problem.encode("ascii", "backslashreplace").decode()
        for known, since, now in self.store.read(lambda reader: reader.problem_of(run_id)):
            since = since or now
            due_at = now + min(max((now - since) / 4, 1), _LONGEST_PUT_OFF)  # the longer it lasts, the later
            is_stored = self.store.write_unlocked(methodcaller("set_problem", run_id, problem, since, due_at))
            if is_stored and known != problem:
                logger.warning("Run %s is put off. %s", run_id, problem, exc_info=None if is_expected else error)

    def _lock(self, db: Transaction, effects: Effects, run_id: int, *, wait: bool) -> RunTransaction:
        run, step, ranges, now, has_events = db.lock(run_id, wait=wait)
        txn = RunTransaction(db, run, definition_of(run, db), effects, self.enforces_limits, now, has_events)
        txn.step, txn.known_ranges[step.number], txn.reads_old_snapshot = step, ranges, db.reads_old_snapshot
        return txn
