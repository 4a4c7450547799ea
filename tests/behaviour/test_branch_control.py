"""`skip_branches` and `retry_branches`."""

import pytest
from django.db import transaction

from django_queuety.models import RateLimit, WorkflowRun
from django_queuety.testing import drain
from queuety_celery import (
    InvalidTransition,
    UsageError,
    cancel_workflow,
    pause_workflow,
    resume_workflow,
    retry_branches,
    retry_failed,
    retry_workflow,
    skip_branches,
    workflow,
    workflow_branches,
    workflow_history,
    workflow_result,
    workflow_status,
)
from queuety_celery.backend import get_backend
from queuety_celery.engine.supply import rate_limits

from ..support import letters
from ..support.handlers import echo, follow, scripted, step
from ..support.invariants import check_invariants
from ..support.runs import Slots, run, statuses

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]
BAD = {"permanent": "no"}


def follow_item(state):
    follow(state["item"])


def undo(state):
    follow({})


@pytest.fixture
def troubled():
    """Branch 0 has succeeded, 1 and 2 have failed, 3 is in a backoff, 4 is deferred, 5 runs, and 6 to 9 are to come."""
    flow = workflow("w").for_each("items", echo, mode="all_settled", backoff=[3600])
    slots = Slots(flow.dispatch({"items": range(10)}))
    slots.succeed(slots.claim())
    slots.fail(slots.claim(), permanent=True)
    slots.fail(slots.claim(), permanent=True, error_type="KeyError")
    slots.fail(slots.claim())
    slots.defer(slots.claim(), 3600)
    slots.running = slots.claim()
    return slots


def indexes(run_id, status):
    return [branch.index for branch in workflow_branches(run_id, status=status)]


def test_a_hopeless_item_is_skipped_and_retry_goes_on_without_it(ledger):
    failed = run(workflow("w").for_each("items", scripted).then(step), {"items": [{}, BAD, {}]})
    assert skip_branches(failed.id, reason="The account is closed.") == 1
    assert workflow_status(failed.id).status == "failed"
    retry_workflow(failed.id)
    drain()
    aggregate, progress = workflow_result(failed.id)["items_results"], workflow_status(failed.id).progress
    assert (aggregate["succeeded"], aggregate["failed"], aggregate["skipped"], aggregate["failures"]) == (2, 0, 1, [])
    assert (progress.skipped, progress.done) == (1, 3) and ledger.starts(step="scripted") == {0: 1, 1: 1, 2: 1}
    (skipped,) = workflow_branches(failed.id, status="skipped")
    assert (skipped.item, skipped.error_message) == (BAD, "declined")
    assert [(entry.action, entry.details) for entry in workflow_history(failed.id)] == [
        ("skip", {"count": 1, "indexes": [skipped.index], "reason": "The account is closed."}),
        ("retry", {}),
    ]
    check_invariants()


@pytest.mark.parametrize(
    ("choice", "skipped"),
    [
        ({}, [1, 2, 3, 4]),
        ({"error_type": "ValueError"}, [1, 3]),
        ({"error_type": "valueerror"}, []),
        ({"indexes": []}, []),
        ({"indexes": [2, 3], "error_type": "KeyError"}, [2]),
        ({"indexes": range(10)}, [1, 2, 3, 4, 6, 7, 8, 9]),
        ({"indexes": [9, 7, 7]}, [7, 9]),
    ],
    ids=str,
)
def test_only_the_chosen_branches_are_skipped_and_never_one_that_runs_or_has_succeeded(troubled, choice, skipped):
    assert skip_branches(troubled.run_id, **choice) == len(skipped)
    assert skip_branches(troubled.run_id, **choice) == 0
    assert indexes(troubled.run_id, "skipped") == skipped
    assert set(indexes(troubled.run_id, "pending")).isdisjoint(skipped)
    check_invariants(finished=False)
    troubled.succeed(troubled.running)
    drain()
    assert indexes(troubled.run_id, "succeeded") == [index for index in range(10) if index not in (1, 2, *skipped)]
    assert workflow_status(troubled.run_id).status == "completed"
    check_invariants()


def test_branches_far_ahead_are_skipped_without_rows_for_those_between():
    run_id = workflow("w").for_each("items", echo).dispatch({"items": range(500)})
    assert skip_branches(run_id, [0, 1, 250, 499]) == 4
    assert WorkflowRun.objects.get().branches.count() == 4
    drain()
    results = workflow_result(run_id)["items_results"]["results"]
    assert [result["index"] for result in results] == [*range(2, 250), *range(251, 499)]


def test_skipping_the_last_waiting_branch_ends_the_step():
    slots = Slots(workflow("w").for_each("items", echo).dispatch({"items": [1]}))
    slots.fail(slots.claim())
    assert skip_branches(slots.run_id) == 1
    assert workflow_status(slots.run_id).status == "completed"


def test_many_failures_take_several_transactions_and_one_line_of_history(monkeypatch):
    monkeypatch.setattr("queuety_celery.engine.branch_actions._BRANCHES_PER_TRANSACTION", 4)
    slots = Slots(workflow("w").for_each("items", echo, mode="all_settled").dispatch({"items": range(11)}))
    slots.fail(slots.claim())
    while leased := slots.claim():
        slots.fail(leased, permanent=True)
    assert skip_branches(slots.run_id) == 11
    assert [entry.details for entry in workflow_history(slots.run_id)] == [{"count": 11, "indexes": [*range(11)]}]
    assert workflow_status(slots.run_id).progress.failed == 0


def test_a_skipped_item_is_left_out_of_a_linked_run(troubled):
    skip_branches(troubled.run_id, [1])
    troubled.succeed(troubled.running)
    drain()
    assert [branch.index for branch in workflow_branches(retry_failed(troubled.run_id))] == [2]


@pytest.mark.parametrize("options", [{}, {"keep_results": False}, {"chunk_size": 4, "keep_results": False}], ids=str)
def test_a_skipped_item_of_a_source_keeps_its_item_and_error(options, monkeypatch):
    monkeypatch.setattr(letters, "broken", {"m"})
    run_id = letters.over_letters(**options)
    assert skip_branches(run_id, error_type="PermanentError") == 1
    retry_workflow(run_id)
    drain()
    assert workflow_status(run_id).progress.succeeded == 25
    assert [(one.item, one.error_type) for one in workflow_branches(run_id, status="skipped")] == [
        ("m", "PermanentError")
    ]
    check_invariants()


def test_a_skipped_child_is_not_resumed_but_is_still_undone_by_a_cancel(ledger):
    child = workflow("child").then(step).compensate_with(undo).then(follow_item)
    failed = run(workflow("w").for_each("items", child).wait_for_signal("never"), {"items": [BAD]})
    skip_branches(failed.id)
    retry_workflow(failed.id)
    drain()
    assert workflow_status(failed.id).status == "waiting" and len(ledger.entries("start", step="follow_item")) == 1
    cancel_workflow(failed.id)
    drain()
    assert len(ledger.entries("end", step="undo")) == 1


@pytest.mark.parametrize(
    ("choice", "due"),
    [({}, [1, 2, 3, 4]), ({"error_type": "ValueError"}, [1, 3]), ({"indexes": [0, 2, 4, 5, 9]}, [2, 4])],
    ids=str,
)
def test_failed_branches_get_fresh_attempts_and_waiting_ones_are_due_now(troubled, choice, due):
    assert retry_branches(troubled.run_id, **choice) == len(due)
    assert retry_branches(troubled.run_id, **choice) == 0
    attempts = {one.branch: one.number for leased in iter(troubled.claim, None) for one in leased.attempts}
    assert attempts == {index: 2 if index == 3 else 1 for index in [*due, 6, 7, 8, 9]}
    assert [entry.action for entry in workflow_history(troubled.run_id)] == ["retry_branches"]
    check_invariants(finished=False)


def test_a_paused_run_stays_paused(troubled):
    pause_workflow(troubled.run_id)
    assert retry_branches(troubled.run_id) == 4
    assert troubled.claim() is None
    resume_workflow(troubled.run_id)
    troubled.succeed(troubled.running)
    drain()
    assert set(statuses(troubled.run_id)) == {"succeeded"}


def test_a_step_of_one_branch_can_be_run_now():
    slots = Slots(workflow("w").then(step).dispatch())
    slots.fail(slots.claim())
    assert slots.claim() is None and retry_branches(slots.run_id) == 1 and slots.claim()


def held_for(slots, seconds):
    leased, store = slots.claim(), get_backend().inline_store
    options = limited._definition.steps[0].call_options(0)
    step_run = store.read(lambda reader: reader.step(slots.run_id, 1))
    return lambda: (rate_limits.hold_back(store, step_run, options, seconds), slots.defer(leased, seconds))


limited = workflow("w").for_each("items", echo, rate_key="api")


@pytest.mark.parametrize("other_holds_longer", [False, True])
def test_the_hold_of_their_own_retry_after_is_lifted_for_every_run_on_the_key(other_holds_longer):
    first, longer, bystander = (Slots(limited.dispatch({"items": [1]}), enforces_limits=True) for _ in range(3))
    for defer in [held_for(first, 600), *([held_for(longer, 7200)] if other_holds_longer else [])]:
        defer()
    assert bystander.claim() is None
    assert retry_branches(first.run_id) == 1
    assert bool(first.claim()) == bool(bystander.claim()) == (not other_holds_longer)
    assert RateLimit.objects.filter(held_until__gt=0).exists() == other_holds_longer


@pytest.mark.parametrize("action", [skip_branches, retry_branches])
@pytest.mark.parametrize(
    ("choice", "complaint"),
    [
        ({"indexes": [1, 10]}, "has no branch 10. Its indexes go from 0 to 9"),
        ({"indexes": [1, -1]}, "whole number, 0 or more, not -1"),
        ({"indexes": [1, "2"]}, "not '2'"),
        ({"indexes": [True]}, "not True"),
        ({"indexes": 1}, "a list of branches' indexes"),
        ({"error_type": ValueError}, "the name of an error"),
    ],
    ids=str,
)
def test_a_wrong_choice_is_refused_and_changes_nothing(troubled, action, choice, complaint):
    before = statuses(troubled.run_id)
    with pytest.raises(UsageError, match=complaint):
        action(troubled.run_id, **choice)
    assert statuses(troubled.run_id) == before and workflow_history(troubled.run_id) == []


@pytest.mark.parametrize("action", [skip_branches, retry_branches])
def test_a_rollback_undoes_it(troubled, action):
    before = statuses(troubled.run_id)
    with transaction.atomic():
        assert action(troubled.run_id) == 4
        transaction.set_rollback(True)
    assert statuses(troubled.run_id) == before and workflow_history(troubled.run_id) == []


def test_each_says_why_it_does_not_apply():
    tolerant = workflow("w").for_each("items", scripted, mode="all_settled")
    completed, later = run(tolerant, {"items": [BAD]}), run(tolerant.wait_for_signal("go"), {"items": [BAD]})
    failed = run(workflow("w").then(step), {"scripts": {"step": BAD}})
    for action, status, complaint in [
        (skip_branches, completed, "is completed"),
        (skip_branches, later, "its results are final"),
        (skip_branches, failed, "no branches to skip"),
        (retry_branches, completed, "Use retry_failed"),
        (retry_branches, failed, "Use retry_workflow"),
        (retry_branches, later, "is waiting"),
    ]:
        with pytest.raises(InvalidTransition, match=complaint):
            action(status.id)
