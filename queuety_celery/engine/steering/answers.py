"""Taking the answer for a branch whose handler returns `Pending`, wherever the branch is when it comes."""

from collections.abc import Callable

from ...definition.steps import Call
from ...errors import UsageError
from ...records.branches import IN_A_RANGE, Answer, BranchRow, BranchStatus, Succeeded
from ...records.runs import StepRun, StepStatus, Track
from ...records.tokens import Address
from ..counting.handoffs import asks_for_retry, count_answers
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
    rule = txn.spec_of(step).rule
    if step.status is StepStatus.SUCCEEDED or (rule.is_race and step.succeeded >= rule.enough(step.total)):
        return False
    ranges.withdraw_any_of(txn, step, [index])
    row = next(iter(txn.db.branches_at(step, [index])), None)
    if not _is_open(txn, step, index, row):
        return False
    is_running = row is not None and row.status is BranchStatus.RUNNING
    earlier = None if is_running else txn.db.answers(step, [index]).get(index)
    if earlier and not asks_for_retry(earlier):
        return False
    answer = pack(step, index)
    if asks_for_retry(answer) and (earlier or (row and row.is_queued)):
        return False  # that attempt is already coming
    if row is None or row.due_at == IN_A_RANGE:  # a slot has it
        txn.note_handoffs(step)
        txn.db.add_pages(txn.run.family, answer.pages if isinstance(answer, Succeeded) else ())
        txn.db.delete_handoffs(step, [index] if earlier else ())
        txn.db.add_answer(step, answer)
        return True
    count_answers(txn, step, {index: answer}, [row])  # if it is queued, as if its last attempt were still under way
    txn.db.refresh_next_due(step)
    return True


def _is_open(txn: RunTransaction, step: StepRun, index: int, row: BranchRow | None) -> bool:
    run = txn.run
    if row and row.status is not BranchStatus.PENDING:
        return row.status is BranchStatus.RUNNING
    if step.track is Track.MAIN and run.flow.cleanup is not None and not transitions.may_go_on(run):
        return False
    if row or step.keeps_results:  # there, a branch that had ended would have a row
        return row is not None or index < step.cursor or index in (step.taken_ahead or ())
    held = (range_ for range_ in txn.db.latest_ranges(step) if range_.has_branches and range_.succeeded < range_.size)
    return any(attempt.branch == index for range_ in held for attempt in range_.attempts)
