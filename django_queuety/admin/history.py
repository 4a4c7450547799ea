"""A run's history: what was done to it in the admin, and how it was steered from code or the command line."""

from datetime import UTC, datetime
from typing import NamedTuple

from django.contrib.admin.models import LogEntry
from django.contrib.admin.options import get_content_type_for_model

from queuety_celery.backend import get_backend
from queuety_celery.records import Intervention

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
    for intervention in get_backend().shared_store.read(lambda reader: reader.interventions(run.pk)):
        if not intervention.by:  # else it is among the entries
            lines.append(
                Line(datetime.fromtimestamp(intervention.time, UTC), "code or a command", _sentence(intervention))
            )
    return [Line(run.created_at, "", "Started."), *sorted(lines)[-LINES_SHOWN:]]


def _sentence(intervention: Intervention) -> str:
    if intervention.action == "update":
        return f"Changed step {intervention.step}: {assignments(intervention.details)}."
    branches = f"{counted(intervention.details['count'], 'branch')} of step {intervention.step}"
    reason = f" Reason: {intervention.details['reason']}" if "reason" in intervention.details else ""
    return f"Skipped {branches}.{reason}" if intervention.action == "skip" else f"Made {branches} due now."
