from datetime import UTC, datetime, timedelta

import pytest

from django_queuety.testing import drain
from queuety_celery import (
    END,
    DefinitionError,
    UnstorableValue,
    UsageError,
    WaitOver,
    cancel_workflow,
    pause_workflow,
    resume_workflow,
    retry_workflow,
    signal_workflow,
    workflow,
    workflow_result,
    workflow_status,
)

from ..support.invariants import check_invariants
from ..support.sagas import act, history, over, saga

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]

TWO_HOURS = timedelta(hours=2)


def again_unless_yes(state):
    return {"_next_step": END if state["answer"] == "yes" else "ask"}


asking = workflow("asking").then(act, name="ask").wait_for_signal("answer").then(again_unless_yes)


def with_timeout(**options):
    return workflow("w").wait_for_signal("go", timeout=3600, **options).then(act, name="next").then(act, name="last")


def test_a_delay_waits_for_the_sum_of_its_parts_and_drain_skips_it():
    run_id = workflow("w").delay(seconds=30, minutes=1, hours=1, days=1, name="cool off").then(act).dispatch()
    run = workflow_status(run_id)
    assert (run.status, run.current_step, run.waiting_for, run.wait_token) == ("waiting", "cool off", None, None)
    assert (run.wakes_at - run.created_at).total_seconds() == pytest.approx(90_090, abs=0.01)
    drain()
    assert (workflow_status(run_id).status, history()) == ("completed", ["act"])


@pytest.mark.parametrize("payload", [None, False, {"at": datetime(2030, 1, 1, tzinfo=UTC), "note": "x" * 5000}])
@pytest.mark.parametrize("early", [False, True])
def test_a_signal_stores_its_payload_whether_it_is_early_or_awaited(payload, early):
    run_id = workflow("w").then(act).wait_for_signal("go", "reply").dispatch()
    if not early:
        drain()
        run = workflow_status(run_id)
        assert (run.status, run.waiting_for, run.wakes_at) == ("waiting", "go", None)
    assert signal_workflow(run_id, "go", payload)
    drain()
    assert workflow_result(run_id)["reply"] == payload
    check_invariants()


def test_signals_may_come_in_any_order():
    run_id = saga("first?", "second?").dispatch()
    assert signal_workflow(run_id, "second", 2)
    assert workflow_status(run_id).waiting_for == "first"
    assert signal_workflow(run_id, "first", 1)
    assert workflow_result(run_id) == {"first": 1, "second": 2}


def test_only_one_early_signal_is_kept_and_only_for_the_first_pass():
    run_id = asking.dispatch()
    assert signal_workflow(run_id, "answer", "no")
    assert not signal_workflow(run_id, "answer", "yes")
    drain()
    assert signal_workflow(run_id, "answer", "no")
    assert not signal_workflow(run_id, "answer", "yes")  # the run is between two waits
    drain()
    assert (workflow_status(run_id).status, history()) == ("waiting", ["ask"] * 3)


def test_a_token_answers_only_the_wait_that_it_came_from():
    run_id = asking.dispatch()
    drain()
    first = workflow_status(run_id).wait_token
    assert signal_workflow(run_id, "answer", "no", token=first)
    drain()
    for wrong in (first, "", "made up"):
        with pytest.raises(WaitOver):
            signal_workflow(run_id, "answer", "yes", token=wrong)
    assert signal_workflow(run_id, "answer", "yes", token=workflow_status(run_id).wait_token)
    drain()
    assert (workflow_status(run_id).status, history()) == ("completed", ["ask"] * 2)


def test_a_timeout_fails_the_run_and_a_retry_waits_afresh():
    run_id = with_timeout().dispatch()
    token = workflow_status(run_id).wait_token
    drain()
    drain(advance=timedelta(minutes=59))
    assert workflow_status(run_id).status == "waiting"
    drain(advance=timedelta(minutes=2))
    assert "no 'go' signal came within 3600 s" in workflow_status(run_id).error
    assert not signal_workflow(run_id, "go")
    retry_workflow(run_id)
    drain(advance=timedelta(minutes=59))
    with pytest.raises(WaitOver):
        signal_workflow(run_id, "go", token=token)
    assert signal_workflow(run_id, "go")
    drain()
    assert workflow_status(run_id).status == "completed"
    check_invariants()


@pytest.mark.parametrize(("target", "steps"), [("last", ["last"]), (END, [])])
def test_a_timeout_can_jump(target, steps):
    run_id = with_timeout(on_timeout=target).dispatch()
    drain(advance=TWO_HOURS)
    assert not signal_workflow(run_id, "go")
    assert "go" not in workflow_result(run_id)
    assert history() == steps


def test_a_signal_after_the_timeout_is_late_even_if_no_sweeper_has_noticed():
    run_id = workflow("w").wait_for_signal("go", timeout=1e-6).dispatch()
    while workflow_status(run_id).wakes_at > datetime.now(UTC) - timedelta(milliseconds=20):
        pass
    assert not signal_workflow(run_id, "go")
    assert workflow_status(run_id).status == "failed"


def test_a_paused_run_takes_its_signal_and_goes_on_when_resumed():
    run_id = with_timeout().dispatch()
    pause_workflow(run_id)
    assert signal_workflow(run_id, "go", token=workflow_status(run_id).wait_token)
    drain(advance=TWO_HOURS)
    assert (workflow_status(run_id).status, history()) == ("paused", [])
    resume_workflow(run_id)
    drain()
    assert workflow_status(run_id).status == "completed"


def test_a_failed_run_keeps_an_early_signal_for_its_retry(ledger):
    run_id = saga("a", "go?").dispatch({"scripts": {"a": {"broken_until": "fixed"}}})
    drain()
    assert signal_workflow(run_id, "go", 1)
    ledger.open_gate("fixed")
    retry_workflow(run_id)
    drain()
    assert workflow_result(run_id)["go"] == 1


@pytest.mark.parametrize("flow", [saga("go?", "a"), saga("a", "go?"), workflow("w").delay(1).wait_for_signal("go")])
def test_a_signal_is_too_late_for_a_cancelled_run(flow):
    run_id = flow.dispatch()
    cancel_workflow(run_id)
    assert not signal_workflow(run_id, "go")
    drain(advance=TWO_HOURS)
    assert (workflow_status(run_id).status, history()) == ("cancelled", [])


def test_a_wrong_signal_or_payload_is_refused_and_changes_nothing():
    run_id = saga("go?").dispatch()
    with pytest.raises(UsageError, match=r"never waits for the signal 'og'\. It waits for: go"):
        signal_workflow(run_id, "og")
    with pytest.raises(UnstorableValue, match="payload"):
        signal_workflow(run_id, "go", object())
    assert workflow_status(run_id).status == "waiting"
    with pytest.raises(UsageError, match="goes to the child"):
        signal_workflow(over(saga("go?")).dispatch({"items": [0]}), "go")


@pytest.mark.parametrize(
    ("define", "complaint"),
    [
        (lambda flow: flow.delay(-1), "0 or more"),
        (lambda flow: flow.delay(days=float("inf")), "100 years"),
        (lambda flow: flow.delay("5"), "takes numbers"),
        (lambda flow: flow.wait_for_signal(""), "A signal's name"),
        (lambda flow: flow.wait_for_signal("go", "_next_step"), "steers its run"),
        (lambda flow: flow.wait_for_signal("go", on_timeout="a"), "needs a timeout"),
        (lambda flow: flow.wait_for_signal("go", timeout=1, on_timeout="b").dispatch(), "'b' is not a step"),
    ],
)
def test_a_mistake_in_a_wait_is_refused(define, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        define(saga("a"))
