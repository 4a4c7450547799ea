"""What the page of a step, and the page of one of its branches, show."""

from typing import Any

from django import forms
from django.http import Http404, QueryDict

from queuety_celery.records import BranchStatus

from ..templatetags.queuety_admin import segments
from . import branches
from .reads import failed_reads, source_reads
from .subject import Subject
from .timeline import controls_of, describe_work, outline, step_status

LARGEST_INDEX = 2**31 - 1
_ATTEMPTS_SHOWN = 20


class BranchFilter(forms.Form):
    status = forms.TypedChoiceField(
        choices=[(status, status) for status in BranchStatus], coerce=BranchStatus, required=False, empty_value=None
    )
    error = forms.CharField(required=False)
    start = forms.IntegerField(min_value=0, max_value=LARGEST_INDEX, required=False)


def step_page(subject: Subject, number: int, query: QueryDict) -> dict[str, Any]:
    step_run = subject.step(number)
    form = BranchFilter(query)
    form.full_clean()
    status, error = form.cleaned_data.get("status"), form.cleaned_data.get("error")
    start = form.cleaned_data.get("start") or 0
    if error:
        status, page = BranchStatus.FAILED, branches.error_page(subject, step_run, error, start)
    else:
        page = branches.branch_page(subject, step_run, status, start)
    # Only then are the indexes consecutive, so that the page before can be worked out.
    consecutive = status is None and step_run.end == step_run.total and step_run.keeps_results
    shown_status = step_status(subject, step_run.status)
    return {
        "title": f"Step {step_run.name}",
        "subject": subject,
        "run": subject.run,
        "step_run": step_run,
        "outline": outline(subject, subject.spec(step_run), step_run.track),
        "step_status": shown_status,
        "reads": source_reads(step_run, shown_status),
        "failed_reads": failed_reads(step_run),
        "form": form,
        "chosen_status": status,
        "chosen_error": error,
        "start": start,
        "tabs": segments(step_run),
        "failures": [found for found in branches.failures(subject, step_run) if found.status is BranchStatus.FAILED],
        "page": page,
        "previous_start": max(start - branches.PAGE_SIZE, 0) if start and consecutive else None,
        "examined": branches.FAILURES_EXAMINED if error and step_run.failed > branches.FAILURES_EXAMINED else None,
    }


def branch_page(subject: Subject, number: int, index: int) -> dict[str, Any]:
    step_run = subject.step(number)
    branch = branches.one_branch(subject, step_run, index) if index <= LARGEST_INDEX else None
    if branch is None:
        forgotten = "" if step_run.keeps_results else " It keeps no results, so one that has succeeded has no page."
        raise Http404(f"The step has no such branch.{forgotten}")
    work = subject.spec(step_run).work(index)
    attempts = list(branches.failed_attempts(step_run).filter(index=index).order_by("-id")[: _ATTEMPTS_SHOWN + 1])
    return {
        "title": f"Branch {index} of {step_run.name}",
        "subject": subject,
        "run": subject.run,
        "step_run": step_run,
        "branch": branch,
        "outline": {"does": describe_work(subject, work), "controls": controls_of(work)},
        "key": step_run.branch_key(index),
        "attempts": attempts[:_ATTEMPTS_SHOWN],
        "has_earlier_attempts": len(attempts) > _ATTEMPTS_SHOWN,
    }
