"""Delays and signals: branches that are parked until their time or their payload comes."""

from collections.abc import Sequence

from ...definition.steps import Wait, jump_to
from ...errors import UsageError, WaitOver
from ...records.branches import Attempt, Failure, Succeeded
from ...records.refs import writes_to_output
from ...records.runs import StepStatus
from ...records.values import Page, Ref, Refs
from ..counting.tally import Tally
from ..transaction import RunTransaction
from . import transitions


def current_wait(txn: RunTransaction) -> Wait | None:
    work = txn.spec.work(0)
    is_open = txn.step.status is StepStatus.OPEN and txn.step.unfinished > 0
    return work if is_open and isinstance(work, Wait) else None


def begin(txn: RunTransaction, wait: Wait) -> None:
    if wait.seconds is not None:
        txn.step.wake_at = txn.now + wait.seconds
    if wait.signal is not None:
        signals = txn.run.flow.signals
        txn.update_flow(signals={**signals, wait.signal: None})
        if (early := signals.get(wait.signal)) is not None:
            _end(txn, {wait.result_key: early})


def end_if_time_is_up(txn: RunTransaction) -> None:
    wake_at = txn.step.wake_at
    if wake_at is None or wake_at > txn.now or not (wait := current_wait(txn)):
        return
    if wait.signal is None:
        _end(txn, {})
    elif wait.on_timeout:
        _end(txn, jump_to(wait.on_timeout))
    else:
        _end(txn, Failure("SignalTimeout", f"timed out: no {wait.signal!r} signal came within {wait.seconds:g} s"))


def _end(txn: RunTransaction, result: Refs | Failure) -> None:
    txn.step.cursor, txn.step.wake_at = 1, None
    tally = Tally(txn, txn.step)
    if isinstance(result, Failure):
        tally.fail(Attempt(0), result)
    else:
        tally.succeed(Attempt(0), Succeeded(0, writes_to_output(result)))
    tally.save()


def deliver_signal(txn: RunTransaction, signal: str, payload: Ref, pages: Sequence[Page], token: str | None) -> bool:
    """End the wait for `signal`, or keep the signal for a first wait that is still to come."""
    run = txn.run
    known = sorted({wait.signal for wait in txn.definition.waits if wait.signal})
    if signal not in known:
        advice = f"It waits for: {', '.join(known)}." if known else "It has no wait_for_signal step."
        if txn.definition.children:
            advice += " A child's signal goes to the child: workflow_branches() gives its child_id."
        raise UsageError(f"Run {run.id} ({run.name}) never waits for the signal {signal!r}. {advice}")
    wait = current_wait(txn)
    if wait and wait.signal == signal and token in (None, txn.step.key):
        _end(txn, {wait.result_key: payload})
    elif token is not None:
        raise WaitOver(f"The wait of run {run.id} that this token belongs to is over.")
    elif signal in run.flow.signals or not transitions.may_go_on(run):
        # Keeping it could let an answer to one round decide the next.
        return False
    else:
        txn.update_flow(signals={**run.flow.signals, signal: payload})
    txn.db.add_pages(run.family, pages)
    txn.record("signal", signal=signal)
    return True
