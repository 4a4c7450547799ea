"""Rate limits: every start is booked, on the database's clock, a fixed interval after the one before."""

from typing import NamedTuple

from ..options import Options
from ..records import Budget, Visit
from ..refs import digest
from .turn import Turn

# The longest that a slot waits for a booked start. Further off, it is released and woken by a timer.
_LOOKAHEAD = 0.08
_WAKE_EARLY = 0.06
# Starts land a little after their booked times, so booking at the full rate could crowd a window.
_HEADROOM = 1.04


class Booking(NamedTuple):
    starts: int
    first: float  # on this machine's monotonic clock
    interval: float


def _budget(turn: Turn, visit: Visit, options: Options) -> Budget:
    return turn.tx.lock_budget(digest("rate", options.rate_key) if options.rate_key else visit.key)


def book(turn: Turn, options: Options, wanted: int) -> Booking | None:
    """Book up to `wanted` starts, perhaps none; None if the step is not paced."""
    if options.start_interval is None or not turn.paced:
        return None
    visit, now = turn.visit, turn.now
    interval = options.start_interval * _HEADROOM
    budget = _budget(turn, visit, options)
    first = max(now, budget.next_start)
    horizon = now + _LOOKAHEAD
    starts = 0
    if first <= horizon:
        starts = min(wanted, int((horizon - first) / interval) + 1) if interval else wanted
        budget.next_start = first + starts * interval
    more_to_start = visit.untaken + visit.queued > starts
    if more_to_start and budget.next_start > horizon and (visit.quiet_until or 0) <= now:
        own_turn = max(budget.next_start, budget.next_turn)
        budget.next_turn = own_turn + interval
        visit.quiet_until = own_turn - _WAKE_EARLY
    return Booking(starts, turn.clock + first - now, interval)


def hold_back(turn: Turn, visit: Visit, options: Options, seconds: float) -> None:
    """Let nothing that shares this budget start for `seconds`."""
    if options.start_interval is not None and turn.paced:
        budget = _budget(turn, visit, options)
        budget.next_start = max(budget.next_start, turn.now + seconds)
