"""Moving a run on as far as it can go without a handler."""

import logging

from ...definition.completion import Verdict
from ...definition.steps import StepSpec
from ...records.branches import BranchRow, BranchStatus
from ...records.runs import NotificationKind, RunStatus, StepRun, StepStatus, Track
from ..counting.handoffs import count_timeouts
from ..supply.replenish import supply
from ..transaction import RunTransaction
from . import reruns, stopping, transitions, trials, waits
from .steps import close_step, finish, open_step

_REVIVE_CHUNK = 5000


def begin(txn: RunTransaction) -> None:
    """Take a new run to its first piece of work."""
    start_clock(txn)
    enter_step(txn, 0)
    advance(txn)
    supply(txn)


def start_clock(txn: RunTransaction) -> None:
    if txn.definition.deadline_seconds is not None:
        txn.run.deadline = txn.now + txn.definition.deadline_seconds
    if txn.definition.warning_seconds is not None:
        txn.run.late_at, txn.run.is_late = txn.now + txn.definition.warning_seconds, False


def _mark_if_late(txn: RunTransaction) -> None:
    run = txn.run
    if run.late_at is not None and run.late_at <= txn.now and not (run.is_late or run.status.finished):
        run.is_late = True
        txn.log(logging.ERROR, f"It is late: it has not finished within {txn.definition.warning_seconds:g} s.")
        txn.notify(NotificationKind.LATE)


def enter_step(txn: RunTransaction, position: int | None) -> None:
    """Go to the main step at `position`, or with None to the end. A linked run may go elsewhere instead."""
    position, earlier_pass = reruns.redirect(txn, position)
    if position is None:
        finish(txn, RunStatus.COMPLETED)
    elif problem := open_step(txn, Track.MAIN, position, txn.run.state, earlier_pass):
        stopping.fail_step(txn, problem)


def advance(txn: RunTransaction) -> None:
    _mark_if_late(txn)
    count_timeouts(txn)
    while not txn.run.status.finished and _move(txn):
        pass
    if txn.run.status in (RunStatus.RUNNING, RunStatus.WAITING):
        txn.run.status = RunStatus.WAITING if waits.current_wait(txn) else RunStatus.RUNNING


def _move(txn: RunTransaction) -> bool:
    run, step = txn.run, txn.step
    if is_trial := trials.is_under_way(txn):
        trials.limit_items(txn)
    if run.deadline is not None and run.deadline <= txn.now and not run.flow.ending:
        limit = txn.definition.deadline_seconds
        stopping.stop(txn, RunStatus.FAILED, f"The run missed its deadline: it must complete within {limit:g} s.")
        return True
    if step.reviving and not txn.reads_old_snapshot:
        _revive_some(txn, step)
    waits.end_if_time_is_up(txn)
    if run.status is RunStatus.PAUSED:
        return False
    if step.status is not StepStatus.OPEN:
        return stopping.begin_cleanup(txn)
    if step.reviving:
        return False
    verdict = txn.spec.verdict(step)
    if is_trial and verdict is not Verdict.FAILED:
        trials.pause_if_over(txn, verdict)
        return False
    if verdict is Verdict.FAILED:
        _fail(txn, step)
    elif verdict is Verdict.SUCCEEDED:
        if txn.reads_old_snapshot and step.oldest_range < step.next_range:
            return False  # it cannot withdraw those ranges, and nothing would once the step had closed
        jump = close_step(txn)
        if step.track is Track.MAIN:
            enter_step(txn, transitions.next_position(txn.definition, step.position, jump))
        else:
            stopping.continue_cleanup(txn)
    return verdict is not Verdict.UNDECIDED


def _revive_some(txn: RunTransaction, step: StepRun) -> None:
    """Give fresh attempts to the next chunk of a retried step run's branches."""
    waiting = txn.db.revive(step, BranchStatus.PENDING, _REVIVE_CHUNK) if step.queued else 0
    failed = txn.db.revive(step, BranchStatus.FAILED, _REVIVE_CHUNK) if step.failed else 0
    step.failed -= failed
    step.queued += failed
    step.retrying -= waiting
    step.reviving = _REVIVE_CHUNK in (waiting, failed)
    if not step.reviving:
        txn.db.refresh_next_due(step)


def _fail(txn: RunTransaction, step: StepRun) -> None:
    if step.source and step.source.error:
        reason = f"page {step.source.pages + 1:,} of its source could not be read. {step.source.error}"
    else:
        first = next(iter(txn.db.branches(step, BranchStatus.FAILED, 0, 1)), None)
        reason, step.deciding_error = reason_quoting(first, step, txn.spec)
    stopping.fail_step(txn, reason)


def reason_quoting(failed: BranchRow | None, step: StepRun, spec: StepSpec) -> tuple[str, str | None]:
    """Why the step has failed, with the counts as they are now, and the branch's error that this quotes."""
    reason = spec.rule.explain_failure(step.total - step.skipped, step.failed)
    if failed is None:
        return reason, None
    error = f"{failed.error_type}: {failed.error_message}"
    return f"{reason}. Branch {failed.index}: {error}" if spec.fans_out else error, error
