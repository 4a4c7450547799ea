"""Rate limits on real workers. How near they come to their rate is for the benchmark to say."""

import time

import pytest
from django.db import transaction
from django.db.models import F

from django_queuety.models import RateLimit
from queuety_celery import cancel_workflow, pause_workflow, workflow, workflow_result

from ..support import controlled
from ..support.controlled import POOLS, act, act_async, stamp, stamp_async, start_workers
from ..support.invariants import check_invariants
from ..support.ledger import wait_until
from ..support.paced import assert_never_above
from ..support.runs import leases


def start_times(*runs):
    aggregates = [workflow_result(run_id, timeout=120)["items_results"] for run_id in runs]
    return sorted(result["output"] for aggregate in aggregates for result in aggregate["results"])


@pytest.mark.every_database
def test_one_budget_holds_across_workers_pools_steps_and_runs(rig):
    for pool in POOLS:
        start_workers(rig, pool, 1 if pool == "solo" else 2)
    for per_second, each in [(2, 2), (20, 20), (200, 200)]:
        limit = {"rate_limit": f"{per_second}/s", "rate_key": f"api {per_second}"}
        flows = [workflow(name).for_each("items", stamp, **limit) for name in ("first", "second")]
        times = start_times(*[flow.dispatch({"items": range(each)}) for flow in (*flows, flows[0])])
        assert len(times) == 3 * each
        assert_never_above(times, per_second)
    check_invariants()


@pytest.mark.parametrize("options", [{"per_slot": 50}, {"per_slot": 50, "max_concurrency": 5}, {}])
def test_async_handlers_are_paced(rig, options):
    start_workers(rig, "prefork", 2)
    flow = workflow("paced").for_each("items", stamp_async, rate_limit="40/s", **options)
    assert_never_above(start_times(flow.dispatch({"items": range(80)})), 40)
    check_invariants()


def test_a_slot_keeps_starting_paced_async_branches_while_earlier_ones_wait(rig, ledger):
    start_workers(rig, "prefork", 1)
    flow = workflow("paced").for_each("items", act_async, rate_limit="10/s", per_slot=20)
    run_id = flow.dispatch({"items": [{"wait": "go"}] * 15})
    ledger.wait_for("start", 15)
    ledger.open_gate("go")
    workflow_result(run_id, timeout=60)
    check_invariants(ledger)


def test_atomic_handlers_are_paced(rig):
    start_workers(rig, "prefork", 2)
    flow = workflow("paced").for_each("items", stamp, rate_limit="20/s", atomic=True, timeout=60)
    assert_never_above(start_times(flow.dispatch({"items": range(40)})), 20)
    check_invariants()


@pytest.mark.parametrize("limit", ["1/h", "20/s"])
def test_ordinary_tasks_run_meanwhile_even_on_a_single_slot(rig, ledger, limit):
    start_workers(rig, "prefork", 1)
    run_id = workflow("paced").for_each("items", act, rate_limit=limit).dispatch({"items": [{}] * 10_000})
    ledger.wait_for("finally")
    for gate in "abc":
        rig.app.send_task(controlled.open_gate.name, [gate])
        wait_until(lambda gate=gate: ledger.is_open(gate))
    assert cancel_workflow(run_id)
    assert limit != "1/h" or ledger.starts() == {0: 1}


@pytest.mark.on_databases("postgres", "mariadb")
def test_a_slot_that_waited_for_the_limits_row_does_not_start_after_a_pause(rig, ledger):
    start_workers(rig, "prefork", 1)
    run_id = workflow("paced").for_each("items", act, rate_limit="100/s").dispatch({"items": [{}] * 10_000})
    ledger.wait_for("start")
    with transaction.atomic():
        RateLimit.objects.update(held_until=F("last_start"))
        time.sleep(1)  # for the slot to reach its next booking
        pause_workflow(run_id)
        started = ledger.starts()
    wait_until(lambda: not leases().exists())
    assert ledger.starts() == started


def test_retry_after_holds_back_another_run_on_the_same_key(rig, ledger):
    start_workers(rig, "prefork", 1)
    flow = workflow("api").for_each("items", act, rate_key="api", max_attempts=1)
    first = flow.dispatch({"items": [{"defer": [1, 2]}]})
    (deferral,) = ledger.wait_for("defer")
    second = flow.dispatch({"items": [{}]})
    for run_id in (first, second):
        workflow_result(run_id, timeout=60)
    _, *later = ledger.entries("start")
    assert [entry.time >= deferral.time + 1.99 for entry in later] == [True, True]
    check_invariants(ledger)
