"""The list's actions, and deleting. Each says what it did, what it skipped, and why."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import methodcaller
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.auth import get_permission_codename
from django.db.models import Case, Count, Max, When
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.html import format_html, format_html_join

from queuety_celery.batching import in_batches
from queuety_celery.errors import QueuetyError
from queuety_celery.records.runs import FINISHED, RunStatus
from queuety_celery.status.actions import Action
from queuety_celery.status.attention import Attention
from queuety_celery.status.lookup import read
from queuety_celery.status.wording import counted

from ..models import StepRun, WorkflowRun
from ..pruning import delete_runs
from .base import ReadOnlyAdmin, id_in
from .operations import OPERATIONS, perform, refusal
from .run_list import Runs

# "Select all" may mean millions, and this is done within one request.
BULK_LIMIT = 500
_MOST_NAMED = 1000
_NAMED_AT_ONCE = 8
_FAR_AHEAD = 1e11
_NOT_ALLOWED = "not yours to change"
_GONE = "it no longer exists"


def _seen_at(request: HttpRequest) -> float:
    """When the page that has the button showed the runs, by the database's clock."""
    with suppress(ValueError):
        if 0 < (seen_at := float(request.POST.get("seen", ""))) < _FAR_AHEAD:
            return seen_at
    return _FAR_AHEAD


def _with_items_to_retry(chosen: Runs) -> set[int]:
    """Those whose pages offer Retry failed items."""
    completed = chosen.filter(status=RunStatus.COMPLETED).order_by().values("pk")
    # Most runs have no failures, and need not be read.
    failing = list(StepRun.objects.filter(run__in=completed, failed__gt=0).values_list("run", flat=True).distinct())
    found: set[int] = set()
    for batch in in_batches(failing):
        runs = list(read(methodcaller("readable_runs", batch)).values())
        attention = Attention(runs)
        found.update(run.id for run in runs if Action.RETRY_FAILED in attention.actions(run))
    return found


class Outcomes:
    """Owns the ids of the runs that one action has done, found done, and skipped for each reason."""

    def __init__(self, verb: str, link: Callable[[int], str]) -> None:
        self.done: list[int] = []
        self.already_done: list[int] = []
        self._skipped: dict[str, list[int]] = defaultdict(list)
        self._verb = verb
        self._link = link

    def skip(self, run_id: int, reason: str) -> None:
        # Runs are grouped by reason, so one that names its own run must not set it apart.
        self._skipped[reason.replace(f"Run {run_id} ", "It ").rstrip(".")].append(run_id)

    def messages(self) -> Iterator[tuple[int, str]]:
        if self.done:
            yield messages.SUCCESS, self._sentence(self._verb.capitalize(), self.done)
        if self.already_done:
            yield messages.INFO, self._sentence(f"Already {self._verb}:", self.already_done)
        by_size = sorted(self._skipped.items(), key=lambda group: -len(group[1]))
        sentences = [self._sentence("Skipped", run_ids, f": {reason}") for reason, run_ids in by_size]
        yield from ((messages.WARNING, sentence) for sentence in sentences[:_NAMED_AT_ONCE])
        if others := sentences[_NAMED_AT_ONCE:]:
            summary = f"Skipped {counted(sum(len(ids) for _, ids in by_size[_NAMED_AT_ONCE:]), 'more run')}."
            yield messages.WARNING, _folded(summary, format_html_join("", "<div>{}</div>", zip(others)))

    def _sentence(self, verb: str, run_ids: Sequence[int], reason: str = "") -> str:
        links = format_html_join(", ", "{}", zip(map(self._link, sorted(run_ids)[:_MOST_NAMED])))
        if len(run_ids) == 1:
            return format_html("{} run {}{}.", verb, links, reason)
        if len(run_ids) <= _NAMED_AT_ONCE:
            return format_html("{} {} ({}){}.", verb, counted(len(run_ids), "run"), links, reason)
        rest = f", and {len(run_ids) - _MOST_NAMED:,} more" if len(run_ids) > _MOST_NAMED else ""
        return _folded(f"{verb} {counted(len(run_ids), 'run')}{reason}.", format_html("{}{}", links, rest))


def _folded(summary: str, rest: str) -> str:
    return format_html("<details><summary>{}</summary> {}</details>", summary, rest)


def _permission_check(action: str) -> Callable[..., bool]:
    def has_permission(self: ReadOnlyAdmin, request: HttpRequest, obj: WorkflowRun | None = None) -> bool:
        return request.user.has_perm(f"{self.opts.app_label}.{get_permission_codename(action, self.opts)}")

    return has_permission


def _for_the_list(action: Action) -> Callable[..., None]:
    @admin.action(permissions=[OPERATIONS[action].permission], description=f"{action.capitalize()} selected runs")
    def apply(self: "BulkActionsAdmin", request: HttpRequest, queryset: Runs) -> None:
        self._apply_to_chosen(request, queryset, action)

    return apply


class BulkActionsAdmin(ReadOnlyAdmin):
    actions = ["retry", "pause", "resume", "cancel", "delete_selected"]

    retry, pause, resume = map(_for_the_list, (Action.RETRY, Action.PAUSE, Action.RESUME))
    has_retry_permission = _permission_check("retry")
    has_cancel_permission = _permission_check("cancel")
    has_pause_permission = _permission_check("pause")
    has_signal_permission = _permission_check("signal")
    has_update_permission = _permission_check("update")
    has_skip_permission = _permission_check("skip")
    has_start_permission = _permission_check("start")

    def may(self, request: HttpRequest, permission: str, run: WorkflowRun) -> bool:
        return bool(getattr(self, f"has_{permission}_permission")(request, run))

    @admin.action(permissions=["cancel"], description="Cancel selected runs")
    def cancel(self, request: HttpRequest, queryset: Runs) -> HttpResponse | None:
        if request.POST.get("post"):
            self._apply_to_chosen(request, queryset, Action.CANCEL)
            return None
        outcomes = Outcomes("cancelled", self.run_link)
        runs = list(self._applicable(request, self._chosen(request, queryset, outcomes), Action.CANCEL, outcomes))
        title = f"Cancel {counted(len(runs), 'run')}?"
        return self._confirm(request, "cancel", outcomes, title=title, runs=runs, back=request.get_full_path())

    @admin.action(permissions=["delete"], description="Delete selected runs")
    def delete_selected(self, request: HttpRequest, queryset: Runs) -> HttpResponse | None:
        outcomes = Outcomes("deleted", "#{}".format if request.POST.get("post") else self.run_link)
        chosen = self._chosen(request, queryset, outcomes)
        runs = list(chosen.order_by(Case(When(status__in=FINISHED, root=None, then=0), default=1), "pk")[:BULK_LIMIT])
        if len(runs) == BULK_LIMIT:
            self._mention_the_rest(request, chosen.count() - BULK_LIMIT)
        if not request.POST.get("post"):
            return self._confirm_deletion(request, runs, outcomes, request.get_full_path())
        self._delete(request, runs, outcomes)
        return None

    def delete_one(self, request: HttpRequest, run: WorkflowRun) -> HttpResponse:
        back = self.run_url("change", run.pk)
        if request.method != "POST":
            return self._confirm_deletion(request, [run], Outcomes("deleted", self.run_link), back)
        is_deleted = self._delete(request, [run], Outcomes("deleted", "#{}".format))
        return HttpResponseRedirect(self.run_url("changelist") if is_deleted else back)

    def _chosen(self, request: HttpRequest, filtered: Runs, outcomes: Outcomes) -> Runs:
        """A run that was ticked counts even if it has since stopped matching the list's filters."""
        if request.POST.get("select_across") == "1":
            return filtered
        ticked = set(filter(None, map(id_in, request.POST.getlist(ACTION_CHECKBOX_NAME))))
        runs: Runs = self.get_queryset(request).filter(pk__in=ticked)
        for run_id in sorted(ticked.difference(runs.values_list("pk", flat=True))):
            outcomes.skip(run_id, _GONE)
        return runs

    def _mention_the_rest(self, request: HttpRequest, count: int) -> None:
        if count:
            left = f"An action takes {BULK_LIMIT} runs at a time, so it left out {counted(count, 'run')}."
            self.message_user(request, f"{left} Repeat it for the rest.", messages.WARNING)

    def _applicable(
        self, request: HttpRequest, chosen: Runs, action: Action, outcomes: Outcomes
    ) -> Iterator[WorkflowRun]:
        """Up to the limit. A run that must be skipped does not count against it, so a repeat gets further."""
        operation, seen_at, candidates, is_retry = OPERATIONS[action], _seen_at(request), [], action is Action.RETRY
        retried = set(chosen.filter(retried_at__gt=seen_at).values_list("pk", flat=True) if is_retry else ())
        tolerant = _with_items_to_retry(chosen) if is_retry else set()
        # A run that has been retried and has failed again comes last.
        in_turn = chosen.order_by("finished_at", "pk")
        for run_id, status, finished_at in in_turn.values_list("pk", "status", "finished_at"):
            if status in operation.outcome or run_id in retried:
                outcomes.already_done.append(run_id)
            elif is_retry and status == RunStatus.FAILED and finished_at and finished_at.timestamp() > seen_at + 1e-6:
                outcomes.skip(run_id, "it has failed since that page was shown, so look at it first")
            elif status in action.statuses:
                candidates.append(run_id)
            elif run_id in tolerant:
                outcomes.skip(run_id, "completed with failed items, so press Retry failed items on the run's page")
            else:
                outcomes.skip(run_id, refusal(action, status))
        taken, left = 0, len(candidates)
        for batch in in_batches(candidates):
            records, runs = read(methodcaller("readable_runs", batch)), self.get_queryset(request).in_bulk(batch)
            for run_id in batch:
                if taken == BULK_LIMIT:
                    self._mention_the_rest(request, left)
                    return
                left -= 1
                if run_id not in runs:
                    outcomes.skip(run_id, _GONE)
                elif not self.may(request, operation.permission, runs[run_id]):
                    outcomes.skip(run_id, _NOT_ALLOWED)
                elif run_id in records and (obstacle := action.obstacle(records[run_id])):
                    outcomes.skip(run_id, obstacle)
                else:
                    taken += 1
                    yield runs[run_id]

    def _apply_to_chosen(self, request: HttpRequest, filtered: Runs, action: Action) -> None:
        outcomes = Outcomes(OPERATIONS[action].done, self.run_link)
        self._apply(request, action, self._chosen(request, filtered, outcomes), outcomes)

    def apply_to_one(self, request: HttpRequest, run: WorkflowRun, action: Action) -> HttpResponse:
        chosen = self.get_queryset(request).filter(pk=run.pk)
        self._apply(request, action, chosen, Outcomes(OPERATIONS[action].done, self.run_link))
        return HttpResponseRedirect(self.run_url("change", run.pk))

    def _apply(self, request: HttpRequest, action: Action, chosen: Runs, outcomes: Outcomes) -> None:
        for run in self._applicable(request, chosen, action, outcomes):
            try:
                if perform(action, run.pk, _seen_at(request)):
                    outcomes.done.append(run.pk)
                elif action is Action.RETRY:  # by a request that came at the same moment
                    outcomes.already_done.append(run.pk)
                else:
                    outcomes.skip(run.pk, "its status has just changed")
            except QueuetyError as error:
                outcomes.skip(run.pk, str(error))
        self._report(request, outcomes)

    def _report(self, request: HttpRequest, outcomes: Outcomes) -> None:
        for level, message in outcomes.messages():
            self.message_user(request, message, level)

    def _confirm(self, request: HttpRequest, action: str, outcomes: Outcomes, **context: Any) -> HttpResponse:
        left_out = [message for _, message in outcomes.messages()]
        return self.render(request, "confirm_runs", action=action, left_out=left_out, **context)

    def _delete_allowed(
        self, request: HttpRequest, runs: Sequence[WorkflowRun], outcomes: Outcomes, *, dry_run: bool
    ) -> tuple[list[Any], int]:
        """Those of the runs that go, and how many go with their families."""
        allowed = {run.pk: run for run in runs if self.has_delete_permission(request, run)}
        result = delete_runs(allowed, newest=id_in(request.POST.get("newest", "")), dry_run=dry_run)
        refused = {run.pk: _NOT_ALLOWED for run in runs if run.pk not in allowed}
        for run_id, reason in (refused | result.skipped).items():
            outcomes.skip(run_id, reason)
        return [allowed[run_id] for run_id in result.deleted], result.runs

    def _confirm_deletion(
        self, request: HttpRequest, runs: Sequence[WorkflowRun], outcomes: Outcomes, back: str
    ) -> HttpResponse:
        """The form names only the runs that it says will go."""
        newest = WorkflowRun.objects.aggregate(newest=Max("pk"))["newest"]
        doomed, count = self._delete_allowed(request, runs, outcomes, dry_run=True)
        roots = [run for run in doomed if run.root_id is None]
        relatives = dict(WorkflowRun.objects.filter(root__in=roots).values_list("root").annotate(Count("pk")))
        for root in roots:
            root.relatives = relatives.get(root.pk, 0)
        title = f"Delete {counted(count, 'run')}?"
        return self._confirm(request, "delete_selected", outcomes, title=title, runs=roots, newest=newest, back=back)

    def _delete(self, request: HttpRequest, runs: Sequence[WorkflowRun], outcomes: Outcomes) -> bool:
        deleted, count = self._delete_allowed(request, runs, outcomes, dry_run=False)
        if deleted:
            self.log_deletions(request, deleted)  # type: ignore[arg-type]
            self.message_user(request, f"Deleted {counted(count, 'run')}.", messages.SUCCESS)
        self._report(request, outcomes)
        return bool(deleted)
