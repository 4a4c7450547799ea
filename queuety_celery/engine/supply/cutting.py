"""What is next? Each kind of step has a cutter, which puts its next branches into ready ranges."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import TypeAlias

from ...definition.steps import Call, Child
from ...records.branches import IN_A_RANGE, Attempt, BranchRow
from ...records.ranges import Holder, Range, RangeKind, RangeState
from ..counting import outages, sources
from ..transaction import RunTransaction
from . import holds, ranges, rate_limits
from .budget import Budget

# Up to this many branches, each range is offered at once. A larger fan-out begins with enough wake-ups to fill one
# worker, and then has as many on their way as it has slots at work. So it grows until the slots are full, and other
# tasks never queue behind many of ours.
SMALL_FAN_OUT = 16
_MAX_WAKE_UPS = 64
# Ranges are cut about this far ahead, which is also how long a further attempt may wait behind them.
_AHEAD_SECONDS = 0.5
_MAX_AHEAD = 1024
# The most ranges, stored branches and children that one transaction sees to, since it holds the run's lock.
_MAX_RANGES = 256
_MAX_DUE_ROWS = 10_000
_MAX_CHILDREN = 100

# How many branches of a handler make a batch, if the caller has timed it.
BatchSizes: TypeAlias = Callable[[Call], int | None]
StartChildren: TypeAlias = Callable[[RunTransaction, list[Attempt]], None]


@dataclass(frozen=True, slots=True, kw_only=True)
class LeaseRequest:
    """A slot's request for work."""

    holder: Holder
    route: str | None  # None takes work from any
    woken: bool = False  # it comes with a wake-up, which is then no longer on its way
    pool_size: int = 1
    only_step: int | None = None
    room: int | None = None  # the most ranges that it can take, if that is fewer than a slot holds


def cutter_for(
    txn: RunTransaction, request: LeaseRequest | None, batch_sizes: BatchSizes | None, start: StartChildren | None
) -> "Cutter":
    work = txn.spec.work(0)
    if isinstance(work, Child):
        return ChildCutter(txn, start if request and request.route in (None, work.options.route) else None)
    assert isinstance(work, Call)
    return HandlerCutter(txn) if txn.spec.has_several_handlers else ItemCutter(txn, work.in_slot, request, batch_sizes)


def next_attempt(row: BranchRow) -> Attempt:
    return Attempt(row.index, row.attempts + 1, row.deferrals, row.isolated, True, row.chunk_limit)


class Cutter(ABC):
    """Adds ready ranges to the current step, in one transaction. Further attempts come before new branches."""

    ranges_per_slot = 1
    needs_lock = False  # whether a slot must have the run's lock to take its ranges

    def __init__(self, txn: RunTransaction) -> None:
        self._txn = txn
        self._step = txn.step

    @abstractmethod
    def cut(self, budget: Budget) -> None: ...

    @abstractmethod
    def offers_wanted(self) -> int:
        """How many ranges should be on offer, if the budget allows."""

    def must_withdraw(self) -> bool:
        """Whether some range that no slot has taken may no longer start."""
        return False

    def may_lease(self) -> bool:
        """Whether the first free range is for the asking slot to run."""
        return True

    @property
    def knows_range_size(self) -> bool:
        """If not, the next slot must take the lock, to say how quick the handler is."""
        return self._step.range_size is not None

    def has_uncut_work(self) -> bool:
        return bool(self._step.uncut or self._txn.has_due_rows or sources.is_read_due(self._txn, 1))

    def _due_rows(self, limit: int) -> list[BranchRow]:
        """But for those that have a task's message, which the outbox sends."""
        txn, has_message = self._txn, False if self._txn.spec.sends_tasks else None
        return txn.db.due_branches(self._step, txn.now, limit, has_message=has_message) if txn.has_due_rows else []

    def _due_attempts(self, limit: int) -> list[Attempt]:
        return list(map(next_attempt, self._due_rows(limit)))

    def _waits_for_own_rate(self, index: int) -> bool:
        """In a parallel step each handler has a rate limit of its own, and waits for it on its row."""
        txn, step, options = self._txn, self._step, self._txn.spec.call_options(index)
        interval = rate_limits.interval(options, txn.enforces_limits)
        next_start = rate_limits.next_start(txn.db, step, options, interval)
        if hold := Budget(now=txn.now, interval=interval, next_start=next_start).hold(in_use=0):
            txn.db.set_due(step, [index], hold.until or 0, hold.reason)
        return hold is not None

    def _dequeue(self, attempts: list[Attempt]) -> list[Attempt]:
        """Take their rows out of the step's queue."""
        if attempts:
            self._step.queued -= len(attempts)
            self._step.retrying -= sum(attempt.is_repeat for attempt in attempts)
            self._txn.db.set_due(self._step, [attempt.branch for attempt in attempts], IN_A_RANGE)
        return attempts

    def _add(self, kind: RangeKind, first: int, size: int, listed: tuple[Attempt, ...] = ()) -> Range:
        step, known = self._step, self._txn.ranges(self._step)
        options = self._txn.spec.call_options(first)  # a read has the route and the attempts of the branches
        new = Range(*step.id, step.next_range, RangeState.READY, options.route, kind, first, size, listed)
        work = self._txn.spec.work(first)
        new.max_attempts = (
            work.in_slot.options if isinstance(work, Call) and new.has_branches else options
        ).max_attempts
        step.next_range += 1
        known.append(new)
        self._txn.db.add_range(new)
        return new

    def _add_listed(self, attempts: list[Attempt]) -> None:
        self._add(RangeKind.LISTED, attempts[0].branch, len(attempts), tuple(attempts))

    def _add_fresh(self, size: int) -> None:
        indexes = self._step.take_from_cursor(size)
        self._add(RangeKind.FRESH, indexes.start, len(indexes))

    def _add_check(self) -> None:
        """Ahead of all else, so that busy slots come to it before the last answer is too old.

        A step that has nothing to start does not ask its `hold_while`, unless its status shows the last answer.
        """
        txn, step = self._txn, self._step
        if not holds.is_check_due(txn):
            return
        if step.hold_message or self.has_uncut_work() or any(own.is_free for own in txn.ranges(step)):
            ranges.withdraw(txn)
            self._add(RangeKind.CHECK, 0, 1, (Attempt(0),))

    def _add_read(self, items_wanted: int = 1) -> None:
        """For the source's next page, if fewer items than that, or than a page, are left to cut."""
        if sources.is_read_due(self._txn, items_wanted):
            read = sources.take_read(self._step)
            self._add(RangeKind.READ, read.branch, 1, (read,))


class ItemCutter(Cutter):
    """For a step with one handler: batches of the size that slots have found right, or chunks."""

    def __init__(
        self, txn: RunTransaction, call: Call, request: LeaseRequest | None, batch_sizes: BatchSizes | None
    ) -> None:
        super().__init__(txn)
        self.ranges_per_slot = ranges.ranges_per_slot(txn.spec, call)
        self._call = call
        self._batch_sizes = batch_sizes
        # Only the first slot to come is taken to have idle neighbours.
        self._idle_slots = request.pool_size if request and not self.knows_range_size else 1

    def cut(self, budget: Budget) -> None:
        txn, step, before = self._txn, self._step, self._step.range_size or 1
        self._update_range_size(budget)
        size, free = self._size_now(), txn.free_ranges()
        is_misfit = (size > 1 or size < before) and ranges.is_misfit(before, step.range_size or 1)
        holds_up_retries = txn.has_due_rows and any(range_.kind is RangeKind.FRESH for range_ in free)
        if is_misfit or (holds_up_retries and len(free) <= SMALL_FAN_OUT):
            ranges.withdraw(txn)
        self._add_check()
        wanted, held = self._ranges_ahead(), len(txn.free_ranges())
        # A read goes before the ranges that it must overlap with, but nothing may hold up the first branches.
        if step.source and step.source.pages > 1:
            self._add_read(2 * wanted * size)
        if held <= wanted * 3 // 4:
            self._add_ranges(wanted - held, size)
        self._add_read(wanted * size)

    def _update_range_size(self, budget: Budget) -> None:
        step, call, before = self._step, self._call, self._step.range_size or 1
        longest = ranges.longest_range(self._txn.spec, step, call, budget.interval)
        if call.options.chunk_size:
            step.range_size = call.options.chunk_size
        elif self._batch_sizes or longest == 1 or step.total == 1 or before > longest:
            step.range_size = int(min((self._batch_sizes and self._batch_sizes(call)) or before, longest))

    def _size_now(self) -> int:
        step, rule, size = self._step, self._txn.spec.rule, self._step.range_size or 1
        if self._call.options.chunk_size:
            return size
        if rule.is_race:  # a range with more than the successes still needed would run losers for nothing
            return max(min(size, rule.enough(step.total) - step.succeeded), 1)
        # A step that is only a few batches long is still shared between one worker's slots.
        return min(size, max(math.ceil(step.total / self._idle_slots), size // 4 + 1))

    def offers_wanted(self) -> int:
        step = self._step
        if not self.knows_range_size:
            slots = 1
        elif step.total <= SMALL_FAN_OUT and not step.has_more_pages:
            slots = step.total
        else:
            slots_at_work = math.ceil(len(self._txn.ranges_in(RangeState.LEASED)) / self.ranges_per_slot)
            slots = min(max(slots_at_work, self._idle_slots - 1, 2), _MAX_WAKE_UPS)
        return slots * self.ranges_per_slot

    def _ranges_ahead(self) -> int:
        if not self.knows_range_size:
            return 1
        times = self._txn.report_times
        seconds = self._txn.now - min(times, default=0)
        by_pace = min(len(times) * min(_AHEAD_SECONDS / max(seconds, 1e-3), 4), _MAX_AHEAD)
        return 2 * self.offers_wanted() + self.ranges_per_slot + int(by_pace)

    def _add_ranges(self, count: int, size: int) -> None:
        step, options = self._step, self._call.options
        # A chunk is left short only when no page is coming to fill it.
        least = size if options.chunk_size and step.may_get_more_items else 1
        # On few slots, retries could use up an item's attempts before enough items had failed to show an outage.
        in_doubt = outages.errors_in_doubt(step) if step.uncut >= least else ()
        rows = self._due_rows(max(min(count * size, _MAX_DUE_ROWS), size))
        due = [
            next_attempt(row)
            for row in rows
            if row.attempts + 1 < options.max_attempts or row.error_type not in in_doubt
        ]
        batches = list(islice(self._batches(due, size), max(count, _MAX_RANGES)))
        self._dequeue(list(chain.from_iterable(batches)))
        for batch in batches:
            self._add_listed(batch)
        for _ in range(count - len(batches)):
            if step.uncut < least:
                break
            self._add_read()  # right behind a page's first range, however many follow
            self._add_fresh(size)

    def _batches(self, attempts: list[Attempt], size: int) -> Iterator[list[Attempt]]:
        options = self._call.options

        def kind(attempt: Attempt) -> tuple[int, int]:
            """The most in its batch, and what else they must share."""
            if options.chunk_size:
                # After a Retry the cause may have been mended, so items that had failed alone make chunks again.
                is_alone = attempt.isolated and attempt.number > 1
                return 1 if is_alone else min(attempt.chunk_limit or size, size), attempt.number
            # A lost lease costs all its branches an attempt, which must never be an innocent one's last.
            is_at_risk = attempt.number >= options.max_attempts and not self._txn.spec.commits_between_branches
            return 1 if attempt.isolated or is_at_risk else size, 0

        for (limit, _), alike in groupby(attempts, kind):
            while batch := list(islice(alike, limit)):
                yield sorted(batch) if options.chunk_size else batch  # they came in the order of their due times


class HandlerCutter(Cutter):
    """For a parallel step: a range for each handler, which has its own route and waits for its own rate limit."""

    knows_range_size = True

    def cut(self, budget: Budget) -> None:
        self._add_check()
        due = [due for due in self._due_attempts(self._step.total) if not self._waits_for_own_rate(due.branch)]
        for attempt in self._dequeue(due):
            self._add_listed([attempt])

    def offers_wanted(self) -> int:
        # Each may be on a queue of its own, and none may keep another waiting. One more is for a check.
        return self._step.total + 1


class ChildCutter(Cutter):
    """For child runs, which a slot starts under the run's lock.

    Only the next child is put in a range. The slot that its offer wakes starts it, with as many more as have room.
    """

    needs_lock = True

    def __init__(self, txn: RunTransaction, start_children: StartChildren | None) -> None:
        """`start_children` is given if a slot has come for them."""
        super().__init__(txn)
        self._start_children = start_children
        self._has_read = False

    def cut(self, budget: Budget) -> None:
        txn = self._txn
        if self._start_children:
            ranges.withdraw(txn)
            self._add_read()
            # A read that falls due later queues behind these children, so that it cannot run away from them.
            self._has_read = bool(txn.free_ranges())
            count = int(min(budget.places(ranges.places_in_use(txn)), _MAX_CHILDREN))
            if count > 0 and not self._has_read:
                attempts = self._dequeue(self._due_attempts(count))
                attempts += map(Attempt, self._step.take_from_cursor(count - len(attempts)))
                self._start_children(txn, attempts)
        if (self._has_read or not txn.free_ranges()) and budget.places(ranges.places_in_use(txn)) > 0:
            if due := self._dequeue(self._due_attempts(1)):
                self._add_listed(due)
            elif self._step.uncut:
                self._add_fresh(1)
            else:
                self._add_read()

    def may_lease(self) -> bool:
        return self._has_read

    def offers_wanted(self) -> int:
        return 1
