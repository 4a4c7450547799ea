from datetime import timedelta

import pytest

from django_queuety.testing import drain
from queuety_celery import (
    DefinitionError,
    InvalidTransition,
    cancel_workflow,
    current,
    retry_workflow,
    signal_workflow,
    workflow,
    workflow_status,
)

from ..support import handlers
from ..support.invariants import check_invariants
from ..support.ledger import Ledger
from ..support.sagas import act, alert, children_of, history, over, saga, statuses, tidy, undo, undo_all

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]

BROKEN = {"broken_until": "fixed"}


def book(state):
    booking = (state["booking"] or 0) + 1
    return {"booking": booking, "_next_step": "book" if booking < 3 else None}


def unbook(state):
    Ledger().note("did", what=f"unbook {state['booking']}")
    return {"booking": None}


def cancelled_meanwhile(state):
    cancel_workflow(current().run_id)
    drain()
    assert history() == ["a"], "a compensation began while a branch was running"
    return act(state)


def cancel_the_parent(state):
    cancel_workflow(workflow_status(current().run_id).parent_id)


def cancelled_after_a_while(flow, state=None):
    run_id = flow.dispatch(state)
    drain()
    assert cancel_workflow(run_id)
    drain()
    return run_id


def test_cancel_undoes_the_steps_that_were_done_newest_first(ledger):
    flow = saga("a", "b").then(act, name="plain").wait_for_signal("go").then(act, name="c").compensate_with(undo)
    run_id = flow.dispatch()
    drain()
    cancel_workflow(run_id)
    run = workflow_status(run_id)
    assert (run.status, run.ending) == ("running", "cancelled")
    assert not cancel_workflow(run_id)
    drain()
    run = workflow_status(run_id)
    assert (run.status, run.current_step, run.error) == ("cancelled", "go", None)
    assert history() == ["a", "b", "plain", "undo b", "undo a"]
    assert ledger.entries("did", what="undo a")[0].error == "The run was cancelled."
    check_invariants(ledger)


def test_a_step_that_a_jump_skipped_is_not_undone():
    cancelled_after_a_while(saga("a", "b", "c", "go?"), {"scripts": {"a": {"output": {"_next_step": "c"}}}})
    assert history() == ["a", "c", "undo c", "undo a"]


def test_each_pass_of_a_loop_is_undone_with_its_own_state_whatever_compensations_write():
    flow = workflow("loop").then(book).compensate_with(unbook).wait_for_signal("go")
    run_id = cancelled_after_a_while(flow, {"booking": None})
    assert history() == ["unbook 3", "unbook 2", "unbook 1"]
    assert workflow_status(run_id).state["booking"] is None


def test_compensation_waits_for_a_running_step_and_then_undoes_it_too():
    run_id = saga("a").then(cancelled_meanwhile, name="b").compensate_with(undo).then(act, name="c").dispatch()
    drain()
    assert workflow_status(run_id).status == "cancelled"
    assert history() == ["a", "b", "undo b", "undo a"]


def test_a_failure_undoes_nothing_by_default_but_the_failed_run_can_be_cancelled():
    run_id = saga("a", "b").dispatch({"scripts": {"b": BROKEN}})
    drain()
    assert (workflow_status(run_id).status, history()) == ("failed", ["a"])
    assert cancel_workflow(run_id)
    drain()
    assert (workflow_status(run_id).status, history()) == ("cancelled", ["a", "undo a"])


def test_a_run_that_was_compensated_on_failure_cannot_be_retried_or_undone_again():
    run_id = saga("a", "b", "c").compensate_on_failure().on_failure(alert).dispatch({"scripts": {"c": BROKEN}})
    drain()
    run = workflow_status(run_id)
    assert (run.status, run.current_step) == ("failed", "c")
    assert history() == ["a", "b", "undo b", "undo a", "alert"]
    with pytest.raises(InvalidTransition, match="was compensated"):
        retry_workflow(run_id)
    assert not cancel_workflow(run_id)


def test_a_run_that_had_nothing_to_undo_can_still_be_retried(ledger):
    run_id = saga("a").compensate_on_failure().dispatch({"scripts": {"a": BROKEN}})
    drain()
    ledger.open_gate("fixed")
    retry_workflow(run_id)
    drain()
    assert (workflow_status(run_id).status, history()) == ("completed", ["a"])


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
def test_a_failed_compensation_holds_back_the_rest_until_it_is_retried(ledger, ending):
    flow = saga("a", "b", "c").wait_for_signal("go", timeout=60).compensate_on_failure()
    run_id = flow.dispatch({"scripts": {"undo b": BROKEN}})
    drain()
    if ending == "cancelled":
        cancel_workflow(run_id)
    drain(advance=timedelta(minutes=2))
    run = workflow_status(run_id)
    assert run.status == "failed"
    assert "Compensation 'undo' failed: ValueError" in run.error
    assert history()[3:] == ["undo c"]
    ledger.open_gate("fixed")
    retry_workflow(run_id)
    drain()
    run = workflow_status(run_id)
    assert run.status == ending
    assert "Compensation" not in (run.error or "")
    assert history()[3:] == ["undo c", "undo b", "undo a"]
    check_invariants(ledger, retries=1)


def test_a_compensation_has_attempts_of_its_own():
    flow = workflow("w", max_attempts=1).then(act).compensate_with(undo, max_attempts=3).wait_for_signal("go")
    run_id = cancelled_after_a_while(flow, {"scripts": {"undo act": {"fail": 2}}})
    assert (workflow_status(run_id).status, history()) == ("cancelled", ["act", "undo act"])


def test_a_half_done_for_each_is_compensated_with_its_aggregate_so_far(ledger):
    flow = over(handlers.scripted, reducer=handlers.summarise).compensate_with(undo_all).compensate_on_failure()
    flow.dispatch({"items": [0, 1, BROKEN, 3]})
    drain()
    assert [(entry.what, entry.settled) for entry in ledger.entries("did")] == [("undo [0, 1]", False)]


@pytest.mark.parametrize("reducer_script", [{}, BROKEN])
def test_a_for_each_and_its_reducer_are_undone_once(ledger, reducer_script):
    flow = over(handlers.scripted, reducer=handlers.summarise).compensate_with(undo_all).wait_for_signal("go")
    cancelled_after_a_while(flow, {"items": [0, 1], "scripts": {"reducer": reducer_script}})
    assert [(entry.what, entry.settled) for entry in ledger.entries("did")] == [("undo [0, 1]", True)]


def test_a_for_each_that_started_no_branch_is_not_undone():
    run_id = over(handlers.scripted).compensate_with(undo_all).dispatch({"items": [0, 1]})
    cancel_workflow(run_id)
    drain()
    assert (workflow_status(run_id).status, history()) == ("cancelled", [])


def test_children_undo_their_own_work_first_and_the_parent_gets_the_completed_ones():
    flow = saga("before", name="parent").for_each("items", saga("a", "go?")).compensate_with(undo_all).on_cancel(tidy)
    run_id = flow.dispatch({"items": [{}, {}]})
    drain()
    signal_workflow(children_of(run_id)[1], "go")
    cancel_workflow(run_id)
    drain()
    assert history() == ["before", "a", "a", "undo a", "undo [1]", "undo before", "tidy"]
    assert statuses([run_id, *children_of(run_id)]) == ["cancelled", "cancelled", "completed"]


def test_a_child_whose_last_step_is_running_when_its_parent_is_cancelled_undoes_itself():
    run_id = over(saga("a").then(cancel_the_parent)).compensate_with(undo_all).dispatch({"items": [0]})
    drain()
    assert workflow_status(run_id).status == "cancelled"
    assert history() == ["a", "undo a", "undo []"]


def test_a_parent_that_compensates_on_failure_cancels_its_other_children():
    run_id = over(saga("a", "b", "go?")).compensate_on_failure().dispatch({"items": [{}, {"b": BROKEN}]})
    drain()
    children = children_of(run_id)
    assert statuses([run_id, *children]) == ["failed", "cancelled", "cancelled"]
    assert [history(child) for child in children] == [["a", "b", "undo b", "undo a"], ["a", "undo a"]]


def test_cancel_undoes_a_failed_child_that_an_earlier_step_tolerated():
    flow = over(saga("a", "b"), mode="all_settled").compensate_with(undo_all).wait_for_signal("go")
    run_id = cancelled_after_a_while(flow, {"items": [{}, {"b": BROKEN}]})
    assert history() == ["a", "b", "a", "undo a", "undo [0]"]
    assert statuses(children_of(run_id)) == ["completed", "cancelled"]


def test_a_grandchilds_failed_compensation_fails_the_root_whose_retry_finishes_it(ledger):
    flow = saga("before", name="root").for_each("items", workflow("middle").then(saga("a", "b", "go?")))
    run_id = cancelled_after_a_while(flow, {"items": [{"undo a": BROKEN}]})
    for _ in range(2):
        run = workflow_status(run_id)
        assert run.status == "failed"
        assert f"run {children_of(run_id)[0]}" in run.error
        assert "Compensation 'undo' failed: ValueError" in run.error
        assert history() == ["before", "a", "b", "undo b"]
        retry_workflow(run_id)
        drain()
    ledger.open_gate("fixed")
    retry_workflow(run_id)
    drain()
    assert workflow_status(run_id).status == "cancelled"
    assert history() == ["before", "a", "b", "undo b", "undo a", "undo before"]
    check_invariants(ledger, retries=3)


def test_a_compensation_needs_one_step_before_it():
    with pytest.raises(DefinitionError, match="add that step first"):
        workflow("w").compensate_with(undo)
    with pytest.raises(DefinitionError, match="already has a compensation"):
        saga("a").compensate_with(undo)
