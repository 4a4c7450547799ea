"""Processes that are killed or frozen while they hold branches."""

import os
import signal
import time

import pytest
from django.db import connection

from django_queuety.models import Range
from queuety_celery import ForEachMode, workflow_branches, workflow_result, workflow_status

from ..support.faults import SABOTAGED, Fault, Switches
from ..support.handlers import ALWAYS
from ..support.invariants import check_invariants
from ..support.ledger import wait_until
from ..support.recovery import (
    ENDLESS_LEASE,
    LEASE,
    PATIENCE,
    SHORT_LEASE,
    check_at_rest,
    check_unharmed,
    failed_attempts,
    fan_out,
    outputs,
)
from ..support.runs import leases


def succeeded(run_id):
    return workflow_status(run_id).progress.succeeded


@pytest.mark.every_database
def test_a_killed_pool_child_is_noticed_without_waiting_for_the_lease(make_rig, ledger):
    worker = make_rig(QUEUETY=ENDLESS_LEASE).worker()
    run_id = fan_out([{"wait": "go"}])
    (first,) = ledger.wait_for("start")
    os.kill(first.pid, signal.SIGKILL)
    ledger.open_gate("go")
    assert outputs(run_id) == [0]
    assert [entry.attempt for entry in ledger.entries("start", step="scripted")] == [1, 2]
    assert failed_attempts(run_id) == [(0, 1, "WorkerLost")]
    wait_until(lambda: "worker lost (" in worker.log)
    check_at_rest(ledger)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_killed_worker_loses_its_branches_after_the_lease(make_rig, ledger, broker):
    rig = make_rig(broker, QUEUETY=SHORT_LEASE)
    doomed = rig.worker()
    run_id = fan_out([{"wait": "go"}] * 4)
    ledger.wait_for("start", 2)
    rig.worker(slots=1, wait=False)
    doomed.kill()
    lease_ends = min(leases().values_list("expires_at", flat=True)).timestamp()
    ledger.open_gate("go")
    assert outputs(run_id) == [0, 1, 2, 3]
    assert failed_attempts(run_id) == [(0, 1, "WorkerLost"), (1, 1, "WorkerLost")]
    assert min(entry.time for entry in ledger.entries("start", attempt=2)) > lease_ends
    check_at_rest(ledger)


def test_a_crash_repeats_at_most_a_tenth_of_a_second_of_finished_work(make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=1)
    items = [{"sleep": 0.002, "kill": int(index % 150 == 149)} for index in range(600)]
    run_id = fan_out(items)
    assert outputs(run_id) == list(range(600))
    lost = {index for index, _, _ in failed_attempts(run_id)}
    crashed = [ledger.entries("start", index=index)[0].pid for index in range(149, 600, 150)]
    repeated = [[end for end in ledger.entries("end", pid=pid, attempt=1) if end.index in lost] for pid in crashed]
    assert any(repeated), "no crash met a batch"
    assert max(map(len, repeated)) * 0.002 <= 0.1
    check_at_rest(ledger)


def test_work_finished_before_a_slow_item_is_saved_while_that_item_runs(make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=1)
    run_id = fan_out([{"wait": "go"} if index == 300 else index for index in range(400)])
    (slow,) = ledger.wait_for("start", index=300)
    wait_until(lambda: succeeded(run_id) == len(ledger.entries("end")))
    os.kill(slow.pid, signal.SIGKILL)
    ledger.open_gate("go")
    assert outputs(run_id) == list(range(400))
    assert failed_attempts(run_id) == [(300, 1, "WorkerLost")]
    assert ledger.starts(step="scripted").total() == 401
    check_at_rest(ledger)


@pytest.mark.every_database
@pytest.mark.parametrize("max_attempts", [1, 2, 3])
def test_an_item_that_kills_its_process_fails_alone(make_rig, ledger, max_attempts):
    make_rig(QUEUETY=ENDLESS_LEASE).worker()
    items = [{"kill": ALWAYS} if index == 617 else index for index in range(1000)]
    run_id = fan_out(items, mode=ForEachMode.ALL_SETTLED, max_attempts=max_attempts)
    assert outputs(run_id) == [index for index in range(1000) if index != 617]
    (failure,) = workflow_result(run_id)["items_results"]["failures"]
    assert failure["index"] == 617 and failure["error_message"].startswith("worker lost")
    starts = ledger.starts(step="scripted")
    assert starts.pop(617) == max_attempts
    assert max(starts.values()) <= min(max_attempts, 2)
    check_at_rest(ledger)


@pytest.mark.every_database
def test_a_branch_that_outlasts_several_leases_starts_once_though_its_message_comes_again(make_rig, ledger):
    rig = make_rig(QUEUETY=SHORT_LEASE)
    worker = rig.worker()
    run_id = fan_out([{"wait": "go"}])
    ledger.wait_for("start")
    (branch,) = workflow_branches(run_id)
    for _ in range(3):
        time.sleep(LEASE)
        rig.app.send_task("queuety.branch", (run_id, ":"), {"step": 1}, task_id=branch.task_id)
    wait_until(lambda: worker.log.count(f"[{branch.task_id}] succeeded") == 3)
    ledger.open_gate("go")
    check_unharmed(run_id, ledger, 1)
    check_at_rest(ledger)


def report_late(rig, ledger):
    """Freeze a worker in branch 0, let another take that branch over, and let the first report while 1 is open."""
    frozen = rig.worker(*SABOTAGED, slots=1)
    run_id = fan_out([{"wait": "first"}, {"wait": "second"}])
    ledger.wait_for("start")
    (late,) = workflow_branches(run_id, status="running")
    # On SQLite a process that is frozen within a write would stop everyone.
    with connection.cursor() as cursor:
        cursor.execute("BEGIN IMMEDIATE" if connection.vendor == "sqlite" else "BEGIN")
        frozen.signal_all(signal.SIGSTOP)
        cursor.execute("ROLLBACK")
    ledger.open_gate("first")
    rig.worker()
    wait_until(lambda: succeeded(run_id) == 1, PATIENCE)
    frozen.signal_all(signal.SIGCONT)
    wait_until(lambda: f"[{late.task_id}] succeeded" in frozen.log)
    assert [entry.attempt for entry in ledger.entries("end", index=0)] == [2, 1]
    return run_id, late.task_id


@pytest.mark.every_database
def test_the_late_result_of_a_frozen_worker_is_refused(make_rig, ledger):
    run_id, late_task = report_late(make_rig(QUEUETY=SHORT_LEASE), ledger)
    assert succeeded(run_id) == 1
    ledger.open_gate("second")
    assert outputs(run_id) == [0, 1]
    taken_over = next(workflow_branches(run_id))
    assert taken_over.attempts == 2 and taken_over.task_id != late_task
    check_at_rest(ledger)


def test_the_checker_fails_when_the_token_check_is_removed(make_rig, ledger):
    Switches(ledger.directory).turn_on(Fault.NO_TOKEN_CHECK)
    run_id, _ = report_late(make_rig(QUEUETY=SHORT_LEASE), ledger)
    ledger.open_gate("second")
    outputs(run_id)
    wait_until(lambda: not Range.objects.exists())
    with pytest.raises(AssertionError, match="counters equal rows"):
        check_invariants(ledger)


@pytest.mark.every_database
def test_a_worker_frozen_while_it_holds_the_runs_lock_does_not_stop_the_run(make_rig, ledger):
    rig, switches = make_rig(QUEUETY=SHORT_LEASE), Switches(ledger.directory)
    switches.turn_on(Fault.FREEZE_HOLDING_LOCK)
    frozen = rig.worker(*SABOTAGED, slots=1)
    run_id = fan_out(range(20))
    wait_until(lambda: switches.strikes(Fault.FREEZE_HOLDING_LOCK))
    rig.worker()
    if connection.vendor == "sqlite":  # it has no server to end the transaction, so all wait for the thaw
        frozen.signal_all(signal.SIGCONT)
    assert outputs(run_id) == list(range(20))
    frozen.signal_all(signal.SIGCONT)
    wait_until(lambda: "] succeeded" in frozen.log)
    # It loses only a lease that it had already taken. Its first report was stored before it asked for the lock.
    assert all(index > 0 and error == "WorkerLost" for index, _, error in failed_attempts(run_id))
    check_at_rest(ledger)
