"""Change limits, Skip and Run now; and that a button does what its page said and no more."""

import csv
import io
import json
import re

import pytest
from django.db.models import F
from django.test import Client

from django_queuety.admin import bulk as bulk_actions
from django_queuety.models import Branch, StepRun, WorkflowRun
from django_queuety.pruning import delete_runs
from django_queuety.testing import drain
from queuety_celery import (
    PermanentError,
    cancel_workflow,
    pause_workflow,
    retry_failed,
    retry_workflow,
    skip_branches,
    update_workflow,
    workflow,
    workflow_history,
    workflow_status,
)

from ..support import handlers
from ..support.admin import BROKEN, bulk, fan_out, field, hidden_fields, links, press, staff_client, text, url, words
from ..support.runs import Slots, statuses

pytestmark = pytest.mark.usefixtures("db", "ledger")


def refuse_all(state, item, index):
    raise (KeyError if index == 0 else PermanentError)(f"=bad {index}")


@pytest.fixture
def slots():
    """Branches 0 and 1 have failed, 2 waits for another attempt, and the rest are to come."""
    flow = workflow("w").for_each("items", handlers.echo, mode="all_settled", max_concurrency=4, backoff=[3600])
    slots = Slots(flow.then(handlers.step).dispatch({"items": range(9)}))
    slots.fail(slots.claim(), permanent=True)
    slots.fail(slots.claim(), permanent=True, error_type="KeyError")
    slots.fail(slots.claim())
    return slots


def status(run_id):
    return workflow_status(run_id).status


def limits_form(client, run_id, **query):
    page = client.get(url("limits", run_id), query)
    return hidden_fields(page) | {field.name: field.value() for field in page.context["form"]}


def test_change_limits_changes_only_the_fields_that_were_edited(admin_client, slots):
    form = limits_form(admin_client, slots.run_id)
    assert (form["max_concurrency"], form["backoff"], form["max_failures"]) == ("4", "3600", "")
    update_workflow(slots.run_id, queue="a colleague's")
    edited = form | {"max_concurrency": "", "rate_limit": " 5/s "}
    assert press(admin_client, url("limits", slots.run_id), **edited) == [
        "Changed step echo: max_concurrency=None, rate_limit='5/s'."
    ]
    assert [entry.by for entry in workflow_history(slots.run_id)] == [None, "admin"]
    assert limits_form(admin_client, slots.run_id)["queue"] == "a colleague's"
    assert "rate_limit=5/s" in text(admin_client, url("change", slots.run_id))
    history = text(admin_client, url("history", slots.run_id))
    assert history.count("Changed step echo") == 2 and "Python Changed step echo: queue=" in history


def test_change_limits_offers_each_step_and_keeps_what_was_typed_wrongly(admin_client, slots):
    assert "?step=step" in links(admin_client, url("limits", slots.run_id))
    form = limits_form(admin_client, slots.run_id, step="step")
    assert "max_failures" not in form
    page = admin_client.post(f"{url('limits', slots.run_id)}?step=step", form | {"rate_limit": "5 a day"}).text
    assert "rate_limit must be a rate" in page and 'value="5 a day"' in page
    assert workflow_history(slots.run_id) == []


@pytest.mark.parametrize(
    ("choice", "skipped"),
    [({"index": [1]}, [1]), ({"index": [0, 1, 5]}, [0, 1]), ({"error_type": "ValueError"}, [0, 2])],
)
def test_skip_asks_first_and_writes_its_reason_in_the_history(admin_client, slots, choice, skipped):
    address = url("skip", slots.run_id, 1)
    question = admin_client.post(address, choice, follow=True)
    assert f"Skip {len(skipped)} branch" in question.text and "skipped" not in statuses(slots.run_id)
    (message,) = press(admin_client, address, **hidden_fields(question), reason="<b>gone</b>")
    assert [index for index, one in enumerate(statuses(slots.run_id)) if one == "skipped"] == skipped
    assert message.startswith(f"Skipped {len(skipped)} branch")
    assert "Reason: &lt;b&gt;gone" in admin_client.get(url("history", slots.run_id)).text
    assert press(admin_client, address, **hidden_fields(question))[0].startswith("Nothing was done.")


def test_skip_leaves_what_has_failed_since_it_asked(admin_client, slots):
    question = admin_client.post(address := url("skip", slots.run_id, 1), {"error_type": "ValueError"}, follow=True)
    slots.fail(slots.claim(), permanent=True)
    assert press(admin_client, address, **hidden_fields(question)) == ["Skipped 2 branches of step echo."]
    assert statuses(slots.run_id)[3] == "failed"


def test_skip_asks_again_if_more_have_failed_among_those_that_it_counted(admin_client, slots, monkeypatch):
    monkeypatch.setattr("django_queuety.admin.controls._NAMED_IN_A_QUESTION", 1)
    question = admin_client.post(address := url("skip", slots.run_id, 1), {"error_type": "ValueError"}, follow=True)
    Branch.objects.filter(index=1).update(error_type="ValueError")
    assert "Skip 3 branches?" in admin_client.post(address, hidden_fields(question), follow=True).text
    assert "skipped" not in statuses(slots.run_id)


@pytest.mark.parametrize(
    ("choice", "count"), [({"index": [2]}, "1 branch"), ({"error_type": "ValueError"}, "2 branches")]
)
def test_run_now_makes_them_due_and_returns_to_the_same_filter(admin_client, slots, choice, count):
    answer = admin_client.post(url("run_now", slots.run_id, 1), {**choice, "step_query": "status=failed"})
    assert answer.url == f"{url('step', slots.run_id, 1)}?status=failed"
    assert f"admin Made {count} of step echo due now: " in text(admin_client, url("history", slots.run_id))
    assert workflow_status(slots.run_id).progress.failed == 3 - int(count[0])


@pytest.mark.parametrize("view", ["run_now", "skip"])
@pytest.mark.parametrize("choice", [{}, {"index": "x"}, {"index": 99}, {"index": 5}, {"error_type": "\0"}], ids=ascii)
def test_a_choice_of_nothing_changes_nothing_and_says_so(admin_client, slots, view, choice):
    assert press(admin_client, url(view, slots.run_id, 1), **choice)[0].startswith("Nothing was done.")
    assert workflow_history(slots.run_id) == []


def test_a_button_for_one_pass_of_a_step_does_nothing_to_a_later_one(admin_client):
    flow = workflow("w").for_each("items", handlers.echo, mode="all_settled").for_each("items", handlers.echo)
    slots = Slots(flow.dispatch({"items": [1]}))
    slots.fail(slots.claim(), permanent=True)
    slots.fail(slots.claim())
    assert "moved on" in press(admin_client, url("run_now", slots.run_id, 1), index=0)[0]
    assert "moved on" in press(admin_client, url("skip", slots.run_id, 1), index=0, count=1, last=0)[0]
    assert url("skip", slots.run_id, 1) not in admin_client.get(url("step", slots.run_id, 1)).text


@pytest.mark.parametrize(("view", "needed"), [("limits", "update"), ("skip", "skip"), ("run_now", "retry")])
def test_each_control_is_shown_to_and_works_for_only_those_with_its_permission(slots, view, needed):
    address = url(view, slots.run_id, *([] if view == "limits" else [1]))
    others = {"view", "delete", "retry", "cancel", "pause", "signal", "update", "skip"} - {needed}
    allowed = staff_client("view_workflowrun", f"{needed}_workflowrun")
    refused = staff_client(*(f"{other}_workflowrun" for other in others))
    pages = [url("change", slots.run_id)]
    if view != "limits":
        pages += [url("step", slots.run_id, 1), url("branch", slots.run_id, 1, 2)]
    for page in pages:
        assert address in allowed.get(page).text and address not in refused.get(page).text
    assert refused.post(address, {"index": 0}).status_code == 403


def csv_rows(client, run_id, **query):
    response = client.get(url("download_failures", run_id, 1), query)
    assert response["Content-Type"].startswith("text/csv")
    return list(csv.reader(io.StringIO(response.getvalue().decode("utf-8-sig"), newline="")))


def test_failures_download_as_csv_whose_cells_stay_text(admin_client):
    cells = {
        "=1+1": "'=1+1",
        " @SUM(A1)": "' @SUM(A1)",
        "-2+3": "'-2+3",
        "00123": "'00123",
        "1/2": "'1/2",
        2**60: f"'{2**60}",
        42: "42",
        'é, "x"\r\ny': 'é, "x"\r\ny',
        "\ud800": "\\ud800",
    }
    flow = workflow("w", max_attempts=1).for_each("items", refuse_all, mode="all_settled")
    run_id = flow.dispatch({"items": [*cells, {"name": "é", "card_token": "hunter2"}]})
    drain()
    heading, *rows, last = csv_rows(admin_client, run_id)
    assert heading[:4] == ["branch", "item", "error_type", "error_message"]
    assert [row[1] for row in rows] == list(cells.values()) and rows[1][2:4] == ["PermanentError", "'=bad 1"]
    assert json.loads(last[1])["name"] == "é" and "hunter" not in last[1]
    assert [row[0] for row in csv_rows(admin_client, run_id, error="KeyError")] == ["branch", "0"]


def test_a_download_follows_the_error_filter_and_is_json_even_with_nan(admin_client):
    flow = workflow("w", max_attempts=1).for_each("items", refuse_all, mode="all_settled")
    run_id = flow.dispatch({"items": [float("nan"), "NaN"]})
    drain()
    address = f"{url('download_step', run_id, 1)}?error=KeyError"
    assert address in links(admin_client, url("step", run_id, 1), error="KeyError")
    (branch,) = json.loads(admin_client.get(address).getvalue(), parse_constant=pytest.fail)
    assert branch["item"] == {"$:float": "NaN"}


def test_a_steps_page_shows_durations_and_the_slowest_branches(admin_client):
    run_id = fan_out(range(60))
    for index, seconds in {55: 90, 3: 7}.items():
        Branch.objects.filter(visit=2, index=index).update(duration=seconds)
    assert "3 succeeded 3 1 7 s" in text(admin_client, url("step", run_id, 2))
    slowest = admin_client.get(url("step", run_id, 2), {"slowest": 1}).context["page"].branches
    assert [branch.row.index for branch in slowest[:2]] == [55, 3]


def test_delete_takes_only_what_it_said_and_counts_the_relatives(admin_client):
    parent = workflow("parent").for_each("items", workflow("child").then(handlers.step)).dispatch({"items": [1]})
    gains_a_relative = fan_out([BROKEN], mode="all_settled")
    live = fan_out([1], run=False)
    address = f"{url('changelist')}?started=day"
    chosen = {"action": "delete_selected", "_selected_action": [parent, gains_a_relative, live]}
    question = admin_client.post(address, chosen)
    page = words(question.text)
    assert "Delete 3 runs?" in page and "with 1 child or linked run" in page and f"Skipped run #{live}" in page
    assert f'href="{address}">No, go back' in question.text
    retry_failed(gains_a_relative)
    drain()
    done, skipped = press(admin_client, address, **hidden_fields(question))
    assert done == "Deleted 2 runs." and "started since you were asked" in skipped
    assert WorkflowRun.objects.filter(pk__in=[gains_a_relative, live]).count() == 2


def test_bulk_cancel_asks_first_and_takes_only_what_it_listed(admin_client):
    done, first = fan_out([1]), fan_out([1], run=False)
    question = admin_client.post(url("changelist"), {"action": "cancel", "_selected_action": done, "select_across": 1})
    assert "Cancel 1 run?" in question.text and status(first) == "running"
    later = fan_out([1], run=False)
    assert press(admin_client, url("changelist"), **hidden_fields(question)) == [f"Cancelled run #{first}."]
    assert status(later) == "running"


def test_retry_from_a_stale_list_runs_nothing_again(admin_client, ledger):
    again, new = fan_out([BROKEN]), fan_out([BROKEN], run=False)
    WorkflowRun.objects.update(finished_at=F("finished_at") - 1)
    seen = float(field(admin_client, url("changelist"), "seen")) - 0.5
    retry_workflow(again)
    drain()
    assert bulk(admin_client, "retry", [again, new], seen=seen) == [
        f"Already retried: run #{again}.",
        f"Skipped run #{new}: it has failed since that page was shown, so look at it first.",
    ]
    assert (status(again), status(new)) == ("failed", "failed")


def test_a_ticked_run_that_has_left_the_filter_or_gone_is_named(admin_client):
    failed, cancelled, deleted = (fan_out([BROKEN]) for _ in range(3))
    cancel_workflow(cancelled)
    delete_runs([deleted])
    chosen = {"action": "retry", "_selected_action": [failed, cancelled, deleted]}
    assert press(admin_client, f"{url('changelist')}?status__exact=failed", **chosen) == [
        f"Retried run #{failed}.",
        f"Skipped run #{deleted}: it no longer exists.",
        f"Skipped run #{cancelled}: cancelled, and only a failed run can be retried.",
    ]


def test_every_skipped_run_keeps_its_name_and_reason(admin_client):
    runs = [fan_out([1], run=False) for _ in range(12)]
    (message,) = bulk(admin_client, "retry", runs)
    assert "only a failed run" in message and list(map(int, re.findall(r"#(\d+)", message))) == runs
    drain()
    parents = [workflow("p").then(workflow("c").then(handlers.step)).dispatch() for _ in range(12)]
    drain()
    children = list(WorkflowRun.objects.filter(name="c").values_list("pk", flat=True))
    said = " ".join(bulk(admin_client, "delete_selected", children, post="yes"))
    assert all(
        f"#{child}: It belongs to run {parent}," in said
        for child, parent in zip(sorted(children), parents, strict=True)
    )


def test_older_runs_that_cannot_be_retried_do_not_keep_an_action_from_the_rest(admin_client, monkeypatch):
    monkeypatch.setattr(bulk_actions, "BULK_LIMIT", 2)
    undone = workflow("c", max_attempts=1).then(handlers.step, name="a").compensate_with(handlers.step)
    for _ in range(3):
        undone.then(handlers.step, name="b").compensate_on_failure().dispatch({"scripts": {"b": BROKEN}})
    drain()
    runs = [fan_out([BROKEN]) for _ in range(3)]
    assert "left out 1 run" in bulk(admin_client, "retry", runs[:1], select_across=1)[0]
    drain()  # the first two fail again
    bulk(admin_client, "retry", runs[:1], select_across=1)
    assert status(runs[2]) == "running"


def test_retry_failed_items_names_the_steps_that_will_run_again(admin_client):
    run_id = fan_out([BROKEN], mode="all_settled", reducer=handlers.summarise)
    expected = "run again, with only those items in the results: the reducer of work, publish."
    assert expected in text(admin_client, url("change", run_id))


def test_a_button_pressed_after_the_session_has_expired_leads_back_to_the_run(admin_user):
    run_id, client = fan_out([BROKEN]), Client()
    login = client.post(url("retry", run_id)).url
    page = client.post(login, {"username": "admin", "password": "password"}, follow=True)
    assert page.redirect_chain[-1][0] == url("change", run_id) and "Press the button once more" in page.text
    assert status(run_id) == "failed"


def test_the_banner_agrees_with_the_retry_button(admin_client):
    slots = Slots(workflow("w").for_each("items", handlers.echo).dispatch({"items": range(4)}))
    for leased in [slots.claim() for _ in range(3)]:
        slots.fail(leased, permanent=True)
    page = text(admin_client, url("change", slots.run_id))
    assert "3 of 4 branches failed" in page and "Re-runs 3 failed and 1 unfinished" in page
    skip_branches(slots.run_id)
    page = text(admin_client, url("change", slots.run_id))
    assert "3 branches have been skipped" in page and "leaves out the 3 skipped" in page


def test_time_spent_lying_failed_is_not_the_steps_and_attempts_count_across_a_retry(admin_client):
    run_id = fan_out([BROKEN], max_attempts=2)
    StepRun.objects.update(started_at=F("started_at") - 3600, finished_at=F("finished_at") - 3600)
    retry_workflow(run_id)
    drain()
    assert admin_client.get(url("change", run_id)).context["timeline"].taken[1].took.total_seconds() < 600
    page = text(admin_client, url("branch", run_id, 2, 0))
    assert "Attempts 4" in page and re.findall(r"Attempt (\d)", page) == ["4", "3", "2", "1"]


def test_a_paused_run_has_nothing_due_and_a_cancelled_one_nothing_pending(admin_client, slots):
    pause_workflow(slots.run_id)
    Branch.objects.filter(status="pending").update(due_at=F("due_at") - 7200)
    page = text(admin_client, url("change", slots.run_id))
    assert "waits until the run is resumed" in page and "is due" not in page
    cancel_workflow(slots.run_id)
    for address in (url("change", slots.run_id), url("step", slots.run_id, 1)):
        page = text(admin_client, address)
        assert "7 not run" in page and "pending" not in page


def test_a_missing_run_step_or_branch_has_a_page_that_leads_on(admin_client):
    run_id = fan_out([1])
    for address, way_back in [
        (url("change", run_id + 1), url("changelist")),
        (url("history", run_id + 1), url("changelist")),
        (url("delete", run_id + 1), url("changelist")),
        (url("step", run_id, 9), url("change", run_id)),
        (url("branch", run_id, 2, 9), url("change", run_id)),
    ]:
        page = admin_client.get(address)
        assert page.status_code == 404 and "no such" in page.text and f'href="{way_back}"' in page.text
    assert "Started. Nobody has steered this run" in text(admin_client, url("history", run_id))
