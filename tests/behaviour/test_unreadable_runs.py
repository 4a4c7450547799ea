"""An operator can always see, cancel and delete a run that this code cannot read."""

import io

import pytest
from django.core.management import call_command
from django.urls import reverse

from django_queuety.models import Branch, StepRun, WorkflowRun
from django_queuety.pruning import delete_runs
from django_queuety.testing import drain
from queuety_celery import cancel_workflow, workflow, workflow_status

from ..support import handlers, sagas
from ..support.admin import bulk, links, listed, press, staff_client, text, url
from ..support.command import as_json, queuety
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
        bulk(admin_client, "cancel", runs, post="yes")
    assert [status(run_id) for run_id in runs] == ["cancelled"] * 2
    assert delete_runs(runs).deleted == runs
    assert not WorkflowRun.objects.exists()


@pytest.mark.parametrize("how", NEWER + BROKEN)
def test_its_pages_say_why_and_have_the_buttons_to_cancel_and_delete_it(admin_client, how):
    run_id = started(empty.for_each("items", handlers.scripted).wait_for_signal("go"))
    spoil(run_id, how)
    page = url("change", run_id)
    assert listed(admin_client) == [run_id]
    for address in (page, url("live", run_id), url("step", run_id, 1), url("download_state", run_id)):
        assert says_why(text(admin_client, address).partition("are not shown.")[2], how)
    branch = reverse("admin:django_queuety_branch_change", args=[Branch.objects.earliest("id").pk])
    assert admin_client.get(branch).url == page
    cancel = f'action="{url("cancel", run_id)}"'
    assert cancel in admin_client.get(page).text and cancel not in staff_client("view_workflowrun").get(page).text
    assert url("delete", run_id) not in links(admin_client, page)

    assert "Skipped" in press(admin_client, url("pause", run_id))[0]
    assert "Cancelled" in press(admin_client, url("cancel", run_id))[0]
    assert url("delete", run_id) in links(admin_client, page) and cancel not in admin_client.get(page).text
    assert "Delete 1 run?" in text(admin_client, url("delete", run_id))
    assert press(admin_client, url("delete", run_id)) == ["Deleted 1 run."]


def test_a_damaged_step_run_leaves_the_progress_of_other_runs_in_the_list(admin_client):
    damaged, _ = started(SIMPLE["running"]), started(SIMPLE["running"])
    StepRun.objects.filter(run=damaged).update(state='{"cut off')
    assert text(admin_client, url("changelist")).count("1 of 1") == 1
    assert "cannot be read" in text(admin_client, url("change", damaged))


def test_the_command_goes_on_past_an_unreadable_run_that_is_already_cancelled():
    damaged, other = (SIMPLE["waiting"].dispatch() for _ in range(2))
    spoil(damaged, "broken state")
    cancel_workflow(damaged)
    call_command("queuety", "cancel", str(damaged), str(other), stdout=io.StringIO())
    assert status(other) == "cancelled"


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


def test_the_commands_json_lists_a_run_that_it_has_cancelled_but_cannot_read():
    run_id = workflow("w").then(handlers.step).dispatch()
    spoil(run_id, "broken state")
    assert as_json("cancel", str(run_id)) == [{"id": run_id, "changed": True, "refused": None}]


def test_a_wait_that_times_out_still_names_the_runs_that_were_refused(transactional_db):
    run_id = workflow("w").wait_for_signal("never").dispatch()
    done = queuety("resume", str(run_id), "999999", "--wait", "--timeout", "0.1")
    assert done.code == 3 and "999999" in done.err
