"""`cost_limit`: a slot pays for each call just before it starts, and a payment counts for one period after that.

The payments are kept on one row, which a slot locks for a moment. A step that finds no room joins a line there. Others
leave room for those ahead of them, so that a dear item is not kept out by cheap ones.
"""

import json
import math
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ...definition.options import Options, Rate
from ...records.refs import digest
from ...records.runs import StepRun
from ...store import Store, Transaction

T = TypeVar("T")

# Payments that end within this part of a period of each other are kept as one.
_GRAIN = 0.01
# A payment counts for this much longer, and for half a grain, since its call starts a moment after the last look.
_LATENESS = 0.025
# Sums of floats such as 0.1 must be able to reach the limit.
_ROUNDING = 1e-9
_LONGEST_LINE = 50
# How long a step keeps its place in the line after its turn has come, and how often those behind it look meanwhile.
_PATIENCE = 2
_LOOK_SECONDS = 0.1
LONGEST_LEAD = 60


class Payment(NamedTuple):
    amount: float
    ends_at: float  # on the database's clock
    start_by: float  # on this machine's monotonic clock


class Waiter(NamedTuple):
    """The dearest call that a step run has lately been refused, and when that should fit."""

    cost: float
    until: float


def fits(cost: float, rate: Rate) -> bool:
    return cost <= rate.amount * (1 + _ROUNDING)


class Spending:
    """What has lately been paid under one limit, and who waits. This is pure arithmetic at one moment."""

    def __init__(self, text: str | None, rate: Rate, now: float) -> None:
        paid, line = json.loads(text or "[[], []]")
        self._rate = rate
        self._now = now
        self._paid: dict[float, float] = {}  # by the time at which it stops counting
        latest = now + (1 + 2 * _GRAIN) * rate.seconds + LONGEST_LEAD  # the clock may have been set back
        for ends_at, amount in paid:
            self.add(min(ends_at, latest), amount)
        self._line = {key: Waiter(cost, min(until, latest)) for key, cost, until in line if until + _PATIENCE > now}

    def dumps(self) -> str:
        return json.dumps([list(self._paid.items()), [(key, *waiter) for key, waiter in self._line.items()]])

    @property
    def ends_at(self) -> float:
        return max(self._paid, default=self._now)

    def end_of_payment(self, lead: float) -> float:
        """For a call that starts within `lead` seconds."""
        grain = self._rate.seconds * _GRAIN
        return math.ceil((self._now + lead + self._rate.seconds + _LATENESS + grain / 2) / grain) * grain

    def add(self, ends_at: float, amount: float) -> None:
        if ends_at > self._now:
            self._paid[ends_at] = self._paid.get(ends_at, 0) + amount

    def take_back(self, payment: Payment) -> None:
        if payment.ends_at in self._paid:
            self._paid[payment.ends_at] -= payment.amount

    def refusal(self, key: str, cost: float) -> float | None:
        """None if the step run of this key may pay now. Otherwise it joins the line, and is to ask again then."""
        keys, own = [*self._line, key], self._line.get(key, Waiter(0, 0))
        until = self._time_of_room(cost + sum(self._line[ahead].cost for ahead in keys[: keys.index(key)]))
        if cost >= own.cost and until is None:
            self._line.pop(key, None)
        elif cost >= own.cost and until and (key in self._line or len(self._line) < _LONGEST_LINE):
            self._line[key] = Waiter(cost, until)
        return until

    def _time_of_room(self, needed: float) -> float | None:
        total = needed + math.fsum(self._paid.values())
        if fits(total, self._rate):
            return None
        for ends_at, amount in sorted(self._paid.items()):
            if fits(total := total - amount, self._rate):
                return ends_at
        return max(self.ends_at, self._now + _LOOK_SECONDS)


class Account:
    """A step run's dealings with its `cost_limit`, for a slot."""

    def __init__(self, store: Store, step: StepRun, options: Options) -> None:
        assert options.cost_limit
        self._store = store
        self._step_key = step.key
        self._rate = Rate.parse(options.cost_limit)
        self._key = digest(
            "cost", options.rate_key or "", "" if options.rate_key else step.key, str(self._rate.seconds)
        )

    def _change(self, change: Callable[[Spending, float], T]) -> T:
        """`change` is also given a monotonic time that is no later than the spending's moment."""

        def work(db: Transaction) -> T:
            text, asked_at = db.lock_spending(self._key), time.monotonic()
            spending = Spending(text, self._rate, db.now())
            result = change(spending, asked_at)
            db.put_spending(self._key, spending.dumps(), spending.ends_at)
            return result

        return self._store.write(work)

    def pay(self, cost: float, lead: float) -> Payment | float:
        """For a call that will start within `lead` seconds. If there is no room, the time at which to ask again."""

        def add(spending: Spending, asked_at: float) -> Payment | float:
            if until := spending.refusal(self._step_key, cost):
                return until
            spending.add(ends_at := spending.end_of_payment(lead), cost)
            return Payment(cost, ends_at, asked_at + lead)

        return self._change(add)

    def refund(self, payment: Payment) -> None:
        """For a call that will not start. Unlike a payment, it is not safe to repeat."""
        self._change(lambda spending, _: spending.take_back(payment))
