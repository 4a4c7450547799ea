"""The list of runs: its columns, filters and search."""

import operator
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import reduce
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.views.main import ORDER_VAR, SEARCH_VAR, ChangeList
from django.db.models import QuerySet
from django.db.models.functions import Substr
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.text import Truncator

from queuety_celery.records.runs import RunStatus
from queuety_celery.status.lookup import read
from queuety_celery.status.needs import Need
from queuety_celery.status.runs import StatusSnapshot, status_snapshots
from queuety_celery.status.waits import unread

from ..masking import masked_tags
from ..models import StepRun, WorkflowRun
from ..templatetags import queuety_admin as show
from . import attention, run_search
from .base import id_in
from .failures_page import FailuresAdmin

Runs = QuerySet[WorkflowRun]
_ERROR_LENGTH = 300
_TAGS_SHOWN = 3
_NEWEST_MATCHES = 200


class AttentionFilter(admin.SimpleListFilter):
    title = "need for a person"
    parameter_name = "needs"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("any", "Needs a person"), *attention.LABELS.items()]

    def queryset(self, request: HttpRequest, queryset: Runs) -> Runs:
        if not (kind := self.value()):
            return queryset
        conditions = attention.needing_a_person(request)
        return queryset.filter(conditions.get(kind) or reduce(operator.or_, conditions.values()))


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
        return [("any", "Has had failed branches")]

    def queryset(self, request: HttpRequest, queryset: Runs) -> Runs:
        failing = StepRun.objects.filter(failed__gt=0).values("run_id")
        return queryset.filter(pk__in=failing) if self.value() else queryset


class ChildrenFilter(admin.SimpleListFilter):
    """Child runs are left out until they are asked for: by this filter, their parent, their name or a search."""

    title = "child runs"
    parameter_name = "children"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("hide", "Hidden"), ("show", "Shown"), ("only", "Only")]

    def value(self) -> str:
        asked_for = any(self.request.GET.get(name) for name in (SEARCH_VAR, "parent", "name"))
        return super().value() or ("show" if asked_for else "hide")

    def choices(self, changelist: ChangeList) -> Iterator[Any]:
        _all, *choices = super().choices(changelist)
        return iter(choices)

    def queryset(self, request: HttpRequest, queryset: Runs) -> Runs:
        return queryset if self.value() == "show" else queryset.filter(parent__isnull=self.value() != "only")


class RunChangeList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        # Before the rows are read, so that no action takes a run for older than its row shows it.
        self.shown_at = repr(read(lambda reader: reader.now()))
        # A search may read the whole table, so its newest matches serve for the count and the page where they can.
        found = list(self.queryset.order_by("-pk").values_list("pk", flat=True)[:_NEWEST_MATCHES]) if self.query else []
        if self.query and len(found) < _NEWEST_MATCHES:
            self.queryset = self.root_queryset.filter(pk__in=found).order_by(*self.queryset.query.order_by)
        super().get_results(request)
        if len(found) == _NEWEST_MATCHES and self.page_num == 1 and not (self.show_all or ORDER_VAR in self.params):
            self.result_list = self.root_queryset.filter(pk__in=found[: self.list_per_page]).order_by("-pk")
        # The ids alone first, since a late page must pass over all the rows before it.
        run_ids = list(self.result_list.values_list("pk", flat=True))
        rows = self.root_queryset.annotate(error_start=Substr("error", 1, _ERROR_LENGTH)).in_bulk(run_ids)
        runs = [rows[run_id] for run_id in run_ids if run_id in rows]
        snapshots = status_snapshots(run_ids)
        for run in runs:
            run.snapshot = snapshots.get(run.pk)
            run.failed_branches = run.snapshot.status.unresolved_failures if run.snapshot else 0
        self.result_list = runs
        top_level = self.root_queryset.filter(parent=None)
        self.needs = [
            (kind, attention.LABELS[Need(kind)], top_level.filter(condition).count())
            for kind, condition in attention.needing_a_person(request).items()
        ]


class RunListAdmin(FailuresAdmin):
    list_display = ("workflow", "state_of_run", "step", "progress", "failures", "age")
    list_display_links = None
    list_filter = (AttentionFilter, "status", "name", StartedFilter, FailuresFilter, ChildrenFilter)
    search_fields = ("name", "error")
    search_help_text = "An id, a tag such as order=1234, or words from a workflow's name or any branch's error."
    text_lookups = ("status", "status__exact", "name", "needs", "started", "failures", "children")
    id_lookups = ("parent", "parent_step")

    def get_queryset(self, request: HttpRequest) -> Runs:
        runs: Runs = super().get_queryset(request)
        return runs.filter(pruned=False).defer("state", "context", "flow", "error")

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return RunChangeList

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> Any:
        parent = id_in(request.GET.get("parent", ""))
        title = f"Child runs of #{parent}" if parent else "Workflow runs"
        if run_search.is_too_long(request.GET.get(SEARCH_VAR, "")):
            limits = f"{run_search.MAX_WORDS} words and {run_search.MAX_LENGTH} characters"
            self.message_user(request, f"A search takes at most {limits}. Put a phrase in quotes.", messages.ERROR)
        return super().changelist_view(request, {"title": title, "parent_id": parent, **(extra_context or {})})

    def get_search_results(self, request: HttpRequest, queryset: Runs, search_term: str) -> tuple[Runs, bool]:
        if run_search.is_too_long(search_term):
            return queryset.none(), False
        if not search_term.strip():
            return queryset, False
        return queryset.filter(run_search.matching(search_term)), False

    @admin.display(ordering="name")
    def workflow(self, run: Any) -> str:
        origin = ""
        if relative := run.parent_id or run.source_id:
            origin = format_html(", {} {}", "child of" if run.parent_id else "linked to", self.run_link(relative))
        if run.snapshot and run.snapshot.status.dry_run:
            origin = format_html("{}, <strong>dry run</strong>", origin)
        tags = masked_tags(run.snapshot.status.tags)[:_TAGS_SHOWN] if run.snapshot else []
        return format_html(
            '<a class="q-name" href="{}">{}</a> <div class="q-aside">#{}{}{}</div>',
            *(self.run_url("change", run.pk), run.name, run.pk, origin, format_html_join("", " · {}={}", tags)),
        )

    @admin.display(description="status", ordering="status")
    def state_of_run(self, run: WorkflowRun) -> str:
        return show.badge(run.status)

    @admin.display(description="current step")
    def step(self, run: Any) -> str:
        style, remark = _remark(run.snapshot, run.error_start)
        if not remark:
            return str(run.current_step)
        short = Truncator(remark).chars(_ERROR_LENGTH)
        return format_html(
            '{} <div class="q-aside q-remark {}" title="{}">{}</div>', run.current_step, style, short, short
        )

    @admin.display
    def progress(self, run: Any) -> str | None:
        if not (run.snapshot and (step := run.snapshot.fan_out)):
            return None
        total, progress = show.number(step.total), run.snapshot.status.progress
        if step.has_more_pages:
            total = f"about {show.number(step.source.estimate)}" if unread(step) else f"{total} read so far"
        return format_html(
            '{}<div class="q-aside" title="Branches of {} that have succeeded">{} of {}</div>'
            '<div class="q-aside">{}</div>',
            *(show.progress_bar(step), step.name, show.number(step.succeeded), total, show.pace(progress)),
        )

    @admin.display(description="failed")
    def failures(self, run: Any) -> str:
        if not run.failed_branches:
            return format_html('<span class="q-quiet">{}</span>', 0)
        link = '<a class="q-failure-count" href="{}?run={}">{}</a>'
        return format_html(link, self.run_url("failures"), run.pk, show.number(run.failed_branches))

    @admin.display(description="started", ordering="id")
    def age(self, run: WorkflowRun) -> str:
        span = show.duration((run.finished_at or datetime.now(UTC)) - run.created_at)
        duration = f"took {span}" if run.finished_at else f"{span} so far"
        return format_html('{} <div class="q-aside">{}</div>', show.relative(run.created_at), duration)


def _remark(snapshot: StatusSnapshot | None, error: str | None) -> tuple[str, str | None]:
    """A class for its style, and the run's error or its reason for standing still."""
    if snapshot is None:
        return "q-attention", error or "This site cannot read the run."
    if error:  # the row already shows the step and the counts
        return "", snapshot.status.short_error
    if message := snapshot.status.need_message:
        return "q-attention", message
    if (blocked := snapshot.status.blocked) and snapshot.run.status is not RunStatus.PAUSED:
        return "", blocked.message
    return "", None
