"""Runs that share a `concurrency_key`, on real workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction

from django_queuety.models import NamedLock, Share
from queuety_celery import cancel_workflow, pause_workflow, update_workflow, workflow, workflow_result, workflow_status
from queuety_celery.backend import get_backend

from ..support import handlers
from ..support.controlled import act, act_async, most_at_once, start_workers
from ..support.isolation import elsewhere
from ..support.ledger import wait_until
from ..support.recovery import ENDLESS_LEASE, PATIENCE, check_at_rest, failed_attempts, fan_out, outputs

SHARED = {"max_concurrency": 3, "concurrency_key": "tenant:7"}
ONE_PLACE = {"max_concurrency": 1, "concurrency_key": "tenant:7"}


def tenant_limits(state):
    return {"_options": {"act": {"max_concurrency": 2, "concurrency_key": f"tenant:{state['item']}"}}}


@pytest.mark.every_database
def test_the_cap_is_reached_and_never_passed_by_runs_of_every_shape(rig, ledger):
    for pool in ("prefork", "threads", "threads"):
        start_workers(rig, pool, 3)
    flow = workflow("w", **SHARED)
    runs = [flow.for_each("items", act).dispatch({"items": [{"wait": "go"}] * 2}) for _ in range(2)]
    ledger.wait_for("start", 3)
    for number in range(10):
        shape = flow.for_each("items", act_async, per_slot=5) if number % 2 else flow.for_each("items", act)
        runs.append(shape.for_each("items", act).dispatch({"items": [{"sleep": 0.02}] * (number + 1) + [{}] * 9}))
    ledger.open_gate("go")
    for run_id in runs:
        workflow_result(run_id, PATIENCE)
    assert most_at_once(ledger) == 3
    wait_until(lambda: not Share.objects.exists(), PATIENCE)


@pytest.mark.parametrize("limit", [ONE_PLACE, SHARED], ids=["one place", "three"])
def test_small_runs_end_while_large_ones_that_came_first_go_on(rig, ledger, limit):
    rig.worker(pool="threads", slots=6)
    large = [fan_out([{"sleep": 0.05}] * 20_000, **limit) for _ in range(2)]
    ledger.wait_for("end", 5)
    for small in [fan_out(range(3), **limit) for _ in range(3)]:
        assert outputs(small) == [0, 1, 2]
    for run_id in large:
        ledger.wait_for("end", run=run_id)
        assert cancel_workflow(run_id)
    wait_until(lambda: not Share.objects.exists(), PATIENCE)
    check_at_rest(ledger)


def test_the_place_of_a_killed_process_is_passed_on(make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker()
    killer = fan_out([{"kill": 1}], max_attempts=1, **ONE_PLACE)
    ledger.wait_for("start")
    assert outputs(fan_out(range(3), **ONE_PLACE)) == [0, 1, 2]
    assert failed_attempts(killer) == [(0, 1, "WorkerLost")]


def test_a_run_on_a_dead_queue_and_a_steering_transaction_hold_up_nobody(rig, ledger):
    rig.worker()
    dead = fan_out(range(3), queue=rig.queue("dead"), **ONE_PLACE)
    with transaction.atomic():
        pause_workflow(dead)
        fan_out(range(3), **ONE_PLACE)
        assert elsewhere(lambda: outputs(fan_out(range(3), **ONE_PLACE))) == [0, 1, 2]


def test_a_key_is_given_to_runs_that_are_already_under_way(rig, ledger):
    start_workers(rig, "threads", 8)
    flow = workflow("w").for_each("items", act, max_concurrency=2)
    runs = [flow.dispatch({"items": [{"wait": "go"}] * 2 + [{"sleep": 0.03}] * 20}) for _ in range(2)]
    ledger.wait_for("start", 4)
    for run_id in runs:
        update_workflow(run_id, concurrency_key="tenant:7")
    ledger.open_gate("go")
    for run_id in runs:
        workflow_result(run_id, PATIENCE)
    assert most_at_once(ledger, from_index=2) == 2


def test_each_child_takes_its_tenants_cap(rig, ledger):
    start_workers(rig, "threads", 12)
    child = workflow("tenant").then(tenant_limits).for_each("work", act)
    flow = workflow("w").for_each("items", child).then(handlers.step)
    run_id = flow.dispatch({"items": [7, 7, 7, 8], "work": [{"wait": "go"}] * 2 + [{"sleep": 0.02}] * 4})
    ledger.wait_for("start", 4, step="act")
    assert workflow_status(run_id).blocked is None
    ledger.open_gate("go")
    workflow_result(run_id, PATIENCE)
    assert most_at_once(ledger, step="act") == 4


def test_a_keys_lock_is_still_taken_if_pruning_deletes_its_row_meanwhile(transactional_db):
    def lock():
        get_backend().background_store.write(lambda db: db.lock_name("key"))

    def is_waiting():
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))")
            return cursor.fetchone()

    lock()
    with ThreadPoolExecutor() as pool:
        with transaction.atomic():
            row = NamedLock.objects.select_for_update().get()
            waiter = pool.submit(lock)
            wait_until(is_waiting)
            row.delete()
        waiter.result()
    assert NamedLock.objects.exists()
