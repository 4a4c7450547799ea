"""The branches that a Skip or Run now button stands for."""

from dataclasses import replace

from django.db.models import Max
from django.http import QueryDict

from queuety_celery.engine.steering.branches import Selection
from queuety_celery.errors import UsageError
from queuety_celery.records.branches import BranchStatus
from queuety_celery.records.runs import StepRun
from queuety_celery.status.lookup import read

from ..models import FailedAttempt
from ..typed import number_in
from .subject import Subject

_STATUSES = {"": None, "failed": BranchStatus.FAILED, "pending": BranchStatus.PENDING}


def newest_attempt() -> int:
    """A page posts this back, so that its buttons can leave alone whatever has failed since it was shown."""
    return FailedAttempt.objects.aggregate(newest=Max("pk"))["newest"] or 0


def count_in(given: QueryDict, name: str) -> int | None:
    number = number_in(given.get(name, ""))
    return number if type(number) is int and 0 <= number < 2**63 else None


def selection_in(given: QueryDict, number: int) -> Selection:
    indexes, error_type = list(map(number_in, given.getlist("index"))), given.get("error_type") or None
    if not (indexes or error_type):
        raise UsageError("Tick the branches first.")
    if (status := given.get("status", "")) not in _STATUSES:
        raise UsageError("Only failed and waiting branches can be chosen.")
    selection = Selection.checked(indexes or None, error_type, given.get("reason", "").replace("\0", ""))
    return replace(selection, status=_STATUSES[status], step_number=number)


def troubled(subject: Subject, step_run: StepRun, selection: Selection) -> list[int]:
    """Those of the selection that are failed or waiting now, in order."""
    found = set(read(lambda reader: reader.troubled_branches(step_run, selection.error_type, selection.status)))
    found -= subject.retries.resolved_among(step_run, found)
    return sorted(found if selection.indexes is None else found.intersection(selection.indexes))


def as_shown(subject: Subject, step_run: StepRun, selection: Selection, given: QueryDict) -> list[int]:
    """Without those that have failed since the page was shown, and no more than it counted."""
    indexes = troubled(subject, step_run, selection)
    if (newest := count_in(given, "newest")) is not None:
        since = set(FailedAttempt.objects.of_step(step_run).filter(pk__gt=newest).values_list("index", flat=True))
        indexes = [index for index in indexes if index not in since]
    return indexes[: count_in(given, "shown")]
