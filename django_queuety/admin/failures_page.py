"""The unresolved failures of all runs: a page that narrows them, and their download."""

import heapq
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from django import forms
from django.core.exceptions import PermissionDenied
from django.db import connections
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.db.models.functions import Coalesce
from django.http import HttpRequest
from django.http.response import HttpResponseBase
from django.urls import URLPattern, path
from django.views.decorators.http import require_safe

from queuety_celery.records.runs import RunStatus
from queuety_celery.status.failures import (
    AFTER_THE_END,
    FailedBranch,
    FailureFilter,
    FailureSearch,
    with_failing_runs_below,
)

from ..exports import csv_of, with_masked_items
from ..managers import database_alias
from ..models import ErrorText, StepRun, WorkflowRun
from ..store.errors import translated_errors
from . import run_search
from .attention import among
from .base import ReadOnlyAdmin
from .previews import Excerpt, Preview

ROWS_SHOWN = 25
# What the page looks through for its rows. The download has no such limits.
_RUNS_EXAMINED = 200
_BRANCHES_EXAMINED = 2000


class _LocalTime(forms.DateTimeField):
    widget = forms.DateTimeInput({"type": "datetime-local"})


class FailuresForm(forms.Form):
    since = _LocalTime(required=False)
    until = _LocalTime(required=False)
    workflow = forms.CharField(required=False, max_length=200)
    tag = forms.CharField(required=False, max_length=run_search.MAX_LENGTH)
    error = forms.CharField(required=False, max_length=200)
    run = forms.IntegerField(required=False, min_value=1, max_value=2**63 - 1, widget=forms.TextInput)

    def clean(self) -> None:
        since, until = self.cleaned_data.get("since"), self.cleaned_data.get("until")
        if since and until and until <= since:
            self.add_error("until", "This must be later than Since.")

    def wanted(self) -> FailureFilter:
        since, until = (time and time.timestamp() for time in map(self.cleaned_data.get, ("since", "until")))
        return FailureFilter(since=since, until=until, error=self.cleaned_data["error"])

    def narrow(self, runs: QuerySet[WorkflowRun]) -> QuerySet[WorkflowRun]:
        """To those that may have such failures. A run is also chosen by the name and tags of the runs above it."""
        given = self.cleaned_data
        runs = runs.filter(pk__in=StepRun.objects.filter(failed__gt=0).values("run_id"))
        if given["since"]:
            runs = runs.filter(Q(finished_at=None) | Q(finished_at__gte=given["since"].timestamp() - AFTER_THE_END))
        if given["until"]:
            runs = runs.filter(created_at__lt=given["until"].timestamp())
        # `FailureSearch` would pass over these, but they must not use up what the page looks through.
        counted_above = Q(parent__isnull=False, status__in=(RunStatus.FAILED, RunStatus.CANCELLED))
        if name := given["workflow"]:
            named = WorkflowRun.objects.filter(name=name)
            is_below = Exists(named.filter(pk=OuterRef("parent_id"))) | Exists(named.filter(pk=OuterRef("root_id")))
            runs, counted_above = runs.filter(Q(name=name) | is_below), counted_above & is_below
        if given["run"]:
            runs = runs.filter(among(with_failing_runs_below([given["run"]])))
            counted_above &= ~Q(pk=given["run"])
        if given["tag"]:
            tagged = WorkflowRun.objects.filter(run_search.tagged(given["tag"])).values("pk")
            runs = runs.alias(family=Coalesce("root_id", "pk")).filter(family__in=tagged)
        if given["error"]:
            runs = runs.filter(
                Exists(ErrorText.objects.filter(run=OuterRef("pk"), text__contains=given["error"].lower()))
            )
        return runs.exclude(counted_above)


class ShownFailure(NamedTuple):
    failure: FailedBranch
    item: Preview | None
    time: datetime


class FailuresAdmin(ReadOnlyAdmin):
    def get_urls(self) -> list[URLPattern]:
        view, name = self.admin_site.admin_view(require_safe(self._failures)), f"{self.opts.app_label}_workflowrun"
        return [
            path("failures/", view, name=f"{name}_failures"),
            path("failures/download/", view, {"as_csv": True}, name=f"{name}_download_all_failures"),
            *super().get_urls(),
        ]

    def _failures(self, request: HttpRequest, as_csv: bool = False) -> HttpResponseBase:
        if not self.has_view_permission(request):
            raise PermissionDenied
        form, context = FailuresForm(request.GET, label_suffix=""), {}
        with translated_errors(connections[database_alias()]):
            if form.is_valid():
                # With an order and a limit, a database may go through all the runs to find a few.
                run_ids = list(form.narrow(self.get_queryset(request)).order_by().values_list("pk", flat=True))
                if as_csv:
                    return csv_of(FailureSearch(run_ids, form.wanted()), "failures.csv")
                context = _first_rows(run_ids, form.wanted())
        return self.render(request, "all_failures", title="Failures", form=form, **context)


def _first_rows(run_ids: list[int], wanted: FailureFilter) -> dict[str, Any]:
    search = FailureSearch(heapq.nlargest(_RUNS_EXAMINED, run_ids), wanted, _BRANCHES_EXAMINED)
    found = list(islice(search, ROWS_SHOWN + 1))
    rows = [
        ShownFailure(
            failure,
            None if item is None else Preview(partial(Excerpt, item), ""),
            datetime.fromtimestamp(failure.time, UTC),
        )
        for failure, item in with_masked_items(found[:ROWS_SHOWN])
    ]
    is_cut_short = search.is_cut_short or len(run_ids) > _RUNS_EXAMINED
    return {"rows": rows, "has_more": len(found) > ROWS_SHOWN, "is_cut_short": is_cut_short}
