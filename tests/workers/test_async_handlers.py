"""Async handlers on real workers."""

import asyncio
from contextlib import contextmanager
from contextvars import ContextVar

import pytest
from asgiref.sync import sync_to_async

from queuety_celery import WorkflowFailed, current, workflow, workflow_branches, workflow_result, workflow_status
from testproject.backfill.models import Account

from ..support.controlled import ASYNC_POOLS, act, act_async, act_decorated, most_at_once, points, start_workers
from ..support.invariants import check_invariants
from ..support.ledger import Ledger, wait_until
from ..support.runs import no_range_is_left

tenant = ContextVar("tenant")


@contextmanager
def as_tenant(attempt):
    token = tenant.set(f"{attempt.context['tenant']}-{attempt.index}")
    yield
    tenant.reset(token)


async def plan(state):
    return {"items": range(await Account.objects.acount(), 40)}


async def use_everything(state, item, index):
    await Account.objects.acreate(points=item)
    await asyncio.sleep(0.01)
    lazy = Account.objects.filter(points=item).values_list("points", flat=True)
    return [state["large"][item], len(current().context["padding"]), current().index, tenant.get(), lazy]


async def gather(state, for_each):
    return {"outputs": [result["output"] for result in for_each["results"]]}


@pytest.mark.every_database
@pytest.mark.parametrize("pool", ASYNC_POOLS)
def test_async_handlers_read_large_state_and_use_the_async_orm(rig, pool):
    start_workers(rig, pool, 2, QUEUETY={"MIDDLEWARE": [f"{__name__}.as_tenant"]})
    flow = workflow("async").then(plan).for_each("items", use_everything, reducer=gather, per_slot=10)
    run_id = flow.dispatch(
        {"large": [f"row {number}" for number in range(50_000)]}, context={"tenant": "acme", "padding": "x" * 999}
    )
    assert workflow_result(run_id, timeout=60)["outputs"] == [[f"row {i}", 999, i, f"acme-{i}", [i]] for i in range(40)]
    assert points() == list(range(40))
    check_invariants()


def test_one_slot_runs_one_branch_by_default_and_per_slot_when_asked(rig, ledger):
    start_workers(rig, "prefork", 1)
    alone = workflow("alone").for_each("items", act_async).dispatch({"items": [{"sleep": 0.02}] * 10})
    workflow_result(alone, timeout=60)
    assert most_at_once(ledger, run=alone) == 1

    items = [{"wait": "last"}] + [{"wait": "go"}] * 29
    together = workflow("together").for_each("items", act_async, per_slot=20).dispatch({"items": items})
    ledger.wait_for("start", 20, run=together)
    ledger.open_gate("go")
    wait_until(lambda: workflow_status(together).progress.succeeded >= 19, what="results before the slowest ends")
    ledger.open_gate("last")
    workflow_result(together, timeout=60)
    assert most_at_once(ledger, run=together) == 20
    check_invariants(ledger)


@pytest.mark.every_database
def test_a_slot_that_was_slow_to_get_ready_still_takes_all_of_per_slot(rig, ledger):
    from ..support import slow_to_import

    # Under a time limit a slot always yields after the shortest slice, whether or not other tasks wait.
    start_workers(rig, "prefork", 1, CELERY_TASK_TIME_LIMIT=600)
    flow = workflow("cold").for_each("items", slow_to_import.act, per_slot=5)
    run_id = flow.dispatch({"items": [{"wait": "go"}] * 5})
    ledger.wait_for("start", 5, 20)
    ledger.open_gate("go")
    workflow_result(run_id, timeout=60)
    assert most_at_once(ledger) == 5
    check_invariants(ledger)


async def hog_or_act(state, script, index):
    if script == "hog":
        await sync_to_async(wait_until)(lambda: Ledger().is_open("unblock"))
    return await act_async(state, script, index)


def test_a_neighbours_slow_orm_call_neither_times_a_branch_out_nor_delays_its_timeout(rig, ledger):
    start_workers(rig, "prefork", 1)
    flow = workflow("hogged").for_each("items", hog_or_act, per_slot=3, timeout=2, max_attempts=1, mode="all_settled")
    run_id = flow.dispatch({"items": ["hog", {"sleep": 0.1, "output": {"plain": [1]}}, {"hang": 1}]})
    ledger.wait_for("finally", index=2)
    ledger.open_gate("unblock")
    workflow_result(run_id, timeout=60)
    assert [branch.error_type for branch in workflow_branches(run_id)] == ["AttemptTimeout", None, "AttemptTimeout"]


def test_the_projects_soft_time_limit_cancels_async_handlers_and_fails_their_attempts(rig, ledger):
    start_workers(rig, "prefork", 1, CELERY_TASK_SOFT_TIME_LIMIT=3)
    flow = workflow("limited").for_each("items", act_async, per_slot=2, max_attempts=1, mode="all_settled")
    run_id = flow.dispatch({"items": [{"hang": 1}] * 2})
    workflow_result(run_id, timeout=40)
    assert [branch.error_type for branch in workflow_branches(run_id)] == ["SoftTimeLimitExceeded"] * 2
    assert len(ledger.entries("finally")) == 2
    check_invariants(ledger)


def test_running_async_branches_finish_and_are_recorded_when_the_step_fails(rig, ledger):
    start_workers(rig, "prefork", 1)
    flow = workflow("failing").for_each("items", act_async, per_slot=2, max_attempts=1)
    run_id = flow.dispatch({"items": [{"wait": "go"}, {"fail": 1}, {}]})
    with pytest.raises(WorkflowFailed):
        workflow_result(run_id, timeout=60)
    ledger.open_gate("go")
    wait_until(no_range_is_left)
    assert [branch.status for branch in workflow_branches(run_id)] == ["succeeded", "failed", "pending"]
    check_invariants(ledger)


def test_a_gevent_worker_refuses_async_handlers_and_says_what_to_do(rig, ledger):
    start_workers(rig, "gevent", 2)
    for handler in (act_async, act_decorated):
        with pytest.raises(WorkflowFailed, match=r"gevent worker cannot run async handlers\. Use queue="):
            workflow_result(workflow("green").for_each("items", handler).dispatch({"items": [{}]}), timeout=60)
    assert not ledger.entries("start")
    workflow_result(workflow("green").for_each("items", act).dispatch({"items": [{"write": 1}]}), timeout=60)
