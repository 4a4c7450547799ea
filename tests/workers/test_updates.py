"""Changing options while workers are at the run. `make bench ARGS=steering` measures how soon it takes effect."""

from itertools import pairwise

import pytest
from django.contrib.auth.models import Group
from django.db import transaction

from queuety_celery import cancel_workflow, retry_branches, skip_branches, update_workflow, workflow, workflow_status

from ..support.controlled import act, act_async, most_at_once, start_workers
from ..support.isolation import isolation_level
from ..support.ledger import wait_until
from ..support.recovery import PATIENCE, check_at_rest, failed_attempts, fan_out, outputs, wait_for_end

QUICK = {"sleep": 0.02}


@pytest.mark.every_database
@pytest.mark.parametrize("per_slot", [1, 4])
def test_a_cap_goes_up_and_down_on_a_busy_run(rig, ledger, per_slot):
    start_workers(rig, "threads", 8)
    flow = workflow("w").for_each("items", act if per_slot == 1 else act_async, max_concurrency=2, per_slot=per_slot)
    run_id = flow.dispatch({"items": [{"wait": "go"}] * 6 + [QUICK] * 60})
    ledger.wait_for("start", 2)
    update_workflow(run_id, max_concurrency=6)
    ledger.wait_for("start", 6)
    update_workflow(run_id, max_concurrency=1)
    ledger.open_gate("go")
    assert wait_for_end(run_id).status == "completed"
    assert (most_at_once(ledger), most_at_once(ledger, from_index=6)) == (6, 1)


def test_a_slow_rate_is_raised_and_a_run_at_full_speed_is_slowed(rig, ledger):
    rig.worker()
    run_id = fan_out([QUICK] * 5000, rate_limit="1/h")
    ledger.wait_for("end")
    update_workflow(run_id, rate_limit=None)
    ledger.wait_for("end", 50)
    update_workflow(run_id, rate_limit="4/s")
    wait_until(lambda: workflow_status(run_id).progress.running == 0, PATIENCE)
    before = len(ledger.entries("start"))
    starts = [entry.time for entry in ledger.wait_for("start", before + 6)[before:]]
    assert starts[-1] - starts[0] >= (len(starts) - 2) / 4
    update_workflow(run_id, rate_limit="1/h")
    wait_until(lambda: (blocked := workflow_status(run_id).blocked) and "1/h" in blocked.message, PATIENCE)
    cancel_workflow(run_id)
    check_at_rest(ledger)


@pytest.mark.parametrize("cap", [None, 1])
def test_a_run_leaves_a_dead_queue_and_then_a_live_one(rig_on_each_broker, ledger, cap):
    rig = rig_on_each_broker
    first, second = (rig.worker("-Q", rig.queue(name), pool="threads") for name in ("first", "second"))
    run_id = fan_out([QUICK] * 10 + [{"wait": "moved"}] * 90, queue=rig.queue("typo"), max_concurrency=cap)
    update_workflow(run_id, queue=rig.queue("first"))
    ledger.wait_for("start", 11)
    update_workflow(run_id, queue=rig.queue("second"))
    ledger.open_gate("moved")
    assert outputs(run_id) == list(range(100))
    pids = [entry.pid for entry in sorted(ledger.entries("start"), key=lambda entry: entry.index)]
    assert set(pids[:10]) == {first.pid} and set(pids[20:]) == {second.pid}
    assert sum(before != after for before, after in pairwise(pids)) < 6
    check_at_rest(ledger)


@pytest.mark.parametrize("handler", [act, act_async])
def test_slots_that_are_at_work_take_up_a_new_timeout(rig, ledger, handler):
    start_workers(rig, "prefork", 1)
    flow = workflow("w", per_slot=2).for_each("items", handler, mode="all_settled", max_attempts=1)
    run_id = flow.dispatch({"items": [{"wait": "go"}] * 2 + [{}] * 5 + [{"wait": "never"}]})
    ledger.wait_for("start")
    update_workflow(run_id, timeout=3)
    ledger.open_gate("go")
    wait_for_end(run_id)
    assert failed_attempts(run_id) == [(7, 1, "AttemptTimeout")]


@pytest.mark.on_databases("postgres", "mariadb")
def test_steering_works_from_a_transaction_at_repeatable_read(rig, ledger):
    rig.worker()
    run_id = fan_out([{"fail": 1}, {"permanent": 1}, {}, {}], mode="all_settled", backoff=[3600], rate_limit="100/s")
    wait_until(lambda: (blocked := workflow_status(run_id).blocked) and blocked.reason == "backoff", PATIENCE)
    wait_until(lambda: workflow_status(run_id).progress.done == 3, PATIENCE)
    stuck = fan_out(range(3), queue=rig.queue("dead"))
    with isolation_level("repeatable read"), transaction.atomic():
        Group.objects.exists()
        assert (skip_branches(run_id, [1]), retry_branches(run_id)) == (1, 1)
        update_workflow(stuck, queue=None)
    assert (outputs(run_id), outputs(stuck)) == ([0, 2, 3], [0, 1, 2])
