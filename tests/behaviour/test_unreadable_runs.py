"""An operator can always see, cancel and delete a run that this code cannot read."""

import io

import pytest
from django.core.management import call_command

from django_queuety.models import WorkflowRun
from django_queuety.pruning import delete_runs
from django_queuety.testing import drain
from queuety_celery import cancel_workflow, workflow, workflow_status

from ..support import handlers, sagas
from ..support.admin import bulk
from ..support.unreadable import BROKEN, DEFINITIONS, NEWER, says_why, spoil, stored_definition

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]

empty = workflow("unreadable", max_attempts=2)
SIMPLE = {
    "running": empty.for_each("items", handlers.scripted),
    "waiting": empty.wait_for_signal("go").then(handlers.step),
}
WITH_CLEANUP = {
    "compensation": (sagas.saga("a", "go?"), ["a", "undo a"]),
    "hook": (empty.wait_for_signal("go").on_cancel(sagas.tidy), ["tidy"]),
    "children": (sagas.over(sagas.saga("a", "go?")), ["a", "undo a"]),
}


def status(run_id):
    return WorkflowRun.objects.values_list("status", flat=True).get(pk=run_id)


def started(flow):
    run_id = flow.dispatch({"items": [1]})
    drain()
    return run_id


@pytest.mark.parametrize("shape", SIMPLE)
@pytest.mark.parametrize("how", DEFINITIONS)
def test_the_status_says_why_the_definition_cannot_be_read(how, shape):
    run_id = SIMPLE[shape].dispatch({"items": [1]})
    spoil(run_id, how)
    shown = workflow_status(run_id)
    assert shown.status == shape
    assert says_why(shown.notice, how), shown.notice


@pytest.mark.parametrize("through", ["function", "command", "admin"])
@pytest.mark.parametrize("how", NEWER + BROKEN)
def test_it_can_be_cancelled_and_then_deleted(admin_client, how, through):
    runs = [flow.dispatch({"items": [1]}) for flow in SIMPLE.values()]
    for run_id in runs:
        spoil(run_id, how)
        if through == "function":
            assert cancel_workflow(run_id)
        elif through == "command":
            call_command("queuety", "cancel", str(run_id), stdout=io.StringIO())
    if through == "admin":
        bulk(admin_client, "cancel", runs)
    assert [status(run_id) for run_id in runs] == ["cancelled"] * 2
    assert delete_runs(runs).deleted == runs
    assert not WorkflowRun.objects.exists()


@pytest.mark.parametrize("cleanup", WITH_CLEANUP)
@pytest.mark.parametrize("how", NEWER)
def test_a_first_cancel_leaves_the_cleanup_of_a_newer_run_to_code_that_can_read_it(how, cleanup):
    flow, history = WITH_CLEANUP[cleanup]
    run_id = started(flow)
    upgrade = spoil(run_id, how)
    assert cancel_workflow(run_id)
    assert status(run_id) in ("running", "waiting")
    upgrade()
    drain()
    assert set(WorkflowRun.objects.values_list("status", flat=True)) == {"cancelled"}
    assert sagas.history() == history


@pytest.mark.parametrize("cleanup", WITH_CLEANUP)
@pytest.mark.parametrize("how", NEWER + BROKEN)
def test_a_run_with_cleanup_is_ended_without_it_by_a_second_cancel_or_if_it_is_broken_by_the_first(how, cleanup):
    run_id = started(WITH_CLEANUP[cleanup][0])
    spoil(run_id, how)
    for _ in range(2 if how in NEWER else 1):
        assert cancel_workflow(run_id)
    assert status(run_id) == "cancelled"
    drain()  # its children hear of it
    assert delete_runs([run_id]).deleted == [run_id]
    assert not WorkflowRun.objects.exists()


def test_a_stored_definition_leaves_out_defaults_so_that_older_code_can_read_it():
    text = stored_definition(workflow("lean").for_each("items", handlers.scripted, timeout=7).dispatch({"items": [1]}))
    assert '"timeout":7' in text
    unused = ["rate_limit", "rate_key", "per_slot", "interrupt", "atomic", "max_concurrency", "quorum", "on_cancel"]
    assert [name for name in unused if f'"{name}"' in text] == []
