"""A run's history: what was done to it in the admin, and how it was steered from code or the command line."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from django.contrib.admin.models import LogEntry
from django.contrib.admin.options import get_content_type_for_model

from queuety_celery import workflow_history

from ..models import WorkflowRun
from ..templatetags.queuety_admin import counted
from ..typed import assignments

LINES_SHOWN = 200


class Line(NamedTuple):
    time: datetime
    who: str
    what: str


def history(run: WorkflowRun) -> list[Line]:
    """The latest lines, oldest first."""
    entries = LogEntry.objects.filter(content_type=get_content_type_for_model(run), object_id=str(run.pk))
    lines = [
        Line(entry.action_time.astimezone(UTC), entry.user.get_username(), entry.get_change_message())
        for entry in entries.select_related("user").order_by("-pk")[:LINES_SHOWN]
    ]
    others = (act for act in workflow_history(run.pk) if not act.by)  # those with a user are among the entries
    lines += [Line(act.time, "code or a command", sentence(act.action, act.step, act.details)) for act in others]
    return [Line(run.created_at, "", "Started."), *sorted(lines)[-LINES_SHOWN:]]


def sentence(action: str, step: str, details: Mapping[str, Any]) -> str:
    """For the fields of an `Intervention`."""
    if action == "update":
        return f"Changed step {step}: {assignments(details)}."
    branches = f"{counted(details['count'], 'branch')} of step {step}"
    reason = f" Reason: {details['reason']}" if details.get("reason") else ""
    return f"Skipped {branches}.{reason}" if action == "skip" else f"Made {branches} due now."
