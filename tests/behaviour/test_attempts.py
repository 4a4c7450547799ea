import logging
import sys
import time
from datetime import UTC, datetime, timedelta

import pytest
from django.contrib.auth.models import User
from django.utils import timezone

from django_queuety.models import Branch, FailedAttempt
from django_queuety.signals import branch_failed
from django_queuety.testing import drain
from queuety_celery import (
    InvalidTransition,
    PermanentError,
    RetryAfter,
    UsageError,
    cancel_workflow,
    current,
    retry_workflow,
    workflow,
    workflow_branches,
    workflow_result,
    workflow_status,
)
from queuety_celery.engine.flow import advance

from ..support import handlers
from ..support.handlers import ALWAYS, scripted, step, summarise
from ..support.invariants import check_invariants
from ..support.runs import Slots, run, statuses

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]

fan_out = workflow("w").for_each("items", scripted, reducer=summarise)
BROKEN = {"broken_until": "fixed"}


def test_each_failed_attempt_is_kept_and_logged_and_only_the_last_is_an_error(ledger, caplog):
    ended = run(fan_out, {"items": [{"fail": ALWAYS, "secret": "hunter2"}]})
    assert ended.error == "Step 'scripted' failed: 1 of 1 branches failed. Branch 0: ValueError: boom 0"
    assert [entry.attempt for entry in ledger.entries("start")] == [1, 2, 3]
    kept = FailedAttempt.objects.order_by("number")
    assert [(attempt.number, "in follow" in attempt.traceback) for attempt in kept] == [(1, True), (2, True), (3, True)]
    logged = [(record.levelno, record.exc_info[0]) for record in caplog.records if record.name == "queuety"]
    assert logged == [(logging.WARNING, ValueError), (logging.WARNING, ValueError), (logging.ERROR, ValueError)]
    assert "hunter2" not in caplog.text


def test_a_success_after_failures_leaves_no_error_on_the_branch():
    (branch,) = workflow_branches(run(fan_out, {"items": [{"fail": 2}]}).id)
    assert (branch.status, branch.attempts, branch.error_type) == ("succeeded", 3, None)


def test_backoff_is_a_due_time_in_the_database():
    slots = Slots(workflow("w").for_each("items", scripted, backoff=[7200]).dispatch({"items": [1]}))
    slots.fail(slots.claim())
    assert slots.claim() is None
    assert abs(Branch.objects.get().due_at - datetime.now(UTC) - timedelta(hours=2)) < timedelta(minutes=1)


def test_a_permanent_error_skips_the_remaining_attempts(ledger, caplog):
    (branch,) = workflow_branches(run(fan_out, {"items": [{"permanent": {"code": 1}}]}).id)
    assert (branch.attempts, branch.error_message, branch.details) == (1, "declined", {"code": 1})
    assert [record.levelname for record in caplog.records] == ["ERROR"]


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


class Declined(PermanentError):
    def __init__(self, code):
        self.code = code


def raises(state, item, index):
    if item == "exit":
        sys.exit(3)
    if item == "timestamp":
        raise RetryAfter(1.8e12)
    errors = {
        "nul": ValueError("a\0b"),
        "surrogate": ValueError("a\udcffb 😀"),
        "long": ValueError("x" * 20_000_000),
        "unprintable": Unprintable(),
        "subclass": Declined("E42"),
        "details": PermanentError("no", details=object()),
    }
    raise errors[item]


@pytest.mark.parametrize(
    ("item", "error_type", "start"),
    [
        ("nul", "ValueError", "a\\x00b"),
        ("surrogate", "ValueError", "a\\udcffb 😀"),
        ("long", "ValueError", "xxx"),
        ("unprintable", "Unprintable", "<exception str() failed>"),
        ("details", "PermanentError", "no"),
        ("subclass", "Declined", "E42"),
        ("timestamp", "UsageError", "RetryAfter needs"),
        ("exit", "SystemExit", "3"),
    ],
)
def test_any_error_is_recorded(item, error_type, start, caplog):
    caplog.set_level(logging.CRITICAL, "queuety")
    ended = run(workflow("w").for_each("items", raises, max_attempts=1), {"items": [item]})
    (failure,) = ended.state["items_results"]["failures"]
    assert (ended.status, failure["error_type"]) == ("failed", error_type)
    assert failure["error_message"].startswith(start)


def test_retry_repeats_only_failed_and_unfinished_branches_with_the_same_keys(ledger):
    flow = workflow("w").then(step, name="plan").for_each("items", scripted, reducer=summarise, max_attempts=1)
    ended = run(flow, {"items": ["a", BROKEN, "c"]})
    assert statuses(ended.id) == ["succeeded", "failed", "pending"]
    ledger.open_gate("fixed")
    retry_workflow(ended.id)
    retried = workflow_status(ended.id)
    assert (retried.status, retried.error, "items_results" in retried.state) == ("running", None, False)
    drain()
    assert workflow_result(ended.id)["outputs"] == ["a", 1, "c"]
    assert (ledger.starts(step="plan"), ledger.starts(step="scripted")) == ({None: 1}, {0: 1, 1: 2, 2: 1, None: 1})
    assert len({entry.key for entry in ledger.entries("start", index=1)}) == 1
    check_invariants(ledger, retries=1)


def test_retry_gives_fresh_attempts_to_branches_in_backoff_too(ledger):
    slots = Slots(fan_out.dispatch({"items": [{"fail": 2}, {}]}))
    slots.fail(slots.claim())
    slots.fail(slots.claim(), permanent=True)
    retry_workflow(slots.run_id)
    drain()
    assert [entry.attempt for entry in ledger.entries("start", index=0)] == [1, 2, 3]
    assert workflow_status(slots.run_id).status == "completed"


def test_a_retry_of_many_failures_goes_in_chunks(ledger, monkeypatch):
    monkeypatch.setattr(advance, "_REVIVE_CHUNK", 2)
    ended = run(workflow("w").for_each("items", scripted, mode="first_success"), {"items": [BROKEN] * 20})
    retry_workflow(ended.id)
    assert 0 < workflow_status(ended.id).progress.failed < 20
    drain()
    assert ledger.starts() == dict.fromkeys(range(20), 6)
    check_invariants(ledger, retries=1)


def test_if_only_the_reducer_failed_only_it_runs_again(ledger):
    ended = run(fan_out, {"items": ["a"], "scripts": {"reducer": BROKEN}})
    assert (ended.status, ended.current_step) == ("failed", "scripted")
    ledger.open_gate("fixed")
    retry_workflow(ended.id)
    drain()
    assert workflow_result(ended.id)["outputs"] == ["a"]
    assert ledger.starts() == {0: 1, None: 4}


def test_retry_leaves_a_running_sibling_alone():
    slots = Slots(workflow("w").for_each("items", scripted).dispatch({"items": [1, 2]}))
    sibling = slots.claim()
    slots.fail(slots.claim(), permanent=True)
    retry_workflow(slots.run_id)
    assert [attempt.branch for attempt in slots.claim(size=5).attempts] == [1]
    assert slots.claim() is None
    assert slots.succeed(sibling) == 1


def test_only_a_failed_run_can_be_retried():
    completed, running, cancelled = run(fan_out, {"items": []}).id, *(fan_out.dispatch({"items": [1]}) for _ in "ab")
    cancel_workflow(cancelled)
    for run_id, status in ((completed, "completed"), (running, "running"), (cancelled, "cancelled")):
        with pytest.raises(InvalidTransition, match=f"is {status}; only a failed run"):
            retry_workflow(run_id)


def test_a_missing_handler_costs_no_attempt_and_a_retry_works_once_it_is_back(monkeypatch):
    run_id = fan_out.dispatch({"items": [1]})
    with monkeypatch.context() as deploy:
        deploy.delattr(handlers, "scripted")
        drain()
    assert "cannot import tests.support.handlers.scripted" in workflow_status(run_id).error
    assert [branch.attempts for branch in workflow_branches(run_id)] == [0]
    retry_workflow(run_id)
    drain()
    assert workflow_result(run_id)["outputs"] == [1]


class Describe:
    def __init__(self):
        self.calls = 0

    def handle_item(self, state, item, index):
        self.calls += 1
        me = current()
        return [
            self.calls,
            me.run_id,
            me.run_created_at,
            me.context,
            me.step,
            me.index,
            me.attempt,
            me.cancelled,
            me.key,
        ]


def test_current_describes_the_attempt_and_each_call_gets_a_new_instance():
    flow = workflow("w").for_each("items", Describe, name="describe")
    runs = [run(flow, {"items": [1, 2]}, context={"tenant": 7}) for _ in range(2)]
    outputs = [result["output"] for ended in runs for result in ended.state["items_results"]["results"]]
    assert outputs[1][:-1] == [1, runs[0].id, runs[0].created_at, {"tenant": 7}, "describe", 1, 1, False]
    assert len({output[-1] for output in outputs}) == 4
    with pytest.raises(UsageError, match="only inside a handler"):
        current()


def joined_before_the_run(state):
    return {"users": User.objects.filter(date_joined__lt=current().run_created_at).count()}


@pytest.mark.parametrize("use_tz", [True, False])
def test_the_runs_creation_time_can_go_in_a_query(settings, use_tz):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Asia/Tokyo"
    User.objects.create(username="ada", date_joined=timezone.now() - timedelta(minutes=5))
    assert run(workflow("w").then(joined_before_the_run)).state == {"users": 1}


def test_time_spent_in_a_signals_receiver_does_not_let_a_claimed_branch_start_after_a_cancel(ledger):
    def cancel_and_linger(run_id, **_):
        cancel_workflow(run_id)
        time.sleep(0.1)

    branch_failed.connect(cancel_and_linger)
    try:
        run(workflow("w").for_each("items", scripted, mode="all_settled"), {"items": [{"permanent": None}, {}]})
    finally:
        branch_failed.disconnect(cancel_and_linger)
    assert ledger.starts() == {0: 1}
