"""Runs that share a rate_key: each waits one interval of its own rate after the key's last start, and no longer."""

import pytest
from django.db import transaction

from queuety_celery import cancel_workflow, workflow_status

from ..support.ledger import wait_until
from ..support.recovery import ENDLESS_LEASE, PATIENCE, check_at_rest, fan_out, let_workers_catch_up, outputs


@pytest.fixture(autouse=True)
def _worker(make_rig):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=1)


def limited(count, rate):
    return fan_out(range(count), rate_limit=rate, rate_key="api")


@pytest.mark.parametrize("cancel_first", [True, False], ids=["cancelled", "still running"])
def test_a_slow_run_does_not_hold_a_fast_one_to_its_own_interval(ledger, cancel_first):
    slow = limited(10, "5/h")
    ledger.wait_for("end", run=slow)
    if cancel_first:
        cancel_workflow(slow)
    assert outputs(limited(20, "100/s")) == list(range(20))
    assert ledger.starts(run=slow) == {0: 1}
    cancel_workflow(slow)
    check_at_rest(ledger)


def test_a_slow_run_waits_its_own_interval_after_the_last_start_of_a_fast_one(ledger):
    outputs(limited(3, "100/s"))
    slow = limited(1, "5/h")
    let_workers_catch_up()
    assert ledger.starts(run=slow) == {}


def test_a_run_that_waits_for_its_rate_says_so(ledger):
    run_id = limited(2, "5/h")
    ledger.wait_for("end")
    wait_until(lambda: "rate" in (workflow_status(run_id).notice or ""), PATIENCE, "a notice that names the rate")


@pytest.mark.parametrize("joins", ["before the cancels", "after the cancels"])
def test_a_run_does_not_wait_behind_the_turns_of_cancelled_runs(ledger, joins):
    with transaction.atomic():
        ahead = [limited(2, "20/m") for _ in range(80)]  # a turn each takes twice as long as the test will wait
    waiting = limited(1, "20/m") if joins == "before the cancels" else None
    let_workers_catch_up()
    for run_id in ahead:
        cancel_workflow(run_id)
    assert outputs(waiting or limited(1, "20/m")) == [0]
    check_at_rest(ledger)
