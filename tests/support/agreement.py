"""Holding the status, the command and the admin to the same answers about runs that are at rest."""

import csv
import io
from collections import defaultdict

from django.http import HttpRequest

from django_queuety.admin.attention import needing_a_person
from django_queuety.exports import failures_csv
from django_queuety.models import WorkflowRun
from queuety_celery import Action, find_workflows

from .admin import url, words
from .command import as_json, queuety


def csv_rows(response):
    return list(csv.DictReader(io.StringIO(response.getvalue().decode("utf-8-sig"), newline="")))


def check_agreement(client, of_each_state=2):
    """`client` is a superuser's. It gives the number of different states that it found."""
    listed_under = {
        run_id: need
        for need, condition in needing_a_person(HttpRequest()).items()
        for run_id in WorkflowRun.objects.filter(condition).values_list("pk", flat=True)
    }
    by_state = defaultdict(list)
    for status in find_workflows():
        assert listed_under.get(status.id) == status.needs, f"run {status.id} needs {status.needs}"
        has = status.parent_id, status.source_id, status.unresolved_failures, status.failures_below
        is_mended = status.current_error != status.error
        by_state[status.name, status.status, status.needs, is_mended, *status.actions, *map(bool, has)].append(status)
    for statuses in by_state.values():
        for status in statuses[:of_each_state]:
            _check_command(status)
            _check_pages(client, status)
            _check_downloads(client, status)
    return len(by_state)


def _check_command(status):
    facts = as_json("status", str(status.id))
    for name in ("status", "needs", "current_error", "unresolved_failures", "failures_below", "actions"):
        assert facts[name] == getattr(status, name), f"the command's {name} of run {status.id}"
    lines = queuety("status", str(status.id)).out
    assert (f"{status.unresolved_failures:,} unresolved" in lines) == bool(status.unresolved_failures), lines


def _check_pages(client, status):
    page = client.get(url("change", status.id)).text
    offered = [action for action in Action if f'action="{url(action, status.id)}"' in page]
    assert offered == status.actions, f"the buttons of run {status.id}"
    assert " ".join((status.current_error or "").split()) in words(page), f"the banner of run {status.id}"
    assert (f"{status.failures_below:,} unresolved" in page) == bool(status.failures_below), f"below run {status.id}"
    row = client.get(url("changelist"), {"q": f"#{status.id}"}).text
    count = f'?run={status.id}">{status.unresolved_failures:,}<'
    assert (count in row) == bool(status.unresolved_failures), f"the row of run {status.id}"


def _check_downloads(client, status):
    """The count comes from counters, and the files from the branches' rows."""
    rows = csv_rows(failures_csv([status.id]))
    assert rows == csv_rows(client.get(url("download_all_failures"), {"run": status.id})), f"run {status.id}'s files"
    assert len(rows) == status.unresolved_failures, f"run {status.id}: {status.unresolved_failures} and {rows}"
