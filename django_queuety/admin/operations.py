"""What an operator can do to a run: when it applies, what it will do, and doing it."""

from collections.abc import Callable
from dataclasses import dataclass

from queuety_celery import api
from queuety_celery.caller_engine import caller_engine
from queuety_celery.definition.steps import Reduce, Wait
from queuety_celery.engine.flow import transitions
from queuety_celery.engine.steering import control
from queuety_celery.engine.transaction import RunTransaction
from queuety_celery.records.runs import Run, RunStatus, StepRun, Track
from queuety_celery.status.actions import Action

from ..templatetags.queuety_admin import counted
from .subject import Subject


@dataclass(frozen=True, kw_only=True)
class Operation:
    name: str
    done: str
    permission: str
    perform: Callable[[int, float], bool]  # it takes the run's id, and when the operator last saw it
    outcome: tuple[RunStatus, ...]  # the statuses of a run to which it has already been done
    # What it would do to a run with one of `statuses`, at its current step run.
    forecast: Callable[[Subject, StepRun], str]
    irreversible: bool = False

    @property
    def statuses(self) -> tuple[RunStatus, ...]:
        return Action(self.name).statuses

    def obstacle(self, run: Run) -> str | None:
        return Action(self.name).obstacle(run)

    def refusal(self, status: str) -> str:
        *others, last = self.statuses
        wanted = f"{', '.join(others)} or {last}" if others else last
        return f"{status}, and only a {wanted} run can be {self.done}"


def _retry(run_id: int, seen_at: float) -> bool:
    """Under the run's lock, so that two requests cannot both find the failure that they saw."""

    def retry_if_unchanged(txn: RunTransaction) -> bool:
        if is_unchanged := txn.run.status is RunStatus.FAILED and (txn.run.finished_at or 0) <= seen_at:
            control.retry_for_caller(txn)
        return is_unchanged

    return caller_engine().steer(run_id, retry_if_unchanged)


def _retry_forecast(subject: Subject, step_run: StepRun) -> str:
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
    recovered = 0
    if subject.definition.children:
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


def _cancel_forecast(subject: Subject, step_run: StepRun) -> str:
    definition = subject.definition
    follows = {
        "cancels its children": definition.children,
        "runs its compensations": definition.compensates,
        "calls its on_cancel hooks": definition.on_cancel,
    }
    effects = ["Ends the run for good", *(effect for effect, applies in follows.items() if applies)]
    return f"{'; '.join(effects)}."


OPERATIONS = {
    operation.name: operation
    for operation in (
        Operation(
            name="retry",
            done="retried",
            permission="retry",
            perform=_retry,
            outcome=(),
            forecast=_retry_forecast,
        ),
        Operation(
            name="resume",
            done="resumed",
            permission="pause",
            perform=lambda run_id, seen_at: api.resume_workflow(run_id),
            outcome=(RunStatus.RUNNING, RunStatus.WAITING),
            forecast=lambda subject, step_run: f"Carries on at {step_run.name}.",
        ),
        Operation(
            name="pause",
            done="paused",
            permission="pause",
            perform=lambda run_id, seen_at: api.pause_workflow(run_id),
            outcome=(RunStatus.PAUSED,),
            forecast=lambda subject, step_run: "Starts nothing more until you resume; running branches finish.",
        ),
        Operation(
            name="cancel",
            done="cancelled",
            permission="cancel",
            perform=lambda run_id, seen_at: api.cancel_workflow(run_id),
            outcome=(RunStatus.CANCELLED,),
            forecast=_cancel_forecast,
            irreversible=True,
        ),
    )
}
