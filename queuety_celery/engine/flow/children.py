"""Child runs: starting them, and counting them when they have ended."""

import json
from collections.abc import Sequence
from uuid import uuid4

from ...definition.overrides import merged, of_child
from ...definition.steps import Child
from ...records.branches import Attempt, BranchRow, BranchStatus, Failure, Succeeded, timing_of
from ...records.refs import writes_to_output
from ...records.runs import FlowState, Run, RunEventKind, RunStatus, StepStatus
from ...records.values import Refs
from ...values import codec
from ...values.loading import ValueLoader
from ...values.packing import Packer
from ..counting.tally import Tally
from ..transaction import RunTransaction
from . import transitions
from .advance import begin

# An item has already passed the limits, as part of its list.
_ITEM_PACKER = Packer(2**62, 2**62, "")


def start_children(txn: RunTransaction, branches: Sequence[Attempt]) -> None:
    run, step, db = txn.run, txn.step, txn.db
    had_child = [attempt.branch for attempt in branches if attempt.has_row]
    earlier = {row.index: db.run(row.child_id) for row in db.branches_at(step, had_child) if row.child_id}
    item_text = ValueLoader(lambda query: query(db), run.family, frozen=False).item_texts(step.items)
    tally = Tally(txn, step)
    for attempt in branches:
        child, attempts, tally.timings = earlier.get(attempt.branch), 1, {}
        if child and child.status is RunStatus.COMPLETED:
            tally.timings = {attempt.branch: timing_of(child.created_at, child.finished_at or txn.now)}
            tally.succeed(attempt, _success_of(attempt.branch, child))  # by a retry of its own
            continue
        if child and can_resume(txn, child):
            # One that is on its way out only finishes that. The branch's attempt will be the child after it.
            attempts = int(_may_succeed(child))
            txn.tell(child.id, RunEventKind.RETRY)
        else:
            state = step.state
            if step.items is not None:
                item, pages = _ITEM_PACKER.value(codec.decode_to_store(item_text(attempt.branch)), "item")
                db.add_pages(run.family, pages)
                state = state | {"item": item, "index": str(attempt.branch)}
            child = _start_child(txn, attempt.branch, state, _key_for(txn, attempt.branch, child))
        tally.hand_off(Attempt(attempt.branch, attempts), child.id)
    tally.save()


def _success_of(index: int, child: Run) -> Succeeded:
    return Succeeded(index, writes_to_output({key: child.state[key] for key in child.flow.written}))


def can_resume(txn: RunTransaction, child: Run) -> bool:
    """If it cannot, a retry starts another child in its place."""
    is_called_off = child.status.finished and not (_may_succeed(child) or transitions.cleanup_failed(child))
    return child.parent_id == txn.run.id and not is_called_off


def _may_succeed(child: Run) -> bool:
    return child.status is RunStatus.COMPLETED or (
        transitions.may_go_on(child) and not transitions.cleanup_failed(child)
    )


def _was_undone(child: Run) -> bool:
    return child.flow.undone or child.flow.undone_below


def _key_for(txn: RunTransaction, index: int, earlier: Run | None) -> str:
    if earlier is None:
        return txn.step.branch_key(index)
    # With the old keys, a provider would take work that has been undone for work that is already done.
    return uuid4().hex if _was_undone(earlier) else earlier.key


def _start_child(txn: RunTransaction, index: int, state: Refs, key: str) -> Run:
    parent, work = txn.run, txn.spec.work(index)
    assert isinstance(work, Child)
    definition = txn.definition.children[work.number]
    child = Run(
        name=definition.name,
        key=key,
        definition=parent.definition,
        path=f"{parent.path}/{work.number}",
        state=state,
        context=parent.context,
        flow=FlowState(dry_run=parent.flow.dry_run),
        overrides=parent.overrides and merged(None, of_child(json.loads(parent.overrides), work.number)),
        trace=parent.trace,
        root_id=parent.family,
        parent_id=parent.id,
        parent_step=txn.step.number,
        parent_index=index,
    )
    begin(txn.on_new_run(child, definition))
    return child


def count_children(txn: RunTransaction, children: Sequence[Run]) -> None:
    if any(map(_was_undone, children)):
        txn.update_flow(undone_below=True)
    for number in {child.parent_step for child in children if child.parent_step}:
        step = txn.step_numbered(number)
        own = [child for child in children if child.parent_step == number]
        rows = txn.db.branches_at(step, [child.parent_index or 0 for child in own])
        awaited = {row.child_id: row for row in rows if row.status is BranchStatus.RUNNING}
        tally = Tally(txn, step)
        for child in own:
            if row := awaited.get(child.id):
                unfinished = step.unfinished
                if txn.spec_of(step).sends_tasks:  # the task that started it is sent again, and passes its outcome on
                    tally.queue(tally.take_back(row, child.finished_at).deferred())
                    is_left_out = step.status is StepStatus.SUCCEEDED
                else:
                    _count_child(tally, row, child)
                    is_left_out = step.unfinished == unfinished
                can_undo = child.status is RunStatus.COMPLETED and child.flow.undo
                if is_left_out and (can_undo or transitions.may_go_on(child)):
                    txn.tell(child.id, RunEventKind.CANCEL)
        tally.save()


def _count_child(tally: Tally, row: BranchRow, child: Run) -> None:
    attempt = tally.take_back(row, child.finished_at)
    if child.status is RunStatus.COMPLETED:
        tally.succeed(attempt, _success_of(attempt.branch, child))
    elif not row.attempts and not transitions.cleanup_failed(child):
        tally.hand_back(attempt)
    elif child.status is RunStatus.FAILED:
        tally.fail(attempt, Failure("WorkflowFailed", f"Run {child.id} failed. {child.error}"))
    else:
        tally.fail(attempt, Failure("WorkflowCancelled", f"Run {child.id} was cancelled."))
