"""SIGTERM to a worker's whole process group, as systemd and Heroku send it, reaches the handlers of a prefork pool."""

import asyncio
import os
import signal
import threading
import time

import billiard
import pytest
from asgiref.sync import sync_to_async
from django.db import connection

from queuety_celery import WorkflowFailed, current, workflow, workflow_branches, workflow_result
from testproject.environment import service_url

from ..support import handlers
from ..support.ledger import Ledger, wait_until
from ..support.recovery import ENDLESS_LEASE, PATIENCE, check_at_rest, failed_attempts, fan_out, outputs
from ..support.servers import LOOPBACK, Relay

BACKSTOP = 60
NAMES_THE_SHUTDOWN = "(?i)shut ?down"


def interruptible(state, item, index):
    try:
        return handlers.scripted(state, item, index)
    except BaseException:
        Ledger().note("defer")  # tells the invariants that this start is not to count as an attempt
        raise


async def interruptible_async(state, item, index):
    ledger = Ledger()
    ledger.note("start")
    try:
        while item and not ledger.is_open("go"):
            await asyncio.sleep(0.01)
    except BaseException:
        ledger.note("defer")
        raise
    ledger.note("end")
    return index


async def blocks_its_slot(state, item=None, index=None):
    Ledger().note("awaiting")
    await sync_to_async(handlers.follow)({"wait": "go"})


async def terminates_a_process_of_its_own(state):
    def sleep():
        Ledger().open_gate("forked")
        time.sleep(BACKSTOP)

    child = billiard.Process(target=sleep)
    child.start()
    wait_until(lambda: Ledger().is_open("forked"))
    child.terminate()
    child.join(BACKSTOP / 2)
    return {"has_ended": not child.is_alive()}


def fails_to_clean_up(state):
    try:
        if current().attempt == 1:
            always_interrupted(state)
    except SystemExit:
        raise OSError("could not clean up") from None
    return {"pid": os.getpid()}


def always_interrupted(state):
    Ledger().note("start")
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(BACKSTOP)


def terminates_its_group(state, item, index):
    """From inside, so that the signal comes before the watchdog has handed back the rest of the range."""
    Ledger().note("start")
    if item:
        os.killpg(0, signal.SIGTERM)  # the rig gives each worker a process group of its own
        time.sleep(BACKSTOP)
    Ledger().note("end")
    return index


def terminates_soon(state, item, index):
    """An item is None, or the seconds after which its process gets the signal, wherever it has got to by then."""
    if item is not None and not Ledger().is_open(f"timer {current().run_id}"):
        Ledger().open_gate(f"timer {current().run_id}")
        threading.Timer(item, os.kill, [os.getpid(), signal.SIGTERM]).start()
    Ledger().note("start")
    return index


async def terminates_soon_async(state, item, index):
    return terminates_soon(state, item, index)


def stop_the_group(worker):
    worker.signal_all(signal.SIGTERM)
    worker.popen.wait(PATIENCE)


@pytest.mark.parametrize("atomic", [False, True], ids=["plain", "atomic"])
def test_three_deploys_cost_no_attempt_and_repeat_only_the_interrupted_branch(make_rig, ledger, atomic):
    rig = make_rig(QUEUETY=ENDLESS_LEASE)
    # Far enough in for the slow one to be in the middle of a batch.
    items = [{"wait": "go"} if index == 60 else index for index in range(120)]
    flow = workflow("deployed").for_each("items", interruptible, max_attempts=2, backoff=[0], atomic=atomic)
    run_id = flow.dispatch({"items": items})
    for deploy in range(1, 4):
        worker = rig.worker(slots=1)
        ledger.wait_for("start", deploy, BACKSTOP, index=60)
        stop_the_group(worker)
        assert failed_attempts(run_id) == []
        recorded = {branch.index for branch in workflow_branches(run_id) if branch.status == "succeeded"}
        assert recorded == {entry.index for entry in ledger.entries("end")}
    ledger.open_gate("go")
    rig.worker(slots=1)
    assert outputs(run_id) == list(range(120))
    assert ledger.starts() == dict.fromkeys(range(120), 1) | {60: 4}
    assert failed_attempts(run_id) == []
    check_at_rest(ledger)


def test_three_deploys_cost_async_branches_no_attempt(make_rig, ledger):
    rig = make_rig(QUEUETY=ENDLESS_LEASE)
    flow = workflow("deployed").for_each("items", interruptible_async, max_attempts=2, backoff=[0], per_slot=5)
    waiting = (1, 2, 3)  # among the first five, since a slot takes no more once its slice is over
    run_id = flow.dispatch({"items": [index in waiting for index in range(30)]})
    for deploy in range(1, 4):
        worker = rig.worker(slots=1)
        for index in waiting:
            ledger.wait_for("start", deploy, BACKSTOP, index=index)
        stop_the_group(worker)
        assert failed_attempts(run_id) == []
    ledger.open_gate("go")
    rig.worker(slots=1)
    assert outputs(run_id) == list(range(30))
    assert [ledger.starts()[index] for index in waiting] == [4, 4, 4]
    assert sorted(entry.index for entry in ledger.entries("end")) == list(range(30))
    assert failed_attempts(run_id) == []
    check_at_rest(ledger)


@pytest.mark.every_database
def test_with_one_attempt_the_rest_of_the_interrupted_range_keep_theirs(make_rig, ledger):
    rig = make_rig(QUEUETY=ENDLESS_LEASE)
    worker = rig.worker(slots=1)
    flow = workflow("once").for_each("items", terminates_its_group, max_attempts=1, mode="all_settled")
    outputs(flow.dispatch({"items": [False] * 100}))  # so that the slot knows the handler to be quick
    run_id = flow.dispatch({"items": [index == 5 for index in range(60)]})
    worker.popen.wait(PATIENCE)
    rig.worker(slots=1)
    assert outputs(run_id) == [index for index in range(60) if index != 5]
    assert failed_attempts(run_id) == [(5, 1, "WorkerShutdown")]
    assert ledger.starts(run=run_id) == dict.fromkeys(range(60), 1)
    check_at_rest(ledger)


@pytest.mark.parametrize("handler", [handlers.step, blocks_its_slot])
def test_with_one_attempt_the_interrupted_branch_fails_and_names_the_shutdown(make_rig, ledger, handler):
    rig = make_rig(QUEUETY=ENDLESS_LEASE)
    worker = rig.worker(slots=1)
    run_id = workflow("once").then(handler, max_attempts=1).dispatch({"scripts": {"step": {"wait": "never"}}})
    ledger.wait_for("start")
    stop_the_group(worker)
    with pytest.raises(WorkflowFailed, match=NAMES_THE_SHUTDOWN):
        workflow_result(run_id, BACKSTOP)
    assert len(ledger.entries("start")) == 1
    check_at_rest(ledger)


@pytest.mark.parametrize("max_attempts", [1, 2])
@pytest.mark.parametrize("kind", ["plain", "atomic", "async"])
def test_a_signal_that_comes_between_handlers_loses_nothing(make_rig, ledger, kind, max_attempts):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=1)
    handler, options = terminates_soon, {"atomic": kind == "atomic"}
    if kind == "async":
        handler, options = terminates_soon_async, {"per_slot": 5}
    flow = workflow("busy").for_each("items", handler, mode="all_settled", max_attempts=max_attempts, **options)
    for milliseconds in range(8):
        run_id = flow.dispatch({"items": [milliseconds / 1000 if index == 20 else None for index in range(300)]})
        succeeded, failed = outputs(run_id), failed_attempts(run_id)
        assert len(succeeded) + len(failed) == 300
        if max_attempts == 1:
            assert {error_type for *_, error_type in failed} <= {"WorkerShutdown"}
            assert set(ledger.starts(run=run_id).values()) == {1}
        else:
            assert failed == []


def test_interrupted_attempts_are_free_only_so_many_times(make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=1)
    run_id = workflow("doomed").then(always_interrupted, max_attempts=2, backoff=[0]).dispatch()
    with pytest.raises(WorkflowFailed, match=NAMES_THE_SHUTDOWN):
        workflow_result(run_id, PATIENCE)
    assert len(ledger.entries("start")) > 2
    assert [number for _, number, _ in failed_attempts(run_id)] == [1, 2]


def test_calls_that_wait_for_the_slots_thread_do_not_hold_up_the_shutdown(make_rig, ledger):
    worker = make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=1)
    run_id = workflow("queued").for_each("items", blocks_its_slot, per_slot=3).dispatch({"items": range(3)})
    ledger.wait_for("awaiting", 3)
    ledger.wait_for("start")
    stop_the_group(worker)
    assert len(ledger.entries("start")) == 1
    assert failed_attempts(run_id) == []


def test_a_process_that_a_handler_forks_can_be_terminated(make_rig):
    make_rig().worker(slots=1)
    run_id = workflow("forks").then(terminates_a_process_of_its_own, max_attempts=1).dispatch()
    assert workflow_result(run_id, PATIENCE)["has_ended"]


def test_the_process_ends_even_if_the_handler_raises_another_error_in_its_place(make_rig, ledger):
    worker = make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=1)
    run_id = workflow("untidy").then(fails_to_clean_up, backoff=[0]).dispatch()
    assert workflow_result(run_id, BACKSTOP)["pid"] != ledger.entries("start")[0].pid
    assert failed_attempts(run_id) == [(0, 1, "OSError")]
    assert "raised unexpected: OSError" not in worker.log, "Celery has caught it, and would have gone on"


def test_a_slot_with_nothing_to_record_does_not_wait_for_a_database_that_is_down(make_rig):
    with Relay(service_url("postgres")) as relay:
        databases = {"default": {**connection.settings_dict, "HOST": LOOPBACK, "PORT": relay.port}}
        worker = make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=1, DATABASES=databases)
        relay.stop()
        run_id = fan_out([0])
        wait_until(lambda: "Waiting for the database" in worker.log)
        stop_the_group(worker)
    assert failed_attempts(run_id) == []
