"""An interrupt or a timeout lands in the attempt that it is meant for, or nowhere."""

import logging
import random
import signal
import time
import traceback
from collections import Counter

import pytest

from django_queuety.models import FailedAttempt, WorkflowRun
from queuety_celery import AttemptTimeout, Interrupted, current, workflow, workflow_branches, workflow_status

from ..support import controlled
from ..support.invariants import check_invariants
from ..support.ledger import Ledger, wait_until
from ..support.runs import no_range_is_left

ROUNDS = 6
HANGS, RETURNS_LATE = "hangs", "returns late"
logger = logging.getLogger(__name__)


def churn(state, item, index):
    """Spends much of its time in our code and in logging, and notes what stops it. The item is seconds, or a word."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGURG})
    if item == RETURNS_LATE and current().attempt == 1:
        # The signal that is meant for this attempt then arrives in the next one.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGURG})
        wait_until(lambda: current().cancelled)
    seconds = 200 * (current().attempt == 1 and item == HANGS) if isinstance(item, str) else item
    until = time.monotonic() + seconds
    try:
        while time.monotonic() < until:
            logger.debug("still here")
            if index % 2:
                workflow_status(state["known_run"])
            sum(range(3000))
    except BaseException as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        Ledger().note("stopped", by=type(error).__name__, item=item, files=files)
        raise


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_under_stress_nothing_else_is_ever_stopped(rig, ledger, pool):
    workers = controlled.start_workers(rig, pool, 3)
    randomly = random.Random(5)
    flows = {
        "race": workflow("race").for_each("items", churn, mode="first_success", interrupt=True),
        "timed": workflow("timed").for_each("items", churn, timeout=2, max_attempts=2, backoff=[0]),
        "bystander": workflow("bystander").for_each("items", churn, max_attempts=2),
    }
    known_run = workflow("known").delay(0).dispatch()
    runs = {name: [] for name in flows}

    def all_ended():
        # A signal that comes late must be harmless wherever it lands.
        for worker in workers:
            worker.signal_all(signal.SIGURG)
        return not WorkflowRun.objects.filter(finished_at=None).exists()

    for number in range(ROUNDS):
        items = {
            # Losers end just before, at and long after the moment when their interrupt is sent.
            "race": [randomly.uniform(0.3, 0.6), 200 if number % 2 else randomly.uniform(0.3, 0.6), 0.1],
            "timed": randomly.sample([HANGS, RETURNS_LATE, *[0.001] * 28], 30),
            "bystander": [0.002] * 30,
        }
        for name, flow in flows.items():
            runs[name].append(flow.dispatch({"items": items[name], "known_run": known_run}))
            rig.app.send_task(controlled.open_gate.name, [f"{name}-{number}", 0.02])
        wait_until(all_ended, 120)
    wait_until(no_range_is_left)
    wait_until(lambda: all(ledger.is_open(f"{name}-{number}") for name in flows for number in range(ROUNDS)))

    stops = ledger.entries("stopped")
    assert {stop.by for stop in stops} == {Interrupted.__name__, AttemptTimeout.__name__}
    for stop in stops:
        if stop.by == Interrupted.__name__:
            assert stop.run in runs["race"]
            assert list(workflow_branches(stop.run))[stop.index].status == "superseded"
        else:
            assert stop.run in runs["timed"]
            assert (stop.item, stop.attempt) == (HANGS, 1), "it was meant for the attempt before"
        assert not [file for file in stop.files if "django_queuety/store/" in file or "/logging/" in file]
    assert set(FailedAttempt.objects.values_list("error_type", flat=True)) == {"AttemptTimeout"}
    assert Counter(FailedAttempt.objects.values_list("run_id", flat=True)) == dict.fromkeys(runs["timed"], 2)
    assert set(WorkflowRun.objects.values_list("status", flat=True)) == {"completed"}
    for worker in workers:
        assert "raised unexpected" not in worker.log
        assert "met an error" not in worker.log
    check_invariants()
