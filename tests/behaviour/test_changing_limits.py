"""What Change limits warns of, refuses and accepts, and Run now for a step that `RetryAfter` holds."""

import pytest
from django.contrib import messages

from django_queuety.testing import drain
from queuety_celery import (
    paged,
    update_workflow,
    workflow,
    workflow_history,
)
from queuety_celery.backend import get_backend
from queuety_celery.engine.supply import rate_limits

from ..support import handlers
from ..support.admin import fan_out, press, text, url, words
from ..support.admin_forms import change_limits
from ..support.runs import Slots, statuses

pytestmark = pytest.mark.usefixtures("db", "ledger")


def in_chunks(state, items):
    return items


def one_page(state, cursor):
    return [1], None


def changes(run_id):
    return [entry.details for entry in workflow_history(run_id) if entry.action == "update"]


@pytest.mark.parametrize("step", ["plan", "publish"])
@pytest.mark.parametrize(
    ("queue", "level"), [("mail", messages.SUCCESS), ("mial", messages.WARNING), ("", messages.WARNING)]
)
def test_a_queue_that_no_worker_has_is_saved_with_a_warning(admin_client, step, queue, level):
    get_backend().inline_store.write_unlocked(lambda db: db.note_worker("one", ["mail"], 3600))
    run_id = fan_out([1], run=False)
    update_workflow(run_id, step, queue="before")
    (said,) = change_limits(admin_client, run_id, step, queue=queue).context["messages"]
    assert (said.level, "No running worker consumes" in said.message) == (level, level == messages.WARNING)
    assert changes(run_id)[-1] == {"queue": queue or None}


def test_every_field_can_be_emptied(admin_client):
    own = {"max_attempts": 5, "backoff": [1, 2], "outage_timeout": 60, "chunk_size": 3}
    limits = {"max_concurrency": 2, "concurrency_key": "k", "rate_limit": "5/s", "rate_key": "k", "timeout": 9}
    limits |= {"queue": "q", "priority": 1, "max_failures": 1, "max_failure_percent": 50}
    flow = workflow("w").for_each("items", in_chunks, mode="all_settled", **own, **limits)
    run_id = flow.dispatch({"items": range(9)})
    update_workflow(run_id, max_attempts=2, backoff="fixed", outage_timeout=0, chunk_size=1)
    page = admin_client.get(url("limits", run_id))
    assert "Empty for the workflow's own, 5." in words(page.text)
    change_limits(admin_client, run_id, "in_chunks", **dict.fromkeys(page.context["form"].fields, ""))
    assert changes(run_id)[-1] == own | dict.fromkeys(limits)


@pytest.mark.parametrize("step", ["first", "child.step"])
def test_a_step_that_the_run_has_passed_for_good_is_refused_even_if_the_form_was_open(admin_client, step):
    flow = workflow("w").then(handlers.step, name="first").then(workflow("child").then(handlers.step))
    run_id = flow.wait_for_signal("go").for_each("items", handlers.echo).dispatch({"items": [1]})
    address = f"{url('limits', run_id)}?step={step}"
    assert f"Change {step}" in text(admin_client, address)
    drain()
    assert "past this step for good" in text(admin_client, address)
    assert "Change echo" in text(admin_client, url("limits", run_id))
    page = change_limits(admin_client, run_id, step, timeout="5", all_the_same="on")
    assert f"Nothing was changed. The run is already past step {step}." in page.text and changes(run_id) == []


@pytest.mark.parametrize("way_back", ["a jump", "a linked run"])
def test_a_passed_step_to_which_there_may_be_a_way_back_is_changed_only_on_request(admin_client, way_back):
    mode = "all_settled" if way_back == "a linked run" else "all"
    flow = workflow("w").for_each("items", handlers.echo, mode=mode).wait_for_signal("go")
    run_id = (flow.then(handlers.step) if way_back == "a jump" else flow).dispatch({"items": [1]})
    drain()
    page = words(change_limits(admin_client, run_id, "echo", timeout="5").text)
    assert "Nothing was changed." in page and "Change it all the same" in page and changes(run_id) == []
    change_limits(admin_client, run_id, "echo", timeout="5", all_the_same="on")
    assert changes(run_id) == [{"timeout": 5}]


def test_at_its_reducer_a_step_takes_only_changes_that_the_reducer_follows(admin_client):
    run_id = fan_out([1], reducer=handlers.summarise, state={"scripts": {"reducer": {"fail": 9}}})
    assert "already past step work" in change_limits(admin_client, run_id, "work", max_concurrency="2").text
    change_limits(admin_client, run_id, "work", max_attempts="10")
    assert changes(run_id) == [{"max_attempts": 10}]


def is_offered(client, run_id):
    return url("look_again", run_id, 1) in client.get(url("change", run_id)).text


def look_again(client, run_id):
    (said,) = press(client, url("look_again", run_id, 1))
    return said


def test_run_now_ends_a_retry_after_and_leaves_failures_and_backoffs_alone(admin_client):
    flow = workflow("w").for_each("items", handlers.echo, mode="all_settled", backoff=[7200])
    slots = Slots(flow.dispatch({"items": range(3)}))
    failed, waiting, deferred = (slots.claim() for _ in range(3))
    slots.fail(failed, permanent=True)
    slots.fail(waiting)
    slots.defer(deferred, 3600)
    assert is_offered(admin_client, slots.run_id) and slots.claim() is None
    assert look_again(admin_client, slots.run_id).startswith("Asked step echo")
    slots.succeed(slots.claim())
    assert statuses(slots.run_id) == ["failed", "pending", "succeeded"] and slots.claim() is None
    assert not is_offered(admin_client, slots.run_id) and "no longer held" in look_again(admin_client, slots.run_id)
    assert [(entry.action, entry.by) for entry in workflow_history(slots.run_id)] == [("look_again", "admin")]


def test_run_now_ends_a_retry_after_that_another_run_has_put_on_a_shared_rate_key(admin_client):
    flow = workflow("w").for_each("items", handlers.echo, rate_key="shared")
    slots = Slots(flow.dispatch({"items": [1]}), enforces_limits=True)
    assignment, _ = slots.engine.decide(slots.run_id)
    rate_limits.hold_back(slots.engine.store, assignment.step, assignment.spec.call_options(0), 3600)
    held = Slots(flow.dispatch({"items": [1]}), enforces_limits=True)
    assert held.claim() is None and is_offered(admin_client, held.run_id)
    assert look_again(admin_client, held.run_id).startswith("Asked step echo")
    assert held.claim() is not None


def test_run_now_ends_the_retry_after_of_a_source(admin_client):
    slots = Slots(workflow("w").for_each(paged(one_page), handlers.echo).dispatch())
    slots.defer(slots.claim(), 3600)
    assert is_offered(admin_client, slots.run_id) and slots.claim() is None
    assert look_again(admin_client, slots.run_id).startswith("Asked step echo")
    assert slots.claim() is not None
