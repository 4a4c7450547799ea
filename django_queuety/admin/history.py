"""A run's history, in sentences."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from django.contrib.admin.models import LogEntry
from django.contrib.admin.options import get_content_type_for_model

from queuety_celery.records.actors import Via
from queuety_celery.records.runs import StepRun
from queuety_celery.status.history import HistoryEntry, history_of, skip_of
from queuety_celery.status.wording import counted

from ..models import WorkflowRun
from ..typed import assignments

LINES_SHOWN = 200
_WHO: dict[str | None, str] = {Via.COMMAND: "the command", Via.PYTHON: "Python", Via.PARENT: "its parent"}
_DONE = {"pause": "Paused", "resume": "Resumed", "cancel": "Cancelled", "retry": "Retried"}


class Line(NamedTuple):
    time: datetime
    who: str
    what: str
    parent_id: int | None = None  # if it was done through the parent, whose own history says by whom
    reason: str = ""


def _line(entry: HistoryEntry) -> Line:
    details, who = dict(entry.details), entry.by or _WHO.get(entry.via, "code or a command")
    parent_id = details.pop("parent_id", None)
    return Line(entry.time, who, sentence(entry.action, entry.step, details), parent_id, details.get("reason", ""))


def history(run: WorkflowRun) -> list[Line]:
    """Its start and the latest lines, oldest first."""
    # 0.2.0 wrote what was done in the admin to Django's log, and some of that to the history too.
    logged = LogEntry.objects.filter(content_type=get_content_type_for_model(run), object_id=str(run.pk))
    lines = [
        Line(entry.action_time.astimezone(UTC), entry.user.get_username(), entry.get_change_message())
        for entry in logged.select_related("user").order_by("-pk")[:LINES_SHOWN]
    ]
    entries = [entry for entry in history_of(run.pk, LINES_SHOWN) if entry.via or not entry.by]
    start = next((_line(entry) for entry in entries if entry.action == "start"), Line(run.created_at, "", "Started."))
    lines += [_line(entry) for entry in entries if entry.action != "start"]
    return [start, *sorted(lines, key=lambda line: line.time)[-LINES_SHOWN:]]


def skipped_by(step_run: StepRun, index: int) -> Line | None:
    entry = skip_of(step_run.id, index)
    return _line(entry) if entry else None


def sentence(action: str, step: str, details: Mapping[str, Any]) -> str:
    """For the fields of a `HistoryEntry`."""
    match action:
        case "start":
            trial = f", with a trial of {counted(size, 'item')}" if (size := details.get("pause_after")) else ""
            return f"Started {'a dry run' if details.get('dry_run') else 'the run'}{trial}."
        case "update":
            return f"Changed step {step}: {assignments(details)}."
        case "signal":
            return f"Sent the signal {details['signal']}."
        case "retry_failed":
            return f"Had run #{details['run_id']} retry the failed items of step {step}."
        case "look_again":
            return f"Asked step {step} to look at once whether it can go on."
        case "skip":
            reason = f" Reason: {details['reason']}" if details.get("reason") else ""
            return f"Skipped {counted(details['count'], 'branch')} of step {step}{_which(details)}.{reason}"
        case "retry_branches":
            return f"Made {counted(details['count'], 'branch')} of step {step} due now{_which(details)}."
    return f"{_DONE.get(action, action)} at step {step}."  # a later version may know more actions


def _which(details: Mapping[str, Any]) -> str:
    indexes, count = details.get("indexes", ()), details["count"]
    if not 0 < len(indexes) <= count:  # 0.2.0 kept those that were asked for
        return ""
    rest = f" and {count - len(indexes):,} more" if count > len(indexes) else ""
    return f": {', '.join(map(str, indexes))}{rest}"
