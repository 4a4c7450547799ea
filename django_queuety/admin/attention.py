"""Which runs need a person, as conditions on the table of runs; and how many of a run's failures still stand."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from django.db.models import Count, Exists, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Coalesce
from django.db.models.lookups import IsNull
from django.http import HttpRequest

from queuety_celery.backend import get_backend
from queuety_celery.definition.completion import ForEachMode
from queuety_celery.engine.counting.outages import NEEDS_PERSON_SECONDS
from queuety_celery.records.branches import BranchStatus
from queuety_celery.records.ranges import RangeState
from queuety_celery.records.runs import FINISHED, RunStatus, StepStatus
from queuety_celery.store import Reader
from queuety_celery.transport.broker import celery_app
from queuety_celery.transport.routing import queue_name

from ..models import Branch, Range, StepRun, WorkflowRun

KINDS = {"failed": "Failed", "tolerated": "Completed with failed items", "stuck": "Stuck", "late": "Late"}
_MOST_LISTED = 5000
_REMEMBERED = "queuety_needs"
_TOLERATED = Q(mode=ForEachMode.ALL_SETTLED, status=StepStatus.SUCCEEDED)


def needing_a_person(request: HttpRequest) -> dict[str, Q]:
    """By kind, worked out once for each request. No run is of two."""
    if _REMEMBERED not in vars(request):
        vars(request)[_REMEMBERED] = {
            "failed": Q(status=RunStatus.FAILED),
            "tolerated": Q(status=RunStatus.COMPLETED) & _among(_unresolved_steps().values_list("run_id", flat=True)),
            "stuck": (stuck := _stuck(now := get_backend().shared_store.read(Reader.now))),
            "late": _with_their_roots(Q(late_at__lte=now)) & ~stuck,
        }
    conditions: dict[str, Q] = vars(request)[_REMEMBERED]
    return conditions


def _among(run_ids: QuerySet[Any, Any]) -> Q:
    """As a list unless there are very many. Under an OR, a database may work out a subquery for each run in turn."""
    listed = list(run_ids[:_MOST_LISTED])
    return Q(pk__in=listed if len(listed) < _MOST_LISTED else run_ids)


def _failed_branches(**filters: Any) -> QuerySet[Branch]:
    return Branch.objects.filter(status=BranchStatus.FAILED, due_at=0, **filters)


def linked_steps(**filters: Any) -> QuerySet[StepRun]:
    """The step run with which each linked run began, which is at the position whose failures it retries."""
    return StepRun.objects.filter(number=1, **filters)


def _unresolved_steps() -> QuerySet[StepRun]:
    """If a linked run has taken the failures over, it is that run which may need a person."""
    linked = linked_steps(run__source=OuterRef("run_id"), position=OuterRef("position"))
    standing = _failed_branches(run=OuterRef("run_id"), visit=OuterRef("number"))
    # Not an Exists, for which PostgreSQL may first collect every completed run.
    recovered = WorkflowRun.objects.filter(pk=OuterRef("child_id"), status=RunStatus.COMPLETED)
    standing = standing.filter(IsNull(Subquery(recovered.values("pk")[:1]), True))
    steps = StepRun.objects.filter(_TOLERATED, ~Exists(linked.exclude(run__status=RunStatus.CANCELLED)), failed__gt=0)
    # MariaDB may turn an Exists into a scan of the failed branches of all runs.
    return steps.filter(IsNull(Subquery(standing.values("index")[:1]), False))


def _stuck(now: float) -> Q:
    """`Blocked.needs_person` as a filter, since asking would take queries for each of the unfinished runs."""

    def read(reader: Reader) -> tuple[list[str], bool]:
        dead = [route for route in reader.routes() if not reader.has_worker(queue_name(celery_app(), route))]
        return dead, reader.has_worker(None)

    dead_routes, has_any_worker = get_backend().shared_store.read(read)
    leases = Range.objects.filter(run=OuterRef("pk"), state=RangeState.LEASED, overdue=False, expires_at__gt=now)
    in_long_outage = Q(outage_seconds__gte=NEEDS_PERSON_SECONDS, hold_message=None, status=StepStatus.OPEN)
    troubled = StepRun.objects.filter(
        Q(missing_since__gt=0) | in_long_outage, run=OuterRef("pk"), number=OuterRef("step_number")
    )
    lacks_worker = Q(route__in=dead_routes) if has_any_worker else Q(status=RunStatus.RUNNING) | Q(due_at__lte=now)
    return _with_their_roots(
        Q(problem__isnull=False)
        | Q(Exists(troubled), status=RunStatus.RUNNING)
        | (lacks_worker & ~Exists(leases) & ~Q(status=RunStatus.PAUSED))
    )


def _with_their_roots(condition: Q) -> Q:
    """The unfinished runs that meet it, or have an unfinished descendant that does."""
    unfinished = Q(status__in=[status for status in RunStatus if status not in FINISHED])
    found = WorkflowRun.objects.filter(unfinished, condition)
    if not found.exists():
        return Q(pk__in=[])
    roots = found.exclude(parent=None).values_list(Coalesce("root_id", "pk"), flat=True)
    return unfinished & (_among(found.values_list("pk", flat=True)) | _among(roots))


def recovered_children(run_ids: Collection[int]) -> Counter[tuple[int, int]]:
    """By run and step run: the failed branches whose child has since completed by a retry of its own."""
    has_children = Exists(WorkflowRun.objects.filter(parent=OuterRef("pk")))
    parents = list(WorkflowRun.objects.filter(has_children, pk__in=run_ids).values_list("pk", flat=True))
    rows = _failed_branches(run__in=parents, child__status=RunStatus.COMPLETED).values_list("run_id", "visit")
    return Counter({(run_id, visit): count for run_id, visit, count in rows.annotate(Count("id"))})


def standing_failures(run_ids: Collection[int]) -> Counter[int]:
    """By run. It leaves out the losers of a race, and failures that have been retried to an end."""
    steps = StepRun.objects.filter(_TOLERATED | ~Q(status=StepStatus.SUCCEEDED), run__in=run_ids, failed__gt=0)
    failing = list(steps.values_list("run_id", "number", "position", "failed"))
    with_failures = {run_id for run_id, *_ in failing}
    linked = linked_steps(run__source__in=with_failures, run__status=RunStatus.COMPLETED)
    retried, recovered = set(linked.values_list("run__source", "position")), recovered_children(with_failures)
    counts: Counter[int] = Counter()
    for run_id, number, position, failed in failing:
        if (run_id, position) not in retried:
            counts[run_id] += failed - recovered[run_id, number]
    return counts
