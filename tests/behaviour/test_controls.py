"""The fan-out controls under drain()."""

import logging
import time

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_queuety.models import FailedAttempt, RateLimit
from django_queuety.testing import drain
from queuety_celery import (
    DefinitionError,
    PermanentError,
    RetryAfter,
    UsageError,
    current,
    retry_workflow,
    workflow,
    workflow_branches,
    workflow_result,
    workflow_status,
)
from queuety_celery.backend import get_backend
from queuety_celery.records.branches import Succeeded
from queuety_celery.worker.pool import interrupts
from queuety_celery.worker.threads import watchdog
from testproject.backfill.models import Account

from ..support import controlled, handlers
from ..support.controlled import act, act_async, act_decorated, most_at_once, points
from ..support.invariants import check_invariants
from ..support.runs import Slots

pytestmark = pytest.mark.django_db
both_kinds = pytest.mark.parametrize("handler", [act, act_async])


def finished(handler, items, state=None, **options):
    run_id = workflow("controlled").for_each("items", handler, **options).dispatch({"items": items, **(state or {})})
    drain()
    return run_id


def outputs(run_id):
    return [result["output"] for result in workflow_result(run_id)["items_results"]["results"]]


@pytest.mark.parametrize(
    ("handler", "options", "reason"),
    [
        (act_async, {"atomic": True}, "async, so it cannot be atomic"),
        (act, {"per_slot": 2}, "per_slot needs an `async def`"),
        (act_async, {"per_slot": 0}, "per_slot must be"),
        (act, {"max_concurrency": 0}, "max_concurrency must be"),
        (act, {"max_concurrency": True}, "max_concurrency must be"),
        (act, {"rate_limit": 20}, "rate_limit must be"),
        (act, {"rate_limit": "0/s"}, "rate_limit must be"),
        (act, {"rate_limit": "20/day"}, "rate_limit must be"),
        (act, {"rate_key": ""}, "rate_key must be"),
        (act, {"timeout": 0}, "timeout must be"),
        (act, {"timeout": float("inf")}, "timeout must be"),
        (act, {"interrupt": 1}, "interrupt must be"),
        (act, {"atomic": "yes"}, "atomic must be"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(handler, options, reason):
    with pytest.raises(DefinitionError, match=reason):
        workflow("wrong").for_each("items", handler, **options)


@both_kinds
def test_drain_skips_rate_limits(ledger, handler):
    assert outputs(finished(handler, [{}] * 5, rate_limit="1/h", rate_key="slow")) == [0, 1, 2, 3, 4]


@both_kinds
def test_retry_after_costs_no_attempt(ledger, handler, caplog):
    run_id = finished(handler, [{"defer": [5, 3600]}], max_attempts=1, rate_key="api")
    assert outputs(run_id) == [0]
    assert [entry.attempt for entry in ledger.entries("start")] == [1] * 6
    assert not FailedAttempt.objects.exists()
    assert not caplog.records
    check_invariants(ledger)


def test_retry_after_is_free_a_hundred_times_and_then_a_failure(ledger):
    assert outputs(finished(act, [{"defer": [100, 1]}], max_attempts=1)) == [0]

    run_id = finished(act, [{"defer": [103, 1]}], max_attempts=2)
    assert [entry.attempt for entry in ledger.entries("start", run=run_id)] == [1] * 101 + [2]
    (branch,) = workflow_branches(run_id)
    assert (branch.status, branch.error_type) == ("failed", "RetryAfter")
    assert "put off 100 times" in branch.error_message

    retry_workflow(run_id)
    drain()
    assert [entry.attempt for entry in ledger.entries("start", run=run_id)][102:] == [1, 1]
    assert outputs(run_id) == [0]


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf")])
def test_retry_after_needs_a_sensible_time(seconds):
    with pytest.raises(UsageError, match="number of seconds"):
        RetryAfter(seconds)


@pytest.mark.parametrize("handler", [act, act_async, act_decorated])
def test_a_timeout_stops_the_handler_and_is_a_failed_attempt(ledger, handler, caplog):
    run_id = finished(handler, [{"hang": 2}], timeout=0.3, max_attempts=2)
    (branch,) = workflow_branches(run_id)
    assert (branch.status, branch.attempts, branch.error_type) == ("failed", 2, "AttemptTimeout")
    assert "timeout of 0.3 s" in branch.error_message
    assert len(ledger.entries("finally")) == 2
    assert sorted(record.levelno for record in caplog.records) == [logging.WARNING, logging.ERROR]


@both_kinds
def test_a_timeouts_traceback_shows_where_the_handler_was(ledger, handler):
    finished(handler, [{"hang": 1}], timeout=0.3, max_attempts=1)
    assert f"in {handler.__name__}" in FailedAttempt.objects.get().traceback


def swallow_the_timeout(state, item, index):
    try:
        time.sleep(60)
    except BaseException:
        return "too late"


async def block_the_loop(state, item, index):
    time.sleep(0.2)
    return "too late"


@pytest.mark.parametrize("handler", [swallow_the_timeout, block_the_loop])
def test_a_result_after_the_timeout_does_not_count(handler):
    run_id = finished(handler, [0], timeout=0.1, max_attempts=1)
    assert "AttemptTimeout" in workflow_status(run_id).error


async def time_out_by_itself(state, item, index):
    raise TimeoutError("the handler's own")


def test_a_handlers_own_timeout_error_stays_its_own():
    assert "TimeoutError: the handler's own" in workflow_status(finished(time_out_by_itself, [0], timeout=60)).error


def test_atomic_keeps_only_the_writes_of_the_attempt_that_counts(ledger):
    items = [
        {"write": 1},
        {"write": 2, "fail": 2},
        {"write": 3, "permanent": None},
        {"write": 4, "defer": [2, 5]},
        {"write": 5, "fail": handlers.ALWAYS},
    ]
    assert outputs(finished(act, items, atomic=True, mode="all_settled")) == [0, 1, 3]
    assert points() == [1, 2, 4]
    check_invariants(ledger)


def test_without_atomic_a_failed_attempts_writes_stay(ledger):
    finished(act, [{"write": 2, "fail": 2}])
    assert points() == [2, 2, 2]


def write_badly(state, how, index):
    account = Account.objects.create(points=1)
    if how == "unstorable output":
        return account
    if how == "marked for rollback":
        transaction.set_rollback(True)
    elif how == "timeout":
        time.sleep(60)
    else:
        try:
            Account.objects.create(pk=account.pk)
        except Exception:
            if how == "database error":
                raise
    return None


@pytest.mark.parametrize(
    "how", ["unstorable output", "marked for rollback", "timeout", "database error", "swallowed database error"]
)
def test_atomic_leaves_no_writes_however_the_attempt_fails(how):
    run_id = finished(write_badly, [how], atomic=True, max_attempts=1, timeout=2 if how == "timeout" else None)
    assert workflow_status(run_id).status == "failed"
    assert points() == []
    check_invariants()


def test_atomic_applies_to_ordinary_steps_too(ledger):
    flow = workflow("atomic").then(controlled.Atomic)
    run_id = flow.dispatch({"scripts": {"Atomic": {"write": 7, "fail": 1}}})
    drain()
    assert workflow_result(run_id)["Atomic"]
    assert points() == [7]


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 1), ({"per_slot": 5}, 5), ({"per_slot": 5, "max_concurrency": 3}, 3)]
)
def test_an_async_handler_runs_up_to_per_slot_branches_at_once(ledger, options, expected):
    assert outputs(finished(act_async, [{"sleep": 0.01}] * 12, **options)) == list(range(12))
    assert most_at_once(ledger) == expected
    assert all(entry.key.endswith(f"-{entry.index}") for entry in ledger.entries("finally"))
    check_invariants(ledger)


def test_async_branches_fail_and_retry_apart(ledger):
    run_id = finished(act_async, [{"fail": 1}, {}, {"fail": handlers.ALWAYS}], per_slot=3, mode="all_settled")
    assert outputs(run_id) == [0, 1]
    assert ledger.starts() == {0: 2, 1: 1, 2: 3}
    check_invariants(ledger)


def test_drain_cancels_async_losers(ledger):
    run_id = finished(act_async, [{"hang": 1}, {}, {"hang": 1}], per_slot=3, mode="first_success")
    assert outputs(run_id) == [1]
    assert [branch.status for branch in workflow_branches(run_id)] == ["superseded", "succeeded", "superseded"]
    assert [entry.cancelled for entry in ledger.entries("finally")] == [False, True, True]
    check_invariants(ledger)


async def use_the_orm(state, item, index):
    await Account.objects.acreate(points=item)
    lazy = Account.objects.filter(points=item).values_list("points", flat=True)
    return {"large": len(state["large"]), "index": current().index, "lazy": [lazy]}


def test_an_async_handler_shares_the_tests_transaction_and_reads_large_state():
    run_id = finished(use_the_orm, [5, 6], {"large": ["x" * 100] * 5000}, per_slot=2)
    assert outputs(run_id) == [{"large": 5000, "index": 0, "lazy": [[5]]}, {"large": 5000, "index": 1, "lazy": [[6]]}]
    assert points() == [5, 6]


async def insert_twice(state, item, index):
    await Account.objects.acreate(pk=1)


def test_an_async_handlers_database_error_does_not_break_the_tests_transaction():
    run_id = finished(insert_twice, [0, 1], mode="all_settled")
    assert [branch.error_type for branch in workflow_branches(run_id)] == [None, "IntegrityError"]


def statements_of_a_slot(**options):
    """The SQL with which a slot reports one branch and takes the next."""
    slots = Slots(workflow("counted").for_each("items", handlers.echo, **options).dispatch({"items": range(50)}))
    leased = slots.claim()
    with CaptureQueriesContext(connection) as queries:
        slots.leave(leased, Succeeded(0, "0"))
        assert slots.take().first == 1
    return [sql for query in queries for sql in query["sql"].split(";") if "queuety_" in sql]


def test_reporting_and_taking_touch_no_row_that_slots_share():
    plain = statements_of_a_slot()
    assert plain
    assert not [sql for sql in plain if "UPDATE queuety_run" in sql or "UPDATE queuety_step" in sql]
    assert not [sql for sql in plain if "FROM queuety_run" in sql and " FOR " in sql]
    free = {"max_concurrency": 9, "timeout": 9, "interrupt": True, "mode": "all_settled", "max_failures": 1}
    assert len(statements_of_a_slot(**free)) == len(plain)
    assert not RateLimit.objects.exists()


def test_a_step_without_controls_sets_up_no_signal_watchdog_or_transaction(monkeypatch):
    used = []
    atomic = get_backend().atomic
    monkeypatch.setattr(interrupts, "prepare", lambda: used.append("signal"))
    monkeypatch.setattr(watchdog.Watchdog, "watch", lambda self, watched, is_guarded: used.append("watchdog"))
    monkeypatch.setattr(get_backend(), "atomic", lambda on_commit: used.append("transaction") or atomic(on_commit))
    assert outputs(finished(handlers.echo, range(3))) == [0, 1, 2]
    assert used == []
    finished(handlers.echo, [0], timeout=60, atomic=True)
    assert sorted(used) == ["signal", "transaction", "watchdog"]


def test_an_attempt_whose_transaction_cannot_begin_has_a_time_of_its_own(monkeypatch):
    def refuse(on_commit):
        raise PermanentError("no transaction")

    monkeypatch.setattr(get_backend(), "atomic", refuse)
    status = workflow_status(finished(handlers.echo, [0], atomic=True))
    (branch,) = workflow_branches(status.id)
    assert branch.error_message == "no transaction"
    assert abs(branch.started_at - status.created_at).total_seconds() < 600
