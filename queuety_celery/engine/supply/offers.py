"""Who is told? Leasing ranges to the slot that has asked, offering more to the others, and sending them wake-ups.

A slot can take only an offered range, and a slot that reports a range offers the next ready one. So without the lock
the number of ranges that are offered or leased never grows, which is all that `max_concurrency` needs. It grows here.
"""

import math
from collections import Counter
from uuid import uuid4

from ...records.ranges import Range, RangeState
from ...transport.messages import WakeUp
from ..transaction import RunTransaction
from . import ranges, rate_limits
from .budget import Budget
from .cutting import SMALL_FAN_OUT, Cutter, LeaseRequest

_MAX_COPIES = 16


class Offers:
    """Owns, for one transaction, the count of the current step's offers whose wake-ups are on their way."""

    def __init__(self, txn: RunTransaction, cutter: Cutter, request: LeaseRequest | None) -> None:
        self._txn = txn
        self._step = txn.step
        self._options = txn.spec.call_options(0)
        self._cutter = cutter
        self._stored_below = txn.step.next_range  # later ranges are not in the database yet
        self._announced = Counter(range_.route for range_ in txn.ranges_in(RangeState.OFFERED))
        if request and request.woken:
            self._announced[request.route or self._options.route] -= cutter.ranges_per_slot

    def are_too_many(self) -> bool:
        """If workers have left, the wake-ups that they sent as they went would stand before other tasks for good."""
        most = 4 * len(self._txn.ranges_in(RangeState.LEASED)) + SMALL_FAN_OUT * self._cutter.ranges_per_slot
        return self._step.done >= self._announced.total() > most

    def withdraw(self) -> None:
        """Those that are made afterwards get wake-ups of their own."""
        ranges.withdraw(self._txn)
        self._announced.clear()

    def start_afresh(self) -> None:
        """The wake-ups on their way will take nothing."""
        self.withdraw()
        self._step.generation = uuid4().hex

    def lease(self, request: LeaseRequest, budget: Budget) -> list[Range]:
        txn, per_slot = self._txn, self._cutter.ranges_per_slot
        at_once = rate_limits.starts_at_once(self._options, budget.interval)
        count = int(min(request.room or per_slot, per_slot, at_once, self._ranges_in_reach(budget)))
        own = [range_ for range_ in txn.free_ranges() if request.route in (None, range_.route)]
        self._offer_up_to(count, own, budget)
        offered = [range_ for range_ in own if range_.state is RangeState.OFFERED]
        leased: list[Range] = []
        if count and offered and offered[0].number < self._stored_below:
            leased += txn.db.take_offered(self._step, request.holder, request.route, count)
        for new in [range_ for range_ in offered if range_.number >= self._stored_below][: count - len(leased)]:
            new.token, new.task_id, new.holder = request.holder
            new.leased_at, new.expires_at = txn.now, txn.now + txn.settings.lease_seconds
            leased.append(new)
        numbers = {range_.number for range_ in leased}
        for range_ in own:
            if range_.number in numbers:
                range_.state = RangeState.LEASED
        return leased

    def offer_more(self, budget: Budget) -> None:
        wanted = min(self._cutter.offers_wanted(), self._ranges_in_reach(budget))
        self._offer_up_to(int(wanted), self._txn.free_ranges(), budget)

    def _ranges_in_reach(self, budget: Budget) -> float:
        return budget.ranges_in_reach(self._options.calls_for(self._step.range_size or 1))

    def _offer_up_to(self, count: int, free: list[Range], budget: Budget) -> None:
        """See that this many of them are on offer, if there are places for that."""
        ready = [range_ for range_ in free if range_.state is RangeState.READY]
        more = min(count - (len(free) - len(ready)), budget.places(ranges.places_in_use(self._txn)))
        chosen = ready[: int(max(more, 0))]
        for route, stored in Counter(range_.route for range_ in chosen if range_.number < self._stored_below).items():
            self._txn.db.offer(self._step, route, stored)
        for range_ in chosen:
            range_.state = RangeState.OFFERED

    def announce(self, *, needs_lock: bool, resend: bool) -> None:
        """Have a wake-up sent for each offer that lacks one, and leave the marks that slots and sweepers go by."""
        txn, step, free = self._txn, self._step, self._txn.free_ranges()
        take_from = None if needs_lock else free[0].number if free else step.next_range
        has_moved = bool(txn.report_times) or take_from != step.take_from
        step.take_from = take_from
        if resend:
            step.resends = min(step.resends + 1, 20)
        elif has_moved:
            step.resends = 0
        offered = txn.ranges_in(RangeState.OFFERED)
        wake_ups = self._wake_ups(offered, resend=resend)
        txn.effects.wake_ups += wake_ups
        self._mark_refill(free, offered, may_grow=bool(wake_ups) or not txn.report_times)
        if offered or not (sent := txn.ranges_in(RangeState.SENT)):
            self._mark_staleness(offered, max(txn.settings.sweep_seconds, 0.5), is_fresh=bool(wake_ups) or has_moved)
        else:
            is_fresh = resend or bool(txn.report_times) or sent[-1].number >= self._stored_below
            self._mark_staleness(sent, txn.settings.message_seconds, is_fresh=is_fresh)

    def _wake_ups(self, offered: list[Range], *, resend: bool) -> list[WakeUp]:
        step, wake_ups = self._step, []
        step_number = step.number if step.is_accepting and self._cutter.knows_range_size else None
        for route, count in Counter(range_.route for range_ in offered).items():
            messages = math.ceil((count - max(self._announced[route], 0)) / self._cutter.ranges_per_slot)
            if resend:  # busy workers may prefetch these too, so each round sends more
                messages = max(messages, min(2 ** (step.resends - 1), _MAX_COPIES))
            wake_ups += [WakeUp(step.run_id, route, step.generation, step_number)] * messages
        return wake_ups

    def _mark_refill(self, free: list[Range], offered: list[Range], *, may_grow: bool) -> None:
        """The slot that takes the marked range has more cut and offered. While more slots may be free, that is soon."""
        step = self._step
        if not (free and (len(free) > len(offered) or step.uncut or step.has_more_pages or self._txn.has_due_rows)):
            step.refill_at = None
        elif offered and may_grow:
            step.refill_at = offered[(len(offered) - 1) // 2].number
        else:
            step.refill_at = free[len(free) // 2].number

    def _mark_staleness(self, waiting: list[Range], patience: float, *, is_fresh: bool) -> None:
        """Say when a sweeper should suspect that the wake-ups or messages of these ranges are lost."""
        run, settings = self._txn.run, self._txn.settings
        stale_at = self._txn.now + min(patience * 2**self._step.resends, max(settings.lease_seconds, patience))
        if not is_fresh:  # the clock may have been set back
            stale_at = min(run.stale_at or stale_at, stale_at)
        run.route, run.stale_at = (waiting[0].route, stale_at) if waiting else (None, None)
