"""A slot's dealings with its run. It carries out the actions of `protocol`, until it has work or must leave."""

import math
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import methodcaller

from celery.exceptions import SoftTimeLimitExceeded

from ... import threads
from ...definition.overrides import definition_of
from ...engine.counting.reports import is_too_large_to_wait, store_report
from ...engine.engine import Assignment
from ...engine.supply import ranges, rate_limits
from ...engine.supply.cutting import LeaseRequest
from ...engine.transaction import RunTransaction
from ...errors import DatabaseUnavailable, LimitExceeded, RunNotFound, SetupError, StatementFailed, UnreadableRun
from ...records.branches import Stored, Succeeded
from ...records.ranges import Holder, Range, RangeKind, RangeSummary, Report
from ...records.runs import StepId
from ...store import RunBusy, Taken, UnlockedWrites
from ...transport.messages import WakeUp
from ..context import WorkerContext
from ..failures import error_outcomes
from ..lease import Lease
from ..pool.pool_process import child_limits
from . import clearance
from .protocol import Action, Known, Need, Reply, after, next_action
from .slices import Slice

Finished = Sequence[tuple[Lease, Report]]
UnderLock = Callable[[RunTransaction], None]


class RunClient:
    """Owns the leases of one slot, from the moment that they are taken until they are reported."""

    def __init__(self, context: WorkerContext, wake_up: WakeUp, task_id: str, slice_: Slice) -> None:
        self.leases: set[Lease] = set()
        self._context = context
        self._store = context.engine.store
        self._run_id = wake_up.run_id
        self._route = wake_up.route or None
        self._task_id = task_id
        self._slice = slice_
        self._wake_up: WakeUp | None = wake_up  # until it has first asked for work
        self._step_number = wake_up.step_number
        self._assignment: Assignment | None = None
        self._wants_refill = False
        self._has_successor = False

    def report_and_take(
        self, finished: Finished = (), *, room: int | None = None, under_lock: UnderLock | None = None
    ) -> list[Lease]:
        """Report on leases of one step run, and take more while the slice lasts.

        With `room`, take at most that many ranges, and only of that step run.
        """
        self._step_number = finished[0][0].range.step_number if finished else self._step_number
        request = self._request(room) if room != 0 and (self._wake_up or not self._slice.is_over) else None
        clearance.hold_back_rate_limit(self._context, finished)
        while True:
            try:
                self._report(finished, request, under_lock)
                break
            except (StatementFailed, LimitExceeded) as error:
                if not (lighter := error_outcomes.without_largest_outputs(finished, error)):
                    raise
                finished = lighter
        self._wake_up = None
        for lease, _ in finished:
            self.leases.discard(lease)
            self._context.release(lease)
        own = [lease for lease in self.leases if request and lease.range.token == request.holder.token]
        return sorted(own, key=lambda lease: lease.range.number)

    def hand_back(self, leases: Sequence[Lease], under_lock: UnderLock | None = None) -> None:
        for step in {lease.range.step_id for lease in leases}:
            unstarted = [(lease, lease.report()) for lease in leases if lease.range.step_id == step]
            self.report_and_take(unstarted, room=0, under_lock=under_lock)

    def clear_to_start(self, leases: Sequence[Lease]) -> bool:
        """Do what is left between getting ready for some leases and starting them. If False, hand them back."""
        if self._wants_refill:
            self._drive(Known(need=Need.LIKELY))
        # The sweeper replaces wake-ups only for a run that stands still. One is enough, since each slot sends more.
        if self._slice.suspects_lost_wake_ups() and not leases[0].assignment.spec.has_several_handlers:
            self._announce(self._context.patiently(self._look), leases[0].range.route)
        return clearance.may_start(self._context, leases)

    def _report(self, finished: Finished, request: LeaseRequest | None, under_lock: UnderLock | None) -> None:
        small = []
        for lease, report in finished:
            if is_too_large_to_wait(lease.assignment.spec, report):
                self._drive(Known(has_reports=True, is_too_large=True), [(lease, report)])
            else:
                small.append((lease, report))
        known = Known(
            has_reports=bool(small),
            # After a stall, other slots may have the branches that were handed back.
            is_alone=len(small) == 1 and _is_whole_step(small[0][0]) and not small[0][1].stalled,
            wants_work=request is not None,
            knows_step=self._step_number is not None,
            need=Need.URGENT if under_lock or len(small) < len(finished) else self._need(finished, request),
            generation=self._wake_up and self._wake_up.generation,
            owes_wake_up=request is None and not self._has_successor,
        )
        self._drive(known, small, request, under_lock)

    def _request(self, room: int | None) -> LeaseRequest:
        return LeaseRequest(
            holder=Holder(secrets.token_hex(16), self._task_id, self._context.holder),
            route=self._route,
            woken=self._wake_up is not None,
            pool_size=self._context.pool_size,
            only_step=self._step_number if room else None,
            room=int(min(room or 2**31, max(child_limits.attempts_left(), 1))),
        )

    def _need(self, finished: Finished, request: LeaseRequest | None) -> Need:
        if self._step_number is None or any(_may_end_step(lease, report) for lease, report in finished):
            return Need.URGENT
        if not all(_is_all_successes(lease, report) for lease, report in finished):
            return Need.LIKELY
        if not (request and self.leases):
            return Need.NONE
        lease = finished[0][0] if finished else next(iter(self.leases))
        call, interval = lease.call, clearance.interval(self._context, lease)
        if rate_limits.starts_in_a_booking(interval) == 1:
            return Need.LIKELY  # the next start is probably too far off, and the step must set a timer
        longest = ranges.longest_range(lease.assignment.spec, lease.assignment.step, call, interval)
        size = min(self._context.batch_sizer.size(call) or 1, longest)
        is_too_small = size > lease.range.size and ranges.is_misfit(lease.range.size, size)
        is_batch = lease.range.kind is RangeKind.FRESH and not call.options.chunk_size
        return Need.LIKELY if is_too_small and is_batch else Need.NONE

    def _drive(
        self,
        known: Known,
        finished: Finished = (),
        request: LeaseRequest | None = None,
        under_lock: UnderLock | None = None,
    ) -> None:
        seen: list[RangeSummary] = []

        def perform(action: Action) -> Reply | RangeSummary:
            # An exchange that found no offer has used up the wake-up.
            asking = request and replace(request, woken=False) if known.has_exchanged else request
            match action:
                case Action.EXCHANGE:
                    return self._exchange(finished if known.has_reports else (), request, offer=True)
                case Action.REPORT:
                    return self._exchange(finished, None, offer=False)
                case Action.DECIDE:
                    return self._decide(finished[0][1] if known.has_reports else None, asking, under_lock)
                case Action.RECOVER:
                    return self._recover(request)
                case Action.LOOK:
                    seen.append(self._look())
                    return seen[-1]
                case Action.ANNOUNCE:
                    self._has_successor = True
                    self._announce(seen[-1], finished[0][0].range.route)
                case Action.DEFER:
                    self._context.process_soon(self._run_id, self._step_number, resend=bool(asking and asking.woken))
            return Reply.DONE

        def go_on() -> None:
            """It is called again after an outage."""
            nonlocal known
            while (action := next_action(known)) not in (Action.WORK, Action.LEAVE):
                if known.pause:
                    time.sleep(known.pause)
                reply: Reply | RangeSummary = Reply.LOST
                try:
                    reply = perform(action)
                finally:
                    known = after(known, action, reply)

        self._context.patiently(go_on)

    @property
    def _step(self) -> StepId:
        assert self._step_number is not None
        return StepId(self._run_id, self._step_number)

    def _exchange(self, finished: Finished, request: LeaseRequest | None, *, offer: bool) -> Reply:
        def exchange(db: UnlockedWrites) -> Taken:
            for lease, report in finished:
                store_report(db, lease.assignment.run.family, lease.assignment.spec, lease.range, report, offer=offer)
            if request is None:
                return Taken()
            generation = self._wake_up and self._wake_up.generation
            return db.take(self._step, request.holder, self._ranges_to_take(request), self._route, generation)

        if not ((finished or request) and (taken := self._store.write_unlocked(exchange)).ranges):
            return Reply.DONE
        self._wants_refill |= taken.wants_refill
        known = self._assignment
        if known is None or (known.step.id, known.step.generation) != (self._step, taken.generation):
            known = self._assignment_for(taken)
        return self._adopt(known, taken.ranges)

    def _ranges_to_take(self, request: LeaseRequest) -> int:
        if (lease := next(iter(self.leases), None)) is None:
            return 1
        at_once = rate_limits.starts_at_once(lease.call.options, clearance.interval(self._context, lease))
        return int(min(ranges.ranges_per_slot(lease.assignment.spec, lease.call), request.room or 1, at_once))

    def _decide(self, report: Report | None, request: LeaseRequest | None, under_lock: UnderLock | None) -> Reply:
        self._wants_refill = False
        try:
            _, leased = self._context.engine.decide(
                self._run_id,
                self._step_number,
                self._context.batch_sizer.size,
                report=report,
                request=request,
                action=under_lock,
                on_commit=lambda decision: self._adopt(*decision),
            )
        except RunBusy:
            return Reply.BUSY
        except (StatementFailed, LimitExceeded):
            return Reply.REFUSED
        except (DatabaseUnavailable, RunNotFound, SetupError, SoftTimeLimitExceeded):
            raise
        except Exception as error:
            self._context.on_engine_error(self._run_id, error)
            return Reply.REFUSED if report else Reply.DONE
        return Reply.GOT_WORK if leased else Reply.DONE

    def _look(self) -> RangeSummary:
        return self._store.read(lambda reader: reader.range_summary(self._step))

    def _announce(self, seen: RangeSummary, route: str) -> None:
        if seen.has_offer:
            self._context.send(WakeUp(self._run_id, route, seen.generation, self._step_number))

    def _recover(self, request: LeaseRequest | None) -> Reply:
        assert request
        if threads.is_exiting() and not self.leases:  # nothing is worth waiting for
            raise SystemExit(1)
        leased = self._store.read(lambda reader: reader.leased_with(request.holder.token))
        held = {(lease.range.step_id, lease.range.number) for lease in self.leases}
        for range_ in leased:
            if (range_.step_id, range_.number) not in held:
                # During the outage, its step may have been paused or cancelled.
                self._adopt(self._load_assignment(range_.step_id), [range_], age=math.inf)
        return Reply.GOT_WORK if leased else Reply.DONE

    def _adopt(self, assignment: Assignment, taken: Sequence[Range], age: float = 0) -> Reply:
        for range_ in taken:
            self._assignment, self._step_number = assignment, range_.step_number
            self.leases.add(lease := Lease(assignment, range_, confirmed_at=time.monotonic() - age))
            self._context.hold(lease)
        return Reply.GOT_WORK

    def _assignment_for(self, taken: Taken) -> Assignment:
        try:
            return self._load_assignment(self._step)
        except UnreadableRun:
            for own in taken.ranges:
                unstarted = Report(own.number, own.token or "")
                self._store.write_unlocked(methodcaller("end_lease", own, (), {}, 0, unstarted, offer=False))
            raise

    def _load_assignment(self, step: StepId) -> Assignment:
        if (found := self._store.read(lambda reader: reader.run_and_step(step))) is None:
            raise RunNotFound(step.run_id)
        return Assignment(*found, self._store.read(lambda reader: definition_of(found[0], reader)))


def _is_whole_step(lease: Lease) -> bool:
    step = lease.assignment.step
    return lease.range.size == step.total and step.source is None


def _may_end_step(lease: Lease, report: Report) -> bool:
    spec, range_ = lease.assignment.spec, lease.range
    is_last = range_.first + range_.size == lease.assignment.step.total or _is_whole_step(lease)
    return (
        is_last or not range_.has_branches or spec.has_several_handlers or (spec.rule.is_race and bool(report.outcomes))
    )


def _is_all_successes(lease: Lease, report: Report) -> bool:
    is_whole = len(report.outcomes) == lease.range.size and not report.stalled
    return is_whole and {Succeeded, Stored}.issuperset(map(type, report.outcomes))
