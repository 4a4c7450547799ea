"""Steering from a MariaDB transaction at REPEATABLE READ, whose plain reads show what was true when it began."""

from contextlib import contextmanager

import pytest
from django.contrib.auth.models import Group
from django.db import transaction

from queuety_celery import (
    IdempotencyConflict,
    cancel_workflow,
    pause_workflow,
    resume_workflow,
    retry_failed,
    retry_workflow,
    signal_workflow,
    start_workflow,
    workflow,
    workflow_result,
    workflow_status,
)

from ..support import handlers, sagas
from ..support.invariants import check_invariants
from ..support.isolation import elsewhere, isolation_level
from ..support.ledger import wait_until
from ..support.recovery import (
    ENDLESS_LEASE,
    PATIENCE,
    check_at_rest,
    fan_out,
    let_workers_catch_up,
    outputs,
    wait_for_end,
)

pytestmark = pytest.mark.on_databases("mariadb")

AFTER_SNAPSHOT = {"wait": "snapshot"}
gated = workflow("old_snapshots").then(handlers.step).register()
GATED_STATE = {"scripts": {"step": AFTER_SNAPSHOT}}


@pytest.fixture(autouse=True)
def _repeatable_read(transactional_db):
    with isolation_level("repeatable read"):
        yield


@pytest.fixture
def old_snapshot(make_rig, ledger):
    """Starts a worker. `with old_snapshot():` is a transaction that does not see what follows the gate "snapshot"."""
    make_rig(QUEUETY=ENDLESS_LEASE).worker(pool="threads", slots=3)

    @contextmanager
    def begin():
        with transaction.atomic():
            Group.objects.exists()
            ledger.open_gate("snapshot")
            yield

    return begin


def reached(run_id, condition):
    """The run's true status, once it meets the condition."""
    wait_until(lambda: condition(elsewhere(workflow_status, run_id)), PATIENCE, "the workers")
    return elsewhere(workflow_status, run_id)


def is_waiting(status):
    return status.status == "waiting"


@pytest.mark.parametrize("dispatched", ["before", "after"])
def test_a_cancel_compensates_the_steps_that_the_snapshot_lacks(old_snapshot, ledger, dispatched):
    flow, state = sagas.saga("a", "b", "go?", name=f"dispatched {dispatched}"), {"scripts": {"a": AFTER_SNAPSHOT}}
    run_id = flow.dispatch(state) if dispatched == "before" else None
    with old_snapshot():
        run_id = run_id or elsewhere(flow.dispatch, state)
        reached(run_id, is_waiting)
        assert cancel_workflow(run_id)
    assert wait_for_end(run_id).status == "cancelled"
    assert sagas.history() == ["a", "b", "undo b", "undo a"]
    check_at_rest(ledger)


def test_a_cancel_waits_for_and_compensates_the_branches_that_the_snapshot_lacks(old_snapshot, ledger):
    flow = workflow("undone").for_each("items", handlers.scripted, max_concurrency=1, max_batch=1)
    run_id = flow.compensate_with(sagas.undo_all).dispatch({"items": [AFTER_SNAPSHOT, {}, {"wait": "go"}, {}]})
    with old_snapshot():
        ledger.wait_for("start", index=2)
        assert cancel_workflow(run_id)
    let_workers_catch_up()
    assert sagas.history() == []
    ledger.open_gate("go")
    assert wait_for_end(run_id).status == "cancelled"
    assert sagas.history() == ["undo [0, 1, 2]"]
    check_at_rest(ledger)


def test_a_cancel_reaches_the_children_that_the_snapshot_lacks(old_snapshot, ledger):
    flow = workflow("parent").then(handlers.step).for_each("items", sagas.saga("a", "go?"))
    run_id = flow.dispatch({**GATED_STATE, "items": [1, 2]})
    with old_snapshot():
        ledger.wait_for("did", 2)
        assert cancel_workflow(run_id)
    children = sagas.children_of(run_id)
    assert [wait_for_end(each).status for each in (run_id, *children)] == ["cancelled"] * 3
    assert sorted(sagas.history()) == ["a", "a", "undo a", "undo a"]
    check_at_rest(ledger)


def test_a_retry_runs_the_failure_that_the_snapshot_lacks_and_no_success(old_snapshot, ledger):
    run_id = fan_out([AFTER_SNAPSHOT, {}, {"broken_until": "fixed"}, {}], max_attempts=1, max_concurrency=1)
    with old_snapshot():
        reached(run_id, lambda status: status.status == "failed")
        ledger.open_gate("fixed")
        retry_workflow(run_id)
    assert outputs(run_id) == [0, 1, 2, 3]
    assert ledger.starts() == {0: 1, 1: 1, 2: 2, 3: 1}
    check_invariants(ledger, retries=1)


def test_a_resume_goes_on_from_the_branches_that_ended_during_the_pause(old_snapshot, ledger):
    run_id = fan_out([AFTER_SNAPSHOT] * 6, max_batch=1)
    ledger.wait_for("start", 3)
    pause_workflow(run_id)
    with old_snapshot():
        reached(run_id, lambda status: status.progress.succeeded >= 3)
        assert resume_workflow(run_id)
    assert outputs(run_id) == list(range(6))
    assert ledger.starts() == dict.fromkeys(range(6), 1)
    check_at_rest(ledger)


@pytest.mark.parametrize("with_token", [False, True])
def test_a_signal_ends_the_wait_that_the_snapshot_lacks(old_snapshot, ledger, with_token):
    run_id = sagas.saga("a", "go?", "b").dispatch({"scripts": {"a": AFTER_SNAPSHOT}})
    with old_snapshot():
        token = reached(run_id, is_waiting).wait_token
        assert signal_workflow(run_id, "go", "yes", token=token if with_token else None)
    assert workflow_result(run_id, PATIENCE)["go"] == "yes"
    assert sagas.history() == ["a", "b"]
    check_at_rest(ledger)


@pytest.mark.parametrize("asked_meanwhile", [False, True])
def test_retry_failed_runs_the_failures_that_the_snapshot_lacks_once(old_snapshot, ledger, asked_meanwhile):
    broken = {**AFTER_SNAPSHOT, "broken_until": "fixed"}
    run_id = fan_out([broken, AFTER_SNAPSHOT, broken], mode="all_settled", max_attempts=1)
    with old_snapshot():
        reached(run_id, lambda status: status.status == "completed")
        ledger.open_gate("fixed")
        first = elsewhere(retry_failed, run_id) if asked_meanwhile else retry_failed(run_id)
        assert retry_failed(run_id) == first
    assert outputs(first) == [0, 2]
    assert ledger.starts() == {0: 2, 1: 1, 2: 2}
    check_at_rest(ledger)


def test_an_idempotency_key_finds_the_run_that_the_snapshot_lacks(old_snapshot):
    with old_snapshot():
        run_id = elsewhere(gated.dispatch, {"order": 1}, idempotency_key="k")
        assert gated.dispatch({"order": 1}, idempotency_key="k") == run_id
        with pytest.raises(IdempotencyConflict):
            gated.dispatch({"order": 2}, idempotency_key="k")
    assert sagas.runs_named("old_snapshots") == [run_id]


def test_a_start_is_skipped_for_a_run_that_the_snapshot_lacks(old_snapshot):
    state = {"scripts": {"step": {"wait": "never"}}}
    with old_snapshot():
        run_id = elsewhere(start_workflow, "old_snapshots", state, overlap="skip")
        assert start_workflow("old_snapshots", state, overlap="skip") is None
    assert sagas.runs_named("old_snapshots") == [run_id]


def test_a_start_is_not_skipped_for_a_run_that_has_finished_since_the_snapshot(old_snapshot, ledger):
    first = start_workflow("old_snapshots", GATED_STATE, overlap="skip")
    ledger.wait_for("start")  # so that the snapshot shows its lease
    with old_snapshot():
        reached(first, lambda status: status.status == "completed")
        second = start_workflow("old_snapshots", GATED_STATE, overlap="skip")
    assert sagas.runs_named("old_snapshots") == [first, second]
