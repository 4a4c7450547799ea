"""SIGTERM to a worker's whole process group, as systemd and Heroku send it, reaches the handlers of a prefork pool."""

import os
import signal
import time

import pytest

from queuety_celery import WorkflowFailed, workflow, workflow_branches, workflow_result

from ..support import handlers
from ..support.ledger import Ledger
from ..support.recovery import ENDLESS_LEASE, PATIENCE, check_at_rest, failed_attempts, outputs

BACKSTOP = 60
NAMES_THE_SHUTDOWN = "(?i)shut ?down"


def interruptible(state, item, index):
    try:
        return handlers.scripted(state, item, index)
    except BaseException:
        Ledger().note("defer")  # tells the invariants that this start is not to count as an attempt
        raise


def always_interrupted(state):
    Ledger().note("start")
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(BACKSTOP)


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


def test_with_one_attempt_the_interrupted_branch_fails_and_names_the_shutdown(make_rig, ledger):
    rig = make_rig(QUEUETY=ENDLESS_LEASE)
    worker = rig.worker(slots=1)
    run_id = workflow("once").then(handlers.step, max_attempts=1).dispatch({"scripts": {"step": {"wait": "never"}}})
    ledger.wait_for("start")
    stop_the_group(worker)
    with pytest.raises(WorkflowFailed, match=NAMES_THE_SHUTDOWN):
        workflow_result(run_id, BACKSTOP)
    assert len(ledger.entries("start")) == 1
    check_at_rest(ledger)


def test_interrupted_attempts_are_free_only_so_many_times(make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=1)
    run_id = workflow("doomed").then(always_interrupted, max_attempts=2, backoff=[0]).dispatch()
    with pytest.raises(WorkflowFailed, match=NAMES_THE_SHUTDOWN):
        workflow_result(run_id, PATIENCE)
    assert len(ledger.entries("start")) > 2
    assert [number for _, number, _ in failed_attempts(run_id)] == [1, 2]
