"""Each reason for a standstill, on real workers."""

import time

import pytest

from queuety_celery import (
    RetryAfter,
    current,
    pause_workflow,
    resume_workflow,
    retry_branches,
    update_workflow,
    workflow,
    workflow_result,
    workflow_status,
)

from ..support import handlers
from ..support.command import queuety
from ..support.ledger import Ledger, wait_until
from ..support.plain_tasks import PLAIN_TASKS
from ..support.recovery import PATIENCE, fan_out, outputs


def polite(state, item, index):
    if item and not Ledger().is_open("calm"):
        raise RetryAfter(3600)
    return current().index


def blocked_by(run_id, reason):
    def look():
        status = workflow_status(run_id)
        return status.blocked and status.blocked.reason == reason and status

    return wait_until(look, PATIENCE, f"run {run_id} to be blocked by {reason}")


def in_an_hour(status):
    return 3000 < status.blocked.until.timestamp() - time.time() < 4000


def reasons_until_the_end(run_id):
    seen = set()
    while not (status := workflow_status(run_id)).status.finished:
        seen.add((status.blocked and status.blocked.reason, status.notice))
        time.sleep(0.005)
    return seen


@pytest.mark.every_database
def test_no_worker_until_one_consumes_the_queue_and_again_once_it_has_shut_down(rig, ledger):
    rig.worker(slots=1)
    run_id = fan_out([0], queue=rig.queue("other"))
    status = workflow_status(run_id)
    assert status.blocked.reason == "no_worker" and rig.queue("other") in status.notice and status.blocked.needs_person
    other = rig.worker("-Q", rig.queue("other"), slots=1)
    assert outputs(run_id) == [0]
    other.shut_down()
    assert workflow_status(fan_out([0], queue=rig.queue("other"))).blocked.reason == "no_worker"


def test_a_killed_worker_is_missed_even_if_it_held_a_branch(make_rig, ledger):
    worker = make_rig(QUEUETY={"LEASE_SECONDS": 3}).worker(slots=1)
    held, due = fan_out([{"wait": "never"}]), workflow("w").delay(8).then(handlers.step).dispatch()
    ledger.wait_for("start")
    worker.kill()
    for run_id in (held, fan_out([0]), due):
        assert blocked_by(run_id, "no_worker").notice


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
def test_a_run_behind_a_busy_worker_is_queued_and_never_said_to_lack_one(rig, ledger, pool):
    rig.worker(*PLAIN_TASKS, pool=pool, slots=1)
    outputs(fan_out([0]))
    rig.app.send_task("tests.nap", (17,))  # longer than a worker's word is trusted
    assert reasons_until_the_end(fan_out(range(3))) == {(None, None), ("queued", None)}


def test_a_queue_that_is_added_to_a_running_worker_counts_as_consumed(rig, ledger):
    rig.worker(slots=1)
    fan_out([{"wait": "go"}])
    ledger.wait_for("start")
    run_id = fan_out([0], queue=rig.queue("added"))
    rig.app.control.add_consumer(rig.queue("added"))
    blocked_by(run_id, "queued")


def test_a_healthy_run_never_has_a_notice(rig, ledger):
    rig.worker()
    outputs(fan_out([0]))
    flow = workflow("w").then(handlers.step).for_each("items", handlers.scripted, max_concurrency=2)
    flow = flow.for_each("items", workflow("child").then(handlers.step)).for_each("items", handlers.echo)
    seen = reasons_until_the_end(flow.dispatch({"items": [{"sleep": 0.02}] * 60}))
    assert {notice for _, notice in seen} == {None}


def test_missing_handler(rig, ledger, monkeypatch):
    rig.worker(slots=1)
    monkeypatch.setattr(handlers, "undeployed", lambda state: None, raising=False)
    handlers.undeployed.__module__, handlers.undeployed.__qualname__ = handlers.__name__, "undeployed"
    status = blocked_by(workflow("w").then(handlers.undeployed).dispatch(), "missing_handler")
    assert "tests.support.handlers.undeployed" in status.notice


def test_backoff_and_rate_limit_say_until_when(rig, ledger):
    rig.worker(slots=1)
    status = blocked_by(fan_out([{"fail": 1}], backoff=[3600]), "backoff")
    assert in_an_hour(status) and "ValueError: boom 0" in status.notice
    assert retry_branches(status.id) == 1 and outputs(status.id) == [0]
    status = blocked_by(fan_out(range(2), rate_limit="1/h"), "rate_limit")
    assert in_an_hour(status) and "1/h" in status.notice
    waited = queuety("status", status.id, "--wait", "--timeout=0")
    assert "(rate_limit)" in waited.err and status.notice in waited.err


@pytest.mark.every_database
def test_retry_after_and_the_hold_on_another_run_until_the_branch_is_run_now(rig, ledger):
    rig.worker(slots=1)
    alone = workflow("w").for_each("items", polite).dispatch({"items": [True]})
    keyed = workflow("w").for_each("items", polite, rate_key="api")
    holder = keyed.dispatch({"items": [True]})
    for run_id in (alone, holder):
        assert in_an_hour(status := blocked_by(run_id, "retry_after")) and "RetryAfter" in status.notice
    bystander = blocked_by(keyed.dispatch({"items": [False]}), "retry_after")
    assert in_an_hour(bystander) and "'api'" in bystander.notice
    ledger.open_gate("calm")
    assert retry_branches(holder) == 1
    assert outputs(holder) == outputs(bystander.id) == [0]


def test_concurrency(rig, ledger):
    rig.worker()
    first = fan_out([{"wait": "go"}], max_concurrency=1, concurrency_key="tenant:7")
    ledger.wait_for("start")
    second = blocked_by(fan_out([0], max_concurrency=1, concurrency_key="tenant:7"), "concurrency")
    assert "'tenant:7'" in second.blocked.message and workflow_status(first).blocked is None
    ledger.open_gate("go")
    assert outputs(second.id) == [0]


@pytest.mark.every_database
def test_grandchildren_on_a_dead_queue_until_their_step_is_moved(rig, ledger):
    rig.worker()
    inner = workflow("inner").then(handlers.step, queue=rig.queue("dead"))
    run_id = workflow("w").for_each("items", workflow("middle").then(inner)).dispatch({"items": range(30)})
    wait_until(lambda: workflow_status(run_id).notice, PATIENCE)
    status = blocked_by(run_id, "children")
    assert "no_worker" in status.notice and rig.queue("dead") in status.notice and status.blocked.needs_person
    update_workflow(run_id, "middle.inner.step", queue=None)
    assert len(outputs(run_id)) == 30


def test_signal_delay_and_paused_need_no_notice(rig, ledger):
    rig.worker(slots=1)
    begun = workflow("w").then(handlers.step)
    signal = blocked_by(begun.wait_for_signal("go", timeout=3600).dispatch(), "signal")
    delay = blocked_by(begun.delay(hours=1).dispatch(), "delay")
    assert in_an_hour(signal) and in_an_hour(delay) and "'go'" in signal.blocked.message
    pause_workflow(run_id := begun.then(handlers.step).dispatch({"scripts": {"step": {"wait": "go"}}}))
    assert (blocked_by(run_id, "paused").notice, signal.notice, delay.notice) == (None, None, None)
    ledger.open_gate("go")
    resume_workflow(run_id)
    workflow_result(run_id, PATIENCE)
    assert workflow_status(run_id).blocked is None
