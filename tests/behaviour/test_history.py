"""One history for every action, from the admin, the command and Python."""

import pytest
from django.contrib.admin.models import CHANGE, LogEntry
from django.db import transaction

from django_queuety.models import Intervention, WorkflowRun
from django_queuety.testing import drain
from queuety_celery import (
    InvalidTransition,
    cancel_workflow,
    pause_workflow,
    resume_workflow,
    retry_failed,
    retry_workflow,
    signal_workflow,
    skip_branches,
    update_workflow,
    workflow,
    workflow_history,
    workflow_status,
)
from queuety_celery.records.actors import Via, acting
from queuety_celery.transport.broker import celery_app

from ..support import handlers
from ..support.admin import BROKEN, fan_out, links, press, text, url
from ..support.command import as_json, queuety
from ..support.sagas import children_of, over, saga

pytestmark = pytest.mark.usefixtures("db", "ledger")
IN_PYTHON = {
    "pause": pause_workflow,
    "resume": resume_workflow,
    "cancel": cancel_workflow,
    "retry": retry_workflow,
    "retry_failed": retry_failed,
}
WHO = {"admin": "admin", "command": "the command", "python": "Python"}


def actions(run_id):
    return [(entry.action, entry.via, entry.by) for entry in workflow_history(run_id)]


def pause_the_other(state):
    pause_workflow(state["other"])


@pytest.fixture(params=WHO)
def via(request):
    return request.param


@pytest.fixture
def act(via, admin_client):
    return {
        "admin": lambda action, run_id: press(admin_client, url(action, run_id)),
        "command": lambda action, run_id: queuety(action.replace("_", "-"), run_id),
        "python": lambda action, run_id: IN_PYTHON[action](run_id),
    }[via]


def test_each_action_leaves_one_line_and_one_that_changes_nothing_leaves_none(admin_client, act, via):
    run_id = fan_out([BROKEN])
    for action in ("retry", "pause", "pause", "resume", "resume", "cancel", "cancel"):
        act(action, run_id)
    done = {"retry": "Retried", "pause": "Paused", "resume": "Resumed", "cancel": "Cancelled"}
    assert actions(run_id) == [(action, via, "admin" if via == "admin" else None) for action in done]
    page = text(admin_client, url("history", run_id))
    assert [page.count(f"{WHO[via]} {verb} at step work.") for verb in done.values()] == [1] * 4
    assert [entry["action"] for entry in as_json("status", run_id)["history"]] == list(done)
    assert not LogEntry.objects.exists()


def test_retrying_failed_items_names_the_linked_run_once(admin_client, act, via):
    run_id = fan_out([BROKEN], mode="all_settled")
    act("retry_failed", run_id)
    act("retry_failed", run_id)
    linked = WorkflowRun.objects.get(source=run_id).pk
    assert [(entry.step, entry.details) for entry in workflow_history(run_id)] == [("work", {"run_id": linked})]
    assert f"{WHO[via]} Had run #{linked} retry the failed items" in text(admin_client, url("history", run_id))


def test_a_signal_is_recorded_without_its_payload_and_a_dropped_one_is_not():
    run_id = workflow("w").wait_for_signal("first").wait_for_signal("second").then(handlers.step).dispatch()
    assert signal_workflow(run_id, "second", "hunter2") and signal_workflow(run_id, "first", "hunter2")
    assert not signal_workflow(run_id, "first", "hunter2")
    assert [entry.details for entry in workflow_history(run_id)] == [{"signal": "second"}, {"signal": "first"}]
    assert "hunter2" not in str(list(Intervention.objects.values()))


def test_a_refused_or_rolled_back_action_leaves_no_line():
    run_id = fan_out([1], run=False)
    with pytest.raises(InvalidTransition):
        retry_workflow(run_id)
    with transaction.atomic():
        assert pause_workflow(run_id)
        transaction.set_rollback(True)
    assert actions(run_id) == []


def test_a_child_has_what_was_done_through_its_parent(admin_client, ledger):
    parent = over(saga("a", "go?")).dispatch({"items": [{"a": BROKEN}]})
    drain()
    ledger.open_gate("fixed")
    update_workflow(parent, "saga.a", max_attempts=2)
    for action in ("retry", "pause", "resume", "cancel"):
        press(admin_client, url(action, parent))
        drain()
    (child,) = children_of(parent)
    done = ("update", "retry", "pause", "resume", "cancel")
    assert actions(child) == [(action, "parent", None) for action in done]
    page = text(admin_client, url("history", child))
    assert f"run #{parent} Retried at step a." in page and "Changed step a: max_attempts=2." in page
    assert "Nobody has steered" not in page and url("history", parent) in links(admin_client, url("history", child))


def test_cancelling_a_run_that_cannot_be_read_is_recorded_and_shown(admin_client):
    run_id = fan_out([1], run=False)
    WorkflowRun.objects.update(flow="{")
    press(admin_client, url("cancel", run_id))
    assert "admin Cancelled at step plan." in text(admin_client, url("history", run_id))


def test_what_a_handler_does_in_eager_mode_is_not_put_down_to_the_user(
    admin_client, monkeypatch, django_capture_on_commit_callbacks
):
    other = workflow("other").wait_for_signal("never").dispatch()
    run_id = workflow("w").then(pause_the_other).dispatch({"other": other})
    pause_workflow(run_id)
    monkeypatch.setitem(celery_app().conf, "CELERY_TASK_ALWAYS_EAGER", True)
    with acting(Via.ADMIN, "ada"), django_capture_on_commit_callbacks(execute=True):
        resume_workflow(run_id)
    assert workflow_status(run_id).status == "completed"
    assert (actions(run_id)[-1], actions(other)) == (("resume", "admin", "ada"), [("pause", "python", None)])


def test_a_skip_names_the_branches_that_it_changed_and_each_knows_who_and_why(admin_client):
    run_id = fan_out([0, BROKEN, BROKEN, BROKEN], mode="all_settled", max_failures=2)
    press(admin_client, url("skip", run_id, 2), index=[0, 1, 3], count=3, last=3, reason="<gone>")
    queuety("skip", run_id)
    page = text(admin_client, url("history", run_id))
    assert "admin Skipped 2 branches of step work: 1, 3. Reason: <gone>" in page
    assert "the command Skipped 1 branch of step work: 2." in page
    pages = [text(admin_client, url("branch", run_id, 2, index)) for index in range(3)]
    assert "Skipped by" not in pages[0] and "Skipped by admin at" in pages[1] and "Reason: <gone>" in pages[1]
    assert "Skipped by the command at" in pages[2]
    assert "count=1, indexes=[2] (by command)" in queuety("status", run_id).out


def test_a_line_names_a_hundred_branches_at_most_and_the_rest_still_know_their_skip(admin_client):
    run_id = workflow("w").for_each("items", handlers.echo).dispatch({"items": range(200)})
    skip_branches(run_id, range(90, 200), reason="too many")
    assert "188, 189 and 10 more." in text(admin_client, url("history", run_id))
    assert "Reason: too many" in text(admin_client, url("branch", run_id, 1, 199))


def test_what_0_2_0_recorded_is_shown_once(admin_client, admin_user):
    run_id = fan_out([1], run=False)
    update_workflow(run_id, max_attempts=2)
    update_workflow(run_id, max_attempts=4)
    Intervention.objects.update(via=None)
    Intervention.objects.filter(details__contains="4").update(by="admin")
    LogEntry.objects.log_actions(admin_user.pk, WorkflowRun.objects.all(), CHANGE, "Changed step plan: max_attempts=4.")
    page = text(admin_client, url("history", run_id))
    assert page.count("max_attempts=4") == 1 and "code or a command Changed step plan: max_attempts=2." in page
    assert actions(run_id) == [("update", None, None), ("update", None, "admin")]


def test_the_history_page_of_0_2_0_is_given_only_the_actions_that_it_knows():
    """It reads the lines that have no `by`, and fails on any other action."""
    run_id = fan_out([BROKEN])
    skip_branches(run_id)
    retry_workflow(run_id)
    update_workflow(run_id, max_attempts=2)
    pause_workflow(run_id)
    assert set(Intervention.objects.filter(by="").values_list("action", flat=True)) == {"skip", "update"}
    assert [entry.by for entry in workflow_history(run_id)] == [None] * 4
