import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db import connection

from django_queuety.models import Range, WorkflowRun
from queuety_celery import END, signal_workflow, workflow, workflow_result, workflow_status

from ..support.invariants import check_invariants
from ..support.ledger import wait_until
from ..support.sagas import act, bring_forward, history, over, runs_named, saga, statuses, wait_for_status

HOUR = timedelta(hours=1)
delayed = workflow("delayed").then(act, name="a").delay(hours=1).then(act, name="b")
impatient = (
    workflow("impatient")
    .then(act, name="a")
    .wait_for_signal("go", timeout=HOUR, on_timeout="late")
    .then(act, name="b")
    .then(act, name="late")
)


def test_waiting_holds_no_slot_and_no_message(rig_on_each_broker):
    rig = rig_on_each_broker
    rig.worker(slots=1)
    waiting = [flow.dispatch() for flow in (delayed, impatient, saga("a", "go?")) for _ in range(3)]
    parent = over(saga("a", "go?", name="child")).dispatch({"items": range(3)})
    wait_until(lambda: len(runs_named("child")) == 3)
    wait_for_status(waiting + runs_named("child"), "waiting")

    assert workflow_result(saga("other").dispatch(), timeout=60)["other"]
    inspect = rig.app.control.inspect(timeout=10, limit=1)

    def held_by_the_worker():
        return [tasks for ask in (inspect.active, inspect.reserved, inspect.scheduled) for tasks in ask().values()]

    wait_until(lambda: not rig.queue_length() and held_by_the_worker() == [[], [], []], what="an idle worker")
    assert not Range.objects.exists()
    assert not WorkflowRun.objects.exclude(route=None).exists(), "no run expects a message"
    assert statuses([*waiting, parent]) == ["waiting"] * 9 + ["running"]


def test_waits_survive_a_restart_of_everything(make_rig):
    rig = make_rig()
    worker = rig.worker()
    delay, timeout, signalled = delayed.dispatch(), impatient.dispatch(), impatient.dispatch()
    deadline = saga("a", "go?").must_complete_within(hours=1).compensate_on_failure().dispatch()
    parent = over(saga("a", "go?", "b", name="child")).dispatch({"items": [0]})
    (child,) = wait_until(lambda: runs_named("child"))
    wait_for_status([delay, timeout, signalled, deadline, child], "waiting")
    worker.kill()

    for run_id in (signalled, child):
        signal_workflow(run_id, "go")
    for run_id in (delay, timeout, deadline):
        bring_forward(run_id, HOUR)
    connection.close()
    make_rig().worker()  # on new, empty queues: the broker has lost everything too

    wait_for_status([delay, timeout, signalled, parent], "completed")
    wait_for_status([deadline], "failed")
    assert [history(run_id) for run_id in (delay, timeout, signalled, deadline, child)] == [
        ["a", "b"],
        ["a", "late"],
        ["a", "b", "late"],
        ["a", "undo a"],
        ["a", "b"],
    ]
    check_invariants()


def test_a_delay_does_not_end_early(rig, ledger):
    rig.worker()
    workflow_result(workflow("w").then(act, name="a").delay(1.5).then(act, name="b").dispatch(), timeout=60)
    before, after = ledger.entries("did")
    assert after.time - before.time >= 1.5


def in_threads(function, arguments, threads):
    def call(argument):
        try:
            return function(argument)
        finally:
            connection.close()

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(call, arguments))


@pytest.mark.every_database
def test_of_two_signals_that_race_the_start_of_their_wait_exactly_one_counts(rig, ledger):
    rig.worker()
    for round_ in range(20):
        gate = f"round {round_}"
        run_id = saga("a", "go?", "b").dispatch({"scripts": {"a": {"wait": gate}}})
        ledger.wait_for("start", run=run_id)
        ledger.open_gate(gate)
        time.sleep(round_ / 2000)  # from before the step has ended to after the wait has begun
        taken = in_threads(lambda payload, run_id=run_id: signal_workflow(run_id, "go", payload), [0, 1], 2)
        assert sorted(taken) == [False, True]
        assert workflow_result(run_id, timeout=60)["go"] == taken.index(True)
        assert history(run_id) == ["a", "b"]
    check_invariants(ledger)


@pytest.mark.every_database
def test_a_signal_that_races_its_timeout_has_exactly_one_outcome(make_rig, ledger):
    make_rig(QUEUETY={"SWEEP_SECONDS": 0.01}).worker()
    flow = (
        workflow("race")
        .wait_for_signal("go", timeout=0.3, on_timeout="late")
        .then(act, name="in time")
        .then(act, name="late")
    )

    def race(offset):
        run_id = flow.dispatch({"scripts": {"in time": {"output": {"_next_step": END}}}})
        time.sleep(max(workflow_status(run_id).created_at.timestamp() + 0.3 + offset - time.time(), 0))
        return run_id, signal_workflow(run_id, "go", "payload")

    for run_id, taken in in_threads(race, [step / 1000 for step in range(-30, 10)], 4):
        assert ("go" in workflow_result(run_id, timeout=60)) == taken
        assert history(run_id) == ["in time" if taken else "late"]
    check_invariants(ledger)
