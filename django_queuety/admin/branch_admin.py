"""The admin of branches: the newest across all runs. A step's own page lists all of its branches."""

from typing import Any

from django.contrib import admin
from django.contrib.admin.views.main import SEARCH_VAR, ChangeList
from django.core.exceptions import PermissionDenied
from django.db.models import F, OuterRef, QuerySet, Subquery
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.html import format_html
from django.utils.text import Truncator

from queuety_celery.errors import UnreadableRun

from ..models import Branch, StepRun
from ..templatetags.queuety_admin import badge
from .base import ReadOnlyAdmin, id_in
from .step_pages import branch_page
from .subject import Subject

NEWEST_LISTED = 1000


class BranchChangeList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        # The table is too large to count.
        newest = list(self.queryset.values_list("pk", flat=True)[:NEWEST_LISTED])
        self.limited_to = NEWEST_LISTED if len(newest) == NEWEST_LISTED else None
        step = StepRun.objects.filter(run_id=OuterRef("run_id"), number=OuterRef("visit")).values("name")
        self.queryset = (
            self.root_queryset.filter(pk__in=newest)
            .annotate(workflow_name=F("run__name"), step_name=Subquery(step))
            .order_by(*self.queryset.query.order_by)
        )
        super().get_results(request)


class BranchAdmin(ReadOnlyAdmin):
    list_display = ("branch", "state_of_branch", "of_run", "attempts", "error")
    list_filter = ("status",)
    sortable_by = ()
    search_fields = ("run__id",)
    search_help_text = "A run's id. Most branches are listed here only once their first attempt has ended."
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
        of_one_run = any(request.GET.get(name) for name in (SEARCH_VAR, *self.id_lookups))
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
        branch = self.visible_object(request, object_id)
        try:
            return self.render(request, "branch", **branch_page(Subject(branch.run_id), branch.visit, branch.index))
        except UnreadableRun:
            return HttpResponseRedirect(self.run_url("change", branch.run_id))  # which says why

    @admin.display
    def branch(self, branch: Branch) -> str:
        return f"Branch {branch.index}"

    @admin.display(description="status")
    def state_of_branch(self, branch: Branch) -> str:
        return badge(branch.status)

    @admin.display(description="run and step")
    def of_run(self, branch: Any) -> str:
        return format_html(
            '{} {} <div class="q-aside"><a href="{}">{}</a></div>',
            *(branch.workflow_name, self.run_link(branch.run_id)),
            *(self.run_url("step", branch.run_id, branch.visit), branch.step_name),
        )

    @admin.display
    def error(self, branch: Branch) -> str | None:
        return branch.error_type and Truncator(f"{branch.error_type}: {branch.error_message}").chars(160)
