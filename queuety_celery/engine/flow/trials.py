"""A trial: the first `for_each` of a run that has `pause_after` starts only so many items, and the run then pauses."""

from ...definition.completion import Verdict
from ...definition.steps import ForEach
from ...errors import InvalidTransition
from ...records.runs import RunEventKind, RunStatus, StepRun, StepStatus
from ..transaction import RunTransaction
from . import stopping


def is_under_way(txn: RunTransaction) -> bool:
    """No for_each can end before the trial has, so the current one is the first."""
    return txn.run.flow.pause_after is not None and txn.step.kind == ForEach.kind


def limit_items(txn: RunTransaction) -> None:
    """Nothing is cut past the step's `end`. A step that has stopped shows all its items again."""
    step = txn.step
    step.end = min(step.total, txn.run.flow.pause_after or 0) if step.status is StepStatus.OPEN else step.total


def check_skip(txn: RunTransaction, step: StepRun, index: int) -> None:
    """A step counts the branches that were skipped before their turn as lying short of its `end`."""
    size = txn.run.flow.pause_after
    if size is not None and step.kind == ForEach.kind and index >= size:
        raise InvalidTransition(
            f"Branch {index} is not among the {size:,} of this run's trial. Skip it once the trial has ended."
        )


def pause_if_over(txn: RunTransaction, verdict: Verdict) -> None:
    step = txn.step
    if txn.reads_old_snapshot or not (verdict is Verdict.SUCCEEDED or _have_all_been_tried(txn)):
        return
    step.end, txn.run.status = step.total, RunStatus.PAUSED
    txn.update_flow(pause_after=None, has_ended_trial=True)
    stopping.tell_all_children(txn, RunEventKind.PAUSE)


def _have_all_been_tried(txn: RunTransaction) -> bool:
    step = txn.step
    if step.has_more_pages and step.end != txn.run.flow.pause_after:
        return False
    is_busy = step.in_flight or any(range_.has_branches for range_ in txn.ranges(step))
    # A lost worker's branches have been charged an attempt that they may never have had, and are due at once.
    return not (step.uncut or is_busy) and step.queued == step.retrying and step.next_due != 0
