"""`update_workflow`, and `_options` in a step's output."""

import pytest
from django.db import transaction

from django_queuety.models import Range, WorkflowRun
from django_queuety.testing import drain
from queuety_celery import (
    DefinitionError,
    InvalidTransition,
    RunNotFound,
    UsageError,
    cancel_workflow,
    retry_failed,
    retry_workflow,
    update_workflow,
    workflow,
    workflow_branches,
    workflow_history,
    workflow_result,
    workflow_status,
)

from ..support.handlers import ALWAYS, echo, scripted, step, summarise
from ..support.holds import its_value
from ..support.invariants import check_invariants
from ..support.runs import Slots, run

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]
BAD = {"permanent": "no"}
chunks = []


def in_chunks(state, items):
    chunks.append(len(items))


def take_limits(state):
    return {"_options": state["limits"], "kept": 1}


def limit_echo(state):
    return {"_options": {"echo": {"max_concurrency": 2}}}


def move_echo(state):
    return {"_options": {"echo": {"queue": "moved"}}}


def queue_of(run_id):
    return workflow_status(run_id).unclaimed_queue


def until_step(run_id, name):
    drain(until=lambda: workflow_status(run_id).current_step == name)


def claim_all(slots):
    return list(iter(slots.claim, None))


def children_of(run_id):
    return list(WorkflowRun.objects.filter(parent=run_id).order_by("pk").values_list("pk", flat=True))


def test_the_current_step_moves_to_another_queue_and_the_change_is_recorded():
    run_id = workflow("w", queue="typo").for_each("items", echo).then(step).dispatch({"items": [1, 2]})
    update_workflow(run_id, queue="right", priority=3)
    assert queue_of(run_id) == "right" and set(Range.objects.values_list("route", flat=True)) == {"3:right"}
    (entry,) = workflow_history(run_id)
    assert (entry.action, entry.step, entry.details) == ("update", "echo", {"queue": "right", "priority": 3})
    until_step(run_id, "step")
    assert queue_of(run_id) == "typo"


def test_a_later_step_is_changed_by_name_and_no_other_run_is():
    flow = workflow("w").then(step).for_each("items", echo)
    changed, other = flow.dispatch({"items": [1]}), flow.dispatch({"items": [1]})
    update_workflow(changed, "echo", queue="later")
    for run_id in (changed, other):
        slots = Slots(run_id)
        leased = slots.claim()
        slots.report(leased, *slots.empty_outputs(leased))
    assert (queue_of(changed), queue_of(other)) == ("later", "celery")


def test_a_cap_is_raised_lowered_and_lifted():
    slots = Slots(workflow("w").for_each("items", echo, max_concurrency=2).dispatch({"items": range(40)}))
    held = claim_all(slots)
    update_workflow(slots.run_id, max_concurrency=5)
    held += claim_all(slots)
    assert len(held) == 5
    update_workflow(slots.run_id, max_concurrency=1)
    for leased in held[:-1]:
        # Without the lock a slot passes its place on, unless nothing is ready.
        slots.leave(leased, *slots.successes(leased))
        assert slots.take() is None and slots.claim() is None
    slots.succeed(held[-1])
    assert len(claim_all(slots)) == 1
    update_workflow(slots.run_id, max_concurrency=None)
    assert len(claim_all(slots)) == 34
    check_invariants(finished=False)


def test_more_attempts_and_tolerance_let_a_failed_run_be_retried_to_its_end():
    flow = workflow("w").for_each("items", scripted, mode="all_settled", max_failures=0, max_attempts=1)
    failed = run(flow, {"items": [{"fail": 2}, BAD, {}]})
    update_workflow(failed.id, max_attempts=3, max_failures=1)
    retry_workflow(failed.id)
    drain()
    assert [branch.status for branch in workflow_branches(failed.id)] == ["succeeded", "failed", "succeeded"]
    assert workflow_status(failed.id).status == "completed"


@pytest.mark.parametrize("limit", [{"max_failures": 1}, {"max_failure_percent": 10}])
def test_lowering_the_tolerance_below_the_failures_so_far_fails_the_run(limit):
    run_id = workflow("w").for_each("items", scripted, mode="all_settled").dispatch({"items": [BAD, BAD, {}, {}]})
    drain(until=lambda: workflow_status(run_id).progress.failed == 2)
    update_workflow(run_id, **limit)
    assert f"more than {next(iter(limit))}" in workflow_status(run_id).error


def test_a_shorter_backoff_reaches_the_branches_that_already_wait():
    slots = Slots(workflow("w").for_each("items", echo, backoff=[3600]).dispatch({"items": [1]}))
    slots.fail(slots.claim())
    assert slots.claim() is None
    update_workflow(slots.run_id, backoff=[0, 3600])
    assert slots.claim().attempts[0].number == 2


def test_the_chunk_size_changes_half_way():
    chunks.clear()
    run_id = workflow("w").for_each("items", in_chunks, chunk_size=10).dispatch({"items": range(50)})
    drain(until=lambda: len(chunks) == 2)
    update_workflow(run_id, chunk_size=15)
    drain()
    assert chunks == [10, 10, 15, 15]
    check_invariants()


def test_a_reducer_follows_its_for_each_and_a_linked_run_keeps_the_changes():
    flow = workflow("w", queue="typo").for_each("items", scripted, mode="all_settled", reducer=summarise)
    run_id = flow.dispatch({"items": [BAD]})
    update_workflow(run_id, queue="right", timeout=30)
    drain(until=lambda: workflow_status(run_id).progress.failed)
    assert queue_of(run_id) == "right"
    drain()
    assert queue_of(retry_failed(run_id)) == "right"


def test_a_compensation_on_a_dead_queue_can_be_moved():
    flow = workflow("w").then(step).compensate_with(move_echo, queue="typo").wait_for_signal("never")
    run_id = run(flow).id
    cancel_workflow(run_id)
    assert queue_of(run_id) == "typo"
    update_workflow(run_id, queue="right")
    assert queue_of(run_id) == "right"
    update_workflow(run_id, "move_echo", queue="by name")
    assert queue_of(run_id) == "by name"


def test_children_that_have_started_and_those_that_have_not_are_changed_together():
    child = workflow("sync").then(step, name="fetch", queue="typo")
    run_id = workflow("w").for_each("items", child, max_concurrency=2).dispatch({"items": [1, 2, 3]})
    Slots(run_id).claim()
    assert list(map(queue_of, children_of(run_id))) == ["typo"] * 2
    update_workflow(run_id, "sync.fetch", queue="right")
    update_workflow(run_id, max_concurrency=3)
    for one in (run_id, *children_of(run_id)):
        Slots(one).engine.process(one)
    Slots(run_id).claim()
    assert list(map(queue_of, children_of(run_id))) == ["right"] * 3


def test_a_failed_grandchild_has_the_change_when_a_retry_resumes_it():
    inner = workflow("inner").then(step, max_attempts=1)
    failed = run(workflow("w").then(workflow("middle").then(inner)), {"scripts": {"step": {"fail": 1}}})
    update_workflow(failed.id, "middle.inner.step", max_attempts=2)
    retry_workflow(failed.id)
    drain()
    assert workflow_status(failed.id).status == "completed"


def test_a_rollback_undoes_the_change():
    run_id = workflow("w").then(step, queue="first").dispatch()
    with transaction.atomic():
        update_workflow(run_id, queue="second")
        transaction.set_rollback(True)
    assert (queue_of(run_id), workflow_history(run_id)) == ("first", [])


@pytest.mark.parametrize(
    "options",
    [
        {"max_concurrency": 0},
        {"rate_limit": "5/day"},
        {"max_attempts": None},
        {"backoff": []},
        {"timeout": "3"},
        {"queue": "a\0"},
        {"max_concurency": 3},
        {"max_failures": 1},
        {"concurrency_key": "alone"},
    ],
    ids=str,
)
def test_a_wrong_option_gets_the_error_of_definition_time_and_changes_nothing(options):
    with pytest.raises(DefinitionError) as defining:
        workflow("w").for_each("items", echo, **options)
    run_id = workflow("w").for_each("items", echo).dispatch({"items": [1]})
    with pytest.raises(DefinitionError) as updating:
        update_workflow(run_id, priority=1, **options)
    assert str(updating.value).removeprefix("update_workflow()") == str(defining.value).removeprefix("for_each()")
    assert WorkflowRun.objects.get().overrides is None and workflow_history(run_id) == []


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("ecko", {"queue": "q"}, "no step named 'ecko'. Its steps are: echo, delay, child, child.step"),
        (7, {"queue": "q"}, "no step named 7"),
        ("echo", {"atomic": True}, "atomic cannot be changed"),
        ("echo", {"chunk_size": 5}, "would not take chunks"),
        ("delay", {"queue": "q"}, "only waits"),
        ("child", {"timeout": 5}, "does not apply to the child workflow 'child'"),
        ("child", {"concurrency_key": "k", "max_concurrency": 1}, "does not apply to the child workflow"),
    ],
)
def test_a_change_that_does_not_fit_the_step_is_refused(name, options, complaint):
    flow = workflow("w").for_each("items", echo).delay(1).then(workflow("child").then(step))
    with pytest.raises(DefinitionError, match=complaint):
        update_workflow(flow.dispatch({"items": [1]}), name, **options)


def test_a_limit_that_failed_items_can_be_raised_before_they_are_retried():
    flow = workflow("w").for_each("items", echo, mode="all_settled", cost=its_value, cost_limit="5/s")
    completed = run(flow, {"items": [1, 9]})
    assert (completed.status, completed.progress.failed) == ("completed", 1)
    update_workflow(completed.id, cost_limit="10/s")
    linked = retry_failed(completed.id)
    drain()
    assert [workflow_status(run_id).progress.succeeded for run_id in (completed.id, linked)] == [1, 1]


def test_only_a_run_that_can_still_move_is_changed():
    completed, cancelled = run(workflow("w").then(step)).id, workflow("w").then(step).dispatch()
    cancel_workflow(cancelled)
    for run_id in (completed, cancelled):
        with pytest.raises(InvalidTransition, match="can no longer be changed"):
            update_workflow(run_id, queue="q")
    with pytest.raises(RunNotFound):
        update_workflow(10**9, queue="q")
    with pytest.raises(UsageError, match="needs an option"):
        update_workflow(completed)


def test_a_step_sets_the_options_of_a_later_one_and_they_stay_out_of_the_state():
    flow = workflow("w").then(take_limits).for_each("items", echo)
    run_id = flow.dispatch({"items": range(9), "limits": {"echo": {"max_concurrency": 3}}})
    until_step(run_id, "echo")
    assert len(claim_all(Slots(run_id))) == 3
    assert set(workflow_status(run_id).state) == {"items", "limits", "kept"}


def test_a_child_takes_limits_of_its_own_and_its_output_does_not_show_them():
    child = workflow("tenant").then(take_limits).then(step)
    run_id = workflow("w").for_each("items", child).dispatch({"items": [1], "limits": {"step": {"queue": "own"}}})
    drain(until=lambda: [workflow_status(one).current_step for one in children_of(run_id)] == ["step"])
    assert queue_of(children_of(run_id)[0]) == "own"
    drain()
    assert workflow_result(run_id)["items_results"]["results"][0]["output"] == {"kept": 1, "step": True}


def test_the_options_of_parallel_handlers_add_up():
    run_id = workflow("w").parallel([limit_echo, move_echo]).for_each("items", echo).dispatch({"items": range(9)})
    until_step(run_id, "echo")
    assert queue_of(run_id) == "moved" and len(claim_all(Slots(run_id))) == 2


@pytest.mark.parametrize(
    ("limits", "complaint"),
    [
        ({"ecko": {"queue": "q"}}, "no step named 'ecko'"),
        ({"echo": {"rate_limit": "fast"}}, "_options['echo']: rate_limit must be a rate"),
        ({"max_concurrency": 3}, "must be a dict of options for each step"),
    ],
)
def test_wrong_options_in_an_output_fail_the_step_at_once(limits, complaint):
    failed = run(workflow("w").then(take_limits).for_each("items", echo), {"items": [1], "limits": limits})
    assert "InvalidOutput" in failed.error and complaint in failed.error
    assert next(workflow_branches(failed.id, "take_limits")).attempts == 1


def test_drain_says_so_if_its_condition_never_comes_true():
    workflow("w").for_each("items", scripted).dispatch({"items": [{"fail": ALWAYS}]})
    with pytest.raises(AssertionError, match="ran out of work"):
        drain(until=lambda: False)
