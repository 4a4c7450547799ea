"""The list of runs: its columns, filters and search."""

import re
from collections.abc import Collection, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from django.contrib import admin
from django.contrib.admin.views.main import SEARCH_VAR, ChangeList
from django.db.models import Exists, OuterRef, QuerySet, Sum
from django.db.models.functions import Substr
from django.http import HttpRequest
from django.utils.html import format_html

from queuety_celery import records, workflow_status
from queuety_celery.backend import get_backend
from queuety_celery.errors import UnreadableRun
from queuety_celery.records import StepId

from ..models import StepRun, WorkflowRun
from ..templatetags import queuety_admin as show
from .base import ReadOnlyAdmin, id_in

Runs = QuerySet[WorkflowRun]
_ERROR_LENGTH = 300
# The row already shows the step and the counts.
_BEFORE_THE_CAUSE = re.compile(r"^Step .*? failed: ([\d,]+ of .*?\. Branch \d+: )?")


class StartedFilter(admin.SimpleListFilter):
    title = "start"
    parameter_name = "started"
    _SPANS = {"hour": timedelta(hours=1), "day": timedelta(days=1), "week": timedelta(weeks=1)}

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(name, f"In the last {name}") for name in self._SPANS]

    def queryset(self, request: HttpRequest, queryset: Runs) -> Runs:
        span = self._SPANS.get(self.value() or "")
        return queryset.filter(created_at__gte=datetime.now(UTC) - span) if span else queryset


class FailuresFilter(admin.SimpleListFilter):
    title = parameter_name = "failures"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("any", "With failed branches")]

    def queryset(self, request: HttpRequest, queryset: Runs) -> Runs:
        failing = StepRun.objects.filter(run_id=OuterRef("pk"), failed__gt=0)
        return queryset.filter(Exists(failing)) if self.value() else queryset


class ChildrenFilter(admin.SimpleListFilter):
    """Child runs are left out until they are asked for, by this filter, their parent or a search."""

    title = "child runs"
    parameter_name = "children"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("hide", "Hidden"), ("show", "Shown"), ("only", "Only")]

    def value(self) -> str:
        asked_for = self.request.GET.get(SEARCH_VAR) or "parent" in self.request.GET
        return super().value() or ("show" if asked_for else "hide")

    def choices(self, changelist: ChangeList) -> Iterator[Any]:
        _all, *choices = super().choices(changelist)
        return iter(choices)

    def queryset(self, request: HttpRequest, queryset: Runs) -> Runs:
        return queryset if self.value() == "show" else queryset.filter(parent__isnull=self.value() != "only")


def _readable_steps(wanted: Collection[StepId]) -> dict[StepId, records.StepRun]:
    try:
        return get_backend().shared_store.read(lambda reader: reader.live_steps(wanted))
    except UnreadableRun:  # one damaged row must not hide the others
        each = (_readable_steps([one]) for one in wanted) if len(wanted) > 1 else ()
        return {step_id: step_run for found in each for step_id, step_run in found.items()}


class RunChangeList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        runs = list(self.result_list.annotate(error_start=Substr("error", 1, _ERROR_LENGTH)))
        steps = StepRun.objects.all()
        wanted = {StepId(run.pk, number) for run in runs for number in (run.step_number, run.fan_out_number) if number}
        step_runs = _readable_steps(wanted)
        failed = dict(steps.filter(run_id__in=[run.pk for run in runs]).values_list("run_id").annotate(Sum("failed")))
        for run in runs:
            run.current = step_runs.get(StepId(run.pk, run.step_number))
            run.fan_out = step_runs.get(StepId(run.pk, run.fan_out_number))
            run.failed_branches = failed.get(run.pk, 0)
        self.result_list = runs


class RunListAdmin(ReadOnlyAdmin):
    list_display = ("workflow", "state_of_run", "step", "progress", "failures", "age")
    list_display_links = None
    list_filter = ("status", "name", StartedFilter, FailuresFilter, ChildrenFilter)
    search_fields = ("name", "error")
    search_help_text = "A run's id or task id, or words from its workflow's name or its error."
    text_lookups = ("status", "status__exact", "name", "started", "failures", "children")
    id_lookups = ("parent", "parent_step")

    def get_queryset(self, request: HttpRequest) -> Runs:
        runs: Runs = super().get_queryset(request)
        return runs.filter(pruned=False).defer("state", "context", "flow", "error")

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return RunChangeList

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> Any:
        parent = id_in(request.GET.get("parent", ""))
        title = f"Child runs of #{parent}" if parent else "Workflow runs"
        return super().changelist_view(request, {"title": title, "parent_id": parent, **(extra_context or {})})

    def get_search_results(self, request: HttpRequest, queryset: Runs, search_term: str) -> tuple[Runs, bool]:
        if run_id := id_in(search_term):
            return queryset.filter(pk=run_id), False
        if not search_term:
            return queryset, False
        by_words, _ = super().get_search_results(request, queryset, search_term)
        return by_words | queryset.filter(task_id=search_term.strip()), False

    @admin.display(ordering="name")
    def workflow(self, run: WorkflowRun) -> str:
        origin = ""
        if relative := run.parent_id or run.source_id:
            origin = format_html(", {} {}", "child of" if run.parent_id else "linked to", self.run_link(relative))
        return format_html(
            '<a class="q-name" href="{}">{}</a> <div class="q-aside">#{}{}</div>',
            *(self.run_url("change", run.pk), run.name, run.pk, origin),
        )

    @admin.display(description="status", ordering="status")
    def state_of_run(self, run: WorkflowRun) -> str:
        return show.badge(run.status)

    @admin.display(description="current step")
    def step(self, run: Any) -> str:
        if run.error_start:
            cause = _BEFORE_THE_CAUSE.sub("", run.error_start)
            aside = format_html('<div class="q-aside q-one-line" title="{}">{}</div>', run.error_start, cause)
        elif run.status == "running" and (notice := workflow_status(run.pk).notice):
            aside = format_html('<div class="q-aside q-attention">{}</div>', notice)
        else:
            return str(run.current_step)
        return format_html("{} {}", run.current_step, aside)

    @admin.display
    def progress(self, run: Any) -> str | None:
        if not (step := run.fan_out):
            return None
        total, unread = show.number(step.total), 0
        if step.has_more_pages:
            unread = max((step.source.estimate or 0) - step.total, 0)
            total = f"about {show.number(step.total + unread)}" if unread else f"{total} read so far"
        return format_html(
            '{}<div class="q-aside" title="Branches of {} that have succeeded">{} of {}</div>',
            *(show.progress_bar(step, unread), step.name, show.number(step.succeeded), total),
        )

    @admin.display(description="failed")
    def failures(self, run: Any) -> str:
        style = "q-failure-count" if run.failed_branches else "q-quiet"
        return format_html('<span class="{}">{}</span>', style, show.number(run.failed_branches))

    @admin.display(description="started", ordering="id")
    def age(self, run: WorkflowRun) -> str:
        span = show.duration((run.finished_at or datetime.now(UTC)) - run.created_at)
        duration = f"took {span}" if run.finished_at else f"{span} so far"
        return format_html('{} <div class="q-aside">{}</div>', show.relative(run.created_at), duration)
