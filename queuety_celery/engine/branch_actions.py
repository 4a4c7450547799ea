"""Applies `skip_branches` or `retry_branches` to any number of branches, in transactions that are each short."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ..errors import InvalidTransition
from ..records.runs import Run, StepRun
from .engine import Engine
from .steering import branches
from .steering.branches import Changed, Selection
from .transaction import RunTransaction

_BRANCHES_PER_TRANSACTION = 2000


@dataclass(frozen=True)
class BranchAction:
    """What `skip_branches` or `retry_branches` does."""

    name: str
    step_for: Callable[[Run, Callable[[int], StepRun]], StepRun]  # it raises if the action does not apply
    check: Callable[[StepRun, Selection], None]
    change: Callable[[RunTransaction, StepRun, Sequence[int], Selection], Sequence[int]]  # it gives those it changed

    def apply(self, engine: Engine, run_id: int, selection: Selection) -> int:
        step = engine.steer(run_id, lambda txn: self.step_for(txn.run, txn.step_numbered))
        self.check(step, selection)
        indexes = selection.indexes
        if indexes is None:
            # Failures come first, so that the step cannot end with some of them left.
            indexes = engine.store.read(lambda reader: reader.troubled_branches(step, selection.error_type))
        changed = Changed()
        for start in range(0, max(len(indexes), 1), _BRANCHES_PER_TRANSACTION):
            some = indexes[start : start + _BRANCHES_PER_TRANSACTION]
            changed = engine.steer(run_id, partial(self._change_some, step.number, some, selection, changed))
        return changed.count

    def _change_some(
        self, number: int, indexes: Sequence[int], selection: Selection, changed: Changed, txn: RunTransaction
    ) -> Changed:
        """Gives what has changed so far. Nothing more is done once the step has ended."""
        try:
            step = self.step_for(txn.run, txn.step_numbered)
        except InvalidTransition:
            return changed
        if step.number == number and (more := self.change(txn, step, indexes, selection)):
            changed = changed.plus(more)
            branches.record(txn, self.name, step, selection, changed)
        return changed


SKIP = BranchAction("skip", branches.step_to_skip_in, branches.check_skips, branches.skip)
RETRY = BranchAction("retry_branches", branches.step_to_retry_in, branches.check_indexes, branches.retry)
