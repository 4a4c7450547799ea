"""What `manage.py queuety` shows of sources, and does to their runs."""

import io
import json

import pytest
from django.core.management import CommandError, call_command

from django_queuety.models import Branch, FailedAttempt, StepRun, Value, WorkflowRun
from django_queuety.sources import rows
from django_queuety.testing import drain
from queuety_celery import workflow, workflow_status
from queuety_celery.records.sources import PageRead
from testproject.backfill.models import Account

from ..support.letters import LETTERS, broken, over_letters, watch_loads
from ..support.runs import Slots

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def _nothing_is_broken():
    broken.clear()


def queuety(*arguments, out=None):
    out = out or io.StringIO()
    call_command("queuety", *arguments, stdout=out, stderr=out)
    return out.getvalue()


def accounts(state):
    return Account.objects.all()


def close_all(state, chunk):
    Account.objects.all().delete()


@pytest.mark.parametrize(
    ("estimate", "line"),
    [
        (40, f"[##{'.' * 22}] 4/10 read so far of about 40"),
        (None, f"[{'?' * 24}] 4/10 read so far"),
    ],
)
def test_status_list_and_wait_show_how_far_a_source_has_been_read(estimate, line):
    slots = Slots(run_id := over_letters(run=False, chunk_size=4))
    slots.report(slots.claim(), PageRead(0, ['"a"'] * 10, "10", estimate))
    slots.succeed(next(leased for leased in iter(slots.claim, None) if not leased.is_read))
    assert f"work {line}\n" in queuety("status", run_id)
    assert f"  {line[27:]}  " in queuety("list")
    progress = json.loads(queuety("status", run_id, "--json"))["progress"]
    assert (progress["total"], progress["estimated_total"], progress["more_to_read"]) == (10, estimate, True)
    with pytest.raises(CommandError):
        queuety("status", run_id, "--wait", "--timeout=0", out=(out := io.StringIO()))
    assert out.getvalue() == f"{line}  work: running (no_worker)\n"


def test_status_counts_skipped_rows():
    Account.objects.bulk_create(Account() for _ in range(5))
    run_id = workflow("gone").for_each(rows(accounts), close_all, chunk_size=2).dispatch()
    drain()
    assert f"[{'#' * 24}] 5/5, 3 skipped\n" in queuety("status", run_id)


def test_status_shows_the_traceback_of_a_source_until_a_retry_has_read_it():
    broken.add(10)
    run_id = over_letters()
    shown = queuety("status", run_id)
    assert "source    page 2: ConnectionError: no letters after 10\n" in shown and "raise ConnectionError" in shown
    facts = json.loads(queuety("status", run_id, "--json"))
    assert (facts["failures"], facts["source_failure"]["page"]) == ([], 2)
    broken.clear()
    queuety("retry", run_id)
    drain()
    facts = json.loads(queuety("status", run_id, "--json"))
    assert (facts["status"], facts["progress"]["succeeded"], facts["source_failure"]) == ("completed", 26, None)


def test_retry_failed_takes_the_failures_of_a_source_that_keeps_no_results():
    broken.update("cx")
    run_id = over_letters(mode="all_settled", keep_results=False, chunk_size=4)
    assert "branch 23: PermanentError: cannot shout x" in queuety("status", run_id)
    broken.clear()
    linked = json.loads(queuety("retry-failed", run_id, "--json"))["id"]
    drain()
    assert (workflow_status(linked).status, workflow_status(linked).progress.succeeded) == ("completed", 2)


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_the_results_of_a_source_are_read_only_for_show_state_and_then_as_they_are_printed(monkeypatch, form):
    class Output(io.StringIO):
        loaded_by_the_second = None

        def write(self, text):
            if '"output": "B"' in text:
                self.loaded_by_the_second = max(loaded)
            return super().write(text)

    broken.add("z")
    run_id = over_letters(mode="all_settled")
    loaded = watch_loads(monkeypatch)
    queuety("status", run_id, "--wait", *form)
    assert loaded == []
    printed = queuety("status", run_id, "--show-state", *form, out=(out := Output()))
    assert out.loaded_by_the_second < 6
    document = json.loads(printed[printed.index("{\n") :])
    done = (document["state"] if form else document)["done"]
    assert [result["item"] for result in done["results"] + done["failures"]] == list(LETTERS)


@pytest.mark.parametrize("keep_results", [True, False])
def test_pruning_leaves_nothing_of_a_source(keep_results):
    broken.update(["c", 20])
    over_letters(mode="all_settled", keep_results=keep_results)
    tables = (WorkflowRun, StepRun, Branch, FailedAttempt, Value)
    assert all(table.objects.exists() for table in tables) and FailedAttempt.objects.filter(index=-3).exists()
    queuety("prune", "--older-than=0", "--include-failed")
    assert not any(table.objects.exists() for table in tables)
