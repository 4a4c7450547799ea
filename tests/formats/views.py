"""What the public API says of a run, as JSON: recorded from the release, and asked again after the upgrade."""

from django_queuety.models import StepRun
from queuety_celery import workflow_branches, workflow_status

_RUN = (
    "name",
    "status",
    "current_step",
    "error",
    "ending",
    "waiting_for",
    "wait_token",
    "task_id",
    "parent_id",
    "source_id",
)
_BRANCH = ("index", "status", "attempts", "error_type", "error_message", "child_id", "branch_id")


def view_of(run_id):
    run = workflow_status(run_id)
    progress = run.progress
    branches = workflow_branches(run_id) if progress else []
    steps = StepRun.objects.filter(run=run_id).order_by("number")
    return {
        "id": run_id,
        **{name: getattr(run, name) for name in _RUN},
        "state_keys": sorted(run.state),
        "progress": progress and [progress.step, progress.total, progress.succeeded, progress.failed],
        "steps": [[step.number, step.name, step.status] for step in steps],
        "ended_branches": [
            {name: getattr(branch, name) for name in _BRANCH}
            for branch in branches
            if branch.status in ("succeeded", "failed")
        ],
    }
