"""Pauses, resumes, cancels and retries a run, for a caller or for its parent. One that is unreadable is abandoned."""

from ...definition.steps import Wait
from ...errors import InvalidTransition, UnreadableRun
from ...records.actors import Via, acting, history_line
from ...records.runs import FlowState, Run, RunEvent, RunEventKind, RunStatus, StepRun, StepStatus, Track
from ...store import Reader, Transaction
from ..counting import outages, pace, sources
from ..flow import stopping, transitions
from ..flow.advance import start_clock
from ..flow.steps import open_step
from ..transaction import MAX_RECIPIENTS, Effects, RunTransaction


def retry_obstacle(run: Run) -> str | None:
    """Why this run cannot be retried, if it cannot."""
    if run.flow.ending is RunStatus.FAILED and not run.status.finished:
        return f"Run {run.id} is still running its compensations and hooks. Retry it when it has failed."
    if run.status is not RunStatus.FAILED:
        return f"Run {run.id} is {run.status}; only a failed run can be retried."
    if run.flow.undone and run.step_number == run.flow.stopped_at:
        return f"Run {run.id} was compensated, so there is nothing to resume. Dispatch a new run."
    return None


def replacement_obstacle(run: Run, reader: Reader) -> str | None:
    """A linked run starts new children for the items that it retries, so the old ones would do that work again."""
    child = run if run.status is RunStatus.FAILED and not transitions.cleanup_failed(run) else None
    while child and child.parent_id:
        if linked_id := reader.run_in_place_of(child):
            return f"Run {linked_id} has taken over the work of run {run.id}, which a retry would do a second time."
        child = reader.run(child.parent_id)
    return None


def retry_for_caller(txn: RunTransaction) -> None:
    if obstacle := replacement_obstacle(txn.run, txn.db):
        raise InvalidTransition(obstacle)
    retry(txn)


def retry(txn: RunTransaction) -> None:
    run = txn.run
    if obstacle := retry_obstacle(run):
        raise InvalidTransition(obstacle)
    txn.record("retry")
    resume_failed = _retry_cleanup if transitions.cleanup_failed(run) else _retry_step
    run.status, run.finished_at, run.retried_at = RunStatus.RUNNING, None, txn.now
    txn.ask_for_result_sync()
    resume_failed(txn)


def _retry_step(txn: RunTransaction) -> None:
    run, step = txn.run, txn.step
    run.error, run.state = None, step.state
    txn.update_flow(ending=None, cause=None, stopped_at=None, cleanup=None)
    start_clock(txn)
    if not step.opened or (step.failed and isinstance(txn.spec.work(0), Wait)):
        if problem := open_step(txn, Track.MAIN, step.position, run.state):
            stopping.fail_step(txn, problem)
    else:
        _reopen(step, txn.now)


def _retry_cleanup(txn: RunTransaction) -> None:
    run = txn.run
    run.error = run.flow.cause if run.flow.ending is RunStatus.FAILED else None
    if txn.step.track is Track.MAIN:
        for child in stopping.children_whose_cleanup_failed(txn):
            txn.tell(child.id, RunEventKind.RETRY)
    else:
        _reopen(txn.step, txn.now)


def _reopen(step: StepRun, now: float) -> None:
    step.seconds_failed += now - (step.finished_at or now)
    step.status, step.finished_at, step.reviving = StepStatus.OPEN, None, True
    step.missing_since = step.hold = step.deciding_error = None
    step.checked_at = step.hold_message = None
    outages.watch_afresh(step)
    sources.revive(step)
    pace.restart(step)


def cancel(txn: RunTransaction) -> bool:
    if transitions.may_go_on(txn.run):
        txn.record("cancel")
    return call_off(txn)


def call_off(txn: RunTransaction) -> bool:
    """`cancel`, for a request that is already in the history."""
    if not transitions.may_go_on(txn.run):
        return False
    if txn.step.track is Track.MAIN:
        stopping.stop(txn, RunStatus.CANCELLED, stopping.CANCELLED_CAUSE)
    else:
        # Its on_failure hooks have begun, and are left to finish first.
        txn.run.status = RunStatus.RUNNING
        txn.update_flow(cancel_next=True)
    return True


def pause(txn: RunTransaction) -> bool:
    if txn.run.status not in (RunStatus.RUNNING, RunStatus.WAITING):
        return False
    txn.record("pause")
    txn.run.status = RunStatus.PAUSED
    stopping.tell_all_children(txn, RunEventKind.PAUSE)
    return True


def resume(txn: RunTransaction) -> bool:
    if txn.run.status is not RunStatus.PAUSED:
        return False
    txn.record("resume")
    txn.run.status, txn.step.missing_since = RunStatus.RUNNING, None
    txn.update_flow(has_ended_trial=False)
    pace.restart(txn.step)
    stopping.tell_all_children(txn, RunEventKind.RESUME)
    return True


def cancel_unreadable(db: Transaction, effects: Effects, run_id: int, problem: UnreadableRun) -> bool:
    """End it at once. If a newer worker could undo its work, that gets its chance until the second request."""
    if not db.lock_unread(run_id, wait=True):
        return False
    db.put_intervention(run_id, history_line(db.now(), "cancel", db.place_of_unread(run_id)[0], {}))
    if problem.needs_newer_code and not db.has_event(run_id, RunEventKind.CANCEL):
        db.send(run_id, RunEvent(RunEventKind.CANCEL, run_id))
    else:
        _abandon(db, effects, run_id, problem)
    return True


def follow_abandoned_parent(db: Transaction, effects: Effects, run_id: int, problem: UnreadableRun) -> bool:
    """A child shares its parent's definition, so it cannot read the news in the usual way either."""
    if is_told := db.has_event(run_id, RunEventKind.ABANDON) and db.lock_unread(run_id, wait=False):
        step, parent_id = db.place_of_unread(run_id)
        with acting(Via.PARENT):
            db.put_intervention(run_id, history_line(db.now(), "cancel", step, {"parent_id": parent_id}))
        _abandon(db, effects, run_id, problem)
    return is_told


def _abandon(db: Transaction, effects: Effects, run_id: int, problem: UnreadableRun) -> None:
    error = f"It was cancelled with no compensations or hooks. {problem}"
    shares = db.shares_of(run_id)
    db.finish_unread(run_id, RunStatus.CANCELLED, FlowState(ending=RunStatus.CANCELLED), error)
    for share in shares:
        for waiting in db.shares_in_line(share.key, share.cap)[0]:
            db.send(waiting.run_id, RunEvent(RunEventKind.EARLIER_TURN, run_id))
    db.send_to_unfinished_parent(RunEvent(RunEventKind.FINISHED, run_id))
    db.send_to_cancellable_children(RunEvent(RunEventKind.ABANDON, run_id))
    effects.recipients += db.recipients(run_id, MAX_RECIPIENTS)
