"""Timeouts and interrupts on each pool."""

import pytest

from django_queuety.models import FailedAttempt
from queuety_celery import cancel_workflow, workflow, workflow_branches, workflow_result, workflow_status

from ..support.controlled import ASYNC_POOLS, POOLS, act, act_async, act_decorated, most_at_once, start_workers
from ..support.invariants import check_invariants
from ..support.ledger import wait_until
from ..support.runs import no_range_is_left

HANG = {"hang": 99}


def dispatch(handler, items, **options):
    return workflow("stopped").for_each("items", handler, **options).dispatch({"items": items})


def ended(run_id):
    wait_until(lambda: workflow_status(run_id).status.finished)
    return list(workflow_branches(run_id))


def until_at_rest():
    wait_until(no_range_is_left)


@pytest.mark.parametrize("pool", POOLS)
def test_a_timeout_fails_the_attempt_on_every_pool_and_stops_it_on_prefork_and_solo(rig, ledger, pool):
    (worker,) = start_workers(rig, pool, 1)
    (branch,) = ended(dispatch(act, [HANG], timeout=1, max_attempts=1))
    assert (branch.status, branch.error_type) == ("failed", "AttemptTimeout")
    if pool in ("threads", "gevent"):
        assert not ledger.entries("finally")
        ledger.open_gate("release")
        assert ledger.wait_for("finally")[0].cancelled
    ledger.wait_for("finally")
    assert pool == "gevent" or "in act" in FailedAttempt.objects.get().traceback
    until_at_rest()
    assert ended(dispatch(act, [{}]))[0].status == "succeeded"
    assert worker.log.count("failed with AttemptTimeout") == 1
    check_invariants(ledger)


@pytest.mark.parametrize("pool", ASYNC_POOLS)
def test_async_timeouts_and_losers_are_cancelled_on_every_pool(rig, ledger, pool):
    start_workers(rig, pool, 1)
    for handler, options in [(act_async, {"per_slot": 3}), (act_decorated, {})]:
        run_id = dispatch(handler, [{}, HANG, {}], timeout=1.5, max_attempts=1, mode="all_settled", **options)
        assert [branch.error_type for branch in ended(run_id)] == [None, "AttemptTimeout", None]
        ledger.wait_for("finally", 3, run=run_id)

    race = dispatch(act_async, [HANG, {}, HANG], per_slot=3, mode="first_success")
    assert [branch.status for branch in ended(race)] == ["superseded", "succeeded", "superseded"]
    assert [entry.cancelled for entry in ledger.wait_for("finally", 3, run=race)] == [False, True, True]
    until_at_rest()
    check_invariants(ledger)


@pytest.mark.parametrize("pool", ["threads", "gevent", "prefork"])
def test_a_timed_out_handler_that_runs_on_keeps_its_place(rig, ledger, pool):
    start_workers(rig, pool, 3)
    items = [{"hang": 1, "deaf": True}, {}]
    run_id = dispatch(act, items, timeout=1, max_concurrency=1, backoff=[0], max_attempts=5)
    wait_until(FailedAttempt.objects.exists)
    ended(dispatch(act, [{"sleep": 0.5}]))  # slots are free, and have had time to take the next branch
    assert ledger.starts(run=run_id) == {0: 1}
    ledger.open_gate("release")
    assert [branch.status for branch in ended(run_id)] == ["succeeded"] * 2
    assert most_at_once(ledger, run=run_id) == 1
    check_invariants(ledger)


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_timeout_in_a_batch_costs_its_neighbours_nothing(rig, ledger, pool):
    start_workers(rig, pool, 2)
    items = [{}] * 200 + [{"hang": 1}] + [{}] * 200
    branches = ended(dispatch(act, items, timeout=2, backoff=[0]))
    assert {branch.index: branch.attempts for branch in branches if branch.attempts != 1} == {200: 2}
    ledger.open_gate("release")
    until_at_rest()
    check_invariants(ledger)


@pytest.mark.parametrize("pool", POOLS)
def test_interrupt_stops_a_loser_on_prefork_and_solo_and_elsewhere_tells_it(rig, ledger, pool):
    start_workers(rig, pool, 2)
    run_id = dispatch(act, [HANG, {"wait": "go"}], mode="first_success", interrupt=True)
    ledger.wait_for("start", 2)
    ledger.open_gate("go")
    assert [branch.status for branch in ended(run_id)] == ["superseded", "succeeded"]
    if pool in ("threads", "gevent"):
        ended(dispatch(act, [{"sleep": 2}]))
        assert not ledger.entries("finally", run=run_id, index=0)
        ledger.open_gate("release")
    assert ledger.wait_for("finally", run=run_id, index=0)[0].cancelled
    until_at_rest()
    assert not FailedAttempt.objects.exists()
    check_invariants(ledger)


def test_only_a_loser_with_interrupt_is_stopped(rig, ledger):
    start_workers(rig, "prefork", 4)
    patient = dispatch(act, [HANG, {"wait": "go"}], mode="first_success")
    cancelled = dispatch(act, [HANG], interrupt=True)
    ledger.wait_for("start", 3)
    ledger.open_gate("go")
    workflow_result(patient, timeout=60)
    cancel_workflow(cancelled)
    ended(dispatch(act, [{"sleep": 1.5}]))
    assert [entry.index for run_id in (patient, cancelled) for entry in ledger.entries("finally", run=run_id)] == [1]
    ledger.open_gate("release")
    until_at_rest()
    assert next(workflow_branches(cancelled)).status == "succeeded"
    check_invariants(ledger)


def test_a_timeout_inside_a_query_leaves_the_next_branch_a_working_connection(rig, ledger):
    start_workers(rig, "prefork", 1)
    branches = ended(dispatch(act, [{"query": 3}, {"write": 1}], timeout=1.5, max_attempts=1, mode="all_settled"))
    assert [branch.error_type for branch in branches] == ["AttemptTimeout", None]
    ended(dispatch(act, [{"query": 1.6}]))  # the server ends the abandoned query before the database is dropped
