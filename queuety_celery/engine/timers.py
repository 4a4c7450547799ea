"""When a run must next be looked at, if no slot does so sooner."""

from ..definition.completion import Verdict
from ..records import StepStatus
from .transaction import RunTransaction


def set_timer(txn: RunTransaction) -> None:
    run, step, now = txn.run, txn.step, txn.now
    timers = [txn.look_again_at]
    has_left_work = txn.reads_old_snapshot or txn.look_again_at == now or (run.has_shares and not txn.may_lock_keys)
    if has_left_work or run.problem:  # in the second case, sweepers look at nothing but its timer
        timers.append(now)
        txn.effects.recipients.append(run.id)
    if not run.status.finished:
        timers.append(None if run.flow.ending else run.deadline)
        if step.status is StepStatus.OPEN:
            timers += [step.wake_at, now if step.reviving else None]
    if txn.may_start_branches:
        times = (step.quiet_until, step.next_due, step.source.due_at if step.source else None)
        timers += [time for time in times if time is not None and time > now]
        if txn.spec.verdict(step) is not Verdict.UNDECIDED:  # by children that had already completed
            timers.append(now)
    run.due_at = min((timer for timer in timers if timer is not None), default=None)
    if run.due_at is not None:
        txn.effects.timers[run.id] = run.due_at - now
