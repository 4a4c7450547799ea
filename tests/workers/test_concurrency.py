"""max_concurrency on real workers."""

import pytest

from queuety_celery import workflow, workflow_result, workflow_status

from ..support import controlled
from ..support.controlled import POOLS, act, act_async, most_at_once, start_workers
from ..support.invariants import check_invariants
from ..support.ledger import wait_until

NO_LEASE_ENDS = {"LEASE_SECONDS": 3600}


@pytest.mark.every_database
def test_the_cap_is_reached_and_never_passed_across_workers_and_pools(rig, ledger):
    for pool in POOLS:
        start_workers(rig, pool, 1 if pool == "solo" else 2)
    items = [{"wait": "go"}] * 5 + [{"sleep": 0.03}] * 60 + [{}] * 500 + [{"sleep": 0.15}] * 10
    run_id = workflow("capped").for_each("items", act, max_concurrency=5).dispatch({"items": items})
    assert len({entry.pid for entry in ledger.wait_for("start", 5)}) >= 3
    ledger.open_gate("go")
    workflow_result(run_id, timeout=120)
    assert most_at_once(ledger) == 5
    check_invariants(ledger)


def test_each_run_has_a_cap_of_its_own_and_leaves_the_other_slots_free(rig, ledger):
    start_workers(rig, "threads", 6)
    flow = workflow("capped").for_each("items", act, max_concurrency=2)
    runs = [flow.dispatch({"items": [{"wait": "go"}] * 8}) for _ in range(2)]
    ledger.wait_for("start", 4)
    workflow_result(flow.dispatch({"items": [{}]}), timeout=60)
    ledger.open_gate("go")
    for run_id in runs:
        workflow_result(run_id, timeout=60)
        assert most_at_once(ledger, run=run_id) == 2


def test_the_cap_counts_async_branches_not_slots(rig, ledger):
    start_workers(rig, "prefork", 3)
    flow = workflow("capped").for_each("items", act_async, per_slot=10, max_concurrency=15)
    run_id = flow.dispatch({"items": [{"wait": "go"}] * 15 + [{"sleep": 0.01 * (i % 7)} for i in range(200)]})
    ledger.wait_for("start", 15)
    ledger.open_gate("go")
    workflow_result(run_id, timeout=120)
    assert most_at_once(ledger) == 15
    assert max(most_at_once(ledger, pid=entry.pid) for entry in ledger.entries("start")[:15]) == 10
    check_invariants(ledger)


def test_a_dead_pool_process_gives_its_place_back_without_waiting_for_the_lease(make_rig, ledger):
    start_workers(make_rig(QUEUETY=NO_LEASE_ENDS), "prefork", 3)
    items = [{"kill": 1}] * 2 + [{"wait": "go"}] * 2
    run_id = workflow("capped").for_each("items", act, max_concurrency=2, max_batch=1).dispatch({"items": items})
    ledger.wait_for("start", index=2)
    ledger.wait_for("start", index=3)
    ledger.open_gate("go")
    workflow_result(run_id, timeout=60)
    check_invariants(ledger)


@pytest.mark.parametrize(("handler", "options"), [(act, {}), (act_async, {"per_slot": 3})])
def test_a_killed_worker_gives_all_its_places_back(make_rig, ledger, handler, options):
    rig = make_rig(QUEUETY={"LEASE_SECONDS": 4})
    (doomed,) = start_workers(rig, "threads", 4)
    flow = workflow("capped").for_each("items", handler, max_concurrency=3, **options)
    run_id = flow.dispatch({"items": [{"wait": "go"}] * 6})
    ledger.wait_for("start", 3)
    doomed.kill()
    (heir,) = start_workers(rig, "threads", 4)
    ledger.wait_for("start", 3, pid=heir.pid)
    ledger.open_gate("go")
    workflow_result(run_id, timeout=60)
    assert most_at_once(ledger, pid=heir.pid) == 3
    check_invariants(ledger)


def test_in_a_parallel_step_the_lowest_cap_holds_for_all(rig, ledger):
    start_workers(rig, "threads", 3)
    flow = workflow("mixed").parallel([controlled.Capped, controlled.Plain, controlled.Other])
    scripts = {name: {"sleep": 0.4} for name in ("Capped", "Plain", "Other")}
    workflow_result(flow.dispatch({"scripts": scripts}), timeout=60)
    assert most_at_once(ledger) == 1


def test_each_handler_of_a_parallel_step_keeps_its_own_controls(rig, ledger):
    start_workers(rig, "prefork", 2)
    workflow_result(workflow("spend").then(controlled.Hourly).dispatch(), timeout=60)
    members = [controlled.Hourly, controlled.Timed, controlled.Atomic, controlled.Awaited, controlled.Plain]
    scripts = {"Timed": {"hang": 1}, "Atomic": {"write": 1, "fail": 1}, "Plain": {"write": 2, "sleep": 1.3}}
    run_id = workflow("mixed").parallel(members).dispatch({"scripts": scripts})
    wait_until(lambda: workflow_status(run_id).progress.succeeded == 4)
    starts = ledger.starts(run=run_id)
    assert (starts[0], starts[1] >= 2, starts[2], starts[3], starts[4]) == (0, True, 2, 1, 1)
    assert controlled.points() == [1, 2]
