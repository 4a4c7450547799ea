"""What the public API says of a run, as JSON: recorded from the release, and asked again after the upgrade."""

import queuety_celery as queuety
from django_queuety.models import StepRun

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
_COUNTS = ("skipped", "superseded", "retrying", "estimated_total", "more_to_read")


def view_of(run_id):
    run = queuety.workflow_status(run_id)
    progress = run.progress
    branches = queuety.workflow_branches(run_id) if progress else []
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


def view_since_0_2_0(run_id):
    """With what 0.1.0 could not say, and the branches that have not ended."""
    run = queuety.workflow_status(run_id)
    progress = run.progress
    branches = queuety.workflow_branches(run_id) if progress else []
    history = queuety.workflow_history(run_id)
    return {
        **view_of(run_id),
        "tags": dict(run.tags),
        "context": dict(run.context),
        "counts": progress and {name: getattr(progress, name) for name in _COUNTS},
        "branches": [[branch.index, branch.status, branch.item, branch.output] for branch in branches],
        "history": [[entry.action, entry.step, entry.by, entry.details] for entry in history],
    }
