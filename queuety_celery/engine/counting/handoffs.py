"""Branches whose handlers have returned `Pending`: counting their answers and timeouts, and calling them off.

Such a branch has a running row and counts in `in_flight`, as a child's does.
"""

import json
from collections.abc import Collection, Mapping

from ...records.branches import Answer, BranchRow, BranchStatus, Failed, Failure, Outcome, Stored, Succeeded
from ...records.ranges import RangeKind
from ...records.runs import StepRun, StepStatus
from ..transaction import RunTransaction
from .attempts import AttemptCounter
from .tally import Tally

_TIMEOUTS_PER_TRANSACTION = 2000
_TIMED_OUT = Failure("AttemptTimeout", "timed out: no answer came within the timeout of its Pending")


def count_answers(txn: RunTransaction, step: StepRun, answers: Mapping[int, Answer], rows: list[BranchRow]) -> None:
    """The rows are those of the answered branches, which are running outside a slot."""
    tally, spec = Tally(txn, step), txn.spec_of(step)
    for row in rows:
        answer = answers[row.index]
        if isinstance(answer, Failed) and spec.can_leave_rows_half_done:
            tally.call_errors[row.index] = json.dumps([answer.failure.error_type, answer.failure.message])
        AttemptCounter(tally, spec.call_for(RangeKind.LISTED, row.index)).count_outcome(tally.take_back(row), answer)
    tally.save()
    txn.db.delete_handoffs(step, answers)
    if not step.in_flight:
        step.wake_at = None


def count_timeouts(txn: RunTransaction) -> None:
    """Of the current step, whatever its run's status, since they hold places that other runs may share."""
    step = txn.step
    if step.hands_off and step.wake_at is not None and step.wake_at <= txn.now:
        timeouts = txn.db.first_timeouts(step, _TIMEOUTS_PER_TRANSACTION)
        answers = {index: Failed(index, _TIMED_OUT) for index, time in timeouts.items() if time <= txn.now}
        count_answers(txn, step, answers, txn.db.branches_at(step, answers))
        step.wake_at = min(txn.db.first_timeouts(step, 1).values(), default=None)


def take_early_answers(
    txn: RunTransaction, step: StepRun, branches: Collection[int], reported: Mapping[int, Outcome]
) -> dict[int, Answer]:
    """Those that came while a slot had these branches. Each replaces the slot's outcome, unless that is a success."""
    answers = txn.db.answers(step, branches)
    txn.db.delete_handoffs(step, answers)
    return {index: answer for index, answer in answers.items() if type(reported.get(index)) not in (Succeeded, Stored)}


def call_off(txn: RunTransaction) -> None:
    """Stop waiting for answers in the current step, which has succeeded or been cancelled."""
    step = txn.step
    if not step.hands_off or not (step.in_flight or step.status is StepStatus.SUCCEEDED):
        return
    if step.status is StepStatus.SUCCEEDED:
        txn.db.call_off(step, BranchStatus.SUPERSEDED)
    else:
        txn.db.call_off(step, BranchStatus.PENDING)
        step.queued, step.retrying, step.next_due = step.queued + step.in_flight, step.retrying + step.in_flight, 0
    step.in_flight, step.wake_at = 0, None
