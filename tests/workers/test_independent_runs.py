"""One run never holds up another, nor the project's own tasks. What would be in the way stays until they are done."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import shared_task
from django.conf import settings
from django.db import connection, transaction

from django_queuety.models import WorkflowRun
from queuety_celery import (
    ForEachMode,
    cancel_workflow,
    pause_workflow,
    resume_workflow,
    signal_workflow,
    update_workflow,
    workflow,
    workflow_result,
    workflow_status,
)

from ..support import handlers
from ..support.ledger import Ledger, wait_until
from ..support.recovery import (
    ENDLESS_LEASE,
    LEASE,
    PATIENCE,
    SHORT_LEASE,
    check_at_rest,
    check_unharmed,
    failed_attempts,
    fan_out,
    wait_for_end,
)

BACKSTOP = 60
# SQLite has one writer, so there any open transaction holds up everything.
with_row_locks = (lambda test: test) if settings.TEST_DATABASE == "sqlite" else pytest.mark.every_database
each_pool = pytest.mark.parametrize("pool", ["prefork", "threads", "gevent", "solo"])


def wait_for_go(state):
    handlers.follow({"wait": "go"})


async def long_branch(state, item, index):
    ledger = Ledger()
    ledger.note("start")
    # The first wave outlasts the second for which a slot may go on taking work.
    await asyncio.sleep(1.5 if index < 20 else 0)
    while not ledger.is_open("go"):
        await asyncio.sleep(0.02)
    ledger.note("end")


@shared_task(name="tests.count_starts", ignore_result=True)
def count_starts():
    ledger = Ledger()
    (ledger.directory / "starts seen").write_text(str(len(ledger.entries("start"))))
    ledger.open_gate("ordinary task ran")


@contextlib.contextmanager
def uncommitted(steer):
    """Call `steer` in a transaction of another thread, which commits when the block ends."""
    steered, may_commit = threading.Event(), threading.Event()

    def hold():
        try:
            with transaction.atomic():
                assert steer()
                steered.set()
                may_commit.wait()
        finally:
            steered.set()
            connection.close()

    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(hold)
        try:
            steered.wait()
            yield
        finally:
            may_commit.set()
            held.result()


def lower_the_cap(run_id):
    update_workflow(run_id, max_concurrency=2)
    return True


def complete_an_unrelated_run(delay=0.1):
    """It needs a timer, a slot and the worker's connections."""
    flow = workflow("unrelated").delay(delay).then(handlers.step)
    assert workflow_result(flow.dispatch(), BACKSTOP)["step"]


@with_row_locks
@each_pool
@pytest.mark.parametrize("mode", [ForEachMode.ALL, ForEachMode.FIRST_SUCCESS])
def test_a_run_that_is_steered_in_a_long_transaction_gives_its_slots_to_others(make_rig, ledger, pool, mode):
    slots = {"prefork": 2, "solo": 1}.get(pool, 16)
    make_rig(QUEUETY=ENDLESS_LEASE).worker(pool=pool, slots=slots)
    locked = fan_out([{"wait": "go"}] * (slots + 4), mode=mode)
    ledger.wait_for("start", slots)
    with uncommitted(lambda: pause_workflow(locked)):
        ledger.open_gate("go")
        ledger.wait_for("end", slots)
        complete_an_unrelated_run()
    resume_workflow(locked)
    if mode is ForEachMode.ALL:
        check_unharmed(locked, ledger, slots + 4)
    else:
        assert len(workflow_result(locked, PATIENCE)["items_results"]["results"]) == 1
    check_at_rest(ledger)


@with_row_locks
@pytest.mark.parametrize("atomic", [False, True], ids=["plain", "atomic"])
@pytest.mark.parametrize("steer", [cancel_workflow, lower_the_cap], ids=["cancel", "update"])
def test_so_does_a_run_that_is_cancelled_or_updated_in_one(make_rig, ledger, steer, atomic):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(pool="threads", slots=16)
    locked = fan_out([{"wait": "go"}] * 20, atomic=atomic)
    ledger.wait_for("start", 16)
    with uncommitted(lambda: steer(locked)):
        ledger.open_gate("go")
        ledger.wait_for("end", 16)
        complete_an_unrelated_run()
    assert wait_for_end(locked).status == ("cancelled" if steer is cancel_workflow else "completed")
    check_at_rest(ledger)


@with_row_locks
@each_pool
def test_timers_fire_while_the_parent_of_children_that_end_on_a_timer_is_locked(make_rig, ledger, pool):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(pool=pool)
    child = workflow("child").then(wait_for_go).delay(0.3)
    # More children than the worker has threads that could each be left waiting for the parent.
    parent = workflow("parent").for_each("items", child).wait_for_signal("later").dispatch({"items": range(6)})
    children = WorkflowRun.objects.filter(name="child")
    wait_until(lambda: children.count() == 6)
    with uncommitted(lambda: signal_workflow(parent, "later")):
        ledger.open_gate("go")
        wait_until(children.filter(status="completed").exists, BACKSTOP, "a child's timer")
        complete_an_unrelated_run(delay=1)
        wait_until(lambda: children.filter(status="completed").count() == 6, BACKSTOP, "the other children's timers")
    assert len(workflow_result(parent, PATIENCE)["items_results"]["results"]) == 6
    check_at_rest(ledger)


@each_pool
def test_timers_fire_while_a_receiver_of_a_run_that_failed_on_a_timer_is_busy(make_rig, ledger, pool):
    rig = make_rig(QUEUETY=ENDLESS_LEASE)
    rig.worker("--include", "tests.support.slow_receiver", pool=pool)
    failed = workflow("expires").wait_for_signal("never", timeout=0.1).dispatch()
    wait_until(lambda: ledger.is_open("receiver entered"), BACKSTOP, "the receiver")
    if pool == "solo":  # the receiver has its one slot, so it can only fire timers, and steps need another worker
        assert workflow_result(workflow("timer").delay(0.1).dispatch(), BACKSTOP) == {}
        rig.worker(pool=pool)
    complete_an_unrelated_run()
    assert not ledger.is_open("receiver returned")
    ledger.open_gate("receiver may return")
    wait_until(lambda: ledger.is_open("receiver returned"))
    assert workflow_status(failed).status == "failed"
    check_at_rest(ledger)


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_an_ordinary_task_waits_only_for_the_async_branches_that_are_running(make_rig, ledger, pool):
    rig = make_rig(QUEUETY=ENDLESS_LEASE)
    worker = rig.worker("--include", __name__, pool=pool, slots=1)
    run_id = workflow("waves").for_each("items", long_branch, per_slot=20).dispatch({"items": range(100)})
    ledger.wait_for("start", 20)
    task = rig.app.send_task("tests.count_starts")
    if pool != "solo":  # which receives nothing while it runs a task
        wait_until(lambda: f"[{task.id}] received" in worker.log)
    ledger.open_gate("go")
    wait_until(lambda: ledger.is_open("ordinary task ran"), BACKSTOP, "the ordinary task")
    assert int((ledger.directory / "starts seen").read_text()) == 20
    workflow_result(run_id, PATIENCE)
    check_at_rest(ledger)


def test_a_receiver_that_outlasts_a_lease_costs_the_slots_next_branch_nothing(make_rig, ledger):
    make_rig(QUEUETY=SHORT_LEASE).worker("--include", "tests.support.slow_receiver", slots=1)
    flow = workflow("slow to hear").for_each("items", handlers.scripted, mode="all_settled", max_attempts=1)
    run_id = flow.dispatch({"items": [{"fail": 1}, 1, 2]})
    wait_until(lambda: ledger.is_open("receiver entered"))
    time.sleep(2 * LEASE)
    ledger.open_gate("receiver may return")
    assert workflow_result(run_id, PATIENCE)["items_results"]["succeeded"] == 2
    assert failed_attempts(run_id) == [(0, 1, "ValueError")]
