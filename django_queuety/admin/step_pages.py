"""What the page of a step, and the page of one of its branches, show."""

from typing import Any

from django import forms
from django.http import Http404, QueryDict
from django.utils.http import urlencode

from queuety_celery.records.branches import BranchStatus
from queuety_celery.records.runs import StepRun, StepStatus
from queuety_celery.status.runs import workflow_status

from ..masking import is_secret
from ..models import FailedAttempt
from ..templatetags.queuety_admin import segments
from . import branches
from .controls import applicable_controls
from .history import skipped_by
from .item_phrase import Phrase
from .item_search import ItemSearch
from .run_page import refresh_ms
from .subject import Subject
from .timeline import Outline, SourceReads, controls_of, describe_work, step_status

LARGEST_INDEX = 2**31 - 1
_ATTEMPTS_SHOWN = 20


class BranchFilter(forms.Form):
    status = forms.TypedChoiceField(
        choices=[(status, status) for status in BranchStatus], coerce=BranchStatus, required=False, empty_value=None
    )
    error = forms.CharField(required=False)
    item = forms.CharField(required=False, max_length=500)
    exact = forms.BooleanField(required=False)
    slowest = forms.BooleanField(required=False)
    start = forms.IntegerField(min_value=0, max_value=LARGEST_INDEX, required=False)

    def search(self, subject: Subject, step_run: StepRun) -> ItemSearch | None:
        """If there is a phrase, and the step's items may be searched."""
        if not (step_run.items and _is_searchable(subject, step_run) and (text := self.cleaned_data.get("item"))):
            return None
        return ItemSearch(step_run.items, subject.run.family, Phrase(text, is_exact=self.cleaned_data["exact"]))


def _is_searchable(subject: Subject, step_run: StepRun) -> bool:
    return step_run.items is not None and not is_secret(subject.keys.of_items(step_run))


def step_page(subject: Subject, number: int, query: QueryDict, permissions: set[str]) -> dict[str, Any]:
    step_run = subject.step(number)
    form = BranchFilter(query)
    form.full_clean()
    status, error = form.cleaned_data.get("status"), form.cleaned_data.get("error")
    start = form.cleaned_data.get("start") or 0
    spec = subject.spec(step_run)
    search, by_duration = form.search(subject, step_run), form.cleaned_data.get("slowest")
    phrase = form.cleaned_data["item"] if search else ""
    # `chosen` is what has narrowed the list, which its links and forms keep.
    if search:
        chosen = {"item": phrase} | ({"exact": "1"} if form.cleaned_data["exact"] else {})
        status, error, page = None, None, _search_page(subject, step_run, search, start)
    elif by_duration:
        chosen = {"slowest": "1"}
        status, error, page = None, None, branches.slowest_page(subject, step_run, start)
    elif error:
        chosen = {"error": error}
        status, page = BranchStatus.FAILED, branches.error_page(subject, step_run, error, start)
    else:
        chosen = {"status": status} if status else {}
        page = branches.branch_page(subject, step_run, status, start)
    # Only then are the indexes consecutive, so that the page before can be worked out.
    consecutive = not (status or phrase or by_duration) and step_run.end == step_run.total and step_run.keeps_results
    return {
        "title": f"Step {step_run.name}",
        "subject": subject,
        "run": subject.run,
        "step_run": step_run,
        "outline": Outline(subject, spec, step_run.track),
        "controls": applicable_controls(subject, step_run, permissions),
        "step_query": query.urlencode(),
        # A search or a sort looks through far more than a page, so it is not repeated every moment.
        "refresh_ms": None if phrase or by_duration else refresh_ms(subject.run, step_run),
        "pace": workflow_status(subject.run.id).progress
        if step_run.status is StepStatus.OPEN and spec.fans_out
        else None,
        "is_searchable": _is_searchable(subject, step_run),
        "phrase": phrase,
        "chosen": chosen,
        "search_query": urlencode(chosen) if search else "",
        "by_duration": by_duration and not phrase,
        "durations_examined": branches.DURATIONS_EXAMINED if step_run.total > branches.DURATIONS_EXAMINED else None,
        "step_status": step_status(subject, step_run),
        "reads": step_run.source and SourceReads(subject, step_run, step_run.source),
        "failed_reads": FailedAttempt.objects.of_reads(step_run)[:_ATTEMPTS_SHOWN] if step_run.source else [],
        "form": form,
        "chosen_status": status,
        "chosen_error": error,
        "start": start,
        "tabs": segments(step_run),
        "failures": [branches.Failures(step_run, BranchStatus.FAILED)] if step_run.failed else [],
        "page": page,
        "has_troubled": any(branch.is_troubled for branch in page.branches),
        "previous_start": max(start - branches.PAGE_SIZE, 0) if start and consecutive else None,
        "examined": branches.FAILURES_EXAMINED if error and step_run.failed > branches.FAILURES_EXAMINED else None,
    }


def branch_page(subject: Subject, number: int, index: int, permissions: set[str]) -> dict[str, Any]:
    step_run = subject.step(number)
    found = branches.branches_at(subject, step_run, [index] if index <= LARGEST_INDEX else [])
    if not found:
        forgotten = "" if step_run.keeps_results else " It keeps no results, so one that has succeeded has no page."
        raise Http404(f"The step has no such branch.{forgotten}")
    branch, work = found[0], subject.spec(step_run).work(index)
    failed = FailedAttempt.objects.of_step(step_run).filter(index=index)
    attempts = list(failed.order_by("-id")[:_ATTEMPTS_SHOWN])
    count = len(attempts) if len(attempts) < _ATTEMPTS_SHOWN else failed.count()
    return {
        "title": f"Branch {index} of {step_run.name}",
        "subject": subject,
        "run": subject.run,
        "step_run": step_run,
        "branch": branch,
        "outline": {"does": describe_work(subject, work), "controls": controls_of(work)},
        "skipped_by": branch.row.status is BranchStatus.SKIPPED and skipped_by(step_run, index),
        "key": step_run.branch_key(index),
        "controls": applicable_controls(subject, step_run, permissions if branch.is_troubled else set()),
        # An attempt's own number starts again after a retry.
        "attempts": list(zip(range(count, 0, -1), attempts, strict=False)),
        "has_earlier_attempts": count > _ATTEMPTS_SHOWN,
    }


def _search_page(subject: Subject, step_run: StepRun, search: ItemSearch, start: int) -> branches.BranchPage:
    """A page may be short and still have a next one."""
    indexes, next_start = search.some(start, branches.PAGE_SIZE)
    return branches.BranchPage(branches.branches_at(subject, step_run, indexes), next_start)
