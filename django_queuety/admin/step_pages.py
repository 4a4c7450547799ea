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
from . import branches
from .branches import BranchPage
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
    step_run, form = subject.step(number), BranchFilter(query)
    form.full_clean()
    spec, start = subject.spec(step_run), form.cleaned_data.get("start") or 0
    chosen, page = _listed(subject, step_run, form, start)
    # Only then are the indexes consecutive, so that the page before can be worked out.
    consecutive = not chosen and step_run.end == step_run.total and step_run.keeps_results
    has_failures = subject.retries.unresolved(step_run) > 0
    has_pace = step_run.status is StepStatus.OPEN and spec.fans_out
    return {
        "title": f"Step {step_run.name}",
        "subject": subject,
        "run": subject.run,
        "step_run": step_run,
        "outline": Outline(subject, spec, step_run.track),
        "controls": applicable_controls(subject, step_run, permissions),
        "step_query": query.urlencode(),
        # A search or a sort looks through far more than a page, so it is not repeated every moment.
        "refresh_ms": None if chosen.keys() & {"item", "slowest"} else refresh_ms(subject.run, step_run),
        "pace": workflow_status(subject.run.id).progress if has_pace else None,
        "is_searchable": _is_searchable(subject, step_run),
        "chosen": chosen,
        "chosen_query": f"?{urlencode(chosen)}" if chosen else "",
        "durations_examined": branches.DURATIONS_EXAMINED,
        "failures_examined": branches.FAILURES_EXAMINED,
        "step_status": step_status(subject, step_run),
        "reads": step_run.source and SourceReads(subject, step_run, step_run.source),
        "failed_reads": FailedAttempt.objects.of_reads(step_run)[:_ATTEMPTS_SHOWN] if step_run.source else [],
        "form": form,
        "start": start,
        "failures": has_failures and branches.Failures(subject, step_run, BranchStatus.FAILED, has_examples=False),
        "page": page,
        "has_troubled": any(branch.is_troubled for branch in page.branches),
        "previous_start": max(start - branches.PAGE_SIZE, 0) if start and consecutive else None,
    }


def _listed(subject: Subject, step_run: StepRun, form: BranchFilter, start: int) -> tuple[dict[str, str], BranchPage]:
    """What has narrowed the list, which its links and forms keep, and the page. A short one may still have a next."""
    given = form.cleaned_data
    if search := form.search(subject, step_run):
        indexes, next_start = search.some(start, branches.PAGE_SIZE)
        page = BranchPage(branches.branches_at(subject, step_run, indexes), next_start)
        return {"item": given["item"]} | ({"exact": "1"} if given["exact"] else {}), page
    if given.get("slowest"):
        return {"slowest": "1"}, branches.slowest_page(subject, step_run, start)
    if error := given.get("error"):
        return {"error": error}, branches.error_page(subject, step_run, error, start)
    status = given.get("status")
    return {"status": status} if status else {}, branches.branch_page(subject, step_run, status, start)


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
