"""atomic=True on real workers."""

import contextlib
import signal
import time
from unittest import mock

import pytest
from django.conf import settings
from django.db import IntegrityError, connection, transaction

from django_queuety.models import FailedAttempt
from queuety_celery import cancel_workflow, current, workflow, workflow_branches, workflow_result
from testproject.backfill.models import Account

from ..support.controlled import POOLS, act, points, start_workers
from ..support.invariants import check_invariants
from ..support.ledger import Ledger, wait_until
from ..support.runs import no_range_is_left


def dispatch(items, handler=act, **options):
    return workflow("atomic").for_each("items", handler, atomic=True, backoff=[0], **options).dispatch({"items": items})


def until_at_rest():
    wait_until(no_range_is_left)


@pytest.mark.every_database
@pytest.mark.parametrize("pool", [pool for pool in POOLS if (pool, settings.TEST_DATABASE) != ("gevent", "sqlite")])
def test_only_the_attempt_that_counts_leaves_writes(rig, ledger, pool):
    start_workers(rig, pool, 2)
    items = [{"write": number, "fail": number % 3, "defer": [number % 2, 0]} for number in range(30)]
    workflow_result(dispatch([*items, {"write": -1, "permanent": None}], mode="all_settled"), timeout=120)
    assert points() == list(range(30))
    check_invariants(ledger)


@pytest.mark.every_database
def test_a_process_killed_after_writing_leaves_nothing(rig, ledger):
    start_workers(rig, "prefork", 2)
    workflow_result(dispatch([{"write": 1, "kill": 1}, {"write": 2}]), timeout=120)
    assert points() == [1, 2]
    check_invariants(ledger)


@pytest.mark.parametrize("pool", POOLS)
def test_a_timed_out_attempt_is_rolled_back_even_if_it_runs_to_its_end(rig, ledger, pool):
    start_workers(rig, pool, 2)
    workflow_result(dispatch([{"write": 1, "hang": 1, "deaf": True}], timeout=1.5, max_attempts=5), timeout=60)
    ledger.open_gate("release")
    until_at_rest()
    assert points() == [1]
    check_invariants(ledger)


@pytest.mark.parametrize(("pool", "interrupt"), [("prefork", True), ("prefork", False), ("gevent", False)])
def test_only_the_winners_of_a_race_leave_writes(rig, ledger, pool, interrupt):
    start_workers(rig, pool, 4)
    items = [{"write": 0, "hang": 1}, *({"write": number, "wait": "go"} for number in (1, 2, 3))]
    run_id = dispatch(items, mode="quorum", quorum=2, interrupt=interrupt)
    ledger.wait_for("start", 4)
    ledger.open_gate("go")
    results = workflow_result(run_id, timeout=60)["items_results"]["results"]
    if not interrupt:
        ledger.open_gate("release")
    until_at_rest()
    assert points() == [result["index"] for result in results]
    assert len(results) == 2
    check_invariants(ledger)


def test_a_worker_that_outlives_its_lease_cannot_commit(make_rig, ledger):
    rig = make_rig(QUEUETY={"LEASE_SECONDS": 3})
    (frozen,) = start_workers(rig, "solo", 1)
    run_id = dispatch([{"write": 1, "hang": 1}])
    ledger.wait_for("end")
    frozen.signal_all(signal.SIGSTOP)
    start_workers(rig, "solo", 1)
    workflow_result(run_id, timeout=60)
    ledger.open_gate("release")
    frozen.signal_all(signal.SIGCONT)
    ledger.wait_for("finally", attempt=1)
    frozen.shut_down()
    assert points() == [1]


def test_a_branch_that_ends_after_a_cancel_commits_with_its_record(rig, ledger):
    start_workers(rig, "prefork", 1)
    run_id = dispatch([{"write": 1, "wait": "go"}, {"write": 2}])
    ledger.wait_for("start")
    assert points() == []
    cancel_workflow(run_id)
    ledger.open_gate("go")
    until_at_rest()
    assert [branch.status for branch in workflow_branches(run_id)] == ["succeeded", "pending"]
    assert points() == [1]


def write_and_hook(state, item, index):
    def hook():
        Ledger().open_gate(f"hook-{index}")
        if item == "hook raises":
            raise ValueError("after the commit")

    Account.objects.create(points=index)
    transaction.on_commit(hook)
    if item == "marked for rollback":
        transaction.set_rollback(True)


def test_on_commit_hooks_run_only_after_a_commit_and_cannot_undo_or_repeat_it(rig, ledger):
    start_workers(rig, "prefork", 1)
    run_id = dispatch(["fine", "hook raises", "marked for rollback", "fine"], write_and_hook, mode="all_settled")
    workflow_result(run_id, timeout=60)
    assert points() == [0, 1, 3]
    wait_until(lambda: ledger.is_open("hook-3"))
    assert [ledger.is_open(f"hook-{index}") for index in range(3)] == [True, True, False]
    assert set(FailedAttempt.objects.values_list("index", flat=True)) == {2}
    check_invariants()


def give_up(state, item, index):
    Ledger().note("start")
    with contextlib.suppress(IntegrityError), transaction.atomic():
        Account.objects.bulk_create([Account(pk=9), Account(pk=9)])
    Account.objects.create(points=index)
    if item != "commits":
        transaction.set_rollback(True)
    if item == "goes on":
        Account.objects.count()


@pytest.mark.every_database
def test_a_handler_that_asks_for_a_rollback_fails_at_once_and_is_told_why(rig, ledger):
    rig.worker()
    run_id = dispatch(["returns", "goes on", "commits"], give_up, mode="all_settled")
    failures = workflow_result(run_id, timeout=120)["items_results"]["failures"]
    assert [(one["item"], one["error_type"]) for one in failures] == [
        ("returns", "PermanentError"),
        ("goes on", "PermanentError"),
    ]
    assert all("set_rollback(True)" in one["error_message"] for one in failures)
    assert (ledger.starts(), points()) == ({0: 1, 1: 1, 2: 1}, [2])


def read_while_another_slot_reports(state, item, index):
    Ledger().open_gate("locked")
    time.sleep(1)  # nothing shows when the other slot begins to wait for the lock
    return current().token


@pytest.mark.on_databases("sqlite")
def test_a_handler_that_has_the_write_lock_can_read_while_another_slot_waits_for_it(rig, ledger):
    with mock.patch.dict(connection.settings_dict["OPTIONS"], timeout=3600):
        rig.worker(pool="threads")
    other = workflow("other").for_each("items", act).dispatch({"items": [{"wait": "locked"}]})
    ledger.wait_for("start")
    workflow_result(dispatch([0], read_while_another_slot_reports), timeout=60)
    workflow_result(other, timeout=60)
