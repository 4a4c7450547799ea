"""What a run's page shows, besides its timeline."""

from datetime import UTC, datetime
from typing import Any

from django.apps import apps
from django.contrib.admin import AdminSite
from django.db import router
from django.http import HttpRequest
from django.template.defaultfilters import filesizeformat
from django.urls import reverse

from queuety_celery.engine.steering.branches import can_look_again
from queuety_celery.records import refs
from queuety_celery.records.branches import BranchStatus
from queuety_celery.records.runs import Run, RunStatus, StepRun, StepStatus
from queuety_celery.records.values import Aggregate, Ref
from queuety_celery.status.actions import Action
from queuety_celery.status.lookup import moment
from queuety_celery.status.runs import status_snapshot
from queuety_celery.status.wording import counted

from ..masking import masked_tags
from .branches import branch_page
from .operations import OPERATIONS, forecast
from .starting import can_be_started_for_real
from .subject import Subject
from .timeline import STEPS_SHOWN, Timeline

_TRIAL_OUTPUTS = 10
_KEYS_SHOWN = 100


class StateEntry:
    """One key of the state, as the page shows it."""

    def __init__(self, subject: Subject, key: str, ref: Ref) -> None:
        self.key, self.handle = key if key.isprintable() and key else repr(key), key_handle(key)
        self.preview = subject.previews.value(ref, subject.keys.of_state(key))
        self.results_of = (ref.run_id, ref.number) if isinstance(ref, Aggregate) else None
        sizes = [] if (length := refs.list_length(ref)) is None else [counted(length, "item")]
        sizes += [] if isinstance(ref, str | Aggregate) else [filesizeformat(ref.size)]
        self.size = "" if self.preview.secret else ", ".join(sizes)


def key_handle(key: str) -> str:
    """Stands for a state key in a URL, which not every text can."""
    return refs.digest(key)


def refresh_ms(run: Run, step_run: StepRun) -> int:
    """A page that is at rest still looks, in case a colleague retries or deletes the run."""
    is_moving = step_run.status is StepStatus.OPEN or step_run.in_flight
    return 1500 if is_moving or (step_run.number == run.step_number and not run.status.finished) else 4000


def run_page(run_id: int, permissions: set[str], until: int | None) -> dict[str, Any]:
    status, run, step_run, _, attention = status_snapshot(run_id)
    subject = Subject(run, step_run, attention=attention)  # so that the whole page shows one moment
    permitted = [action for action, operation in OPERATIONS.items() if operation.permission in permissions]
    trial = branch_page(subject, step_run, BranchStatus.SUCCEEDED, 0).branches if run.flow.has_ended_trial else []
    keys = list(run.state)
    return {
        "subject": subject,
        "run": run,
        "status": status,
        "tags": masked_tags(status.tags),
        "took": (status.finished_at or datetime.now(UTC)) - status.created_at,
        "deadline": None if run.status.finished else moment(run.deadline),
        "live": not run.status.finished or step_run.in_flight > 0,
        "refresh_ms": refresh_ms(run, step_run),
        "may_change_limits": "update" in permissions and run.status not in (RunStatus.COMPLETED, RunStatus.CANCELLED),
        "may_look_again": "retry" in permissions and status.blocked and can_look_again(status.blocked.reason),
        "permissions": permissions,
        "offers": [(action, forecast(action, subject, step_run)) for action in status.actions if action in permitted],
        "may_start_for_real": "start" in permissions and can_be_started_for_real(run),
        "trial_outputs": trial[:_TRIAL_OUTPUTS],
        "seen": repr(run.finished_at),
        "retry_obstacle": Action.RETRY.obstacle(run) if run.status is RunStatus.FAILED else None,
        "tolerated": [(*step, _later_steps(subject, step.step)) for step in attention.tolerated(run)[:STEPS_SHOWN]],
        "timeline": Timeline(subject, until, permissions),
        "state": [StateEntry(subject, key, run.state[key]) for key in keys[:_KEYS_SHOWN]],
        "unshown_keys": len(keys[_KEYS_SHOWN:]),
        "run_context": None if run.context == "{}" else subject.previews.value(run.context),
    }


def _later_steps(subject: Subject, name: str) -> list[str]:
    later = subject.definition.steps[subject.definition.positions[name] + 1 :]
    return [f"the reducer of {spec.name}" if spec.continues else spec.name for spec in later]


def task_result_url(site: AdminSite, request: HttpRequest, task_id: str) -> str | None:
    """The run's entry in django-celery-results' admin, if it has one that this user may see."""
    if not apps.is_installed("django_celery_results"):
        return None
    model = apps.get_model("django_celery_results", "TaskResult")
    if not (site.is_registered(model) and site.get_model_admin(model).has_view_permission(request)):
        return None
    results = model._default_manager.using(router.db_for_write(model)).filter(task_id=task_id)
    pk = results.values_list("pk", flat=True).first()
    view = "admin:django_celery_results_taskresult_change"
    return None if pk is None else reverse(view, args=[pk], current_app=site.name)
