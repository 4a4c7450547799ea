"""Outages, `hold_while`, `cost_limit`, a `RetryAfter` with no time and `warn_after`, on real workers."""

import random
import time
from itertools import pairwise

import pytest
from celery import shared_task

from django_queuety.models import FailedAttempt, Range, StepRun
from queuety_celery import (
    RetryAfter,
    current,
    paged,
    retry_branches,
    update_workflow,
    workflow,
    workflow_result,
    workflow_stats,
    workflow_status,
)

from ..support import holds
from ..support.big_inputs import SETTLED, counts, items_of
from ..support.holds import attempts_used, outage_seconds, served, unless_open, wait_until_blocked
from ..support.invariants import check_invariants
from ..support.ledger import Ledger, wait_until
from ..support.paced import PREEMPTION
from ..support.recovery import PATIENCE, SHORT_LEASE, wait_for_end


def is_throttled(state, item, index):
    Ledger().note("call")
    if item and current().deferrals < 2:
        raise RetryAfter(None)


@shared_task(name="tests.holds.nap")
def nap(seconds):
    Ledger().append({"event": "napped", "seconds": seconds})
    time.sleep(seconds)


def has_a_bug(state, item, index):
    raise KeyError(item)


@shared_task(name="tests.holds.refused")
def refused(item):
    raise ConnectionError


def cannot_tell(state):
    raise ConnectionError("no replica answers")


def flow(handler=holds.call, items="items", **options):
    return workflow("w").for_each(items, handler, "out", **options)


def check_each_ran_once(run_id, ledger, count):
    assert counts(wait_for_end(run_id)) == ("completed", count, count, 0, 0)
    assert served(ledger, run=run_id) == list(range(count))
    assert attempts_used(run_id) == {1}


def most_in_a_second(ledger):
    spent, second = ledger.entries("spent"), 1 - PREEMPTION
    return max(sum(one.cost for one in spent if first.time <= one.time < first.time + second) for first in spent)


@pytest.mark.every_database
def test_runs_of_each_shape_wait_out_an_outage_and_lose_no_attempt(rig, ledger):
    rig.worker(pool="threads", slots=6)
    shapes = [
        flow(),
        flow(holds.call_for_chunk, chunk_size=10),
        flow(holds.call_async, per_slot=5),
        flow(items=paged(holds.read_hundreds), max_concurrency=2, concurrency_key="shared"),
    ]
    runs = [built.dispatch({"items": range(300), "count": 300, "down_from": 30}) for built in shapes]
    wait_until(lambda: all((outage_seconds(run_id) or 0) >= 3 for run_id in runs), PATIENCE, "two probes of each")
    assert {holds.reason(run_id) for run_id in runs} == {"outage"}
    assert workflow_stats().held == {"w": {"outage": 4}}
    assert all(len(ledger.entries("refused", run=run_id)) <= 250 for run_id in runs)
    ledger.open_gate("up")
    for run_id in runs:
        check_each_ran_once(run_id, ledger, 300)
    check_invariants()


def test_an_outage_outlasts_its_worker_and_run_now_ends_it(make_rig, ledger):
    rig = make_rig(QUEUETY=SHORT_LEASE)
    worker = rig.worker()
    run_id = flow(**SETTLED, backoff=[1, 2]).dispatch({"items": range(500), "down_from": 0})
    wait_until_blocked(run_id, "outage")
    worker.kill()
    StepRun.objects.update(outage_seconds=299.5)
    worker = rig.worker()
    wait_until(lambda: "held by an outage for five minutes" in worker.log, PATIENCE)
    assert workflow_status(run_id).blocked.needs_person
    ledger.open_gate("up")
    retry_branches(run_id)
    assert counts(wait_for_end(run_id)) == ("completed", 500, 500, 0, 0)


def test_after_its_timeout_failures_count_and_with_one_attempt_only_the_uncalled_are_spared(rig, ledger):
    rig.worker()
    state = {"items": range(200), "down_from": 0}
    impatient = flow(**SETTLED, backoff=[1], outage_timeout=2).dispatch(state)
    once = flow(**SETTLED, max_attempts=1).dispatch(state)
    assert (counts(wait_for_end(impatient)), attempts_used(impatient)) == (("completed", 200, 0, 200, 0), {3})
    wait_until_blocked(once, "outage")
    ledger.open_gate("up")
    assert 20 <= wait_for_end(once).progress.failed == len(ledger.entries("refused", run=once)) < 100


def test_a_stretch_of_bad_items_ends_as_failures_and_the_good_ones_behind_it_run(rig, ledger):
    rig.worker()
    run_id = flow(**SETTLED, backoff=[1]).dispatch({"items": range(6000), "bad": [500, 5500]})
    wait_for_end(run_id)
    assert items_of(run_id, "failed") == list(range(500, 5500))
    assert served(ledger) == [*range(500), *range(5500, 6000)]
    check_invariants()


@pytest.mark.every_database
def test_hold_while_stops_busy_slots_and_lets_them_go_on(rig, ledger):
    rig.worker(pool="threads", slots=4)
    shapes = [
        flow(hold_while=unless_open, max_concurrency=2),
        flow(holds.call_async, hold_while=unless_open, per_slot=2),
    ]
    runs = [
        built.dispatch({"items": range(count), "sleep": 0.1}) for built, count in zip(shapes, (200, 700), strict=True)
    ]
    for run_id in runs:
        wait_until_blocked(run_id, "held")
    assert not ledger.entries("served")
    ledger.open_gate("open")
    for run_id in runs:
        retry_branches(run_id)
        ledger.wait_for("served", run=run_id)
    ledger.open_gate("shut")
    for run_id in runs:
        wait_until_blocked(run_id, "held")
    wait_until(lambda: not Range.objects.filter(first__gte=0).exists(), PATIENCE, "running branches to finish")
    before, checks = len(ledger.entries("served")), len(ledger.entries("check"))
    ledger.wait_for("check", checks + 2)
    assert len(ledger.entries("served")) == before
    ledger.open_gate("reopened")
    for run_id, count in zip(runs, (200, 700), strict=True):
        update_workflow(run_id, max_concurrency=None)
        check_each_ran_once(run_id, ledger, count)
    assert not FailedAttempt.objects.exists()
    check_invariants()


@pytest.mark.every_database
def test_runs_on_one_key_never_spend_more_than_their_cost_limit_in_any_second(rig, ledger):
    for _ in range(2):
        rig.worker(pool="threads", slots=3)
    dice, limits = random.Random(1), {"cost": holds.its_value, "cost_limit": "10000/s", "rate_key": "model"}
    shapes = [
        flow(holds.spend, **limits),
        flow(holds.spend_async, per_slot=4, rate_limit="50/s", **limits),
        flow(holds.spend_chunk, chunk_size=4, **limits),
    ]
    lists = [[dice.randint(1, 4000) for _ in range(12)] + [10_000] for _ in shapes]
    runs = [built.dispatch({"items": items}) for built, items in zip(shapes, lists, strict=True)]
    for run_id, items in zip(runs, lists, strict=True):
        assert [result["output"] for result in workflow_result(run_id, PATIENCE)["out"]["results"]] == items
        assert attempts_used(run_id) == {1}
    assert sum(entry.cost for entry in ledger.entries("spent")) == sum(map(sum, lists))
    assert most_in_a_second(ledger) <= 10_000
    check_invariants()


def test_a_retry_after_with_no_time_waits_ever_longer_and_holds_back_the_others_on_its_key(rig, ledger):
    rig.worker(slots=1)
    run_id = flow(is_throttled, rate_key="api", max_batch=1, max_attempts=1).dispatch({"items": [True, False]})
    assert wait_for_end(run_id).status == "completed"
    waits = [later.time - earlier.time for earlier, later in pairwise(ledger.entries("call", index=0))]
    assert waits[0] >= 1 and waits[1] >= 2
    assert ledger.entries("call", index=1)[0].time >= ledger.entries("call")[0].time + 0.9


@pytest.mark.every_database
def test_a_late_run_is_logged_once_and_goes_on(rig, ledger):
    workers = [rig.worker(pool="threads") for _ in range(2)]
    run_id = workflow("w").delay(seconds=3).then(holds.call_once).warn_after(seconds=1).dispatch()
    ended = wait_for_end(run_id)
    assert (ended.status, ended.is_late) == ("completed", True)
    assert sum(worker.log.count(f"Run {run_id} (w): It is late") for worker in workers) == 1


def test_tasks_under_hold_while_run_although_the_answer_is_stale_before_their_turn_and_stop_at_a_sentence(rig, ledger):
    ledger.open_gate("open")
    rig.worker("--include", __name__, slots=1)
    run_id = flow(nap, hold_while=unless_open).dispatch({"items": [7, *[0.5] * 200]})
    ledger.wait_for("napped", 3)
    ledger.open_gate("shut")
    wait_until_blocked(run_id, "held")
    before, checks = len(ledger.entries("napped")), len(ledger.entries("check"))
    ledger.wait_for("check", checks + 1)
    assert len(ledger.entries("napped")) == before < 60
    check_invariants(finished=False)


def test_what_is_no_outage_fails_without_a_hold(rig, ledger):
    worker = rig.worker("--include", __name__)
    down = {"items": range(30), "down_from": 0}
    runs = [
        flow(has_a_bug, backoff=[0], **SETTLED).dispatch(down),
        flow(retry_on=KeyError, **SETTLED).dispatch(down),
        flow(outage_timeout=0, backoff=[0], **SETTLED).dispatch(down),
        flow(mode="first_success", backoff=[0]).dispatch(down),
        flow(refused, **SETTLED).dispatch(down),
    ]
    assert [wait_for_end(run_id).progress.failed for run_id in runs] == [30] * 5
    assert "is held for an outage" not in worker.log


def test_a_check_that_raises_holds_until_it_is_lifted_and_an_item_over_the_whole_limit_fails_at_once(rig, ledger):
    rig.worker()
    limits = {"hold_while": cannot_tell, "cost": holds.its_value, "cost_limit": "10/s"}
    run_id = flow(holds.spend, **limits, **SETTLED).dispatch({"items": [3, 11]})
    wait_until_blocked(run_id, "held")
    assert "ConnectionError: no replica answers" in workflow_status(run_id).notice and not ledger.entries("spent")
    update_workflow(run_id, hold_while=None)
    assert counts(wait_for_end(run_id)) == ("completed", 2, 1, 1, 0)
    assert (items_of(run_id, "failed"), attempts_used(run_id)) == ([11], {1})
