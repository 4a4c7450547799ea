"""Chunks on real workers."""

import asyncio
import os
import signal

import pytest

from django_queuety.models import Branch
from django_queuety.sources import rows
from queuety_celery import paged, workflow, workflow_result, workflow_status
from testproject.backfill.models import Account

from ..support import backfills
from ..support.backfills import accounts_by_points, credit_chunk, kill_when_stalled, make_accounts, numbers
from ..support.invariants import check_invariants
from ..support.ledger import Ledger, wait_until
from ..support.recovery import ENDLESS_LEASE, PATIENCE, SHORT_LEASE, failed_attempts, let_workers_catch_up
from ..support.runs import no_range_is_left

pytestmark = pytest.mark.every_database
KEEPING = pytest.mark.parametrize("keep_results", [True, False], ids=["results kept", "no results"])
POOLS = pytest.mark.parametrize("pool", ["prefork", "threads"])
ACCOUNTS = rows(backfills.all_accounts)


def dispatch(source, handler, state, **options):
    flow = workflow("chunks").for_each(source, handler, "done", mode="all_settled", backoff=[0], **options)
    return flow.dispatch(state)


def aggregate(run_id):
    done = workflow_result(run_id, PATIENCE)["done"]
    wait_until(no_range_is_left)
    check_invariants()
    return done


def outputs(done):
    return [result["output"] for result in done["results"]]


def failures(done):
    return {failure["item"]: failure["error_type"] for failure in done["failures"]}


def calls(ledger):
    return sorted((entry.first, entry.size) for entry in ledger.entries("call"))


def held(state, items):
    """Waits for the gate "go" if it has one of state["held"]."""
    ledger = Ledger()
    ledger.note("call", first=items[0], size=len(items))
    if set(items).intersection(state.get("held", ())):
        wait_until(lambda: ledger.is_open("go"), 200)
    return items


async def held_async(state, items):
    ledger = Ledger()
    ledger.note("call", first=items[0], size=len(items))
    while not ledger.is_open("go"):
        await asyncio.sleep(0.01)
    if state["raises"] in items:
        raise ValueError("raised")
    return [KeyError(item) if item == state["returned"] else item for item in items]


def poisoned(state, accounts):
    keys = credit_chunk(state, accounts)
    if state["poison"] in keys:
        os.kill(os.getpid(), signal.SIGKILL)


@KEEPING
@pytest.mark.parametrize(
    ("stall", "pool"),
    [
        ("call from 33 to 48", "prefork"),
        ("call from 17 to 24", "prefork"),
        ("call from 25 to 32", "threads"),
        ("call from 20 to 20", "threads"),
    ],
    ids=["a whole chunk", "the bad half", "the good half", "the bad item"],
)
def test_a_worker_killed_in_a_call_changes_each_good_row_once(make_rig, ledger, stall, pool, keep_results):
    rig = make_rig(QUEUETY=SHORT_LEASE)
    make_accounts(64)
    worker = rig.worker(pool=pool)
    options = {"chunk_size": 16, "atomic": True, "keep_results": keep_results}
    run_id = dispatch(ACCOUNTS, credit_chunk, {"bad": [20], "stall": stall}, **options)
    kill_when_stalled(rig, ledger, worker, pool=pool)
    done = aggregate(run_id)
    assert accounts_by_points() == {1: 63, 0: 1} and Account.objects.get(pk=20).points == 0
    # The worker's other slot may have been in the bad item's last attempt.
    assert done["succeeded"] == 63 and failures(done) in ({20: "ValueError"}, {20: "WorkerLost"})
    assert outputs(done) == [key for key in range(1, 65) if key != 20] * keep_results
    assert Branch.objects.count() == 1 + 63 * keep_results


@KEEPING
def test_an_item_that_kills_its_process_is_the_only_one_to_fail(make_rig, ledger, keep_results):
    make_rig(QUEUETY=ENDLESS_LEASE).worker()
    make_accounts(16)
    options = {"chunk_size": 8, "atomic": True, "keep_results": keep_results, "max_attempts": 2}
    run_id = dispatch(ACCOUNTS, poisoned, {"poison": 11}, **options)
    assert failures(aggregate(run_id)) == {11: "WorkerLost"}
    assert accounts_by_points() == {1: 15, 0: 1}
    assert failed_attempts(run_id) == [(10, 1, "WorkerLost"), (10, 2, "WorkerLost")]


def test_with_one_attempt_a_chunk_that_loses_its_worker_is_never_called_again(make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker()
    make_accounts(16)
    done = aggregate(dispatch(ACCOUNTS, poisoned, {"poison": 11}, chunk_size=8, max_attempts=1))
    assert failures(done) == dict.fromkeys(range(9, 17), "WorkerLost")
    assert calls(ledger) == [(1, 8), (9, 8)]


@POOLS
def test_a_rate_limit_counts_calls(rig, ledger, pool):
    rig.worker(pool=pool)
    run_id = dispatch(paged(numbers), held, {"count": 300, "page": 70}, chunk_size=100, rate_limit="1/h")
    wait_until(lambda: (progress := workflow_status(run_id).progress) and progress.succeeded)
    let_workers_catch_up()
    assert [size for _, size in calls(ledger)] == [100]  # of whichever slot books the hour's start first
    assert workflow_status(run_id).progress.succeeded == 100


def test_a_rate_limit_is_not_charged_for_each_item(rig, ledger):
    rig.worker()
    # Item by item, this would take over half an hour.
    run_id = dispatch("items", held, {"items": list(range(10_000))}, chunk_size=2000, rate_limit="5/s")
    assert aggregate(run_id)["succeeded"] == 10_000
    assert calls(ledger) == [(first, 2000) for first in range(0, 10_000, 2000)]


@POOLS
def test_max_concurrency_counts_calls(rig, ledger, pool):
    rig.worker(pool=pool, slots=4)
    state = {"count": 200, "page": 35, "held": list(range(1, 201))}
    run_id = dispatch(paged(numbers), held, state, chunk_size=20, max_concurrency=2)
    ledger.wait_for("call", 2)
    let_workers_catch_up()
    assert calls(ledger) == [(1, 20), (21, 20)]
    ledger.open_gate("go")
    assert outputs(aggregate(run_id)) == list(range(1, 201))
    assert calls(ledger) == [(first, 20) for first in range(1, 201, 20)]


@POOLS
def test_a_call_that_times_out_is_split_until_only_the_slow_item_fails(rig, ledger, pool):
    rig.worker(pool=pool, slots=6 if pool == "threads" else 2)  # a thread that has timed out keeps its slot
    run_id = dispatch("items", held, {"items": list(range(8)), "held": [5]}, chunk_size=4, timeout=2, max_attempts=2)
    workflow_result(run_id, PATIENCE)
    ledger.open_gate("go")
    done = aggregate(run_id)
    assert (outputs(done), list(failures(done))) == ([0, 1, 2, 3, 4, 6, 7], [5])
    assert calls(ledger) == [(0, 4), (4, 1), (4, 2), (4, 4), (5, 1), (5, 1), (6, 2)]
    assert [attempt[:2] for attempt in failed_attempts(run_id)] == [(5, 1), (5, 2)]


@POOLS
def test_one_slot_awaits_several_chunks_of_a_source_at_once(rig, ledger, pool):
    rig.worker(pool=pool, slots=1)
    state = {"count": 205, "page": 25, "raises": 77, "returned": 130}
    run_id = dispatch(paged(numbers), held_async, state, chunk_size=10, per_slot=4)
    ledger.wait_for("call", 4)
    assert calls(ledger) == [(1, 10), (11, 10), (21, 10), (31, 10)]
    ledger.open_gate("go")
    done = aggregate(run_id)
    assert failures(done) == {77: "ValueError", 130: "KeyError"}
    assert outputs(done) == [item for item in range(1, 206) if item not in (77, 130)]
    assert [entry.cursor for entry in ledger.entries("read")] == [None, *range(25, 205, 25)]
