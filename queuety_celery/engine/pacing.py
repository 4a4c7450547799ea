"""Rate limits: every start is booked, on the database's clock, a fixed interval after the one before."""

import time
from collections import deque
from statistics import median
from typing import NamedTuple

from ..definition.options import Options
from ..definition.steps import Call
from ..records import Budget, Visit
from ..values.refs import digest
from .turn import Turn

# The longest that a slot waits for a booked start. Further off, it is released and woken by a timer.
_LOOKAHEAD = 0.08
_WAKE_EARLY = 0.06
# Starts are booked a little further apart than the limit asks. Half of that room is for starts that come late,
# which therefore cannot crowd a window; the other half is for what no clock here can see.
_HEADROOM = 1.05
_LATENESS = 0.025
# The runs ahead in a budget's queue may have been cancelled, so none waits longer than the greater of these.
_QUEUE_SECONDS = 300
_QUEUE_TURNS = 20

# How long this process has lately taken from making a booking to being ready for it.
_preparations = deque([0.0] * 3, maxlen=3)


class Booking(NamedTuple):
    """Evenly spaced starts, on this machine's monotonic clock."""

    starts: int
    made_at: float
    first: float
    interval: float

    def note_ready(self) -> None:
        _preparations.append(time.monotonic() - self.made_at)

    def seconds_until(self, position: int) -> float:
        return self.first + position * self.interval - time.monotonic()

    def is_missed(self, position: int) -> bool:
        """Whether starting now could crowd the starts that others have booked."""
        return self.interval > 0 and -self.seconds_until(position) > _LATENESS * max(self.interval, 1)

    def seconds_until_more(self) -> float:
        """Until then, asking for another start is pointless."""
        return self.seconds_until(self.starts) - _LOOKAHEAD


def _lead() -> float:
    """How far ahead to book, so that a distant database does not make every start late."""
    # The median ignores a single slow preparation, such as a first import.
    return max(median(_preparations.copy()) - _LATENESS / 2, 0)


def _budget_key(visit: Visit, options: Options) -> str:
    return digest("rate", options.rate_key) if options.rate_key else digest(visit.key, str(options.rate_limit))


def book(turn: Turn, options: Options, wanted: int) -> Booking | None:
    """Book up to `wanted` starts, perhaps none; None if the step is not paced."""
    if options.start_interval is None or not turn.paced:
        return None
    visit, now, lead = turn.visit, turn.now, _lead()
    interval = options.start_interval * _HEADROOM
    budget = turn.tx.lock_budget(_budget_key(visit, options))
    first = max(now + lead, budget.next_start)
    horizon = now + lead + _LOOKAHEAD
    starts = 0
    if first <= horizon:
        if now > budget.next_start + max(interval, 1):  # turns are going unused
            budget.next_turn = 0
        starts = min(wanted, int((horizon - first) / interval) + 1) if interval else wanted
        budget.next_start = first + starts * interval
    if turn.node.mixed:
        if not starts:
            _postpone_users(turn, budget, _join_queue(budget, interval) - lead)
    elif visit.untaken + visit.queued > starts and budget.next_start > horizon and (visit.quiet_until or 0) <= now:
        visit.quiet_until = _join_queue(budget, interval) - lead
    return Booking(starts, turn.clock, turn.clock + first - now, interval)


def _join_queue(budget: Budget, interval: float) -> float:
    """When to ask again."""
    latest = budget.next_start + max(_QUEUE_SECONDS, _QUEUE_TURNS * interval)
    own_turn = min(max(budget.next_start, budget.next_turn), latest)
    budget.next_turn = own_turn + interval
    return own_turn - _WAKE_EARLY


def _postpone_users(turn: Turn, budget: Budget, until: float) -> None:
    """In a parallel step only the handlers on this budget wait for it."""
    visit = turn.visit
    waiting = []
    for row in turn.tx.due_branches(visit, turn.now, visit.total):
        call = turn.node.work(row.index)
        if isinstance(call, Call) and _budget_key(visit, call.options) == budget.key:
            row.due_at = until
            waiting.append(row)
    turn.tx.put_branches(visit, waiting)
    visit.next_due = turn.tx.next_due(visit)


def hold_back(turn: Turn, visit: Visit, options: Options, seconds: float) -> None:
    """Let nothing that shares this budget start for `seconds`."""
    if options.start_interval is not None and turn.paced:
        budget = turn.tx.lock_budget(_budget_key(visit, options))
        budget.next_start = max(budget.next_start, turn.now + seconds)
