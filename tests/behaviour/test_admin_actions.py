import re
from datetime import timedelta

import pytest
from django.contrib import admin
from django.contrib.admin import AdminSite
from django.contrib.admin.models import DELETION, LogEntry
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.urls import path, reverse

from django_queuety.admin import WorkflowRunAdmin
from django_queuety.admin import bulk as bulk_actions
from django_queuety.admin.history import sentence
from django_queuety.models import Branch, WorkflowRun
from django_queuety.testing import drain
from queuety_celery import (
    cancel_workflow,
    retry_failed,
    signal_workflow,
    workflow,
    workflow_branches,
    workflow_history,
    workflow_status,
)

from ..support import handlers
from ..support.admin import BROKEN, bulk, fan_out, field, links, listed, press, staff_client, text, url

pytestmark = pytest.mark.usefixtures("db", "ledger")
approval = workflow("approval").wait_for_signal("approve", timeout=7200).wait_for_signal("approve", "again")


def status(run_id):
    return workflow_status(run_id).status


def history(run_id):
    return [sentence(entry.action, entry.step, entry.details) for entry in workflow_history(run_id) if entry.by]


def test_retry_says_what_it_will_do_and_does_that(admin_client, ledger):
    run_id = fan_out([0, 1, 2, BROKEN, BROKEN, 5, 6], mode="all_settled", max_failures=1, max_batch=1)
    assert "Re-runs 2 failed and 2 unfinished branches; keeps 3 results." in text(admin_client, url("change", run_id))
    ledger.open_gate("fixed")
    assert press(admin_client, url("retry", run_id)) == [f"Retried run #{run_id}."]
    drain()
    assert status(run_id) == "completed"
    assert ledger.starts(step="work") == {0: 1, 1: 1, 2: 1, 3: 2, 4: 2, 5: 1, 6: 1}
    assert "admin Retried at step work." in text(admin_client, url("history", run_id))


def test_retry_explains_itself_for_other_kinds_of_failure(admin_client):
    compensated = workflow("c", max_attempts=1).then(handlers.step, name="a").compensate_with(handlers.step)
    compensated = compensated.then(handlers.step, name="b").compensate_on_failure()
    expected = {
        fan_out([1], state={"scripts": {"publish": BROKEN}}): "Retry Re-runs publish; keeps what earlier steps did.",
        fan_out([1], state={"scripts": {"reducer": BROKEN}}, reducer=handlers.summarise): "Re-runs only the reducer",
        fan_out(5): "Retry Tries again to start work",
        approval.dispatch(): "Retry Waits again at approve.",
        compensated.dispatch({"scripts": {"b": BROKEN, "step": BROKEN}}): "Retry Re-runs step, then the rest",
        (undone := compensated.dispatch({"scripts": {"b": BROKEN}})): "was compensated",
    }
    drain(advance=timedelta(hours=3))
    for run_id, words in expected.items():
        assert words in text(admin_client, url("change", run_id))
    assert url("retry", undone) not in admin_client.get(url("change", undone)).content.decode()
    assert "was compensated" in press(admin_client, url("retry", undone))[0]


def test_pressing_retry_twice_retries_once_even_if_the_run_has_failed_again(admin_client, ledger):
    run_id = fan_out([BROKEN])
    seen = field(admin_client, url("change", run_id), "seen")
    press(admin_client, url("retry", run_id), seen=seen)
    (message,) = press(admin_client, url("retry", run_id), seen=seen)
    assert message == f"Already retried: run #{run_id}."
    drain()
    assert press(admin_client, url("retry", run_id), seen=seen) == [message]
    drain()
    assert ledger.starts(step="work") == {0: 2}
    assert history(run_id) == ["Retried at step work."]


def test_pause_resume_and_cancel_each_act_once(admin_client):
    run_id = fan_out([1], run=False)
    for action, done, outcome in [
        ("pause", "Paused", "paused"),
        ("resume", "Resumed", "running"),
        ("cancel", "Cancelled", "cancelled"),
    ]:
        assert url(action, run_id) in admin_client.get(url("change", run_id)).content.decode()
        assert press(admin_client, url(action, run_id)) == [f"{done} run #{run_id}."]
        assert press(admin_client, url(action, run_id)) == [f"Already {done.lower()}: run #{run_id}."]
        assert status(run_id) == outcome
    assert history(run_id) == [f"{done} at step plan." for done in ("Paused", "Resumed", "Cancelled")]


def test_a_bulk_action_says_what_it_did_and_what_it_skipped_and_why(admin_client):
    a, b, c, d = fan_out([BROKEN]), fan_out([BROKEN]), fan_out([1]), fan_out([1])
    live = fan_out([1], run=False)
    assert bulk(admin_client, "retry", [a, b, c, d, live]) == [
        f"Retried 2 runs (#{a}, #{b}).",
        f"Skipped 2 runs (#{c}, #{d}): completed, and only a failed run can be retried.",
        f"Skipped run #{live}: running, and only a failed run can be retried.",
    ]
    for action, outcome in [("pause", "paused"), ("resume", "running"), ("cancel", "cancelled")]:
        bulk(admin_client, action, [a, c], post="yes")
        assert [status(run_id) for run_id in (a, b, c)] == [outcome, "running", "completed"]
    assert (len(history(a)), len(history(b)), len(history(c))) == (4, 1, 0)


def test_select_all_is_bounded_and_repeating_it_reaches_the_rest(admin_client, monkeypatch):
    monkeypatch.setattr(bulk_actions, "BULK_LIMIT", 2)
    runs = [fan_out([1], run=False) for _ in range(3)]
    assert "left out 1 run" in bulk(admin_client, "pause", runs[:1], select_across=1)[0]
    assert list(map(status, runs)) == ["paused", "paused", "running"]
    bulk(admin_client, "pause", runs[:1], select_across=1)
    assert status(runs[2]) == "paused"


@pytest.mark.parametrize(
    ("action", "needed"),
    [
        ("retry", "retry"),
        ("retry_failed", "retry"),
        ("cancel", "cancel"),
        ("pause", "pause"),
        ("resume", "pause"),
        ("signal", "signal"),
    ],
)
def test_each_button_needs_a_post_a_csrf_token_and_its_own_permission(admin_user, action, needed):
    if action.startswith("retry"):
        run_id = fan_out([BROKEN], mode="all" if action == "retry" else "all_settled")
    else:
        run_id = approval.dispatch()
    allowed = staff_client("view_workflowrun", f"{needed}_workflowrun")
    if action == "resume":
        press(allowed, url("pause", run_id))
    others = {"view", "delete", "retry", "cancel", "pause", "signal"} - {needed}
    refused = staff_client(*(f"{other}_workflowrun" for other in others))
    forger = Client(enforce_csrf_checks=True)
    forger.force_login(admin_user)
    address, before = url(action, run_id), list(WorkflowRun.objects.values())

    assert f'"{address}"' in allowed.get(url("change", run_id)).content.decode()
    assert f'"{address}"' not in refused.get(url("change", run_id)).content.decode()
    assert allowed.get(address).url == url("change", run_id)
    assert refused.post(address).status_code == forger.post(address).status_code == 403
    assert Client().post(address).url.startswith(reverse("admin:login"))
    bulk(refused, action, [run_id], post="yes")
    assert list(WorkflowRun.objects.values()) == before


def test_nothing_can_be_added_or_edited(admin_client):
    run_id = fan_out([1])
    branch_id = Branch.objects.first().pk
    for address in (
        url("add"),
        url("change", run_id),
        reverse("admin:django_queuety_branch_add"),
        reverse("admin:django_queuety_branch_change", args=[branch_id]),
        reverse("admin:django_queuety_branch_delete", args=[branch_id]),
    ):
        assert admin_client.post(address, {"status": "failed", "post": "yes"}).status_code == 403


@pytest.mark.django_db(transaction=True)
def test_under_atomic_requests_each_run_is_changed_in_a_transaction_of_its_own(admin_client, monkeypatch):
    runs = [approval.dispatch() for _ in range(2)]
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    with CaptureQueriesContext(connection) as queries:
        bulk(admin_client, "cancel", runs, post="yes")
    assert list(map(status, runs)) == ["cancelled", "cancelled"]
    statements = [query["sql"] for query in queries]
    first, second = (position for position, sql in enumerate(statements) if "UPDATE queuety_run" in sql)
    assert any(sql.endswith("COMMIT") for sql in statements[first:second])
    assert press(admin_client, url("retry", runs[0]))[0].startswith("Skipped")


def test_retry_failed_makes_one_linked_run_and_links_both_ways(admin_client, ledger):
    run_id = fan_out([0, BROKEN, 2, BROKEN], mode="all_settled")
    assert "Starts a linked run at work over only its 2 failed items" in text(admin_client, url("change", run_id))
    ledger.open_gate("fixed")
    first, second = (admin_client.post(url("retry_failed", run_id), {"step": "work"}).url for _ in range(2))
    drain()
    linked = WorkflowRun.objects.get(source=run_id).pk
    assert first == second == url("change", linked)
    assert ledger.starts(run=linked, step="work") == {1: 1, 3: 1}
    assert url("change", run_id) in links(admin_client, url("change", linked))
    assert re.findall(r"(\d) succeeded {", text(admin_client, url("step", linked, 1))) == ["1", "3"]
    page = text(admin_client, url("change", run_id))
    assert f"The 2 failed items of work went to run #{linked} completed" in page
    assert "Retry failed items" not in page
    assert "has no failed branches" in press(admin_client, url("retry_failed", linked))[0]
    assert "named '\\x00'" in press(admin_client, url("retry_failed", run_id), step="\0")[0]


def test_the_signal_form_answers_only_the_wait_that_it_was_shown_for(admin_client):
    run_id = approval.dispatch()
    assert "Waiting for the signal approve. The wait times out in 1 h" in text(admin_client, url("change", run_id))
    form = {name: field(admin_client, url("change", run_id), name) for name in ("signal", "token")}
    assert press(admin_client, url("signal", run_id), payload='{"by": "ada"}', **form) == ["Sent the signal approve."]
    for stale in (form, {"signal": "approve"}):
        assert "is over" in press(admin_client, url("signal", run_id), payload="2", **stale)[0]
    assert status(run_id) == "waiting"
    assert dict(workflow_status(run_id).state) == {"approve": {"by": "ada"}}
    assert history(run_id) == ["Sent the signal approve."]


@pytest.mark.parametrize(
    "payload", ["{nope", "[" * 100_000, "9" * 5000, "NaN", "[1e999]"], ids=["syntax", "depth", "digits", "nan", "inf"]
)
def test_a_payload_that_is_not_json_is_given_back_in_the_form(admin_client, payload):
    run_id = approval.dispatch()
    token = workflow_status(run_id).wait_token
    markup = admin_client.post(url("signal", run_id), {"signal": "approve", "token": token, "payload": payload}).text
    assert "the payload is not JSON" in markup and f"{payload}</textarea>" in markup
    assert workflow_status(run_id).wait_token == token


@pytest.mark.parametrize("waits_left", [1, 0])
def test_an_answer_to_a_wait_that_is_over_is_shown_but_not_put_in_the_next_waits_form(admin_client, waits_left):
    run_id = approval.dispatch()
    token = workflow_status(run_id).wait_token
    for _ in range(2 - waits_left):
        signal_workflow(run_id, "approve")
    markup = admin_client.post(url("signal", run_id), {"signal": "approve", "token": token, "payload": "[42]"}).text
    assert "<pre>[42]</pre>" in markup and "[42]</textarea>" not in markup and token not in markup
    assert "hidden" not in re.search('<div id="q-unsent".*?>', markup)[0]


def test_deleting_asks_first_and_spares_live_runs_and_lone_children(admin_client):
    parent = workflow("parent").for_each("items", workflow("child").then(handlers.step)).dispatch({"items": [1]})
    finished = fan_out([1])
    live, child = fan_out([1], run=False), next(workflow_branches(parent)).child_id
    address, chosen = f"{url('changelist')}?children=show", [finished, live, child]
    assert "Delete 1 run?" in admin_client.post(address, {"action": "delete_selected", "_selected_action": chosen}).text
    assert WorkflowRun.objects.count() == 4

    messages = press(admin_client, address, action="delete_selected", _selected_action=chosen, post="yes")
    assert messages[0] == "Deleted 1 run."
    assert f"belongs to run {parent}" in messages[1] and "has not finished" in messages[2]
    assert listed(admin_client, children="show") == sorted([parent, child, live], reverse=True)
    assert [entry.object_id for entry in LogEntry.objects.filter(action_flag=DELETION)] == [str(finished)]
    assert "has not finished" in press(admin_client, url("delete", live), post="yes")[0]
    drain()
    assert status(live) == "completed"


def test_deleting_a_run_needs_permission_and_loads_none_of_its_branches(admin_client, monkeypatch):
    run_id = fan_out(range(300))
    monkeypatch.setattr(Branch, "from_db", lambda *_: pytest.fail("a branch was loaded"))
    assert staff_client("view_workflowrun").post(url("delete", run_id), {"post": "yes"}).status_code == 403
    assert "Delete 1 run?" in text(admin_client, url("delete", run_id))
    assert press(admin_client, url("delete", run_id), post="yes") == ["Deleted 1 run."]
    assert not Branch.objects.exists() and not WorkflowRun.objects.exists()


class TeamRunAdmin(WorkflowRunAdmin):
    def get_queryset(self, request):
        return super().get_queryset(request).exclude(name="hidden")

    def has_retry_permission(self, request, obj=None):
        return obj is None or obj.name == "ours"


team_site = AdminSite(name="team")
team_site.register(WorkflowRun, TeamRunAdmin)
urlpatterns = [path("team/", team_site.urls), path("admin/", admin.site.urls)]


@pytest.mark.urls(__name__)
def test_a_subclass_on_another_site_decides_who_sees_and_retries_each_run(admin_client):
    ours, theirs, hidden = (fan_out([BROKEN], name=name) for name in ("ours", "theirs", "hidden"))
    runs = reverse("team:django_queuety_workflowrun_changelist")
    for address in (runs, f"{runs}{ours}/change/", f"{runs}{ours}/steps/2/"):
        assert not [link for link in links(admin_client, address) if link.startswith("/admin/")]
    assert admin_client.get(f"{runs}{hidden}/state/download/").status_code == 404
    assert admin_client.post(f"{runs}{theirs}/retry/").status_code == 403
    assert press(admin_client, runs, action="retry", _selected_action=[ours, theirs, hidden]) == [
        f"Retried run #{ours}.",
        f"Skipped run #{hidden}: it no longer exists.",
        f"Skipped run #{theirs}: not yours to change.",
    ]
    assert list(map(status, (ours, theirs, hidden))) == ["running", "failed", "failed"]


def test_a_runs_page_follows_the_linked_run_that_replaces_a_cancelled_one(admin_client):
    run_id = fan_out([0, BROKEN], mode="all_settled")
    cancel_workflow(retry_failed(run_id))
    drain()
    page = text(admin_client, url("change", run_id))
    assert "Retry failed items" in page and "went to" not in page
    replacement = retry_failed(run_id)
    assert f"went to run #{replacement} running" in text(admin_client, url("change", run_id))
