"""The list's actions, and deleting. Each says what it did, what it skipped, and why."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import Any

from django.contrib import admin, messages
from django.contrib.auth import get_permission_codename
from django.core.exceptions import PermissionDenied
from django.db.models import Case, When
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.html import format_html, format_html_join

from queuety_celery.errors import QueuetyError
from queuety_celery.records import FINISHED

from ..models import WorkflowRun
from ..pruning import delete_runs
from ..templatetags.queuety_admin import counted
from .base import ReadOnlyAdmin
from .operations import OPERATIONS, Operation
from .run_list import Runs

# "Select all" may mean millions, and this is done within one request.
BULK_LIMIT = 500
_NAMED = 8
_NOT_ALLOWED = "not yours to change"


class BulkActionsAdmin(ReadOnlyAdmin):
    actions = ["retry", "pause", "resume", "cancel", "delete_selected"]

    def _holds(self, request: HttpRequest, action: str) -> bool:
        return request.user.has_perm(f"{self.opts.app_label}.{get_permission_codename(action, self.opts)}")

    def has_retry_permission(self, request: HttpRequest, obj: WorkflowRun | None = None) -> bool:
        return self._holds(request, "retry")

    def has_cancel_permission(self, request: HttpRequest, obj: WorkflowRun | None = None) -> bool:
        return self._holds(request, "cancel")

    def has_pause_permission(self, request: HttpRequest, obj: WorkflowRun | None = None) -> bool:
        return self._holds(request, "pause")

    def has_signal_permission(self, request: HttpRequest, obj: WorkflowRun | None = None) -> bool:
        return self._holds(request, "signal")

    def may(self, request: HttpRequest, permission: str, run: WorkflowRun) -> bool:
        return bool(getattr(self, f"has_{permission}_permission")(request, run))

    @admin.action(permissions=["retry"], description="Retry selected runs")
    def retry(self, request: HttpRequest, queryset: Runs) -> None:
        self._apply_to_chosen(request, queryset, OPERATIONS["retry"])

    @admin.action(permissions=["pause"], description="Pause selected runs")
    def pause(self, request: HttpRequest, queryset: Runs) -> None:
        self._apply_to_chosen(request, queryset, OPERATIONS["pause"])

    @admin.action(permissions=["pause"], description="Resume selected runs")
    def resume(self, request: HttpRequest, queryset: Runs) -> None:
        self._apply_to_chosen(request, queryset, OPERATIONS["resume"])

    @admin.action(permissions=["cancel"], description="Cancel selected runs")
    def cancel(self, request: HttpRequest, queryset: Runs) -> None:
        self._apply_to_chosen(request, queryset, OPERATIONS["cancel"])

    @admin.action(permissions=["delete"], description="Delete selected runs")
    def delete_selected(self, request: HttpRequest, queryset: Runs) -> HttpResponse | None:
        runs = self._chosen(request, queryset, FINISHED)
        if not request.POST.get("post"):
            return self._confirm_deletion(request, runs)
        self._delete(request, runs)
        return None

    def delete_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> HttpResponse:
        # Django's own view would load every related row.
        run = self.visible_object(request, object_id)
        if not self.has_delete_permission(request, run):
            raise PermissionDenied
        if request.method != "POST":
            return self._confirm_deletion(request, [run])
        deleted = self._delete(request, [run])
        return HttpResponseRedirect(self.run_url("changelist") if deleted else self.run_url("change", run.pk))

    def _chosen(self, request: HttpRequest, queryset: Runs, statuses: Collection[str]) -> list[WorkflowRun]:
        # Those that it applies to come first, so that repeating the action works through them all.
        applicable_first = Case(When(status__in=statuses, then=0), default=1)
        runs = list(queryset.order_by(applicable_first, "id")[: BULK_LIMIT + 1])
        if len(runs) > BULK_LIMIT:
            left = counted(queryset.count() - BULK_LIMIT, "run")
            message = f"An action takes {BULK_LIMIT} runs at a time, so it left out {left}. Repeat it for the rest."
            self.message_user(request, message, messages.WARNING)
        return runs[:BULK_LIMIT]

    def _apply_to_chosen(self, request: HttpRequest, queryset: Runs, operation: Operation) -> None:
        self.apply(request, operation, self._chosen(request, queryset, operation.statuses))

    def apply(self, request: HttpRequest, operation: Operation, runs: Sequence[WorkflowRun]) -> None:
        done, skipped = [], {}
        for run in runs:
            if reason := self._attempt(request, operation, run):
                skipped[run.pk] = reason
            else:
                self.log_change(request, run, f"{operation.done.capitalize()} at step {run.current_step}.")
                done.append(run.pk)
        if done:
            self.message_user(request, self._summary(operation.done.capitalize(), done), messages.SUCCESS)
        self._report_skipped(request, skipped)

    def _attempt(self, request: HttpRequest, operation: Operation, run: WorkflowRun) -> str | None:
        """Why it was not done, if it was not."""
        if not self.may(request, operation.permission, run):
            return _NOT_ALLOWED
        try:
            changed = run.status in operation.statuses and operation.perform(run.pk)
        except QueuetyError as error:
            return str(error)
        return None if changed else operation.refusal(run.status)

    def _confirm_deletion(self, request: HttpRequest, runs: Sequence[WorkflowRun]) -> HttpResponse:
        return self.render(request, "delete", title=f"Delete {counted(len(runs), 'run')}?", runs=runs)

    def _delete(self, request: HttpRequest, runs: Sequence[WorkflowRun]) -> bool:
        allowed = {run.pk: run for run in runs if self.has_delete_permission(request, run)}
        outcome = delete_runs(list(allowed))
        if deleted := [allowed[run_id] for run_id in outcome.deleted if run_id in allowed]:
            self.log_deletions(request, deleted)  # type: ignore[arg-type]
            self.message_user(request, f"Deleted {counted(len(deleted), 'run')}.", messages.SUCCESS)
        self._report_skipped(request, {run.pk: _NOT_ALLOWED for run in runs if run.pk not in allowed} | outcome.skipped)
        return bool(deleted)

    def _report_skipped(self, request: HttpRequest, reasons: Mapping[int, str]) -> None:
        by_reason = defaultdict(list)
        for run_id, reason in reasons.items():
            by_reason[reason.rstrip(".")].append(run_id)
        groups = iter(sorted(by_reason.items(), key=lambda group: -len(group[1])))
        for reason, run_ids in islice(groups, _NAMED):
            self.message_user(request, self._summary("Skipped", run_ids, f": {reason}"), messages.WARNING)
        if others := [run_id for _, run_ids in groups for run_id in run_ids]:
            self.message_user(request, self._summary("Skipped", others, " for other reasons"), messages.WARNING)

    def _summary(self, verb: str, run_ids: Sequence[int], reason: str = "") -> str:
        links = format_html_join(", ", "{}", ([self.run_link(run_id)] for run_id in run_ids[:_NAMED]))
        if len(run_ids) == 1:
            return format_html("{} run {}{}.", verb, links, reason)
        more = ", …" if len(run_ids) > _NAMED else ""
        return format_html("{} {} ({}{}){}.", verb, counted(len(run_ids), "run"), links, more, reason)
