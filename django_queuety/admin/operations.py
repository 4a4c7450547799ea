"""What an operator can do to a run: when it applies, what it will do, and doing it."""

from collections.abc import Callable
from dataclasses import dataclass

from queuety_celery import api
from queuety_celery.definition.steps import Reduce, Wait
from queuety_celery.engine import transitions
from queuety_celery.engine.control import retry_obstacle
from queuety_celery.records import RunStatus, StepRun, Track

from ..templatetags.queuety_admin import counted
from .subject import Subject


@dataclass(frozen=True, kw_only=True)
class Operation:
    name: str
    done: str
    permission: str
    statuses: tuple[RunStatus, ...]
    perform: Callable[[int], bool]
    # What it would do to a run with one of `statuses`, at its current step run; None if it does not apply after all.
    forecast: Callable[[Subject, StepRun], str | None]
    irreversible: bool = False

    def refusal(self, status: str) -> str:
        if status in self.statuses:
            return "already stopped, or being stopped"
        *others, last = self.statuses
        wanted = f"{', '.join(others)} or {last}" if others else last
        return f"{status}, and only a {wanted} run can be {self.done}"


def _retry(run_id: int) -> bool:
    api.retry_workflow(run_id)
    return True


def _retry_forecast(subject: Subject, step_run: StepRun) -> str | None:
    if retry_obstacle(subject.run, step_run):
        return None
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
    kinds = {kind: count for kind, count in (("failed", step_run.failed), ("unfinished", step_run.unfinished)) if count}
    which = " and ".join(f"{count:,} {kind}" for kind, count in kinds.items()) or "no"
    branches = "branch" if step_run.failed + step_run.unfinished == 1 else "branches"
    kept = f"keeps {counted(step_run.succeeded, 'result')}"
    if not step_run.keeps_results:
        kept = f"does not repeat the {step_run.succeeded:,} that succeeded"
    if step_run.source and step_run.has_more_pages:
        reruns = f"re-runs {which} {branches}; " if kinds else ""
        return f"Goes on reading the source at page {step_run.source.pages + 1:,}; {reruns}{kept}."
    return f"Re-runs {which} {branches}; {kept}."


def _cancel_forecast(subject: Subject, step_run: StepRun) -> str | None:
    if not transitions.may_go_on(subject.run):
        return None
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
            statuses=(RunStatus.FAILED,),
            perform=_retry,
            forecast=_retry_forecast,
        ),
        Operation(
            name="resume",
            done="resumed",
            permission="pause",
            statuses=(RunStatus.PAUSED,),
            perform=api.resume_workflow,
            forecast=lambda subject, step_run: f"Carries on at {step_run.name}.",
        ),
        Operation(
            name="pause",
            done="paused",
            permission="pause",
            statuses=(RunStatus.RUNNING, RunStatus.WAITING),
            perform=api.pause_workflow,
            forecast=lambda subject, step_run: "Starts nothing more until you resume; running branches finish.",
        ),
        Operation(
            name="cancel",
            done="cancelled",
            permission="cancel",
            statuses=(RunStatus.RUNNING, RunStatus.WAITING, RunStatus.PAUSED, RunStatus.FAILED),
            perform=api.cancel_workflow,
            forecast=_cancel_forecast,
            irreversible=True,
        ),
    )
}
