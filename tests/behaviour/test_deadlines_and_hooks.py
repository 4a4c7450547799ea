from datetime import timedelta

import pytest

from django_queuety.testing import drain
from queuety_celery import (
    DefinitionError,
    cancel_workflow,
    current,
    pause_workflow,
    retry_workflow,
    signal_workflow,
    workflow,
    workflow_status,
)

from ..support.invariants import check_invariants
from ..support.sagas import act, alert, children_of, history, over, saga, statuses, tidy

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]

BROKEN = {"broken_until": "fixed"}


def overrun(state):
    drain(advance=timedelta(hours=2))
    return act(state)


def cancel_own_run(state):
    assert cancel_workflow(current().run_id)
    drain()
    return act(state)


def test_a_late_run_fails_and_a_retry_restarts_the_clock():
    run_id = saga("a", "go?", "b").must_complete_within(hours=1).dispatch()
    for _ in range(2):
        drain(advance=timedelta(minutes=50))
        assert workflow_status(run_id).status == "waiting"
        drain(advance=timedelta(minutes=11))
        run = workflow_status(run_id)
        assert run.status == "failed"
        assert "must complete within 3600 s" in run.error
        retry_workflow(run_id)
    signal_workflow(run_id, "go")
    drain()
    assert (workflow_status(run_id).status, history()) == ("completed", ["a", "b"])


def test_a_deadline_does_not_touch_a_run_that_has_finished():
    run_id = saga("a").must_complete_within(hours=1).dispatch()
    drain(advance=timedelta(days=1))
    assert workflow_status(run_id).status == "completed"


def test_a_step_that_runs_past_the_deadline_is_recorded_and_not_repeated():
    run_id = workflow("w").then(overrun).then(act, name="next").must_complete_within(hours=1).dispatch()
    drain()
    assert (workflow_status(run_id).status, history()) == ("failed", ["overrun"])
    retry_workflow(run_id)
    drain()
    assert (workflow_status(run_id).status, history()) == ("completed", ["overrun", "next"])


def test_a_deadline_brings_compensation_and_hooks_which_it_does_not_cut_short(ledger):
    flow = saga("a", "go?").must_complete_within(hours=1).compensate_on_failure().on_failure(alert)
    flow.dispatch()
    drain(advance=timedelta(hours=2))
    assert history() == ["a", "undo a", "alert"]
    assert "missed its deadline" in ledger.entries("did", what="alert")[0].error


def test_a_childs_deadline_fails_its_branch():
    run_id = over(saga("go?").must_complete_within(minutes=5), mode="all_settled").dispatch({"items": [0]})
    drain(advance=timedelta(minutes=6))
    (failure,) = workflow_status(run_id).state["items_results"]["failures"]
    assert "missed its deadline" in failure["error_message"]


def test_a_deadline_ends_a_pause_and_leaves_no_child_paused():
    run_id = over(saga("go?")).must_complete_within(hours=1).dispatch({"items": [0]})
    drain()
    pause_workflow(run_id)
    drain(advance=timedelta(hours=2))
    assert statuses([run_id, *children_of(run_id)]) == ["failed", "waiting"]


def test_a_deadline_needs_a_time():
    with pytest.raises(DefinitionError, match="above 0"):
        saga("a").must_complete_within()


def test_only_the_hooks_for_how_a_run_ended_are_called_and_they_know_why(ledger):
    flow = workflow("w", max_attempts=1).then(act).wait_for_signal("go").on_failure(alert).on_cancel(tidy)
    completed, failed, cancelled = (flow.dispatch({"scripts": {"act": script}}) for script in ({}, BROKEN, {}))
    drain()
    signal_workflow(completed, "go")
    cancel_workflow(cancelled)
    drain()
    assert statuses([completed, failed, cancelled]) == ["completed", "failed", "cancelled"]
    assert [history(run_id) for run_id in (completed, failed, cancelled)] == [["act"], ["alert"], ["act", "tidy"]]
    assert ledger.entries("did", what="alert")[0].error == workflow_status(failed).error
    assert ledger.entries("did", what="tidy")[0].error == "The run was cancelled."
    assert ledger.entries("did", what="act")[0].error is None
    check_invariants(ledger)


def test_a_hook_has_attempts_of_its_own_and_is_called_again_for_each_failure(ledger):
    run_id = saga("a").on_failure(alert, max_attempts=2).dispatch({"scripts": {"a": BROKEN, "alert": {"fail": 1}}})
    drain()
    retry_workflow(run_id)
    drain()
    ledger.open_gate("fixed")
    retry_workflow(run_id)
    drain()
    assert (workflow_status(run_id).status, history()) == ("completed", ["alert", "alert", "a"])


def test_a_failed_on_failure_hook_hides_neither_the_cause_nor_the_next_hook():
    run_id = saga("a").on_failure(alert).on_failure(tidy).dispatch({"scripts": {"a": BROKEN, "alert": BROKEN}})
    drain()
    run = workflow_status(run_id)
    assert (run.status, run.current_step, history()) == ("failed", "a", ["tidy"])
    assert run.error.startswith("Step 'a' failed")
    assert "The on_failure hook 'alert' failed" in run.error


def test_a_failed_on_cancel_hook_fails_the_run_until_it_is_retried(ledger):
    run_id = saga("go?").on_cancel(tidy).dispatch({"scripts": {"tidy": BROKEN}})
    cancel_workflow(run_id)
    drain()
    assert "The on_cancel hook 'tidy' failed" in workflow_status(run_id).error
    ledger.open_gate("fixed")
    retry_workflow(run_id)
    drain()
    assert (workflow_status(run_id).status, history()) == ("cancelled", ["tidy"])


def test_an_on_cancel_hook_waits_for_a_running_branch():
    run_id = workflow("w").then(cancel_own_run).on_cancel(tidy).dispatch()
    drain()
    assert (workflow_status(run_id).status, history()) == ("cancelled", ["cancel_own_run", "tidy"])


def test_a_cancel_during_the_on_failure_hooks_follows_them():
    flow = saga("a", "b").on_failure(cancel_own_run).on_failure(alert).on_cancel(tidy)
    run_id = flow.dispatch({"scripts": {"b": BROKEN}})
    drain()
    assert workflow_status(run_id).status == "cancelled"
    assert history() == ["a", "cancel_own_run", "alert", "undo a", "tidy"]
