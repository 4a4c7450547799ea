"""`pause_after`: a run does its first few items, and then waits to be told to go on."""

import json

import pytest
from celery import shared_task

from django_queuety.testing import drain
from queuety_celery import (
    InvalidTransition,
    UsageError,
    cancel_workflow,
    paged,
    pause_workflow,
    resume_workflow,
    retry_workflow,
    skip_branches,
    workflow,
    workflow_branches,
    workflow_status,
)
from queuety_celery.transport.broker import celery_app

from ..support import handlers, holds
from ..support.big_inputs import SETTLED, counts
from ..support.command import queuety
from ..support.holds import served
from ..support.invariants import check_invariants
from ..support.ledger import Ledger
from ..support.runs import Slots, in_batches, run

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]


@shared_task
def a_task(item):
    Ledger().append({"event": "served", "items": [item]})


def call_in_child(state):
    holds.call(state, state["item"], 0)


def flow(handler=holds.call, items="items", **options):
    return workflow("w").then(handlers.step, name="before").for_each(items, handler, "out", **options)


registered = workflow("tried_first").for_each("items", holds.call).register()


@pytest.mark.parametrize("size", [1, 100, 130])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"handler": holds.call_async, "per_slot": 20},
        {"handler": holds.call_for_chunk, "chunk_size": 40},
        {"items": paged(holds.read_hundreds), "keep_results": False},
        {"items": paged(holds.read_hundreds), "handler": holds.call_for_chunk, "chunk_size": 70},
    ],
    ids=["plain", "async", "chunks", "a source", "a source in chunks"],
)
def test_it_does_the_first_items_and_pauses_and_a_resume_repeats_nothing(ledger, monkeypatch, options, size):
    in_batches(monkeypatch, 50)
    tried = run(flow(**options), {"items": range(250), "count": 250}, pause_after=size)
    assert (tried.status, served(ledger)) == ("paused", list(range(size)))
    assert tried.blocked.message == "The run has ended its trial, and is paused. Resume it to go on."
    check_invariants(finished=False)
    resume_workflow(tried.id)
    drain()
    assert (counts(workflow_status(tried.id)), served(ledger)) == (("completed", 250, 250, 0, 0), list(range(250)))
    check_invariants(strict=True)


@pytest.mark.parametrize("handler", [a_task, workflow("child").then(call_in_child)], ids=["tasks", "children"])
def test_it_waits_for_branches_that_run_outside_a_slot(ledger, handler):
    tried = run(flow(handler), {"items": range(9)}, pause_after=4)
    assert (tried.status, tried.progress.succeeded, served(ledger)) == ("paused", 4, [0, 1, 2, 3])
    resume_workflow(tried.id)
    drain()
    assert served(ledger) == list(range(9))


@pytest.mark.parametrize(("count", "mode"), [(0, "all"), (3, "all"), (9, "first_success")])
def test_no_later_step_runs_even_if_the_trial_has_decided_its_own(ledger, count, mode):
    tried = run(flow(mode=mode).for_each("items", holds.spend), {"items": range(count)}, pause_after=5)
    assert (tried.status, tried.current_step, ledger.entries("spent")) == ("paused", "call", [])
    resume_workflow(tried.id)
    drain()
    assert (workflow_status(tried.id).status, len(ledger.entries("spent"))) == ("completed", count)


def test_it_does_not_wait_for_further_attempts():
    tried = run(flow(handlers.scripted, **SETTLED), {"items": [{}, {"fail": 1}, {}]}, pause_after=2)
    assert (tried.status, tried.progress.succeeded, tried.progress.retrying) == ("paused", 1, 1)
    assert len(list(workflow_branches(tried.id))) == 3


def test_a_trial_that_fails_goes_on_as_a_trial_after_a_retry_or_an_ordinary_pause(ledger):
    tried = run(
        flow(handlers.scripted, max_attempts=1), {"items": [{"broken_until": "mended"}, *[{}] * 5]}, pause_after=3
    )
    assert (tried.status, len(list(workflow_branches(tried.id)))) == ("failed", 6)
    ledger.open_gate("mended")
    retry_workflow(tried.id)
    pause_workflow(tried.id)
    assert "trial" not in workflow_status(tried.id).blocked.message
    resume_workflow(tried.id)
    drain()
    assert counts(workflow_status(tried.id)) == ("paused", 6, 3, 0, 0)
    cancel_workflow(tried.id)
    check_invariants(strict=True)


def test_a_branch_that_was_handed_back_is_still_tried():
    slots = Slots(registered.dispatch({"items": range(9)}, pause_after=3))
    leased = slots.claim(size=9)
    slots.report(leased, *slots.successes(leased)[:1])
    for leased in iter(slots.claim, None):
        slots.succeed(leased)
    assert counts(workflow_status(slots.run_id)) == ("paused", 9, 3, 0, 0)


def test_the_branches_of_a_lost_worker_are_still_tried(ledger):
    slots = Slots(registered.dispatch({"items": range(9)}, pause_after=3))
    slots.lose(slots.claim(size=9))
    drain()
    assert (counts(workflow_status(slots.run_id)), served(ledger)) == (("paused", 9, 3, 0, 0), [0, 1, 2])


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_branch_beyond_it_can_be_skipped_only_once_it_has_ended(ledger, has_failed):
    items = [{"broken_until": "mended"}, *[{}] * 7]
    run_id = flow(handlers.scripted, max_attempts=1).dispatch({"items": items}, pause_after=3)
    drain(until=None if has_failed else lambda: workflow_status(run_id).current_step == "scripted")
    with pytest.raises(InvalidTransition, match="Branch 5 is not among the 3 of this run's trial"):
        skip_branches(run_id, [2, 3, 4, 5])
    assert skip_branches(run_id, [2]) == 1
    ledger.open_gate("mended")
    if has_failed:
        retry_workflow(run_id)
    drain()
    assert counts(workflow_status(run_id)) == ("paused", 8, 2, 0, 1)
    assert skip_branches(run_id, [3, 4, 5]) == 3
    resume_workflow(run_id)
    drain()
    assert counts(workflow_status(run_id)) == ("completed", 8, 4, 0, 4)
    check_invariants(strict=True)


def test_the_command_waits_only_for_the_trial(monkeypatch, transactional_db):
    monkeypatch.setitem(celery_app().conf, "task_always_eager", True)
    result = queuety("start", "tried_first", "--state", '{"items": [1, 2, 3]}', "--pause-after", "2", "--wait")
    assert result.code == 0 and "is paused. `queuety resume` does the rest." in result.out and "2/3" in result.err


@pytest.mark.parametrize(
    ("built", "size", "message"),
    [(flow(), 0, "1 or more"), (flow(), "5", "1 or more"), (workflow("parent").then(flow()), 5, "has none of its own")],
)
def test_a_wrong_one_is_refused(built, size, message):
    with pytest.raises(UsageError, match=message):
        built.dispatch({"items": [1]}, pause_after=size)


def test_a_status_as_a_dict_is_plain_json_with_nothing_private():
    state = {"items": [{}, {"fail": 9}], "card": "secret"}
    failed = run(flow(handlers.scripted), state, context={"user": "secret"}, tags={"key": "secret"})
    facts = json.loads(text := json.dumps(failed.as_dict()))
    assert (facts["status"], facts["finished"], facts["progress"]["done"], facts["progress"]["failed"]) == (
        "failed",
        True,
        2,
        1,
    )
    assert "boom" in failed.error and "boom" not in text and "secret" not in text
