"""Delays and signals: branches that are parked until their time or their payload comes."""

from collections.abc import Sequence

from ..definition.steps import Wait, jump_to
from ..errors import UsageError, WaitOver
from ..records import Failure, Held, Page, Ref, Refs, StepStatus, Succeeded
from ..values.refs import writes_to_output
from . import transitions
from .count import Tally
from .turn import Turn


def current_wait(turn: Turn) -> Wait | None:
    work = turn.node.work(0)
    is_open = turn.visit.status is StepStatus.OPEN and turn.visit.unfinished > 0
    return work if is_open and isinstance(work, Wait) else None


def begin(turn: Turn, wait: Wait) -> None:
    if wait.seconds is not None:
        turn.visit.wake_at = turn.now + wait.seconds
    if wait.signal is not None:
        signals = turn.run.journey.signals
        turn.remember(signals={**signals, wait.signal: None})
        if (early := signals.get(wait.signal)) is not None:
            _end(turn, {wait.result_key: early})


def end_if_time_is_up(turn: Turn) -> None:
    wake_at = turn.visit.wake_at
    if wake_at is None or wake_at > turn.now or not (wait := current_wait(turn)):
        return
    if wait.signal is None:
        _end(turn, {})
    elif wait.on_timeout:
        _end(turn, jump_to(wait.on_timeout))
    else:
        _end(turn, Failure("SignalTimeout", f"timed out: no {wait.signal!r} signal came within {wait.seconds:g} s"))


def _end(turn: Turn, result: Refs | Failure) -> None:
    turn.visit.cursor, turn.visit.wake_at = 1, None
    tally = Tally(turn, turn.visit)
    if isinstance(result, Failure):
        tally.fail(Held(0), result)
    else:
        tally.succeed(Held(0), Succeeded(0, writes_to_output(result)))
    tally.save()


def deliver_signal(turn: Turn, signal: str, payload: Ref, pages: Sequence[Page], token: str | None) -> bool:
    """End the wait for `signal`, or keep the signal for a first wait that is still to come."""
    run = turn.run
    known = sorted({wait.signal for wait in turn.definition.waits if wait.signal})
    if signal not in known:
        advice = f"It waits for: {', '.join(known)}." if known else "It has no wait_for_signal step."
        if turn.definition.children:
            advice += " A child's signal goes to the child: workflow_branches() gives its child_id."
        raise UsageError(f"Run {run.id} ({run.name}) never waits for the signal {signal!r}. {advice}")
    wait = current_wait(turn)
    if wait and wait.signal == signal and token in (None, turn.visit.key):
        _end(turn, {wait.result_key: payload})
    elif token is not None:
        raise WaitOver(f"The wait of run {run.id} that this token belongs to is over.")
    elif signal in run.journey.signals or not transitions.may_go_on(run):
        # Keeping it could let an answer to one round decide the next.
        return False
    else:
        turn.remember(signals={**run.journey.signals, signal: payload})
    turn.tx.add_pages(run.family, pages)
    return True
