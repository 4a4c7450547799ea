"""The unresolved failures of all runs: a page that narrows them, and their download."""

import heapq
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from django import forms
from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db import connections
from django.db.models import Exists, F, OuterRef, Q, QuerySet
from django.db.models.functions import Coalesce, Length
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
from queuety_celery.status.lineage import in_batches, parent_or_retried, ways_up
from queuety_celery.status.lookup import read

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
_SEARCHED_LENGTH = ErrorText._meta.get_field("text").max_length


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
        # A dry run has left nothing to be dealt with, and in a file its rows would pass for real ones.
        is_of_one_run = bool(self.cleaned_data["run"])
        return FailureFilter(since=since, until=until, error=self.cleaned_data["error"], dry_runs=is_of_one_run)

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
            further = _far_below(named, runs.exclude(is_below))
            runs, counted_above = runs.filter(Q(name=name) | is_below | among(further)), counted_above & is_below
        if given["run"]:
            runs = runs.filter(among(with_failing_runs_below([given["run"]])))
            counted_above &= ~Q(pk=given["run"])
        if given["tag"]:
            tagged = WorkflowRun.objects.filter(run_search.tagged(given["tag"])).values("pk")
            runs = runs.alias(family=Coalesce("root_id", "pk")).filter(family__in=tagged)
        if given["error"]:
            # Only the start of a long error is kept there, and the rest may match.
            texts = ErrorText.objects.filter(run=OuterRef("pk")).alias(length=Length("text"))
            may_match = Q(text__contains=given["error"].lower()) | Q(length__gte=_SEARCHED_LENGTH)
            runs = runs.filter(Exists(texts.filter(may_match)))
        return runs.exclude(counted_above)


def _far_below(named: QuerySet[WorkflowRun], runs: QuerySet[WorkflowRun]) -> set[int]:
    """Those of `runs` that have one of `named` somewhere between them and their root."""
    deep = runs.filter(root__isnull=False).exclude(parent_id=F("root_id"))
    run_ids = list(deep.filter(Exists(named.filter(root_id=OuterRef("root_id")))).values_list("pk", flat=True))
    ways = read(lambda reader: ways_up(reader, run_ids, parent_or_retried))
    above = in_batches({run_id for way in ways.values() for run_id in way[1:]})
    found = {run_id for batch in above for run_id in named.filter(pk__in=batch).values_list("pk", flat=True)}
    return {run_id for run_id, way in ways.items() if not found.isdisjoint(way)}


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
                if unreadable := ", ".join(f"#{run_id}" for run_id in context["unreadable"]):
                    said = f"This site cannot read these runs, so their failures are missing: {unreadable}."
                    self.message_user(request, said, messages.WARNING)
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
    return {
        "rows": rows,
        "has_more": len(found) > ROWS_SHOWN,
        "is_cut_short": is_cut_short,
        "unreadable": search.unreadable,
    }
