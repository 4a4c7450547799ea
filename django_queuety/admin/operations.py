"""What an operator can do to a run: when it applies, what it will do, and doing it."""

from typing import NamedTuple

from queuety_celery import api
from queuety_celery.caller_engine import caller_engine
from queuety_celery.definition.steps import Reduce, Wait
from queuety_celery.engine.flow import transitions
from queuety_celery.engine.steering import control
from queuety_celery.engine.transaction import RunTransaction
from queuety_celery.records.runs import RunStatus, StepRun, Track
from queuety_celery.status.actions import Action
from queuety_celery.status.wording import counted

from .subject import Subject


class Operation(NamedTuple):
    done: str
    permission: str
    outcome: tuple[RunStatus, ...] = ()  # the statuses of a run to which it has already been done


OPERATIONS = {
    Action.RETRY: Operation("retried", "retry"),
    Action.RESUME: Operation("resumed", "pause", (RunStatus.RUNNING, RunStatus.WAITING)),
    Action.PAUSE: Operation("paused", "pause", (RunStatus.PAUSED,)),
    Action.CANCEL: Operation("cancelled", "cancel", (RunStatus.CANCELLED,)),
}
_CALLS = {Action.RESUME: api.resume_workflow, Action.PAUSE: api.pause_workflow, Action.CANCEL: api.cancel_workflow}


def refusal(action: Action, status: str) -> str:
    *others, last = action.statuses
    wanted = f"{', '.join(others)} or {last}" if others else last
    return f"{status}, and only a {wanted} run can be {OPERATIONS[action].done}"


def perform(action: Action, run_id: int, seen_at: float) -> bool:
    """`seen_at` is when the operator last saw the run."""

    def retry_if_unchanged(txn: RunTransaction) -> bool:
        """Under the run's lock, so that two requests cannot both find the failure that they saw."""
        if is_unchanged := txn.run.status is RunStatus.FAILED and (txn.run.finished_at or 0) <= seen_at:
            control.retry_for_caller(txn)
        return is_unchanged

    return caller_engine().steer(run_id, retry_if_unchanged) if action is Action.RETRY else _CALLS[action](run_id)


def forecast(action: Action, subject: Subject, step_run: StepRun) -> str:
    """What it would do to a run to which it applies, at its current step run."""
    if action is Action.RESUME:
        return f"Carries on at {step_run.name}."
    if action is Action.PAUSE:
        return "Starts nothing more until you resume; running branches finish."
    if action is Action.CANCEL:
        return _cancel_forecast(subject)
    sentences = [_retried_work(subject, step_run)]
    if subject.definition.deadline_seconds is not None and not transitions.cleanup_failed(subject.run):
        sentences.append("The deadline starts afresh.")
    if subject.run.parent_id:
        sentences.append("This retries only the child: retry its parent to carry the whole run on.")
    return " ".join(sentences)


def _retried_work(subject: Subject, step_run: StepRun) -> str:
    spec = subject.spec(step_run)
    if transitions.cleanup_failed(subject.run):
        what = "its children's failed compensations and hooks" if step_run.track is Track.MAIN else step_run.name
        return f"Re-runs {what}, then the rest of the cleanup."
    if not step_run.opened:
        return f"Tries again to start {step_run.name}, with the same state."
    if isinstance(spec.work(0), Wait):
        return f"Waits again at {step_run.name}."
    if isinstance(spec, Reduce):
        return f"Re-runs only the reducer of {step_run.name}; keeps the branches' results."
    if not spec.fans_out:
        return f"Re-runs {step_run.name}; keeps what earlier steps did."
    recovered = subject.retries.recovered[step_run.id]
    counts = {"failed": step_run.failed - recovered, "unfinished": step_run.unfinished}
    kinds = {kind: count for kind, count in counts.items() if count}
    which = " and ".join(f"{count:,} {kind}" for kind, count in kinds.items()) or "no"
    branches = "branch" if sum(kinds.values()) == 1 else "branches"
    kept = f"keeps {counted(step_run.succeeded + recovered, 'result')}"
    if not step_run.keeps_results:
        kept = f"does not repeat the {step_run.succeeded:,} that succeeded"
    if step_run.skipped and not step_run.source:
        kept += f"; leaves out the {step_run.skipped:,} skipped"
    if step_run.source and step_run.has_more_pages:
        reruns = f"re-runs {which} {branches}; " if kinds else ""
        return f"Goes on reading the source at page {step_run.source.pages + 1:,}; {reruns}{kept}."
    return f"Re-runs {which} {branches}; {kept}."


def _cancel_forecast(subject: Subject) -> str:
    definition = subject.definition
    follows = {
        "cancels its children": definition.children,
        "runs its compensations": definition.compensates,
        "calls its on_cancel hooks": definition.on_cancel,
    }
    effects = ["Ends the run for good", *(effect for effect, applies in follows.items() if applies)]
    return f"{'; '.join(effects)}."
