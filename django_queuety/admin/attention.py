"""Which runs need a person, as conditions on the table of runs."""

from collections.abc import Collection
from functools import partial

from django.db.models import Q
from django.db.models.expressions import RawSQL
from django.http import HttpRequest

from queuety_celery.status.lookup import read
from queuety_celery.status.needs import Need, runs_with
from queuety_celery.store.session import numbers

LABELS = {Need.FAILED: "Failed", Need.TOLERATED: "Completed with failed items", Need.STUCK: "Stuck", Need.LATE: "Late"}
_REMEMBERED = "queuety_needs"


def needing_a_person(request: HttpRequest) -> dict[str, Q]:
    """By need, worked out once for each request. No run has two."""
    if _REMEMBERED not in vars(request):
        found = {need: read(partial(runs_with, need)) for need in Need}
        found[Need.LATE] = (found[Need.LATE] or set()) - (found[Need.STUCK] or set())
        vars(request)[_REMEMBERED] = {
            need: Q(status__in=need.statuses) & (Q() if run_ids is None else among(run_ids))
            for need, run_ids in found.items()
        }
    conditions: dict[str, Q] = vars(request)[_REMEMBERED]
    return conditions


def among(run_ids: Collection[int], column: str = "pk") -> Q:
    """As literals, since there may be more of them than a statement can have parameters."""
    return Q((f"{column}__in", RawSQL(numbers(run_ids), ()) if run_ids else ()))
