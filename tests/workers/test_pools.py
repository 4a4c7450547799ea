"""Every pool runs workflows, keeps its leases and sweeps, whatever the project's worker settings."""

import os
import signal
import sys
import time

import pytest
from django.db import connection

from queuety_celery import ForEachMode, workflow, workflow_result, workflow_status
from testproject.environment import service_url

from ..support import handlers
from ..support.faults import SABOTAGED, Fault, Switches
from ..support.ledger import wait_until
from ..support.plain_tasks import PLAIN_TASKS, never_empty
from ..support.recovery import (
    ENDLESS_LEASE,
    LEASE,
    PATIENCE,
    SHORT_LEASE,
    check_at_rest,
    check_unharmed,
    dispatch_unannounced,
    failed_attempts,
    fan_out,
    outputs,
)

POOLS = {
    "prefork": ("prefork",),
    "max_tasks_per_child": ("prefork", "--max-tasks-per-child=50"),
    "autoscale": ("prefork", "--autoscale=3,1"),
    "autoscale from 0": ("prefork", "--autoscale=3,0"),
    "threads": ("threads",),
    "solo": ("solo",),
    "gevent": ("gevent",),
}


def hog(state):
    """Never gives a greenlet its turn."""
    until = time.monotonic() + 2 * LEASE
    while time.monotonic() < until:
        sum(range(1000))
    return handlers.step(state)


async def count_threads(state):
    return {"threads": len(sys._current_frames())}


def test_a_process_that_uses_every_feature_has_no_more_threads_than_the_manual_says(make_rig):
    rig = make_rig(QUEUETY=ENDLESS_LEASE, CELERY_RESULT_BACKEND=service_url("redis"))
    rig.worker(slots=1)
    flow = workflow("threads").for_each("items", handlers.scripted, timeout=60).delay(0.3).then(count_threads)
    for _ in range(3):
        run_id = flow.dispatch({"items": [*range(100), {"sleep": 0.3}]})
        rig.app.AsyncResult(workflow_status(run_id).task_id).get(PATIENCE)
    # The slot, the event loop, the watchdog, the heartbeat, maintenance, and one outbound thread for each server.
    assert workflow_result(run_id)["threads"] == 7


@pytest.mark.parametrize("kind", POOLS)
def test_a_pool_finds_unannounced_work_waits_out_a_backoff_and_finishes(make_rig, ledger, kind):
    pool, *arguments = POOLS[kind]
    rig = make_rig(QUEUETY=ENDLESS_LEASE)
    run_id = dispatch_unannounced([{"fail": 1} if index == 250 else index for index in range(500)], backoff=[1])
    rig.worker(*arguments, pool=pool)
    assert outputs(run_id) == list(range(500))
    assert failed_attempts(run_id) == [(250, 1, "ValueError")]
    assert ledger.starts(step="scripted").total() == 501
    check_at_rest(ledger)


@pytest.mark.parametrize("pool", ["threads", "solo", "gevent"])
def test_a_pool_recovers_a_killed_workers_branch_and_keeps_its_lease_under_a_busy_handler(make_rig, ledger, pool):
    rig = make_rig(QUEUETY=SHORT_LEASE)
    doomed = rig.worker(pool=pool)
    run_id = workflow("hog").then(handlers.step, name="lost").then(hog).dispatch({"scripts": {"lost": {"kill": 1}}})
    assert doomed.popen.wait(PATIENCE) == -signal.SIGKILL
    rig.worker(pool=pool, wait=False)
    ledger.wait_for("end", step="lost")
    rig.worker("-Q", rig.queue("only sweeps"), pool="solo", wait=False)
    assert workflow_result(run_id, PATIENCE)["hog"]
    assert failed_attempts(run_id) == [(0, 1, "WorkerLost")]
    assert [entry.attempt for entry in ledger.entries("start", step="hog")] == [1]
    check_at_rest(ledger)


def test_timers_fire_while_every_process_is_replaced_after_each_quick_task(make_rig, ledger):
    rig = make_rig(QUEUETY=ENDLESS_LEASE)
    Switches(ledger.directory).turn_on(Fault.SLOW_CONNECTIONS)
    with never_empty(rig, nap=0):
        rig.worker("--max-tasks-per-child=1", "--include", f"{PLAIN_TASKS[1]},{SABOTAGED[1]}", slots=1)
        # A delay needs no message, so only a sweep can end it.
        assert workflow_result(workflow("idle").delay(0.1).dispatch(), PATIENCE) == {}
    check_at_rest(ledger)


def test_autoscale_grows_for_a_fan_out_and_still_sweeps_once_it_has_shrunk(make_rig, ledger, monkeypatch):
    monkeypatch.setenv("AUTOSCALE_KEEPALIVE", "0.5")
    worker = make_rig(QUEUETY=ENDLESS_LEASE).worker("--autoscale=3,0")
    run_id = fan_out([{"wait": "go"}] * 3)
    ledger.wait_for("start", 3)
    ledger.open_gate("go")
    check_unharmed(run_id, ledger, 3)
    wait_until(lambda: "Scaling down" in worker.log)
    time.sleep(2)
    check_unharmed(dispatch_unannounced([0]), ledger, 1)
    check_at_rest(ledger)


@pytest.mark.parametrize("limit", ["CELERY_TASK_TIME_LIMIT", "CELERY_TASK_SOFT_TIME_LIMIT"])
def test_a_global_time_limit_stops_only_the_branch_that_passes_it(make_rig, ledger, limit):
    make_rig(QUEUETY=ENDLESS_LEASE, **{limit: 3}).worker(slots=1)
    # Together, the others take longer than the limit too.
    items = [{"sleep": 600} if index == 20 else {"sleep": 0.02} for index in range(200)]
    run_id = fan_out(items, mode=ForEachMode.ALL_SETTLED, max_attempts=2, backoff=[0])
    assert outputs(run_id) == [index for index in range(200) if index != 20]
    assert [attempt[:2] for attempt in failed_attempts(run_id)] == [(20, 1), (20, 2)]
    assert ledger.starts(step="scripted").total() == 201
    check_at_rest(ledger)


def test_a_pool_child_that_is_told_to_exit_takes_no_further_branch(make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=1)
    run_id = fan_out([{"wait": "go"}, *range(1, 20)], backoff=[0])
    (first,) = ledger.wait_for("start")
    os.kill(first.pid, signal.SIGTERM)
    ledger.wait_for("start", 2)
    ledger.open_gate("go")
    assert outputs(run_id) == list(range(20))
    assert len(ledger.entries("start", pid=first.pid)) == 1
    assert failed_attempts(run_id) == []


@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_many_slots_share_a_few_connections(make_rig, ledger, pool):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(pool=pool, slots=50)
    run_id = fan_out([{"wait": "go"}] * 500)
    ledger.wait_for("start", 50)
    ledger.open_gate("go")
    check_unharmed(run_id, ledger, 500)
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
            "AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )
        # Four for the slots, and one for each background thread at the very most.
        assert 1 <= cursor.fetchone()[0] <= 9
