"""Cutting a step's branches into ranges ahead of the slots, and withdrawing those that no slot has taken."""

from collections.abc import Iterator
from itertools import chain, groupby, islice
from uuid import uuid4

from ..definition.steps import Call, StepSpec
from ..records import IN_A_RANGE, Attempt, BranchRow, Range, RangeState, RunEventKind, StepRun
from . import rate_limits, sources
from .rate_limits import RateLimiter
from .tally import Tally
from .transaction import RunTransaction

# What one transaction puts in ranges of the branches that wait for another attempt.
_MAX_DUE_ROWS = 10_000
_MAX_LISTED_RANGES = 256
# Where a failure ends its batch, the rest need a row each to be handed back.
_LONGEST_WITH_COMMITS = 16


def longest_range(spec: StepSpec, call: Call, rate_limiter: RateLimiter) -> float:
    """The most branches that a range may have, however quick they are."""
    options = call.options
    if options.chunk_size:
        return options.chunk_size
    longest = min(options.max_batch or 2**31, rate_limits.starts_in_a_booking(rate_limiter.interval(options)))
    if spec.commits_between_branches:
        return min(longest, _LONGEST_WITH_COMMITS)
    return 1 if spec.mixed or not spec.fans_out or call.handler.is_async or options.max_attempts == 1 else longest


def ranges_per_slot(spec: StepSpec, call: Call) -> int:
    """An async handler's branches are a range each, and a slot holds several."""
    options = call.options
    return min(options.per_slot, options.max_batch or 2**31) if call.handler.is_async and not spec.mixed else 1


def is_misfit(size: float, right_size: float) -> bool:
    """Whether ranges of this size are so far from the right one that they are worth cutting again."""
    return size >= 4 * right_size or right_size >= max(4 * size, 8)


def has_due_rows(txn: RunTransaction) -> bool:
    return txn.step.next_due is not None and txn.step.next_due <= txn.now


def next_attempt(row: BranchRow) -> Attempt:
    return Attempt(row.index, row.attempts + 1, row.deferrals, row.isolated, True, row.chunk_limit)


def dequeue(txn: RunTransaction, attempts: list[Attempt]) -> list[Attempt]:
    """Take their rows out of the step's queue."""
    step = txn.step
    if attempts:
        txn.db.set_due(step, [attempt.branch for attempt in attempts], IN_A_RANGE)
        step.queued -= len(attempts)
        step.retrying -= sum(attempt.is_repeat for attempt in attempts)
        step.next_due = txn.db.next_due(step) if step.queued else None
    return attempts


def take_from_cursor(step: StepRun, count: int) -> range:
    taken = range(step.cursor, min(step.cursor + count, step.end, *(step.skipped_ahead or ())[:1]))
    step.cursor = taken.stop
    pass_skipped(step)
    return taken


def pass_skipped(step: StepRun) -> None:
    """Keep the cursor off the branches that were skipped before their turn."""
    if ahead := step.skipped_ahead:
        passed = next((count for count, index in enumerate(ahead) if index != step.cursor + count), len(ahead))
        step.cursor, step.skipped_ahead = step.cursor + passed, ahead[passed:] or None


def cut(txn: RunTransaction, count: int, size: int) -> None:
    """Add about `count` ready ranges of up to `size` branches. Further attempts come before new branches."""
    step, options = txn.step, txn.spec.call_options(0)
    if has_due_rows(txn):
        due = map(next_attempt, txn.db.due_branches(step, txn.now, max(min(count * size, _MAX_DUE_ROWS), size)))
        batches = list(islice(_batches(due, size, txn.spec), max(count, _MAX_LISTED_RANGES)))
        dequeue(txn, list(chain.from_iterable(batches)))
        for batch in batches:
            add_range(txn, options.route, batch[0].branch, len(batch), tuple(batch))
        count -= len(batches)
    # A chunk is left short only when no page is coming to fill it.
    least = size if options.chunk_size and step.has_more_pages else 1
    while count > 0 and step.uncut >= least:
        if isinstance(txn.spec.work(0), Call):
            cut_read(txn, 1)  # right behind a page's first range, however many follow
        indexes = take_from_cursor(step, size)
        add_range(txn, options.route, indexes.start, len(indexes))
        count -= 1


def cut_read(txn: RunTransaction, items_wanted: int) -> None:
    """Add a range for the read of the source's next page, if fewer items than that are left to cut."""
    if sources.is_read_due(txn, items_wanted):
        read = sources.take_read(txn.step)
        add_range(txn, txn.spec.call_options(0).route, read.branch, 1, (read,))


def _batches(attempts: Iterator[Attempt], size: int, spec: StepSpec) -> Iterator[list[Attempt]]:
    options = spec.call_options(0)

    def kind(attempt: Attempt) -> tuple[int, int]:
        """The most in its batch, and what else they must share."""
        if options.chunk_size:
            # After a Retry the cause may have been mended, so items that had failed alone make chunks again.
            return 1 if attempt.isolated and attempt.number > 1 else min(
                attempt.chunk_limit or size, size
            ), attempt.number
        # A lost lease costs all its branches an attempt, which must never be an innocent one's last.
        is_at_risk = attempt.number >= options.max_attempts and not spec.commits_between_branches
        return 1 if attempt.isolated or is_at_risk else size, 0

    for (limit, _), alike in groupby(attempts, kind):
        while batch := list(islice(alike, limit)):
            yield sorted(batch) if options.chunk_size else batch  # they came in the order of their due times


def add_range(
    txn: RunTransaction, route: str, first: int, size: int, listed: tuple[Attempt, ...] | None = None
) -> None:
    step = txn.step
    known = txn.ranges(step)
    known.append(Range(step.run_id, step.number, step.next_range, RangeState.READY, route, first, size, listed))
    known[-1].max_attempts = txn.spec.call_options(first).max_attempts
    step.next_range += 1
    txn.db.add_range(known[-1])


def withdraw(txn: RunTransaction) -> list[Range]:
    """Delete the current step's free ranges, and hand their branches back. After this none of them can start."""
    step = txn.step
    free = [one for one in txn.ranges(step) if one.is_free]
    if not free:
        return []
    still_free = txn.db.lock_free_ranges(step, free)
    for one in free:
        if one.number not in still_free:
            one.state = RangeState.LEASED
    free = [one for one in free if one.is_free]
    tally = Tally(txn, step)
    tally.hand_back_ranges(free)
    tally.save()
    txn.drop_ranges(step, free)
    return free


def stop_supply(txn: RunTransaction, *, revoke: bool = False) -> None:
    """Let no more of the current step's branches start. `revoke` also spares workers its waiting wake-ups."""
    step = txn.step
    step.take_from = step.refill_at = step.due_since = None
    if txn.reads_old_snapshot:
        return
    if any(one.state is RangeState.OFFERED for one in withdraw(txn)):
        if revoke:
            txn.effects.revoked_groups.append(step.group_id)
        step.group_id = uuid4().hex
    if step.rate_queue and step.quiet_until:
        last = txn.db.last_in_rate_queue(step, step.rate_queue)
        if last and last[1] > step.quiet_until:
            txn.tell(last[0], RunEventKind.EARLIER_TURN, step.quiet_until)
        step.rate_queue = step.quiet_until = None
