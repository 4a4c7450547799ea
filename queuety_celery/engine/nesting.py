"""Runs that a task in a branch starts: a chord, a group or a workflow inside a chord's member or body.

Such a run is the branch's child. When it has ended, the branch sends that task again, which passes the outcome on.
"""

from collections.abc import Callable
from dataclasses import replace

from ..records.ranges import Range, RangeState
from ..records.refs import digest
from ..records.runs import Run, RunEventKind
from ..store import Reader
from .counting.tally import Tally
from .dispatch import NewRun
from .flow.advance import begin
from .flow.children import can_resume
from .transaction import RunTransaction


def earlier_child(reader: Reader, run: Run, leased: Range, call_id: str) -> Run | None:
    """The child that an earlier delivery of this call has started. The branch may have had others before it."""
    step = reader.step(*leased.step_id)
    rows = reader.branches_at(step, [leased.first]) if step and leased.listed else []
    child = next((reader.run(row.child_id) for row in rows if row.child_id), None)
    return child if child and (child.parent_id, child.fingerprint) == (run.id, digest(call_id)) else None


def start_child(txn: RunTransaction, leased: Range, call_id: str, new: NewRun) -> bool:
    def start() -> int:
        parent, (run_id, step_number) = txn.run, leased.step_id
        child = replace(new.run, fingerprint=digest(call_id), root_id=parent.family, trace=parent.trace)
        child.parent_id, child.parent_step, child.parent_index = run_id, step_number, leased.first
        txn.db.add_pages(parent.family, new.pages)
        begin(txn.on_new_run(child, new.definition))
        return child.id

    return _hand_off(txn, leased, start)


def resume_child(txn: RunTransaction, leased: Range, child: Run) -> bool:
    """False too if another child must take its place."""

    def resume() -> int:
        txn.tell(child.id, RunEventKind.RETRY)
        return child.id

    return can_resume(txn, child) and _hand_off(txn, leased, resume)


def _hand_off(txn: RunTransaction, leased: Range, start: Callable[[], int]) -> bool:
    """End the lease, and let the branch wait for the child. False if the step no longer wants it, or has it already."""
    known = txn.ranges(txn.step) if txn.may_start_branches and txn.step.id == leased.step_id else []
    own = [range_ for range_ in known if (range_.state, range_.token) == (RangeState.LEASED, leased.token)]
    if own:
        tally = Tally(txn, txn.step)
        tally.task_id = leased.task_id
        tally.hand_off(leased.attempts[0], start())
        tally.save()
        txn.drop_ranges(txn.step, own)
    return bool(own)
