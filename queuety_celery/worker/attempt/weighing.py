"""Asking a step's `cost` function about a lease's items, before anything is paid or started."""

from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

from ...definition.options import Rate
from ...engine.supply.costs import fits
from ...errors import InvalidOutput, LimitExceeded
from ...records.branches import Attempt, Deferred, Failed, HeldBack, Outcome
from ...values import codec
from ..lease import Lease
from .handler_loading import Callee
from .invocations import Invocation, State


class CostInvocation(Invocation):
    """Fills in a lease's `costs`. Its outcomes are those of the branches that are not to start."""

    def __init__(self, callee: Callee, lease: Lease) -> None:
        super().__init__(callee, lease.range.attempts)
        self.needs_rows = callee.rows is not None
        self._lease = lease
        self._limit = lease.call.options.cost_limit or ""
        self._rate = Rate.parse(self._limit)
        self._texts = {attempt.branch: callee.item_text(attempt.branch) for attempt in self.attempts}
        self._instances: dict[int, Any] = {}

    def load(self, state: State) -> None:
        """The handler's call loads the rows again, after any wait for its start."""
        assert self._callee.rows
        rows = self._callee.rows(state)
        self._instances = dict(zip(self._texts, rows.load(codec.decode_all(list(self._texts.values()))), strict=True))

    def invoke(self, state: State) -> list[Outcome]:
        """A chunk that costs more than the whole limit is cut short."""
        left_out: list[Outcome] = []
        total = 0.0
        for position, attempt in enumerate(self.attempts):
            try:
                cost = self._cost_of(state, attempt)
            except Exception as error:
                left_out.append(self._callee.outcome_of_error(error, attempt))
                continue
            if not fits(total := total + cost, self._rate):
                return left_out + [HeldBack(rest.branch, 0) for rest in self.attempts[position:]]
            self._lease.costs[attempt.branch] = cost
        return left_out

    def _cost_of(self, state: State, attempt: Attempt) -> float:
        callee, index = self._callee, attempt.branch
        assert callee.cost
        item = self._instances[index] if self.needs_rows else (callee.rebuild or codec.decode)(self._texts[index])
        if self.needs_rows and item is None:  # it will be skipped
            return 0
        cost = callee.cost(state, item)
        if not (isinstance(cost, Real | Decimal) and float(cost) >= 0):
            found = repr(cost) if isinstance(cost, Real | Decimal) else f"a value of type {type(cost).__name__}"
            raise InvalidOutput(f"The cost function returned {found}. Return a number, 0 or more.")
        if not fits(float(cost), self._rate):
            raise LimitExceeded(f"The item costs {cost}, which is more than the whole cost_limit of {self._limit}.")
        return float(cost)

    def outcomes(self, returned: Any) -> Sequence[Outcome]:
        return list(returned)

    def raised(self, outcome: Failed | Deferred) -> Sequence[Outcome]:
        self._lease.costs.clear()
        return [outcome._replace(branch=attempt.branch) for attempt in self.attempts]
