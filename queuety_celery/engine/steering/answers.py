"""Taking the answer for a branch whose handler returns `Pending`, wherever the branch is when it comes."""

from collections.abc import Callable

from ...definition.steps import Call
from ...errors import UsageError
from ...records.branches import Answer, BranchRow, BranchStatus, Failed, Succeeded
from ...records.runs import StepRun, StepStatus, Track
from ...records.tokens import Address
from ..counting.handoffs import count_answers
from ..flow import transitions
from ..supply import ranges
from ..transaction import RunTransaction


def take_answer(txn: RunTransaction, token: str, pack: Callable[[StepRun, int], Answer]) -> bool:
    """Whether it has counted. `pack` is called only for a branch that is still open."""
    address = Address.of(token)
    address.verify(token, txn.db.secret_of(txn.run))
    step, index = txn.step_numbered(address.step_number), address.branch
    call = txn.spec_of(step).work(index)
    if not isinstance(call, Call) or call.options.atomic or call.handler.is_task:
        raise UsageError(f"Step {step.name!r} takes no answers, since it is atomic or its handler is a Celery task.")
    if step.status is StepStatus.SUCCEEDED:
        return False
    ranges.withdraw_any_of(txn, step, [index])
    row = next(iter(txn.db.branches_at(step, [index])), None)
    if not _is_open(txn, step, index, row):
        return False
    answer = pack(step, index)
    if row is None or row.due_at < 0:  # a slot has it
        txn.note_handoffs(step)
        txn.db.add_pages(txn.run.family, answer.pages if isinstance(answer, Succeeded) else ())
        txn.db.add_answer(step, answer)
        return True
    if row.status is BranchStatus.PENDING:
        if isinstance(answer, Failed) and not answer.failure.permanent:
            return False  # it asks for the attempt that is already coming
        step.queued, step.retrying, step.in_flight = step.queued - 1, step.retrying - row.was_tried, step.in_flight + 1
    count_answers(txn, step, {index: answer}, [row])
    step.next_due = txn.db.next_due(step) if step.queued else None
    return True


def _is_open(txn: RunTransaction, step: StepRun, index: int, row: BranchRow | None) -> bool:
    run = txn.run
    if row and row.status is not BranchStatus.PENDING:
        return row.status is BranchStatus.RUNNING
    is_given_up = step.track is Track.MAIN and run.flow.cleanup is not None and not transitions.may_go_on(run)
    if is_given_up or txn.db.answers(step, [index]):
        return False
    if row or step.keeps_results:  # there, a branch that had ended would have a row
        return row is not None or index < step.cursor
    held = (range_ for range_ in txn.db.latest_ranges(step) if not range_.is_read and range_.succeeded < range_.size)
    return any(attempt.branch == index for range_ in held for attempt in range_.attempts)
