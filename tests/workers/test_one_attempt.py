"""Quick branches with `max_attempts=1` share a range, and still a crash costs only the one that was running."""

import os
import signal

import pytest

from queuety_celery import workflow_branches

from ..support.faults import SABOTAGED, Fault, Switches
from ..support.ledger import wait_until
from ..support.recovery import (
    ENDLESS_LEASE,
    SHORT_LEASE,
    check_at_rest,
    check_unharmed,
    failed_attempts,
    fan_out,
    outputs,
)

pytestmark = pytest.mark.every_database
ONCE = {"max_attempts": 1, "mode": "all_settled"}


def warm_up():
    """Let the worker's one slot see that the handler is quick."""
    outputs(fan_out(range(100), **ONCE))


def test_a_crash_fails_the_branch_that_was_running_and_no_other(make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=1)
    warm_up()
    killers = (5, 48, 90)
    run_id = fan_out([{"kill": 1} if index in killers else index for index in range(100)], **ONCE)
    assert outputs(run_id) == [index for index in range(100) if index not in killers]
    assert failed_attempts(run_id) == [(index, 1, "WorkerLost") for index in killers]
    assert ledger.starts(run=run_id) == dict.fromkeys(range(100), 1)
    check_at_rest(ledger)


def test_a_failure_leaves_the_rest_of_its_range_their_attempt(make_rig, ledger):
    make_rig().worker(slots=1)
    warm_up()
    run_id = fan_out([{"fail": 1} if index % 7 == 3 else index for index in range(100)], **ONCE)
    assert outputs(run_id) == [index for index in range(100) if index % 7 != 3]
    assert failed_attempts(run_id) == [(index, 1, "ValueError") for index in range(3, 100, 7)]
    assert {branch.attempts for branch in workflow_branches(run_id)} == {1}
    check_at_rest(ledger)


def test_a_slot_that_was_frozen_starts_nothing_that_has_been_given_to_another(make_rig, ledger):
    rig = make_rig(QUEUETY=SHORT_LEASE)
    frozen = rig.worker(slots=1)
    warm_up()
    run_id = fan_out([{"freeze": 1} if index == 5 else index for index in range(40)], **ONCE)
    ledger.wait_for("start", 6, run=run_id)
    rig.worker(slots=1)
    assert outputs(run_id) == [index for index in range(40) if index != 5]
    os.killpg(frozen.pid, signal.SIGCONT)
    wait_until(lambda: len(ledger.entries("end", run=run_id)) == 40)
    frozen.shut_down()
    assert ledger.starts(run=run_id) == dict.fromkeys(range(40), 1)
    assert failed_attempts(run_id) == [(5, 1, "WorkerLost")]


def test_a_commit_between_branches_whose_reply_is_lost_is_harmless(make_rig, ledger):
    make_rig().worker(*SABOTAGED, slots=1)
    warm_up()
    Switches(ledger.directory).turn_on(Fault.LOSE_ACKNOWLEDGEMENTS)
    check_unharmed(fan_out(range(60), **ONCE), ledger, 60)
