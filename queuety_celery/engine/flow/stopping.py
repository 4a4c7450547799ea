"""How a run fails or is cancelled: stop the step, wait for what runs, undo, call the hooks, finish."""

from collections.abc import Iterator
from dataclasses import replace

from ...definition.completion import Verdict
from ...definition.overrides import definition_of
from ...definition.steps import Child, Then
from ...records.branches import BlockReason, BranchStatus, Hold
from ...records.runs import Run, RunEvent, RunEventKind, RunStatus, StepStatus, Track
from ..counting import handoffs
from ..supply import holds
from ..supply.ranges import stop_supply
from ..transaction import RunTransaction
from . import transitions
from .steps import finish, merge_writes, open_step

CANCELLED_CAUSE = "The run was cancelled."
_CHILDREN_PER_READ = 1000
_GIVEN_UP = (BranchStatus.FAILED, BranchStatus.SKIPPED)


def stop(txn: RunTransaction, ending: RunStatus, cause: str) -> None:
    """Start no more branches of the current main step. Running ones are still counted when they report."""
    run, step = txn.run, txn.step
    cancelling = ending is RunStatus.CANCELLED
    if step.status is not StepStatus.SUCCEEDED:  # as it is in a child that completed too late to count
        _halt_step(txn, StepStatus.CANCELLED if cancelling else StepStatus.FAILED)
        run.state = run.state | txn.spec.interim(step)
    if cancelling or transitions.undoes_work(txn.definition, ending):
        tell_all_children(txn, RunEventKind.CANCEL)
    elif run.status is RunStatus.PAUSED:
        # A failed run cannot be resumed, so its children would stay paused for ever.
        tell_all_children(txn, RunEventKind.RESUME)
    run.status, run.finished_at = RunStatus.RUNNING, None
    run.error = None if cancelling else cause
    if txn.definition.is_in_canvas and run.flow.ending is RunStatus.FAILED and run.flow.cleanup == ():
        txn.update_flow(has_told_canvas=True)
    txn.update_flow(
        ending=ending, cause=cause, stopped_at=step.number, cleanup=None, cancel_next=False, has_ended_trial=False
    )


def tell_all_children(txn: RunTransaction, kind: RunEventKind) -> None:
    """Failed and skipped ones too, also where an earlier step tolerated them.

    They may have done steps that they can undo, and their own children may still be running.
    """
    statuses = [BranchStatus.RUNNING]
    if txn.may_have_children and (kind is RunEventKind.CANCEL or txn.definition.depth != 1):
        statuses += [*_GIVEN_UP, BranchStatus.PENDING]
        for step in txn.db.steps(txn.run.id):
            has_given_up = step.number != txn.step.number and (step.failed or step.skipped)
            if has_given_up and isinstance(txn.spec_of(step).work(0), Child):
                txn.db.send_to_children(RunEvent(kind, txn.run.id), step, _GIVEN_UP)
    txn.tell_children(kind, statuses)


def _halt_step(txn: RunTransaction, status: StepStatus) -> None:
    txn.step.status, txn.step.finished_at = status, txn.now
    stop_supply(txn, revoke=True)


def fail_step(txn: RunTransaction, reason: str) -> None:
    run, step = txn.run, txn.step
    if step.track is Track.MAIN:
        stop(txn, RunStatus.FAILED, f"Step {step.name!r} failed: {reason}")
        return
    _halt_step(txn, StepStatus.FAILED)
    what = "Compensation" if step.track is Track.UNDO else f"The {step.track} hook"
    run.error = f"{run.flow.cause}\n{what} {step.name!r} failed: {reason}"
    if step.track is Track.ON_FAILURE:
        continue_cleanup(txn)
    else:
        # The rest of the cleanup waits for a retry, so that its order is kept.
        finish(txn, RunStatus.FAILED)


def handler_missing(txn: RunTransaction, number: int, problem: str, patience: float) -> None:
    """A worker could not import a handler. A deploy may be under way, so try again for `patience` seconds."""
    step = txn.step
    if step.number != number or step.status is not StepStatus.OPEN:
        return
    step.missing_since = step.missing_since or txn.now
    waited = txn.now - step.missing_since
    if waited >= patience:
        fail_step(txn, problem)
    else:
        holds.place(txn, Hold(BlockReason.MISSING_HANDLER, txn.now + min(max(waited / 4, 1), 10)))


def begin_cleanup(txn: RunTransaction) -> bool:
    """Plan the cleanup, unless it must first wait for branches that are still running."""
    run, step, spec = txn.run, txn.step, txn.spec
    if step.status is StepStatus.CANCELLED and step.hands_off and not _family_compensates(txn):
        handoffs.call_off(txn)
    if txn.reads_old_snapshot:
        if txn.definition.on_failure or _must_wait_for_work(txn):
            return False
    else:
        stop_supply(txn)  # in case the run was stopped in such a transaction
        if _must_wait_for_work(txn) and (step.in_flight or txn.db.has_work_under_way(run.id)):
            return False
    if transitions.undoes_work(txn.definition, run.flow.ending):
        if child := next(children_whose_cleanup_failed(txn), None):
            # As with a compensation of its own, the rest waits for a retry.
            run.error = f"{run.flow.cause}\nChild run {child.id} could not be undone. {child.error}"
            finish(txn, RunStatus.FAILED)
            return True
        if spec.undo and step.status is not StepStatus.SUCCEEDED and spec.left_a_mark(step):
            merge_writes(txn, settled=spec.verdict(step) is Verdict.SUCCEEDED)
    if spec.is_recorded and step.kind == Then.kind and step.done:  # a chord's body has ended, so Celery knows how
        txn.update_flow(has_told_canvas=True)
    run.flow = transitions.plan_cleanup(run.flow, txn.definition)
    continue_cleanup(txn)
    return True


def _family_compensates(txn: RunTransaction) -> bool:
    """If so, some run may be waiting to undo what pending branches are still doing."""
    return definition_of(replace(txn.run, path="", overrides=None), txn.db).compensates


def _must_wait_for_work(txn: RunTransaction) -> bool:
    """Whoever cancels a run, and any compensation, counts on nothing still running once it has ended."""
    ending = txn.run.flow.ending
    return ending is RunStatus.CANCELLED or transitions.undoes_work(txn.definition, ending)


def children_whose_cleanup_failed(txn: RunTransaction) -> Iterator[Run]:
    after = 0
    while txn.definition.children and (failed := txn.db.failed_children(txn.run.id, after, _CHILDREN_PER_READ)):
        yield from filter(transitions.cleanup_failed, failed)
        after = failed[-1].id


def continue_cleanup(txn: RunTransaction) -> None:
    run, flow = txn.run, txn.run.flow
    if flow.undone and flow.undo:
        done = txn.step_numbered(flow.undo)
        txn.update_flow(undo=done.undo_before)
        # A later step, pass or compensation may have overwritten the very keys that say what to undo.
        open_step(txn, Track.UNDO, done.position, run.state | done.state | (done.writes or {}))
        return
    if flow.cleanup:
        txn.update_flow(cleanup=flow.cleanup[1:])
        open_step(txn, *flow.cleanup[0], run.state)
        return
    assert flow.stopped_at is not None and flow.ending is not None
    txn.step = txn.step_numbered(flow.stopped_at)
    run.step_number, run.current_step = txn.step.number, txn.step.name
    if flow.cancel_next:
        stop(txn, RunStatus.CANCELLED, CANCELLED_CAUSE)
    else:
        finish(txn, flow.ending)
