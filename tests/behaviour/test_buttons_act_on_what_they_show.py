"""Run now and Skip under a group of branches, the Skip question, and what bulk Retry points to."""

import pytest

from django_queuety.testing import drain
from queuety_celery import (
    pause_workflow,
    retry_failed,
    retry_workflow,
    workflow,
    workflow_history,
    workflow_status,
)

from ..support import handlers
from ..support.admin import BROKEN, bulk, fan_out, hidden_fields, press, staff_client, url, words
from ..support.admin_forms import button
from ..support.runs import Slots, statuses

pytestmark = pytest.mark.usefixtures("db", "ledger")


def started(count, **options):
    flow = workflow("w").for_each("items", handlers.echo, backoff=[3600], **options).then(handlers.step)
    slots = Slots(flow.dispatch({"items": [f"item-{index}" for index in range(count)]}))
    return slots, [slots.claim() for _ in range(count)]


@pytest.fixture
def mixed():
    """With one error, branches 1 and 2 have failed, and 3 to 6 wait. Branches 0 and 7 are running."""
    slots, leases = started(8, mode="all_settled")
    for index in range(1, 7):
        slots.fail(leases[index], permanent=index < 3)
    return slots, leases


def changed(run_id):
    return [entry.details["indexes"] for entry in workflow_history(run_id)]


def ask(client, run_id, **choice):
    return client.post(url("skip", run_id, 1), choice, follow=True)


@pytest.mark.parametrize(("label", "indexes"), [("Run these 2 now", [1, 2]), ("Run these 4 now", [3, 4, 5, 6])])
@pytest.mark.parametrize("permanent", [True, False])
def test_run_now_takes_neither_the_other_group_nor_what_has_failed_since(
    admin_client, mixed, label, indexes, permanent
):
    slots, leases = mixed
    address, fields = button(admin_client, url("change", slots.run_id), label)
    slots.fail(leases[0], permanent)
    slots.fail(leases[7], permanent)
    assert press(admin_client, address, **fields) == [f"Made {len(indexes)} branches of step echo due now."]
    assert changed(slots.run_id) == [indexes]
    assert press(admin_client, address, **fields)[0].startswith("Nothing was done.")


def test_run_now_takes_no_more_than_a_page_that_stopped_counting_has_said(admin_client, mixed):
    run_id = mixed[0].run_id
    address, fields = button(admin_client, url("change", run_id), "Run these 4 now")
    press(admin_client, address, **fields | {"shown": 3})
    assert changed(run_id) == [[3, 4, 5]]


def test_the_buttons_above_the_failures_of_one_error_leave_waiting_branches_alone(admin_client, mixed):
    slots, leases = mixed
    label = "Run all that failed with this error now"
    address, fields = button(admin_client, url("step", slots.run_id, 1), label, error="ValueError")
    slots.fail(leases[0], permanent=True)
    press(admin_client, address, **fields)
    assert changed(slots.run_id) == [[1, 2]]


@pytest.mark.parametrize(
    ("label", "kinds", "indexes"), [("Skip these 2…", "2 failed", [1, 2]), ("Skip these 4…", "4 waiting", [3, 4, 5, 6])]
)
def test_the_skip_question_names_its_group_and_only_those_are_skipped(admin_client, mixed, label, kinds, indexes):
    slots, leases = mixed
    question = admin_client.post(*button(admin_client, url("change", slots.run_id), label), follow=True)
    page = words(question.text)
    assert f"for good on {kinds} branches" in page
    assert [index for index in range(8) if f"Branch {index} " in page and f"item-{index}" in page] == indexes
    slots.fail(leases[0], permanent=kinds == "2 failed")
    press(admin_client, url("skip", slots.run_id, 1), **hidden_fields(question))
    assert [index for index, status in enumerate(statuses(slots.run_id)) if status == "skipped"] == indexes


def test_the_skip_question_names_only_the_first_of_many(admin_client):
    run_id = fan_out([BROKEN] * 53 + [1], mode="all_settled", max_failures=52)
    question = admin_client.post(url("skip", run_id, 2), {"error_type": "ValueError"}, follow=True)
    page = words(question.text)
    assert "Branch 49" in page and "Branch 50" not in page and "And 3 more, up to branch 52." in page
    assert press(admin_client, url("skip", run_id, 2), **hidden_fields(question)) == [
        "Skipped 53 branches of step work."
    ]


def test_the_skip_question_has_an_address_that_changes_nothing(admin_client, mixed):
    run_id = mixed[0].run_id
    address = admin_client.post(url("skip", run_id, 1), {"index": 1, "step_query": "status=failed"}).url
    question = admin_client.get(f"{address}&count=1&last=1")
    assert "Skip 1 branch?" in question.text and "skipped" not in statuses(run_id)
    assert staff_client("view_workflowrun").get(address).status_code == 403
    done = admin_client.post(url("skip", run_id, 1), hidden_fields(question))
    assert done.url == f"{url('step', run_id, 1)}?status=failed" and statuses(run_id)[1] == "skipped"
    assert "Nothing to skip" in admin_client.get(address).text


@pytest.mark.parametrize("given", [{"status": "running"}, {"status": "failed", "index": 3}, {"shown": 0}], ids=str)
def test_a_button_for_branches_that_are_not_as_it_says_does_nothing(admin_client, mixed, given):
    run_id = mixed[0].run_id
    (said,) = press(admin_client, url("run_now", run_id, 1), error_type="ValueError", **given)
    assert said.startswith("Nothing was done.") and changed(run_id) == []


# In each script, a branch succeeds (s), fails (f), waits for another attempt (w) or runs (r). The first is skipped.
FORECASTS = [
    (
        {"mode": "quorum", "quorum": 2},
        "ws",
        "needs 2 successes, and would have 1 branch left. The run will fail",
        "failed",
    ),
    ({"mode": "first_success"}, "w", "needs 1 success, and would have 0 branches left. The run will fail", "failed"),
    ({"mode": "first_success"}, "wf", "The run will fail: without the skipped branches", "failed"),
    ({"mode": "quorum", "quorum": 2}, "wfs", "The run will fail: without the skipped branches", "failed"),
    ({"mode": "all_settled", "max_failure_percent": 25}, "wfsr", "The step goes on", "running"),
    ({"mode": "quorum", "quorum": 2}, "fsr", "still needs 1 more success", "running"),
    ({}, "wr", "The step goes on with its other branches.", "running"),
    ({}, "ws", "No other branch is left, so the run goes on.", "next"),
]


def played(options, script):
    slots, leases = started(len(script), **options)
    for letter, leased in zip(script, leases, strict=True):
        if letter == "s":
            slots.succeed(leased)
        elif letter != "r":
            slots.fail(leased, permanent=letter == "f")
    return slots.run_id


@pytest.mark.parametrize(("options", "script", "forecast", "outcome"), FORECASTS)
def test_the_skip_question_says_what_then_happens(admin_client, options, script, forecast, outcome):
    run_id = played(options, script)
    question = ask(admin_client, run_id, index=0)
    assert forecast in words(question.text)
    press(admin_client, url("skip", run_id, 1), **hidden_fields(question))
    run = workflow_status(run_id)
    assert ("next" if run.current_step == "step" else run.status) == outcome


@pytest.mark.parametrize(
    ("quorum", "forecast", "outcome"),
    [(3, "The run stays failed, and no retry can mend that.", "failed"), (2, "until you press Retry.", "completed")],
)
def test_on_a_failed_run_the_question_says_whether_a_retry_could_still_succeed(admin_client, quorum, forecast, outcome):
    run_id = played({"mode": "quorum", "quorum": quorum}, "ffs")
    question = ask(admin_client, run_id, index=0)
    assert forecast in words(question.text)
    press(admin_client, url("skip", run_id, 1), **hidden_fields(question))
    retry_workflow(run_id)
    drain()
    assert workflow_status(run_id).status == outcome


def test_on_a_paused_run_the_question_says_what_happens_at_the_resume(admin_client):
    run_id = played({"mode": "first_success"}, "w")
    pause_workflow(run_id)
    assert "The run will fail once it is resumed" in words(ask(admin_client, run_id, index=0).text)


def test_bulk_retry_points_to_retry_failed_items_while_there_are_any(admin_client, ledger):
    tolerant, mended = fan_out([BROKEN], mode="all_settled"), fan_out([BROKEN], mode="all_settled")
    race = fan_out([BROKEN, 1], mode="first_success")
    ledger.open_gate("fixed")
    retry_failed(mended)
    drain()
    assert bulk(admin_client, "retry", [tolerant, mended, race]) == [
        f"Skipped 2 runs (#{mended}, #{race}): completed, and only a failed run can be retried.",
        f"Skipped run #{tolerant}: completed with failed items, so press Retry failed items on the run's page.",
    ]
    assert "Retry failed items" in " ".join(bulk(admin_client, "retry", [race], select_across=1))
