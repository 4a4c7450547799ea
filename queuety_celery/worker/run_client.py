"""A slot's dealings with its run: it reports what it has done and takes more, mostly without the run's lock."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from celery.exceptions import SoftTimeLimitExceeded

from .. import threads
from ..definition.stored import definition_of
from ..engine import ranges, rate_limits
from ..engine.engine import Decision
from ..engine.supply import LeaseRequest
from ..engine.transaction import RunTransaction
from ..errors import DatabaseUnavailable, LimitExceeded, RunNotFound, SetupError, StatementFailed, UnreadableRun
from ..records import (
    Deferred,
    Holder,
    LeaseStatus,
    Range,
    RangeState,
    RangeSummary,
    Report,
    RunStatus,
    StepId,
    StepStatus,
    Stored,
    Succeeded,
)
from ..store import LastSeen, RunBusy, Taken, UnlockedWrites
from ..transport.messages import WakeUp
from . import error_outcomes
from .context import WorkerContext
from .kept_children import KeptChildren
from .lease import START_WINDOW, Assignment, Lease
from .pool_process import child_limits
from .slices import Slice

# A slot tries for a busy lock this often, and then leaves the decision to the maintenance thread.
_LOCK_PAUSES = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032)
# Even the shortest lease is given a second's grace, so one that is younger than this needs no check of its own.
_SURELY_HELD = 0.5

Finished = Sequence[tuple[Lease, Report]]
Reported = Sequence[tuple[Range, Report]]


class RunClient:
    """Owns the leases of one slot, from the moment that they are taken until they are reported."""

    def __init__(
        self, context: WorkerContext, wake_up: WakeUp, task_id: str, slice_: Slice, kept: Lease | None = None
    ) -> None:
        """With `kept`, the slot already has that lease, and no message has woken it."""
        self.leases = {kept} if kept else set()
        self.kept_children = KeptChildren(context)
        self._context = context
        self._store = context.engine.store
        self._run_id = wake_up.run_id
        self._route = wake_up.route or None
        self._task_id = task_id
        self._slice = slice_
        self._wake_up = None if kept else wake_up  # until it first asks for work
        self._assignment = kept.assignment if kept else None
        self._wants_refill = False
        self._has_successor = False
        self._left_open: StepId | None = None  # the step run in which its last report under the lock left other ranges

    def report_and_take(self, finished: Finished = (), *, room: int | None = None) -> list[Lease]:
        """Report on leases of one step run, and take more while the slice lasts.

        With `room`, take at most that many ranges, and only of that step run.
        """
        request = None
        if room != 0 and (self._wake_up or not self._slice.is_over):
            request = LeaseRequest(
                holder=Holder(secrets.token_hex(16), self._task_id, self._context.holder),
                route=self._route,
                woken=self._wake_up is not None,
                pool_size=self._context.pool_size,
                is_quicker_alone=self._context.batch_sizer.is_quicker_alone,
                only_step=self._assignment.step.number if room and self._assignment else None,
                room=int(min(room or 2**31, max(child_limits.attempts_left(), 1))),
            )
        self._hold_back_rate_limit(finished)
        while True:
            try:
                taken = self._exchange_patiently(finished, request)
                break
            except (StatementFailed, LimitExceeded) as error:
                if not (lighter := error_outcomes.without_largest_outputs(finished, error)):
                    raise
                finished = lighter
        self._wake_up = None
        for lease, _ in finished:
            self.leases.discard(lease)
            self._context.release(lease)
        return taken

    def _hold(self, assignment: Assignment, taken: Sequence[Range], *, is_last: bool = False) -> list[Lease]:
        leases = [Lease(assignment, one, is_last) for one in taken]
        self._assignment = assignment
        for lease in leases:
            self.leases.add(lease)
            self._context.hold(lease)
        return leases

    def hand_back(self, leases: Sequence[Lease]) -> None:
        for step in {lease.range.step_id for lease in leases}:
            self.report_and_take([(lease, lease.report()) for lease in leases if lease.range.step_id == step], room=0)

    def clear_to_start(self, leases: Sequence[Lease]) -> bool:
        """Do what is left between getting ready for some leases and starting them. If False, hand them back."""
        if self._wants_refill:
            self._wants_refill = False
            self._context.patiently(lambda: self._decide(leases[0].range.step_id, (), None, patient=False))
        if self._slice.suspects_lost_wake_ups() and not leases[0].assignment.spec.mixed:
            self._announce_again(leases[0].range)
        # A first import or a signal's receiver may have used up the time to start in.
        return self._were_wanted(leases, time.monotonic()) and self._book(leases) and not threads.is_exiting()

    def _were_wanted(self, leases: Sequence[Lease], at: float) -> bool:
        return at < leases[0].confirmed_at + START_WINDOW / 2 or self.confirm(leases)

    def _book(self, leases: Sequence[Lease]) -> bool:
        """This comes last: on a distant database, one more round trip would miss the start every time."""
        step, limited = leases[0].assignment.step, [lease for lease in leases if not lease.range.is_read]
        options = (limited or leases)[0].call.options
        if (interval := self._context.engine.rate_limiter.interval(options)) is None:
            return True
        starts = sum(options.calls_for(lease.range.size) for lease in limited)
        book = partial(rate_limits.book, self._store, step, options, interval)
        sharers = rate_limits.starts_in_a_booking(interval) / max(starts, 1)
        booking = self._context.patiently(
            lambda: self._context.group_commit.join((step.id, options), starts, book, sharers)
        )
        if booking is None:
            return False
        for position, lease in enumerate(limited):
            lease.booking = booking._replace(first=booking.first + position * interval)
        return self._were_wanted(leases, booking.asked_at)  # it may have waited out an outage

    def _announce_again(self, held: Range) -> None:
        """The sweeper replaces wake-ups only for a run that stands still. One is enough, since each slot sends more."""
        summary = self._context.read(lambda reader: reader.range_summary(held.step_id))
        if summary.has_offer:
            self._context.send(WakeUp(self._run_id, held.route, summary.group_id, held.step_number))

    def confirm(self, leases: Sequence[Lease]) -> bool:
        """Look whether their step still wants them."""
        held, step = [lease.range for lease in leases], leases[0].range.step_id
        if time.monotonic() < leases[0].taken_at + _SURELY_HELD and not held[0].is_read:
            is_wanted = self._context.read(lambda reader: reader.is_accepting(step))
        else:
            statuses = self._context.read(lambda reader: reader.lease_statuses(held))
            is_wanted = list(statuses.values()) == [LeaseStatus(StepStatus.OPEN, RunStatus.RUNNING)] * len(leases)
        for lease in leases:
            lease.confirmed_at = time.monotonic()
        return is_wanted

    def report_missing_handler(self, leases: Sequence[Lease], action: Callable[[RunTransaction], None]) -> None:
        reports = [lease.report() for lease in leases]
        self._context.patiently(
            lambda: self._decide(leases[0].range.step_id, reports, None, patient=True, action=action)
        )
        self.hand_back(leases)  # in case the lock was busy

    def _hold_back_rate_limit(self, finished: Finished) -> None:
        for lease, report in finished:
            if lease.booking and (waits := [one.seconds for one in report.outcomes if type(one) is Deferred]):
                step, options = lease.assignment.step, lease.call.options
                self._context.patiently(partial(rate_limits.hold_back, self._store, step, options, max(waits)))

    def _exchange_patiently(self, finished: Finished, request: LeaseRequest | None) -> list[Lease]:
        tries = 0

        def exchange() -> list[Lease]:
            nonlocal tries
            tries += 1
            if tries == 1:
                return self._exchange(finished, request, is_repeat=False)
            if threads.is_exiting() and not (self.leases or self.kept_children):  # nothing is worth waiting for
                raise SystemExit(1)
            # An earlier try may have committed without our hearing of it, or may do so during this one.
            taken = self._recover(request) or self._exchange(finished, request, is_repeat=True)
            return taken + [lease for lease in self._recover(request) if lease not in taken]

        return self._context.patiently(exchange)

    def _recover(self, request: LeaseRequest | None) -> list[Lease]:
        """All that has been leased to this request. If there is any, the reports that went with it are stored."""
        if request is None:
            return []
        token = request.holder.token
        for one in self._store.read(lambda reader: reader.leased_with(token)):
            if one.run_id != self._run_id:
                self.kept_children.add(Lease(self._load_assignment(one.step_id), one, is_last=True))
            elif not any((held.range.step_id, held.range.number) == (one.step_id, one.number) for held in self.leases):
                self._hold(self._load_assignment(one.step_id), [one])
        return [lease for lease in self.leases if lease.range.token == token]

    def _exchange(self, finished: Finished, request: LeaseRequest | None, *, is_repeat: bool) -> list[Lease]:
        step = self._step_at_hand(finished)
        # The first try may still be committing. Only a report without the run's lock waits for the range's row.
        if needs_lock := step is None or (not is_repeat and self._needs_lock(finished, request)):
            is_urgent = step is None or any(_may_decide(lease, report) for lease, report in finished)
            reports = [report for _, report in finished]
            if (taken := self._decide(step, reports, request, patient=is_urgent, is_last_try=not step)) is not None:
                return taken or self._decide_if_last(step, request)
        if step is None:
            return []
        for pause in (*_LOCK_PAUSES, None):
            taken, is_done = self._exchange_without_lock(step, finished, request, may_share=not is_repeat)
            if needs_lock and finished:
                self._context.process_soon(*step)
            if taken or is_done:
                return taken
            # Only now that the report has committed, so that two last slots cannot both leave it to the other.
            summary = self._store.read(lambda reader: reader.range_summary(step))
            if _needs_decision(summary, is_continuing=self._wake_up is None and request is not None):
                asking = request and replace(request, woken=False)
                if (decided := self._decide(step, (), asking, patient=False, is_last_try=pause is None)) is not None:
                    return decided
            elif not self._has_missed_an_offer(summary):
                return []
            finished = ()
            time.sleep(pause or 0)
        return []

    def _has_missed_an_offer(self, summary: RangeSummary) -> bool:
        """Offers are locked for a moment while they are cut again. The new ones still count on this slot's wake-up."""
        return self._wake_up is not None and self._wake_up.group_id == summary.group_id and summary.has_offer

    def _decide_if_last(self, step: StepId | None, request: LeaseRequest | None) -> list[Lease]:
        """A slot that reported during our transaction still saw our lease, and has left the decision to us."""
        if step is None or step != self._left_open:
            return []
        if not _needs_decision(self._store.read(lambda reader: reader.range_summary(step)), is_continuing=False):
            return []
        return self._decide(step, (), request and replace(request, woken=False), patient=True) or []

    def _step_at_hand(self, finished: Finished) -> StepId | None:
        if finished:
            return finished[0][0].range.step_id
        if self._wake_up:
            return StepId(self._run_id, self._wake_up.step_number) if self._wake_up.step_number else None
        return self._assignment.step.id if self._assignment else None

    def _needs_lock(self, finished: Finished, request: LeaseRequest | None) -> bool:
        """Whether a decision is likely to follow, so that it is cheaper to report under the lock."""
        for lease, report in finished:
            outcomes = report.outcomes
            if len(outcomes) < lease.range.size or report.stalled or _may_decide(lease, report):
                return True
            if not {Succeeded, Stored}.issuperset(map(type, outcomes)):
                return True
        if request is None or not self.leases:
            return False
        lease, limiter = finished[0][0] if finished else next(iter(self.leases)), self._context.engine.rate_limiter
        if rate_limits.starts_in_a_booking(limiter.interval(lease.call.options)) == 1:
            return True  # the next start is probably too far off, and the step must set a timer
        size = min(
            self._context.batch_sizer.size(lease.call) or 1,
            ranges.longest_range(lease.assignment.spec, lease.call, limiter),
        )
        is_sized = lease.range.listed is None and not lease.call.options.chunk_size
        return is_sized and size > lease.range.size and ranges.is_misfit(lease.range.size, size)

    def _exchange_without_lock(
        self, step: StepId, finished: Finished, request: LeaseRequest | None, *, may_share: bool
    ) -> tuple[list[Lease], bool]:
        """Without the run's lock. Also says whether a wake-up has been sent to go on in this slot's place."""
        group_id = self._wake_up.group_id if self._wake_up else None
        assignment = finished[0][0].assignment if finished else self._assignment
        # A ready range of a parallel step may be for another queue, and one that is handed back must be cut again.
        offers = not (assignment and assignment.spec.mixed) and all(report.outcomes for _, report in finished)
        leaving = request is None and not self._has_successor and self._slice.is_over

        successor: str | None = None

        def exchange(db: UnlockedWrites, reported: Reported, holders: Sequence[Holder]) -> Taken:
            nonlocal successor
            if reported and assignment:
                store = not assignment.spec.rule.is_race
                successor = db.report(step, assignment.run.family, reported, store=store, offer=offers, leaving=leaving)
            return db.take(step, holders, self._route, group_id) if holders else Taken()

        def transact(reported: Reported, holders: Sequence[Holder]) -> Taken:
            return self._store.write_unlocked(lambda db: exchange(db, reported, holders))

        def transact_for_each(requests: Sequence[tuple[Reported, Holder]]) -> list[Taken]:
            holders = [holder for _, holder in requests]
            return transact([one for reported, _ in requests for one in reported], holders).by_holder(holders)

        own = [(lease.range, report) for lease, report in finished]
        holders = [request.holder] * (self._ranges_to_take(assignment, request) if assignment else 1) if request else []
        if may_share and own and offers and len(holders) == 1:
            taken = self._context.group_commit.join((step, self._route), (own, holders[0]), transact_for_each)
        else:
            taken = transact(own, holders)
        if successor:
            self._has_successor = True
            self._context.send(WakeUp(self._run_id, finished[0][0].range.route, successor, step.number))
        if not taken.ranges:
            return [], successor is not None
        self._wants_refill |= taken.wants_refill
        if assignment is None or assignment.step.id != step or assignment.step.group_id != taken.group_id:
            assignment = self._assignment_for(step, taken.group_id, taken.ranges)
        # A batch is stored more cheaply without the lock, so only a single branch is worth reporting under it.
        is_last = assignment.step.total == 1 or taken.ranges[0].first == assignment.step.total - 1
        return self._hold(assignment, taken.ranges, is_last=is_last), False

    def _ranges_to_take(self, assignment: Assignment, request: LeaseRequest) -> int:
        call = next(iter(self.leases)).call if self.leases else None
        if call is None or not call.handler.is_async:
            return 1
        at_once = rate_limits.starts_in_a_booking(self._context.engine.rate_limiter.interval(call.options))
        return int(min(ranges.ranges_per_slot(assignment.spec, call), request.room or 1, at_once))

    def _assignment_for(self, step: StepId, group_id: str | None, taken: Sequence[Range]) -> Assignment:
        try:
            return self._context.assignment(group_id, lambda: self._load_assignment(step))
        except UnreadableRun:
            unstarted = [(one, Report(one.number, one.token or "")) for one in taken]
            self._store.write_unlocked(
                lambda db: db.report(step, 0, unstarted, store=False, offer=False, leaving=False)
            )
            raise

    def _load_assignment(self, step: StepId) -> Assignment:
        found = self._store.read(lambda reader: reader.run_and_step(step))
        if found is None:
            raise RunNotFound(step.run_id)
        return Assignment(*found, self._store.read(lambda reader: definition_of(found[0], reader)))

    def _decide(
        self,
        step: StepId | None,
        reports: Sequence[Report],
        request: LeaseRequest | None,
        *,
        patient: bool,
        is_last_try: bool = True,
        action: Callable[[RunTransaction], None] | None = None,
    ) -> list[Lease] | None:
        """Under the run's lock. None if that could not be had; the last try then leaves it to another thread."""
        context, number = self._context, step.number if step else None
        known = self._assignment if self._assignment and self._assignment.step.number == number else None
        leased = next(iter(self.leases)).range if reports and len(self.leases) == 1 else None
        leases: list[Lease] = []

        def hold(decision: Decision) -> None:
            self._wants_refill = False
            has_ranges = decision.step.oldest_range < decision.step.next_range
            self._left_open = decision.step.id if reports and has_ranges else None
            for run, child_step, definition, leased in decision.kept_children:
                self.kept_children.add(Lease(Assignment(run, child_step, definition), leased, is_last=True))
            if decision.leased:
                assignment = Assignment(decision.run, decision.step, decision.definition, decision.ended_step)
                is_last = sum(one.size for one in decision.leased) == decision.step.unfinished
                leases.extend(self._hold(assignment, decision.leased, is_last=is_last))

        for pause in (*(_LOCK_PAUSES if patient else ()), None):
            try:
                context.engine.decide(
                    *(self._run_id, number, reports),
                    last_seen=LastSeen(known.run, known.step, leased) if known else None,
                    request=request,
                    batch_sizes=context.batch_sizer.size,
                    action=action,
                    on_commit=hold,
                )
            except RunBusy:
                time.sleep(pause or 0)
                continue
            except (DatabaseUnavailable, RunNotFound, SetupError, SoftTimeLimitExceeded):
                raise
            except (StatementFailed, LimitExceeded):  # if an output is to blame, reporting it again will show that
                break
            except Exception as error:
                context.on_engine_error(self._run_id, error)
                return None if reports else []
            return leases
        if is_last_try:
            context.process_soon(self._run_id, number, resend=bool(request and request.woken))
        return None


def _may_decide(lease: Lease, report: Report) -> bool:
    spec = lease.assignment.spec
    return lease.is_last or lease.range.is_read or spec.mixed or (spec.rule.is_race and bool(report.outcomes))


def _needs_decision(summary: RangeSummary, *, is_continuing: bool) -> bool:
    """Whether a slot that could take nothing must ask for the run's lock, or can leave that to others."""
    states = summary.states
    is_idle = RangeState.LEASED not in states
    if is_idle and RangeState.REPORTED in states:
        return True
    if not summary.accepting:
        return False
    if states.isdisjoint((RangeState.READY, RangeState.OFFERED)):
        return summary.has_uncut_work
    return is_idle or (is_continuing and RangeState.READY in states)
