"""Branches whose handlers have returned `Pending`: counting their answers and timeouts, and calling them off.

Such a branch has a running row and counts in `in_flight`, as a child's does.
"""

from collections.abc import Mapping

from ...definition.completion import ForEachMode
from ...definition.options import Options, class_name
from ...errors import AttemptTimeout
from ...records.branches import (
    Answer,
    Attempt,
    AttemptInfo,
    BranchRow,
    BranchStatus,
    Failed,
    Failure,
    Outcome,
    Stored,
    Succeeded,
)
from ...records.runs import StepRun, StepStatus
from ..transaction import RunTransaction
from .attempts import AttemptCounter
from .tally import Tally

_PER_TRANSACTION = 2000
_TIMEOUT_CLASSES = frozenset(map(class_name, AttemptTimeout.__mro__))


def count_answers(txn: RunTransaction, step: StepRun, answers: Mapping[int, Answer], rows: list[BranchRow]) -> None:
    """The rows are those of the answered branches, which no slot has."""
    tally, spec, failed_calls = Tally(txn, step), txn.spec_of(step), step.failed_calls
    for row in rows:
        attempt, answer = tally.take_back(row), answers[row.index]
        _note_failure(txn, step, attempt, answer)
        if spec.can_leave_rows_half_done:
            tally.note_call_error(row.index, answer)
        AttemptCounter(tally, spec.call(row.index)).count_outcome(attempt, answer)
    step.failed_calls = failed_calls  # an answer is for an earlier call, and says nothing of whether calls work now
    tally.save()
    txn.db.delete_handoffs(step, answers)
    if not step.in_flight:
        step.wake_at = None


def count_timeouts(txn: RunTransaction) -> None:
    """Whatever the run's status, since they hold places that other runs may share."""
    for step in txn.steps_with_timeouts():
        if (step.wake_at or 0) <= txn.now:
            due = [index for index, time in txn.db.first_timeouts(step, _PER_TRANSACTION).items() if time <= txn.now]
            answers = {index: Failed(index, _timed_out(txn.spec_of(step).call_options(index))) for index in due}
            count_answers(txn, step, answers, txn.db.branches_at(step, answers))
            step.wake_at = min(txn.db.first_timeouts(step, 1).values(), default=None)


def _timed_out(options: Options) -> Failure:
    is_retried = options.retry_on is None or not _TIMEOUT_CLASSES.isdisjoint(options.retry_on)
    message = "timed out: no answer came within the timeout of its Pending"
    return Failure(AttemptTimeout.__name__, message, permanent=not is_retried)


def take_early_answers(
    txn: RunTransaction, step: StepRun, held: Mapping[int, Attempt], reported: Mapping[int, Outcome]
) -> dict[int, Answer]:
    """Those that came while a slot had these branches. Each replaces the slot's outcome, unless that is a success."""
    answers, taken = txn.db.answers(step, held), {}
    txn.db.delete_handoffs(step, answers)
    for index, answer in answers.items():
        is_for_an_earlier_attempt = asks_for_retry(answer) and index not in reported
        if not (is_for_an_earlier_attempt or type(reported.get(index)) in (Succeeded, Stored)):
            _note_failure(txn, step, held[index], answer)
            taken[index] = answer
    return taken


def asks_for_retry(answer: Answer) -> bool:
    return isinstance(answer, Failed) and not answer.failure.permanent


def _note_failure(txn: RunTransaction, step: StepRun, attempt: Attempt, answer: Answer) -> None:
    if isinstance(answer, Failed):
        spec = txn.spec_of(step)
        which = attempt.branch, attempt.number, spec.call_options(attempt.branch).max_attempts
        is_tolerated = spec.rule.mode == ForEachMode.ALL_SETTLED and spec.spare_failures(step) > 0
        info = AttemptInfo(txn.run.id, txn.run.name, step.name, *which, tolerates_failure=is_tolerated)
        txn.effects.failed_outside.append((info, answer.failure))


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
