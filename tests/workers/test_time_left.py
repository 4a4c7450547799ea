"""The time left on real workers. Each bound comes from a known wait, and holds however slow the machine is."""

import time

import pytest

from django_queuety.models import StepRun
from queuety_celery import Pending, RetryAfter, workflow, workflow_status

from ..support import holds
from ..support.ledger import Ledger, wait_until
from ..support.recovery import PATIENCE

HOUR = 3600


def put_off(state, item, index):
    """By as many hours as the item says."""
    if item:
        Ledger().note("put off", until=time.time() + item * HOUR)
        raise RetryAfter(item * HOUR)


def put_off_child(state):
    put_off(state, state["item"], 0)


def hand_off(state, item, index):
    return Pending(HOUR) if item else None


def held_once_shut(state):
    return "It is shut." if Ledger().is_open("shut") else None


def settled(run_id, condition):
    """Its progress, once one branch has succeeded and that holds of its status."""

    def look():
        status = workflow_status(run_id)
        return status.progress and status.progress.succeeded and condition(status) and status.progress

    return wait_until(look, PATIENCE, f"run {run_id} to settle")


def foretold_end(progress):
    """No earlier than the status meant, since the clock is read after it."""
    return time.time() + progress.eta.total_seconds()


def waits(ledger):
    return sorted(entry.until for entry in ledger.entries("put off"))


@pytest.mark.every_database
def test_it_lasts_until_the_last_retry_or_the_one_that_would_decide_a_race(rig, ledger):
    rig.worker(slots=1)
    for options, deciding in [({}, -1), ({"mode": "quorum", "quorum": 3}, 1)]:
        run_id = workflow("w").for_each("items", put_off, **options).dispatch({"items": [0, 10, 30, 20]})
        progress = settled(run_id, lambda status: status.progress.retrying == 3)
        due = sorted(entry.until for entry in ledger.entries("put off", run=run_id))[deciding]
        assert due <= foretold_end(progress) < due + 9 * HOUR


@pytest.mark.every_database
def test_a_retry_after_is_followed_by_the_starts_that_the_rate_limit_allows(rig, ledger):
    rig.worker(slots=1)
    flow = workflow("w").for_each("items", put_off, rate_limit="2/s", max_concurrency=1)
    run_id = flow.dispatch({"items": [0, 1, *[0] * 1000]})
    progress = settled(run_id, lambda status: status.progress.retrying and not status.progress.running)
    assert foretold_end(progress) >= waits(ledger)[0] + (progress.total - progress.done - 1) / 2


def test_a_cost_limit_lasts_until_there_is_room(rig, ledger):
    rig.worker(slots=1)
    began = time.time()
    flow = workflow("w").for_each("items", holds.spend, cost=holds.its_value, cost_limit="10/h")
    run_id = flow.dispatch({"items": [10, 10]})
    progress = settled(run_id, lambda status: status.blocked and status.blocked.reason == "rate_limit")
    assert foretold_end(progress) >= began + HOUR


@pytest.mark.every_database
def test_it_lasts_until_the_last_retry_of_a_grandchild(rig, ledger):
    rig.worker(slots=1)
    child = workflow("child").then(workflow("grandchild").then(put_off_child))
    run_id = workflow("w").for_each("items", child).dispatch({"items": [0, 2, 1]})
    ledger.wait_for("put off", 2, PATIENCE)
    wait_until(lambda: StepRun.objects.filter(retrying=1).count() == 2, PATIENCE)
    assert foretold_end(settled(run_id, bool)) >= waits(ledger)[-1]


def test_a_pending_branch_has_no_known_end(rig, ledger):
    rig.worker(slots=1)
    run_id = workflow("w").for_each("items", hand_off).dispatch({"items": [0, 1]})
    progress = settled(run_id, lambda status: status.blocked and status.blocked.reason == "callback")
    assert progress.rate and progress.eta is None


def test_a_hold_while_has_no_known_end(rig, ledger):
    rig.worker(slots=1)
    flow = workflow("w").for_each("items", put_off, hold_while=held_once_shut, rate_limit="1/s")
    run_id = flow.dispatch({"items": [0] * 1000})
    settled(run_id, bool)
    ledger.open_gate("shut")
    progress = settled(run_id, lambda status: status.blocked and status.blocked.reason == "held")
    assert progress.rate and progress.eta is None
