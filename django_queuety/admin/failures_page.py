"""The unresolved failures of all runs: a page that narrows them, and their download."""

import heapq
import math
from functools import partial
from itertools import islice

from django import forms
from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db import connections
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.db.models.functions import Coalesce, Length
from django.http import HttpRequest
from django.http.response import HttpResponseBase

from queuety_celery.records.runs import RunStatus
from queuety_celery.status.failures import AFTER_THE_END, FailureSearch, with_failing_runs_below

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

    def search(self, run_ids: set[int]) -> FailureSearch:
        given = self.cleaned_data
        since = given["since"].timestamp() if given["since"] else -math.inf
        until = given["until"].timestamp() if given["until"] else math.inf
        # A dry run has left nothing to be dealt with, and in a file its rows would pass for real ones.
        return FailureSearch(run_ids, since, until, given["error"], dry_runs=bool(given["run"]))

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
            families = set(runs.filter(root__isnull=False).order_by().values_list("root_id", flat=True).distinct())
            parents = WorkflowRun.objects.filter(Exists(WorkflowRun.objects.filter(parent=OuterRef("pk"))), name=name)
            above = parents.filter(among(families) | among(families, "root_id")).values_list("pk", flat=True)
            runs = runs.filter(Q(name=name) | among(with_failing_runs_below(above)))
            counted_above &= ~Q(name=name)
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


class FailuresAdmin(ReadOnlyAdmin):
    def all_failures(self, request: HttpRequest, as_csv: bool = False) -> HttpResponseBase:
        if not self.has_view_permission(request):
            raise PermissionDenied
        form = FailuresForm(request.GET, label_suffix="")
        if not form.is_valid():
            return self.render(request, "all_failures", title="Failures", form=form)
        with translated_errors(connections[database_alias()]):
            # With an order and a limit, a database may go through all the runs to find a few.
            run_ids = set(form.narrow(self.get_queryset(request)).order_by().values_list("pk", flat=True))
        if as_csv:
            return csv_of(form.search(run_ids), "failures.csv")
        search = form.search(set(heapq.nlargest(_RUNS_EXAMINED, run_ids)))
        search.budget = _BRANCHES_EXAMINED
        found = list(islice(search, ROWS_SHOWN + 1))
        if unreadable := ", ".join(f"#{run_id}" for run_id in search.unreadable):
            said = f"This site cannot read these runs, so their failures are missing: {unreadable}."
            self.message_user(request, said, messages.WARNING)
        rows = [
            (failure, None if item is None else Preview(partial(Excerpt, item), ""))
            for failure, item in with_masked_items(found[:ROWS_SHOWN])
        ]
        notes = {"has_more": len(found) > ROWS_SHOWN, "is_cut_short": search.budget < 0 or run_ids != search.run_ids}
        return self.render(request, "all_failures", title="Failures", form=form, rows=rows, **notes)
