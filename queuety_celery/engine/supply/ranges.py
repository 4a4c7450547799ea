"""How large a step's ranges may be, and withdrawing those that no slot has taken."""

import math
from collections.abc import Collection
from uuid import uuid4

from ...definition.steps import Call, StepSpec
from ...records.ranges import Range, RangeState
from ...records.runs import StepRun
from ..counting.tally import Tally
from ..transaction import RunTransaction
from . import holds, rate_limits

# Where a failure ends its batch, the rest need a row each to be handed back.
_LONGEST_WITH_COMMITS = 16


def longest_range(spec: StepSpec, step: StepRun, call: Call, interval: float | None) -> float:
    """The most branches that a range may have, however quick they are."""
    options = call.options
    if options.chunk_size:
        return options.chunk_size
    if step.hands_off and (options.max_concurrency or spec.commits_between_branches):
        return 1  # a pending branch would end its batch
    longest = min(options.max_batch or 2**31, rate_limits.starts_at_once(options, interval))
    if spec.commits_between_branches:
        return min(longest, _LONGEST_WITH_COMMITS)
    is_single = spec.has_several_handlers or not spec.fans_out or call.handler.is_async or options.max_attempts == 1
    return 1 if is_single else longest


def ranges_per_slot(spec: StepSpec, call: Call) -> int:
    """An async handler's branches are a range each, and a slot holds several."""
    is_side_by_side = call.handler.is_async and not spec.has_several_handlers
    return min(call.options.per_slot, call.options.max_batch or 2**31) if is_side_by_side else 1


def is_misfit(size: float, right_size: float) -> bool:
    """Whether ranges of this size are so far from the right one that they are worth cutting again."""
    return size >= 4 * right_size or right_size >= max(4 * size, 8)


def places_in_use(txn: RunTransaction) -> int:
    """What counts towards the current step's cap."""
    under_way = txn.ranges_in(RangeState.OFFERED, RangeState.SENT, RangeState.LEASED)
    return places_outside_slots(txn, txn.step) + len(under_way)


def places_outside_slots(txn: RunTransaction, step: StepRun) -> int:
    """Those of children and pending branches. Where a place is for a chunk, so many branches share one."""
    branches = step.in_flight + sum(range_.handed_off for range_ in txn.ranges(step))
    return branches and math.ceil(branches / (txn.spec_of(step).call_options(0).chunk_size or 1))


def withdraw_any_of(txn: RunTransaction, step: StepRun, indexes: Collection[int]) -> None:
    """See that none of these branches is in a free range, where it could not be changed."""
    if step is txn.step and not txn.reads_old_snapshot:
        free = (attempt.branch for range_ in txn.free_ranges() if range_.has_branches for attempt in range_.attempts)
        if not (named := set(indexes)).isdisjoint(free):
            withdraw(txn)
        _withdraw(txn, [range_ for range_ in txn.ranges_in(RangeState.SENT) if range_.first in named])


def withdraw(txn: RunTransaction) -> None:
    """Delete the current step's ranges that slots could take, and hand their branches back."""
    _withdraw(txn, txn.free_ranges())


def withdraw_messages(txn: RunTransaction) -> None:
    """The tasks that have been sent then do nothing when they are delivered."""
    _withdraw(txn, txn.ranges_in(RangeState.SENT))


def _withdraw(txn: RunTransaction, free: list[Range]) -> list[Range]:
    """After this none of them can start. It gives those that had not been taken meanwhile."""
    if not free:
        return []
    still_free = txn.db.lock_free_ranges(txn.step, free)
    for range_ in free:
        if range_.number not in still_free:
            range_.state = RangeState.LEASED
    free = [range_ for range_ in free if range_.is_free]
    tally = Tally(txn, txn.step)
    tally.hand_back_ranges(free)
    tally.save()
    txn.drop_ranges(txn.step, free)
    return free


def stop_supply(txn: RunTransaction, *, revoke: bool = False) -> None:
    """Let no more of the current step's branches start. `revoke` also spares workers its waiting wake-ups."""
    step = txn.step
    step.take_from = step.refill_at = step.due_since = None
    if txn.reads_old_snapshot:
        return
    free = [range_ for range_ in txn.ranges(step) if range_.is_free]
    if any(range_.state is RangeState.OFFERED for range_ in _withdraw(txn, free)):
        if revoke:
            txn.effects.revoked_groups.append(step.generation)
        step.generation = uuid4().hex
    holds.leave_rate_queue(txn)
