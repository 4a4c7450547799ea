"""Cuts a step's branches into ranges, offers some of those to the slots, and has a wake-up sent for each offer.

A slot can take only an offered range, and a slot that reports a range offers the next ready one. So without the lock
the number of ranges that are offered or leased never grows, which is all that `max_concurrency` needs. It grows here.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias
from uuid import uuid4

from ..definition.steps import Call, Child, Wait
from ..definition.workflow import Definition
from ..records import Attempt, BlockReason, Holder, Range, RangeState
from ..transport.broker import celery_app
from ..transport.routing import queue_name
from . import pace, ranges, rate_limits, sources
from .shares import Shares
from .timers import set_timer
from .transaction import RunTransaction
from .wake_ups import send_wake_ups

# Up to this many branches, each range is offered at once. A larger fan-out begins with enough wake-ups to fill one
# worker, and then has as many on their way as it has slots at work. So it grows until the slots are full, and other
# tasks never queue behind many of ours.
_SMALL_FAN_OUT = 16
_MAX_WAKE_UPS = 64
# Ranges are cut about this far ahead, which is also how long a further attempt may wait behind them.
_AHEAD_SECONDS = 0.5
_MAX_AHEAD = 1024
CHILDREN_PER_TRANSACTION = 100
# A slot runs this many children itself, one after another, if their handlers together take no longer than a batch.
_KEPT_CHILDREN = 20

# How many branches of a handler make a batch, if the caller has timed it.
BatchSizes: TypeAlias = Callable[[Call], int | None]
StartChildren: TypeAlias = Callable[[RunTransaction, list[Attempt], "LeaseRequest | None"], None]


@dataclass(frozen=True, slots=True, kw_only=True)
class LeaseRequest:
    """A slot's request for work."""

    holder: Holder
    route: str | None  # None takes work from any
    woken: bool = False  # it comes with a wake-up, which is then no longer on its way
    pool_size: int = 1
    is_quicker_alone: Callable[[Call, int], bool] = lambda call, count: False  # at this many branches
    only_step: int | None = None
    room: int | None = None  # the most ranges that it can take, if that is fewer than a slot holds


def supply(
    txn: RunTransaction,
    *,
    request: LeaseRequest | None = None,
    batch_sizes: BatchSizes | None = None,
    start_children: StartChildren | None = None,
    resend: bool = False,
) -> list[Range]:
    """End a transaction: see to the current step's ranges and wake-ups, and set the run's timer.

    Returns the ranges that `request` has leased. With `resend`, the wake-ups on their way are taken for lost.
    """
    run, step = txn.run, txn.step
    leased: list[Range] = []
    if not txn.may_start_branches or isinstance(txn.spec.work(0), Wait):
        ranges.stop_supply(txn)
        run.route = run.stale_at = None
        _give_back_places(txn)
    elif not txn.reads_old_snapshot:
        wanted = request if request and request.only_step in (None, step.number) else None
        leased = _Supply(txn, wanted, resend=resend).replenish(batch_sizes, start_children)
    set_timer(txn)
    return leased


def _give_back_places(txn: RunTransaction) -> None:
    if txn.run.has_shares and txn.may_lock_keys:
        Shares(txn, None).settle()


def _is_quick(child: Definition, batch_sizes: BatchSizes) -> bool:
    works = [work for spec in child.steps for work in spec.works if not isinstance(work, Wait)]
    if any(spec.fans_out for spec in child.steps):
        return False
    return all(
        isinstance(work, Call) and _fits_a_batch(work, batch_sizes, _KEPT_CHILDREN * len(works)) for work in works
    )


def _fits_a_batch(call: Call, batch_sizes: BatchSizes, count: int) -> bool:
    # As in any batch, a crash costs an attempt to those that have not started.
    allowed = call.options.max_attempts > 1 and (call.options.max_batch or count) >= count
    return allowed and (batch_sizes(call) or 0) >= count


class _Supply:
    """One transaction's pass over an open step whose branches are calls or children."""

    def __init__(self, txn: RunTransaction, request: LeaseRequest | None, *, resend: bool) -> None:
        self._txn = txn
        self._step = txn.step
        self._spec = txn.spec
        self._request = request
        self._resend = resend
        self._work = work = self._spec.work(0)
        self._options = self._spec.call_options(0)
        self._width = ranges.ranges_per_slot(self._spec, work) if isinstance(work, Call) else 1
        self._stored_below = self._step.next_range  # later ranges are not in the database yet
        self._first_pool_size = request.pool_size if request and self._step.range_size is None else 1
        self._starts_left = math.inf  # that the rate limit has in reach
        self._next_start = txn.now
        self._cap: float = self._options.max_concurrency or math.inf
        self._shares: Shares | None = None
        self._lacks_share = False  # it may then be offered, but only a slot with the lock can get it a place
        self._announced = Counter(one.route for one in self._in(RangeState.OFFERED))
        if request and request.woken:
            self._announced[request.route or self._options.route] -= self._width

    def _in(self, state: RangeState) -> list[Range]:
        return [one for one in self._txn.ranges(self._step) if one.state is state]

    def _free(self) -> list[Range]:
        return [one for one in self._txn.ranges(self._step) if one.is_free]

    def _has_work(self) -> bool:
        return bool(
            self._step.uncut or ranges.has_due_rows(self._txn) or self._free() or sources.is_read_due(self._txn, 1)
        )

    def _room_under_cap(self) -> float:
        if self._cap == math.inf:
            return math.inf
        return self._cap - self._step.in_flight - len(self._in(RangeState.LEASED)) - len(self._in(RangeState.OFFERED))

    def _claim_places(self) -> None:
        """Under a concurrency_key, the step's cap is its share."""
        txn = self._txn
        if (key := txn.rate_limiter.concurrency_key(self._options)) is None:
            return
        is_working = bool(self._in(RangeState.LEASED))
        if txn.may_lock_keys and (self._request or is_working or self._has_worker()):
            self._shares = Shares(txn, key)
            self._cap = self._shares.claim(int(self._cap))
            if self._step.take_from is None and not (self._request and self._request.woken):
                self._withdraw()  # what was offered without a share may have lost its wake-up
        else:
            self._lacks_share, self._request, self._cap = True, None, 1
            txn.look_again_at = txn.now if is_working else None

    def _has_worker(self) -> bool:
        """Places that wait on a dead queue would be lost to the other runs."""
        return self._txn.db.has_worker(queue_name(celery_app(), self._options.route))

    def _settle_places(self) -> None:
        step = self._step
        if self._shares is None:
            _give_back_places(self._txn)
            return
        is_held_back = self._room_under_cap() <= 0 and step.quiet_until is None
        has_work = step.uncut or ranges.has_due_rows(self._txn) or sources.is_read_due(self._txn, 1)
        ready = len(self._in(RangeState.READY))
        more = ready + (max(math.ceil((step.uncut + step.queued) / (step.range_size or 1)), 1) if has_work else 0)
        self._shares.settle(more if is_held_back else 0)

    def _withdraw(self) -> None:
        ranges.withdraw(self._txn)
        self._announced.clear()

    def _wake_ups_wanted(self) -> int:
        if isinstance(self._work, Child) or (self._step.range_size is None and not self._spec.mixed):
            return 1  # the slot that takes it will know more
        if self._step.total <= _SMALL_FAN_OUT and not self._step.has_more_pages:
            return self._step.total
        slots_at_work = math.ceil(len(self._in(RangeState.LEASED)) / self._width)
        return min(max(slots_at_work, self._first_pool_size - 1, 2), _MAX_WAKE_UPS)

    def replenish(self, batch_sizes: BatchSizes | None, start_children: StartChildren | None) -> list[Range]:
        step, txn = self._step, self._txn
        offers, leases = self._announced.total(), len(self._in(RangeState.LEASED))
        # If workers have left, the wake-ups that they sent as they went would stand before other tasks for good.
        if self._resend or step.total - step.unfinished >= offers > 4 * leases + _SMALL_FAN_OUT * self._width:
            self._withdraw()
            step.group_id = uuid4().hex
        self._claim_places()
        if self._room_under_cap() < 0:
            # The cap has been lowered. With no range ready, a slot that reports cannot pass its place on.
            self._withdraw()
        leased: list[Range] = []
        is_quiet = (step.quiet_until or 0) > txn.now
        if not is_quiet:
            step.quiet_until = step.rate_queue = None
            self._consult_rate_limit()
        if self._room_under_cap() < 0 or not self._cap:
            pass
        elif not is_quiet and self._starts_left:
            if isinstance(self._work, Child):
                leased = self._start_children(self._work, start_children, batch_sizes)
            elif self._spec.mixed:
                self._cut_each_handler()
                leased = self._lease()
            elif isinstance(self._work, Call):
                self._cut(self._work, batch_sizes)
                leased = self._lease()
            self._offer_more()
        elif self._request and self._request.woken:  # or its offer would be left without a wake-up
            ranges.withdraw(txn)
        self._wait_for_rate_limit()
        needs_lock = self._lacks_share or isinstance(self._work, Child)
        send_wake_ups(txn, self._announced, self._width, needs_lock=needs_lock, resend=self._resend)
        self._settle_places()
        self._describe()
        return leased

    def _describe(self) -> None:
        """Keep up what the status and the stats read from the step's row."""
        txn, step, options = self._txn, self._step, self._options
        step.route, step.in_chunks = options.route, bool(options.chunk_size)
        step.is_limited = bool(options.max_concurrency or options.start_interval or step.quiet_until)
        starts = [one.leased_at or txn.now for one in self._in(RangeState.LEASED)]
        pace.begin(step, min(starts, default=txn.now if step.in_flight else None))
        pace.move_along(step, pace.LeaseStats(len(starts), sum(starts) / (len(starts) or 1)), txn.now)
        if not (self._in(RangeState.OFFERED) if step.is_limited else self._free()):
            step.due_since = None
        elif step.due_since is None or (step.is_limited and txn.report_times):
            step.due_since = txn.now

    def _start_children(
        self, work: Child, start_children: StartChildren | None, batch_sizes: BatchSizes | None
    ) -> list[Range]:
        """A slot starts them under the lock, so one range stands for all that are yet to start. It leases reads."""
        txn, leased = self._txn, []
        if start_children and self._request and self._request.route in (None, work.options.route):
            ranges.withdraw(txn)
            attempts: list[Attempt] = []
            keeps = batch_sizes is not None and _is_quick(txn.definition.children[work.number], batch_sizes)
            # A few at first, in case they turn out to be quick.
            most = _KEPT_CHILDREN if keeps else min(max(self._step.in_flight, _KEPT_CHILDREN), CHILDREN_PER_TRANSACTION)
            if not sources.is_read_due(txn, 1) and (count := int(min(self._room_under_cap(), most))) > 0:
                due = txn.db.due_branches(self._step, txn.now, count) if ranges.has_due_rows(txn) else []
                attempts = ranges.dequeue(txn, list(map(ranges.next_attempt, due)))
                attempts += map(Attempt, ranges.take_from_cursor(self._step, count - len(attempts)))
                own = LeaseRequest(holder=self._request.holder, route=self._request.route) if keeps else None
                start_children(txn, attempts, own)
            if not attempts:  # else the read queues behind these children, so that it cannot run away from them
                ranges.cut_read(txn, 1)
                leased = self._lease()
        if not self._free() and self._room_under_cap() > 0:
            ranges.cut(txn, 1, 1)
            if not self._free():
                ranges.cut_read(txn, 1)
        return leased

    def _cut_each_handler(self) -> None:
        """In a parallel step each has its own route, and waits for its own rate limit."""
        txn, step = self._txn, self._step
        due = []
        for row in txn.db.due_branches(step, txn.now, step.total) if ranges.has_due_rows(txn) else ():
            options = self._spec.call_options(row.index)
            interval = txn.rate_limiter.interval(options)
            start = 0 if interval is None else rate_limits.next_start(txn.db, step, options, interval)
            if start > txn.now + rate_limits.LOOKAHEAD:
                txn.db.set_due(step, [row.index], start - rate_limits.WAKE_EARLY, BlockReason.RATE_LIMIT)
                step.next_due = txn.db.next_due(step)
            else:
                due.append(ranges.next_attempt(row))
        for attempt in ranges.dequeue(txn, due):
            ranges.add_range(txn, self._spec.call_options(attempt.branch).route, attempt.branch, 1, (attempt,))

    def _cut(self, call: Call, batch_sizes: BatchSizes | None) -> None:
        txn, step = self._txn, self._step
        before, longest = step.range_size or 1, ranges.longest_range(self._spec, call, txn.rate_limiter)
        if call.options.chunk_size:
            step.range_size = call.options.chunk_size
        elif batch_sizes or longest == 1 or step.total == 1:
            step.range_size = int(min((batch_sizes and batch_sizes(call)) or before, longest))
        elif before > longest:  # its options have been changed
            step.range_size = int(longest)
        size = step.range_size or 1
        if self._spec.rule.is_race and not call.options.chunk_size:
            # A range with more than the successes still needed would run losers that could have been spared.
            size = max(min(size, self._spec.rule.enough(step.total) - step.succeeded), 1)
        elif self._is_worth_sharing(call):
            # A step that is only a few batches long is still shared between one worker's slots. The last to come
            # gets a little less.
            size = min(size, max(math.ceil(step.total / (self._first_pool_size - 1 / 3)), size // 4 + 1))
        free = self._free()
        lets_retries_pass = ranges.has_due_rows(txn) and len(free) <= _SMALL_FAN_OUT
        if ((size > 1 or size < before) and ranges.is_misfit(before, step.range_size or 1)) or (
            lets_retries_pass and any(one.listed is None for one in free)
        ):
            ranges.withdraw(txn)
        wanted, held = self._ranges_ahead(), len(self._free())
        # A read goes before the ranges that it must overlap with, but nothing may hold up the first branches.
        if step.source and step.source.pages > 1:
            ranges.cut_read(txn, 2 * wanted * size)
        if held <= wanted * 3 // 4:
            ranges.cut(txn, wanted - held, size)
        ranges.cut_read(txn, wanted * size)

    def _is_worth_sharing(self, call: Call) -> bool:
        if self._request is None or self._first_pool_size == 1 or call.options.chunk_size:
            return False
        return not self._request.is_quicker_alone(call, self._step.total)

    def _ranges_ahead(self) -> int:
        if self._step.range_size is None:
            return 1
        times = self._txn.report_times
        seconds = self._txn.now - min(times, default=0)
        by_pace = min(len(times) * min(_AHEAD_SECONDS / max(seconds, 1e-3), 4), _MAX_AHEAD)
        return (2 * self._wake_ups_wanted() + 1) * self._width + int(by_pace)

    def _consult_rate_limit(self) -> None:
        txn = self._txn
        interval = txn.rate_limiter.interval(self._options)
        if interval is not None and not self._spec.mixed and self._has_work():
            self._next_start = max(rate_limits.next_start(txn.db, self._step, self._options, interval), txn.now)
            self._starts_left = rate_limits.starts_in_reach(self._next_start - txn.now, interval)

    def _wait_for_rate_limit(self) -> None:
        txn, step = self._txn, self._step
        if self._starts_left > 0 or self._in(RangeState.OFFERED) or not self._has_work():
            return
        step.quiet_until = max(self._next_start - rate_limits.WAKE_EARLY, txn.now + 1e-3)
        step.rate_queue = rate_limits.queue_name(self._options)
        if step.rate_queue and (last := txn.db.last_in_rate_queue(step, step.rate_queue)):
            step.quiet_until = max(step.quiet_until, last[1] + (txn.rate_limiter.interval(self._options) or 0))

    def _ranges_in_reach(self) -> float:
        starts_in_a_range = self._options.calls_for(self._step.range_size or 1)
        return self._starts_left and max(self._starts_left / starts_in_a_range, 1)

    def _lease(self) -> list[Range]:
        txn, step, request = self._txn, self._step, self._request
        if request is None:
            return []
        booked_together = rate_limits.starts_in_a_booking(txn.rate_limiter.interval(self._options))
        count = int(min(request.room or self._width, self._width, booked_together, self._ranges_in_reach()))
        mine = [one for one in self._free() if request.route in (None, one.route)]
        missing = count - sum(one.state is RangeState.OFFERED for one in mine)
        self._offer([one for one in mine if one.state is RangeState.READY], missing)
        offered = [one for one in mine if one.state is RangeState.OFFERED]

        leased: list[Range] = []
        if count and offered and offered[0].number < self._stored_below:
            leased += txn.db.take_offered(step, request.holder, request.route, count)
        numbers = {one.number for one in leased}
        for one in offered:
            if one.number >= self._stored_below and len(leased) < count:
                one.token, one.task_id, one.holder = request.holder
                one.leased_at, one.expires_at = txn.now, txn.now + txn.settings.lease_seconds
                leased.append(one)
                numbers.add(one.number)
        for one in mine:
            if one.number in numbers:
                one.state = RangeState.LEASED
        starts = sum(self._options.calls_for(one.size) for one in leased if not one.is_read)
        self._starts_left = max(self._starts_left - starts, 0)
        self._next_start += starts * (txn.rate_limiter.interval(self._options) or 0)
        return leased

    def _offer_more(self) -> None:
        wanted = min(self._wake_ups_wanted() * self._width, self._ranges_in_reach())
        ready = self._in(RangeState.READY)
        # Each handler of a parallel step may be on a queue of its own, and none may keep another waiting.
        self._offer(ready, len(ready) if self._spec.mixed else int(wanted) - len(self._in(RangeState.OFFERED)))

    def _offer(self, ready: list[Range], count: int) -> None:
        if count <= 0 or not ready:
            return
        chosen = ready[: int(max(min(count, self._room_under_cap()), 0))]
        for route, stored in Counter(one.route for one in chosen if one.number < self._stored_below).items():
            self._txn.db.offer(self._step, route, stored)
        for one in chosen:
            one.state = RangeState.OFFERED
