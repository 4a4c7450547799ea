"""`concurrency_key`: dividing one cap between the step runs that share it.

Each has a share, which is a row with the places that it holds and wants. Within its places it is a step with a cap of
its own, and its slots need no lock. Shares change under the key's lock, and only a step itself takes more places.

The shares stand in a line. The first `cap` of them divide the places evenly. If more wait behind them, each goes to the
back after a turn.
"""

import math
from collections.abc import Sequence

from ...records.limits import Share
from ...records.ranges import RangeState
from ...records.refs import digest
from ...records.runs import RunEventKind
from ...transport.broker import celery_app
from ...transport.routing import queue_name
from ..transaction import RunTransaction
from .ranges import places_in_use, places_outside_slots

# Passing a place on takes a message, for some tens of milliseconds.
TURN_SECONDS = 1
# How often a step whose offer nobody takes looks whether its queue still has a worker.
_UNCLAIMED_SECONDS = 10


def divide(line: Sequence[Share], cap: int) -> list[int]:
    """The places that each should hold: an equal part, but no more than it wants. The first get what is left over."""
    cap = min([cap, *(share.cap for share in line)])
    places, left = [0] * len(line), cap
    wanting = list(range(min(len(line), cap)))
    while left and (wanting := [at for at in wanting if places[at] < line[at].wanted]):
        part = max(left // len(wanting), 1)
        for at in wanting:
            more = min(part, line[at].wanted - places[at], left)
            places[at], left = places[at] + more, left - more
    return places


class Shares:
    """Owns a run's shares for one transaction, and holds the locks on their keys."""

    def __init__(self, txn: RunTransaction) -> None:
        self.is_lacking = False  # the step may then offer one range, but only a slot with the lock can get it a place
        self._txn = txn
        self._stored = txn.db.shares_of(txn.run.id) if txn.run.has_shares and txn.may_lock_keys else []
        self._unlocked_keys = {share.key for share in self._stored}
        self._current: Share | None = None
        self._places = 0

    @property
    def has_claimed(self) -> bool:
        return self._current is not None

    def claim(self, *, is_asked: bool) -> float:
        """The current step's cap, which under a concurrency_key is its share. `is_asked` if a slot wants work."""
        txn, options = self._txn, self._txn.spec.call_options(0)
        if not (txn.enforces_limits and options.concurrency_key and options.max_concurrency):
            return options.max_concurrency or math.inf
        is_working = bool(txn.ranges_in(RangeState.LEASED))
        # Places that wait on a dead queue would be lost to the other runs.
        if txn.may_lock_keys and (is_asked or is_working or txn.db.has_worker(queue_name(celery_app(), options.route))):
            self._places = self._take_turn(digest("cap", options.concurrency_key), options.max_concurrency)
            return self._places
        outside = places_outside_slots(txn, txn.step)
        self.is_lacking = True
        txn.look_again_at = txn.now if is_working or (outside and not txn.may_lock_keys) else None
        return min(outside + 1, options.max_concurrency)

    def _take_turn(self, key: str, cap: int) -> int:
        txn = self._txn
        self._unlocked_keys.add(key)
        self._lock()
        known = (share for share in self._stored if (share.step_number, share.key) == (txn.step.number, key))
        new = Share(run_id=txn.run.id, step_number=txn.step.number, key=key, cap=cap, queued_at=txn.now)
        self._current = own = next(known, new)
        line, held = txn.db.shares_in_line(key, cap + 2)
        line = [share for share in line if not self._is_current(share)]
        own.cap, own.wanted = cap, cap
        # The clock may have been set back.
        own.queued_at = min(own.queued_at, txn.now)
        own.turn_began_at = own.turn_began_at and min(own.turn_began_at, txn.now)
        is_crowded = len(line) >= min([cap, *(share.cap for share in line)])
        if is_crowded and own.turn_began_at is not None and txn.now >= own.turn_began_at + TURN_SECONDS:
            own.queued_at, own.turn_began_at = txn.now, None
        line = sorted([*line, own], key=lambda share: (share.queued_at, share.run_id))[:cap]
        if own not in line:
            return 0
        free = min(share.cap for share in line) - (held - own.held)
        return max(min(divide(line, cap)[line.index(own)], free), 0)

    def _lock(self) -> None:
        for key in sorted(self._unlocked_keys):
            self._txn.db.lock_name(key)
        self._unlocked_keys.clear()

    def settle(self, *, has_uncut_work: bool = False) -> None:
        """Give back every place that is not in use, and tell the runs that can take them."""
        txn, own = self._txn, self._current
        if not (own or self._stored):
            return
        self._lock()
        others = [share for share in self._stored if share is not own]
        for share in others:
            # If the step has been given another key, its running branches count under that from now on.
            is_replaced = own is not None and own.step_number == share.step_number
            share.held = share.wanted = 0 if is_replaced else self._held(share, RangeState.LEASED)
        if own:
            own.held = self._held(own, RangeState.LEASED, RangeState.OFFERED, RangeState.SENT)
            own.wanted = min(own.held + self._more_wanted(has_uncut_work), own.cap)
            self._time_turn(own)
        shares = [*others, own] if own else others
        for share in shares:
            (txn.db.put_share if share.wanted or share.held else txn.db.drop_share)(share)
        txn.run.has_shares = any(share.wanted or share.held for share in shares)
        for key, cap in {share.key: share.cap for share in shares}.items():
            self._pass_on(key, cap)

    def _more_wanted(self, has_uncut_work: bool) -> int:
        step = self._txn.step
        if self._places > places_in_use(self._txn) or step.held_until:
            return 0
        uncut = max(math.ceil((step.uncut + step.queued) / (step.range_size or 1)), 1) if has_uncut_work else 0
        return len(self._txn.ranges_in(RangeState.READY)) + uncut

    def _held(self, share: Share, *states: RangeState) -> int:
        return self._count(share, *states) + places_outside_slots(self._txn, self._txn.step_numbered(share.step_number))

    def _count(self, share: Share, *states: RangeState) -> int:
        return sum(range_.state in states for range_ in self._txn.ranges(self._txn.step_numbered(share.step_number)))

    def _time_turn(self, own: Share) -> None:
        """Its slots can go on taking ranges without the lock, so it must come back to look at the line."""
        txn, is_working = self._txn, self._count(own, RangeState.LEASED) > 0
        # A slow check would use up every turn, and its answer be stale by the next.
        if own.turn_began_at is None and not all(lease.is_check for lease in txn.ranges_in(RangeState.LEASED)):
            own.turn_began_at = txn.now
        if own.held and self._count(own, RangeState.READY, RangeState.OFFERED):
            turn_ends = (own.turn_began_at or txn.now) + TURN_SECONDS
            wait = _UNCLAIMED_SECONDS if not is_working else TURN_SECONDS
            txn.look_again_at = turn_ends if is_working and turn_ends > txn.now else txn.now + wait

    def _pass_on(self, key: str, cap: int) -> None:
        txn = self._txn
        line, held = txn.db.shares_in_line(key, cap)
        if line and line[0].cap > len(line) == cap:  # the cap was only as low as this because of this run
            line, held = txn.db.shares_in_line(key, line[0].cap)
        cap = min((share.cap for share in line), default=0)
        free = cap - held
        for share, places in zip(line, divide(line, cap), strict=True):
            if free > 0 and places > share.held and not self._is_current(share):
                txn.tell(share.run_id, RunEventKind.EARLIER_TURN)
                free -= places - share.held

    def _is_current(self, share: Share) -> bool:
        own = self._current
        return own is not None and (share.run_id, share.step_number) == (own.run_id, own.step_number)
