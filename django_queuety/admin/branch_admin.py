"""The admin of branches: the newest across all runs. A step's own page lists all of its branches."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from django.contrib import admin
from django.contrib.admin.views.main import SEARCH_VAR, ChangeList
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import reverse
from django.utils.html import format_html
from django.utils.text import Truncator

from queuety_celery.errors import RunNotFound, UnreadableRun
from queuety_celery.records.branches import BranchStatus
from queuety_celery.records.runs import StepId
from queuety_celery.status.branches import Afterwards, afterwards
from queuety_celery.status.lookup import read
from queuety_celery.status.retries import Retries

from ..models import Branch, WorkflowRun
from ..templatetags.queuety_admin import badge
from .base import ReadOnlyAdmin, id_in
from .step_pages import branch_page
from .subject import Subject

NEWEST_LISTED = 1000
_RUN_PARAMETERS = (SEARCH_VAR, "run", "run__id__exact")
_RUNNING = BranchStatus.RUNNING


def _hides_runs(site: admin.AdminSite, request: HttpRequest) -> bool:
    """A user may see branches and not runs, and then gets no link to one."""
    return not (site.is_registered(WorkflowRun) and site.get_model_admin(WorkflowRun).has_view_permission(request))


class BranchChangeList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        # The table is too large to count.
        branches = list(self.queryset.only("pk")[:NEWEST_LISTED])
        if _RUNNING in (request.GET.get("status__exact"), request.GET.get("status")):
            branches = (self._leased(request) + branches)[:NEWEST_LISTED]
        self.limited_to = NEWEST_LISTED if len(branches) == NEWEST_LISTED else None
        self.paginator = self.model_admin.get_paginator(request, branches, self.list_per_page)  # type: ignore[arg-type]
        self.result_count, self.full_result_count, self.show_full_result_count = len(branches), None, False
        self.multi_page, self.can_show_all, self.show_admin_actions = self.paginator.num_pages > 1, False, False
        page = self.paginator.get_page(self.page_num)
        self.page_num = page.number
        stored = self.root_queryset.in_bulk([branch.pk for branch in page if branch.pk])
        shown = (stored.get(branch.pk) if branch.pk else branch for branch in page)
        self.result_list = [branch for branch in shown if branch]
        _describe(self.result_list, hides_runs=_hides_runs(self.model_admin.admin_site, request))

    def _leased(self, request: HttpRequest) -> list[Branch]:
        """A branch that a slot is running has no row that says so. Who may see it is for the admin of runs to say."""
        site = self.model_admin.admin_site
        if not site.is_registered(WorkflowRun):
            return []
        leases = read(lambda reader: reader.leases())
        runs = site.get_model_admin(WorkflowRun).get_queryset(request)
        for term in filter(None, map(request.GET.get, _RUN_PARAMETERS)):
            runs = runs.filter(pk=id_in(term) or 0)
        visible = set(runs.filter(pk__in={lease.run_id for lease in leases}).values_list("pk", flat=True))
        branches = (
            Branch(run_id=lease.run_id, visit=lease.step_number, index=index, attempts=number, status=_RUNNING)
            for lease in leases
            if lease.run_id in visible and lease.has_branches
            for index, number, *_ in lease.attempts
        )
        return list(islice(branches, NEWEST_LISTED))


def _describe(branches: Sequence[Any], *, hides_runs: bool) -> None:
    """Give each its workflow's name, its step's, a preview of its item, and what its row does not say."""
    run_ids = {branch.run_id for branch in branches}
    names = dict(WorkflowRun.objects.filter(pk__in=run_ids).values_list("pk", "name"))
    steps, subjects = {}, {}
    with suppress(UnreadableRun, RunNotFound):  # its run's page says why
        steps = read(lambda reader: reader.live_steps({StepId(branch.run_id, branch.visit) for branch in branches}))
        subjects = {run.id: Subject(run) for run in read(lambda reader: reader.runs(run_ids))}
    by_step = defaultdict(list)
    for branch in branches:
        step, subject = steps.get(StepId(branch.run_id, branch.visit)), subjects.get(branch.run_id)
        branch.workflow_name, branch.step_name = names.get(branch.run_id), step and step.name
        branch.item = subject.item(step, branch.index) if step and subject else None
        branch.hides_runs, branch.later = hides_runs, Afterwards(branch.attempts, None, None)
        if step and subject and step.last_error:
            branch.status = BranchStatus(branch.status)  # so that it can stand for its `BranchRow`
            by_step[step.id].append(branch)
    retries = Retries([subjects[step.run_id].run for step in by_step])
    for step_id, of_step in by_step.items():
        for branch, later in zip(of_step, afterwards(steps[step_id], of_step, retries), strict=True):
            branch.later = later


class BranchAdmin(ReadOnlyAdmin):
    list_display = ("branch", "state_of_branch", "of_run", "its_item", "attempts_in_all", "error")
    list_display_links = None
    list_filter = ("status",)
    sortable_by = ()
    search_fields = ("run__id",)
    search_help_text = "A run's id. A branch that has yet to start is listed only on its step's page."
    text_lookups = ("status", "status__exact")
    id_lookups = ("run", "run__id__exact")
    actions = None

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def get_queryset(self, request: HttpRequest) -> QuerySet[Branch]:
        branches: QuerySet[Branch] = super().get_queryset(request)
        return branches.filter(run__pruned=False).defer("output", "details")

    def get_ordering(self, request: HttpRequest) -> tuple[str, ...]:
        # By id, finding an old run's branches could mean passing all the newer ones.
        of_one_run = any(request.GET.get(name) for name in _RUN_PARAMETERS)
        return ("-run_id", "-visit", "-index") if of_one_run else ("-id",)

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return BranchChangeList

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> Any:
        return super().changelist_view(request, {"title": "Branches", **(extra_context or {})})

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Branch], search_term: str
    ) -> tuple[QuerySet[Branch], bool]:
        return queryset.filter(run_id=id_in(search_term) or 0) if search_term else queryset, False

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        if request.method == "POST":
            raise PermissionDenied
        try:
            branch = self.visible_object(request, object_id)
            context = branch_page(Subject(branch.run_id), branch.visit, branch.index, set())
        except (Http404, RunNotFound) as error:
            return self.not_found(request, error)
        except UnreadableRun as problem:
            if _hides_runs(self.admin_site, request):
                return self.not_found(request, problem)
            return HttpResponseRedirect(self.run_url("change", branch.run_id))  # which says why
        return self.render(request, "branch", **context)

    def render(self, request: HttpRequest, template: str, **context: Any) -> HttpResponse:
        return super().render(request, template, hides_runs=_hides_runs(self.admin_site, request), **context)

    @admin.display
    def branch(self, branch: Any) -> str:
        if branch.pk:
            address = reverse("admin:django_queuety_branch_change", args=[branch.pk], current_app=self.admin_site.name)
        elif branch.hides_runs:
            return f"Branch {branch.index}"
        else:
            address = self.run_url("branch", branch.run_id, branch.visit, branch.index)
        return format_html('<a class="q-name" href="{}">Branch {}</a>', address, branch.index)

    @admin.display(description="status")
    def state_of_branch(self, branch: Any) -> str:
        return badge(retried.status, str(retried)) if (retried := branch.later.retried) else badge(branch.status)

    @admin.display(description="run and step")
    def of_run(self, branch: Any) -> str:
        run, step = f"#{branch.run_id}", branch.step_name or f"step {branch.visit}"
        if not branch.hides_runs:
            run = self.run_link(branch.run_id)
            step = format_html('<a href="{}">{}</a>', self.run_url("step", branch.run_id, branch.visit), step)
        return format_html('{} {} <div class="q-aside">{}</div>', branch.workflow_name, run, step)

    @admin.display(description="attempts")
    def attempts_in_all(self, branch: Any) -> int:
        return int(branch.later.total_attempts)

    @admin.display(description="item")
    def its_item(self, branch: Any) -> str | None:
        return format_html("<code>{}</code>", branch.item.line) if branch.item else None

    @admin.display
    def error(self, branch: Any) -> str | None:
        if not branch.error_type or (branch.later.retried and branch.later.retried.is_resolved):
            return None
        return Truncator(f"{branch.error_type}: {branch.error_message}").chars(160)
