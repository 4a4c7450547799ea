"""Sources on real workers."""

import asyncio
import os
import signal
from collections import Counter

import pytest

from django_queuety.models import Branch, FailedAttempt
from django_queuety.sources import rows
from queuety_celery import (
    cancel_workflow,
    current,
    paged,
    pause_workflow,
    resume_workflow,
    retry_workflow,
    workflow,
    workflow_result,
    workflow_status,
)

from ..support import backfills
from ..support.backfills import accounts_by_points, kill_when_stalled, make_accounts, numbers
from ..support.invariants import check_invariants
from ..support.ledger import Ledger, wait_until
from ..support.recovery import (
    ENDLESS_LEASE,
    PATIENCE,
    SHORT_LEASE,
    failed_attempts,
    let_workers_catch_up,
    wait_for_end,
)
from ..support.runs import no_range_is_left

pytestmark = pytest.mark.every_database
KEEPING = pytest.mark.parametrize("keep_results", [True, False], ids=["results kept", "no results"])
ENDLESS = {"count": 10**9, "page": 50}


def dispatch(source, handler, state, **options):
    return workflow("source").for_each(source, handler, "done", **{"backoff": [0], **options}).dispatch(state)


def aggregate(run_id):
    done = workflow_result(run_id, PATIENCE)["done"]
    wait_until(no_range_is_left)
    check_invariants()
    return done


def cursors(ledger):
    return [entry.cursor for entry in ledger.entries("read")]


def held(state, item, index):
    Ledger().note("call")
    wait_until(lambda: Ledger().is_open("branches"), 200)
    return item


def same(state, item, index):
    return item


def dies_on_the_second_page(state, cursor):
    page = numbers(state, cursor)
    if cursor == state["page"] and current().attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return page


def down_after_the_first_page(state, cursor):
    page = numbers(state, cursor)
    if cursor and not Ledger().is_open("mended"):
        raise ConnectionError("the API is down")
    return page


async def async_numbers(state, cursor):
    await asyncio.sleep(0)
    return numbers(state, cursor)


@KEEPING
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_worker_killed_while_it_reads_a_page_changes_each_row_once(make_rig, ledger, pool, keep_results):
    rig = make_rig(QUEUETY=SHORT_LEASE)
    make_accounts(100)
    worker = rig.worker(pool=pool)
    state = {"count": 100, "page": 20, "stall": "read after 40"}
    run_id = dispatch(paged(numbers), backfills.credit, state, atomic=True, keep_results=keep_results)
    kill_when_stalled(rig, ledger, worker, pool=pool)
    done = aggregate(run_id)
    assert accounts_by_points() == {1: 100}
    assert (done["total"], done["succeeded"]) == (100, 100)
    assert [result["output"] for result in done["results"]] == list(range(1, 101)) * keep_results
    assert Branch.objects.count() == 100 * keep_results
    assert cursors(ledger) == [None, 20, 40, 40, 60, 80]
    assert (-3, 1, "WorkerLost") in failed_attempts(run_id)


@KEEPING
def test_a_worker_killed_while_it_reads_a_table_changes_each_row_once(make_rig, ledger, keep_results):
    rig = make_rig(QUEUETY=SHORT_LEASE)
    make_accounts(10_500)
    worker = rig.worker()
    options = {"chunk_size": 500, "atomic": True, "keep_results": keep_results}
    run_id = dispatch(rows(backfills.all_accounts), backfills.credit_chunk, {"stall": "read 2"}, **options)
    kill_when_stalled(rig, ledger, worker)
    done = aggregate(run_id)
    assert accounts_by_points() == {1: 10_500}
    assert (done["total"], done["succeeded"], len(done["results"])) == (10_500, 10_500, 10_500 * keep_results)
    assert (-2, 1, "WorkerLost") in failed_attempts(run_id)


@KEEPING
def test_a_worker_killed_after_writing_a_row_changes_each_row_once(make_rig, ledger, keep_results):
    rig = make_rig(QUEUETY=SHORT_LEASE)
    make_accounts(300)
    worker = rig.worker()
    state = {"stall": "call from 200 to 200"}
    run_id = dispatch(rows(backfills.all_accounts), backfills.credit, state, atomic=True, keep_results=keep_results)
    kill_when_stalled(rig, ledger, worker)
    assert aggregate(run_id)["succeeded"] == 300
    assert accounts_by_points() == {1: 300}
    assert len(ledger.entries("call", first=200)) == 2


def test_a_read_that_kills_its_process_is_made_again_without_waiting_for_the_lease(make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker()
    run_id = dispatch(paged(dies_on_the_second_page), same, {"count": 30, "page": 10})
    assert [result["item"] for result in aggregate(run_id)["results"]] == list(range(1, 31))
    assert cursors(ledger) == [None, 10, 10, 20]
    assert failed_attempts(run_id) == [(-2, 1, "WorkerLost")]


@pytest.mark.on_databases("postgres", "mariadb")  # a frozen process may hold the only lock that SQLite has
def test_a_page_from_a_worker_that_has_outlived_its_lease_is_not_taken_again(make_rig, ledger):
    rig = make_rig(QUEUETY=SHORT_LEASE)
    frozen = rig.worker(pool="solo", slots=1)
    flow = workflow("late").for_each(paged(numbers), held, "done")
    run_id = flow.dispatch({"count": 30, "page": 10, "stall": "read after 0"})
    ledger.wait_for("stalled")
    frozen.signal_all(signal.SIGSTOP)
    ledger.open_gate("go")
    rig.worker(pool="solo", slots=1)
    ledger.wait_for("call")
    frozen.signal_all(signal.SIGCONT)
    ledger.wait_for("call", 2)  # the other slot is held, so the late one has reported its page
    ledger.open_gate("branches")
    assert [result["item"] for result in aggregate(run_id)["results"]] == list(range(1, 31))


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_read_that_never_ends_times_out_and_fails_the_run(rig, ledger, pool):
    rig.worker(pool=pool)
    state = {"count": 30, "page": 10, "stall": "read after 10"}
    run_id = dispatch(paged(numbers), same, state, timeout=1, max_attempts=1)
    assert "page 2 of its source could not be read" in wait_for_end(run_id).error
    assert "Time" in FailedAttempt.objects.get(index=-2).error_type
    ledger.open_gate("go")
    retry_workflow(run_id)
    assert aggregate(run_id)["succeeded"] == 30


def test_a_retry_goes_on_from_the_cursor_of_a_source_that_ran_out_of_attempts(rig, ledger):
    rig.worker()
    make_accounts(30)
    state = {"count": 30, "page": 10}
    run_id = dispatch(paged(down_after_the_first_page), backfills.credit, state, atomic=True, backoff=[0.3])
    assert "ConnectionError: the API is down" in wait_for_end(run_id).error
    ledger.open_gate("mended")
    retry_workflow(run_id)
    assert aggregate(run_id)["succeeded"] == 30
    assert accounts_by_points() == {1: 30}
    assert Counter(cursors(ledger)) == {None: 1, 10: 4, 20: 1}


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_reading_waits_for_slow_branches(rig, ledger, pool):
    rig.worker(pool=pool, slots=4)
    run_id = dispatch(paged(numbers), held, ENDLESS, max_concurrency=3)
    ledger.wait_for("call", 3)
    let_workers_catch_up()
    assert workflow_status(run_id).progress.total <= 100
    ledger.open_gate("branches")
    ledger.wait_for("read", 5)
    cancel_workflow(run_id)


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_reading_stops_on_a_pause_goes_on_after_it_and_ends_on_a_cancel(rig, ledger, pool):
    def pages_once_at_rest():
        wait_until(no_range_is_left)
        pages = len(cursors(ledger))
        let_workers_catch_up()
        assert len(cursors(ledger)) == pages
        return pages

    rig.worker(pool=pool)
    run_id = dispatch(paged(numbers), same, ENDLESS)
    ledger.wait_for("read", 3)
    pause_workflow(run_id)
    pages = pages_once_at_rest()
    assert workflow_status(run_id).progress.total == pages * 50
    resume_workflow(run_id)
    ledger.wait_for("read", pages + 3)
    cancel_workflow(run_id)
    pages = pages_once_at_rest()
    assert cursors(ledger) == [None, *range(50, pages * 50, 50)]
    check_invariants()


def test_a_race_over_an_endless_source_ends_its_reading(rig, ledger):
    rig.worker()
    done = aggregate(dispatch(paged(numbers), same, ENDLESS, mode="quorum", quorum=120))
    pages = len(cursors(ledger))
    let_workers_catch_up()
    assert (len(done["results"]), len(cursors(ledger))) == (120, pages)


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_source_may_be_async_while_its_handler_is_not(rig, ledger, pool):
    rig.worker(pool=pool)
    done = aggregate(dispatch(paged(async_numbers), same, {"count": 95, "page": 10}))
    assert [result["output"] for result in done["results"]] == list(range(1, 96))
    assert cursors(ledger) == [None, *range(10, 100, 10)]


@pytest.mark.parametrize("options", [{"rate_limit": "10/s"}, {"max_concurrency": 1}], ids=["rate", "cap"])
def test_the_second_page_is_read_as_the_first_begins_however_many_slots_are_free(rig, ledger, options):
    rig.worker(pool="threads", slots=16)
    ledger.open_gate("branches")
    aggregate(dispatch(paged(numbers), held, {"count": 20, "page": 10}, **options))
    events = [entry.event for entry in ledger.entries()]
    assert events.index("read", 1) <= 4
