"""Celery's limits on a prefork pool's processes, the ways that they end, and the pools that we refuse."""

import os
import signal
import time
from collections import Counter

import celery
import pytest
from celery import current_task
from django.conf import settings
from django.contrib.auth.models import Group

from queuety_celery import WorkflowFailed, current, workflow, workflow_result, workflow_status
from queuety_celery.worker.pool.pool_process import is_shutting_down

from ..support import handlers
from ..support.ledger import Ledger, wait_until
from ..support.plain_tasks import PLAIN_TASKS
from ..support.recovery import ENDLESS_LEASE, PATIENCE, check_at_rest, check_unharmed, failed_attempts, fan_out

START_METHODS = [
    "fork",
    pytest.param("spawn", marks=pytest.mark.skipif(celery.VERSION < (5, 7), reason="a setting of Celery 5.7")),
]
_leaked = []


def leak(state, item, index):
    """Quick until `item` says to keep that many megabytes, so that a whole batch of those is claimed."""
    _leaked.append(b"x" * (item << 20))
    Ledger().note("leak", megabytes=item)


def write_and_hang_once(state):
    Group.objects.create(name=f"attempt {current().attempt}")
    handlers.follow({"wait": "never"} if current().attempt == 1 else {})


def say_why_it_ends(state):
    try:
        handlers.follow({"wait": "never"})
    except SystemExit:
        Ledger().note("exit", shutdown=is_shutting_down(current_task.request.id))
        raise


def pids(ledger, event):
    return {int(path.name.partition("-")[2]) for path in ledger.directory.glob(f"{event}-*")}


@pytest.mark.parametrize("start_method", START_METHODS)
def test_max_tasks_per_child_counts_attempts(make_rig, ledger, start_method):
    rig = make_rig(QUEUETY=ENDLESS_LEASE, CELERY_WORKER_POOL_START_METHOD=start_method)
    worker = rig.worker("--max-tasks-per-child=40", slots=1, CELERY_WORKER_PROC_ALIVE_TIMEOUT=60)
    check_unharmed(fan_out(list(range(130))), ledger, 130)
    assert max(Counter(entry.pid for entry in ledger.entries("start")).values()) in range(30, 41)
    assert "ERROR" not in worker.log
    check_at_rest(ledger)


def test_max_memory_per_child_is_checked_between_the_items_of_a_batch(make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker("--max-memory-per-child=150000", slots=1)
    items = [0] * 300 + [2] * 150
    workflow_result(workflow("leaky").for_each("items", leak).dispatch({"items": items}), PATIENCE)
    kept = Counter()
    for entry in ledger.entries("leak"):
        kept[entry.pid] += entry.megabytes
    assert kept.total() == 300
    assert max(kept.values()) < 150 - 30, "a process takes over 30 MB before it has run anything"


def test_a_process_that_is_over_its_memory_limit_from_the_start_makes_one_attempt(make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker("--max-memory-per-child=1", slots=1)
    check_unharmed(fan_out(list(range(5))), ledger, 5)
    assert len({entry.pid for entry in ledger.entries("start")}) == 5


@pytest.mark.parametrize("cause", ["SIGTERM", "time limit"])
def test_a_process_can_tell_a_shutdown_from_the_hard_time_limit(make_rig, ledger, cause):
    worker = make_rig(CELERY_TASK_TIME_LIMIT=2 if cause == "time limit" else 600).worker(slots=1)
    workflow("w").then(say_why_it_ends, max_attempts=1).dispatch()
    ledger.wait_for("start")
    if cause == "SIGTERM":
        worker.signal_all(signal.SIGTERM)
    assert ledger.wait_for("exit")[0].shutdown is (cause == "SIGTERM")


@pytest.mark.every_database
def test_the_time_limit_ends_an_atomic_handler_without_waiting_for_its_transaction(make_rig, ledger):
    rig = make_rig(QUEUETY=ENDLESS_LEASE, CELERY_TASK_TIME_LIMIT=2)
    databases = {alias: dict(database) for alias, database in settings.DATABASES.items()}
    if settings.TEST_DATABASE == "sqlite":  # a main process that waited for the lock would never get to the kill
        databases["default"]["OPTIONS"] = {**databases["default"]["OPTIONS"], "timeout": 3600}
    rig.worker(slots=1, DATABASES=databases)
    run_id = workflow("w").then(write_and_hang_once, atomic=True, backoff=[0]).dispatch()
    ledger.wait_for("end")
    workflow_result(run_id, PATIENCE)
    assert list(Group.objects.values_list("name", flat=True)) == ["attempt 2"]
    check_at_rest(ledger)


def test_a_task_that_is_lost_during_a_shutdown_does_not_wait_for_its_lease(make_rig, ledger):
    rig = make_rig(QUEUETY=ENDLESS_LEASE)
    leaving = rig.worker(slots=1)
    run_id = fan_out([{"wait": "go", "kill": 1}], backoff=[0])
    ledger.wait_for("start")
    leaving.popen.terminate()
    wait_until(lambda: "Warm shutdown" in leaving.log)
    ledger.open_gate("go")
    leaving.popen.wait(PATIENCE)
    rig.worker(slots=1)
    workflow_result(run_id, 30)
    assert failed_attempts(run_id) == [(0, 1, "WorkerLost")]


@pytest.mark.parametrize("start_method", START_METHODS)
def test_one_process_of_a_pool_sweeps_and_another_takes_over(make_rig, ledger, start_method, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    worker = make_rig(QUEUETY={"SWEEP_SECONDS": 0.05}).worker(
        slots=3,
        CELERY_IMPORTS=["tests.support.pool_watch"],
        CELERY_WORKER_POOL_START_METHOD=start_method,
        CELERY_WORKER_PROC_ALIVE_TIMEOUT=60,
    )

    def sweepers():
        return pids(ledger, "connected") & pids(ledger, "started")

    wait_until(lambda: len(pids(ledger, "started")) == 3 and sweepers())
    time.sleep(1)  # twenty rounds in which the others could show themselves
    (first,) = sweepers()
    os.kill(first, signal.SIGKILL)
    wait_until(lambda: len(sweepers()) == 2)
    worker.shut_down()
    assert not list(tmp_path.glob("queuety-pool-*"))


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_an_eventlet_worker_runs_the_projects_tasks_and_leaves_workflows_to_others(make_rig, ledger, broker):
    pytest.importorskip("eventlet")
    rig = make_rig(broker, QUEUETY=ENDLESS_LEASE)
    green = rig.worker(*PLAIN_TASKS, pool="eventlet", slots=10)
    run_id = fan_out(list(range(20)), max_attempts=1)
    wait_until(lambda: "under eventlet" in green.log)
    rig.app.send_task("tests.nap", (0,))
    wait_until(lambda: "succeeded in" in green.log)
    assert (workflow_status(run_id).status, ledger.entries()) == ("running", [])
    rig.worker()
    check_unharmed(run_id, ledger, 20)
    assert green.pid not in {entry.pid for entry in ledger.entries()}


@pytest.mark.every_database
def test_gevent_runs_atomic_handlers_except_on_sqlite_where_it_says_why(make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(pool="gevent", slots=5)
    run_id = fan_out([{"sleep": 0.01}] * 10, atomic=True)
    if settings.TEST_DATABASE == "sqlite":
        with pytest.raises(WorkflowFailed, match="gevent worker cannot run atomic=True handlers on SQLite"):
            workflow_result(run_id, PATIENCE)
        assert ledger.entries() == []
    else:
        check_unharmed(run_id, ledger, 10)
