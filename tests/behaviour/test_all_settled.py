"""Tolerating failures, and running them again with retry_failed."""

import pytest

from django_queuety.testing import drain
from queuety_celery import (
    DefinitionError,
    ForEachMode,
    InvalidTransition,
    RunNotFound,
    UsageError,
    retry_failed,
    retry_workflow,
    workflow,
    workflow_branches,
    workflow_result,
    workflow_status,
)

from ..support import handlers
from ..support.invariants import check_invariants

pytestmark = pytest.mark.django_db

GOOD, BAD = {}, {"permanent": {"code": 51}}
BROKEN = {"broken_until": "repaired"}


def settled(**options):
    return workflow("settled").for_each("items", handlers.scripted, mode=ForEachMode.ALL_SETTLED, **options)


def finished(flow, items, **state):
    run_id = flow.dispatch({"items": items, **state})
    drain()
    return run_id


def test_the_aggregate_lists_results_and_failures(ledger):
    run_id = finished(settled(), [BAD, {"fail": 1}, {"fail": handlers.ALWAYS}, GOOD])
    ids = [branch.branch_id for branch in workflow_branches(run_id)]
    assert workflow_result(run_id)["items_results"] == {
        "mode": "all_settled",
        "quorum": None,
        "total": 4,
        "succeeded": 2,
        "failed": 2,
        "skipped": 0,
        "settled": True,
        "winner": {"index": 3, "item": GOOD, "output": 3, "branch_id": ids[3]},
        "results": [
            {"index": 1, "item": {"fail": 1}, "output": 1, "branch_id": ids[1]},
            {"index": 3, "item": GOOD, "output": 3, "branch_id": ids[3]},
        ],
        "failures": [
            {
                "index": 0,
                "item": BAD,
                "error_type": "PermanentError",
                "error_message": "declined",
                "details": {"code": 51},
                "branch_id": ids[0],
            },
            {
                "index": 2,
                "item": {"fail": handlers.ALWAYS},
                "error_type": "ValueError",
                "error_message": "boom 2",
                "details": None,
                "branch_id": ids[2],
            },
        ],
    }
    assert ledger.starts() == {0: 1, 1: 2, 2: 3, 3: 1}
    check_invariants(ledger)


@pytest.mark.parametrize("items", [[], [BAD, BAD]])
def test_it_succeeds_without_a_single_success(ledger, items):
    aggregate = workflow_result(finished(settled(), items))["items_results"]
    assert (aggregate["winner"], aggregate["results"], aggregate["failed"]) == (None, [], len(items))


@pytest.mark.parametrize(
    ("limits", "tolerated", "named"),
    [
        ({"max_failures": 0}, 0, "max_failures=0"),
        ({"max_failures": 2}, 2, "max_failures=2"),
        ({"max_failure_percent": 0}, 0, "max_failure_percent=0"),
        ({"max_failure_percent": 30}, 3, "max_failure_percent=30"),
        ({"max_failure_percent": 29.9}, 2, "max_failure_percent=29.9"),
        ({"max_failures": 5, "max_failure_percent": 10}, 1, "max_failure_percent=10"),
        ({"max_failures": 1, "max_failure_percent": 50}, 1, "max_failures=1"),
    ],
)
def test_it_fails_as_soon_as_failures_exceed_a_threshold(ledger, limits, tolerated, named):
    at_limit = finished(settled(**limits), [BAD] * tolerated + [GOOD] * (10 - tolerated))
    assert workflow_status(at_limit).status == "completed"

    over = workflow_status(finished(settled(**limits), [BAD] * 10))
    assert over.status == "failed"
    assert f"{tolerated + 1} of 10 branches failed, more than {named}" in over.error
    assert over.state["items_results"]["settled"] is False
    assert len(ledger.starts(run=over.id)) == tolerated + 1
    check_invariants(ledger)


def test_a_threshold_stops_a_batch_in_the_middle(ledger):
    run_id = finished(settled(max_failures=3), [GOOD] * 400 + [BAD] * 400)
    assert workflow_status(run_id).progress.failed == len(ledger.entries("raise")) == 4


def test_a_run_that_passed_its_threshold_can_be_retried(ledger):
    run_id = finished(settled(max_failures=1, max_attempts=1), [GOOD, BROKEN, BROKEN, BAD])
    ledger.open_gate("repaired")
    retry_workflow(run_id)
    drain()
    assert [failure["index"] for failure in workflow_result(run_id)["items_results"]["failures"]] == [3]
    assert ledger.starts() == {0: 1, 1: 2, 2: 2, 3: 1}


@pytest.mark.parametrize(
    "options",
    [
        {"max_failures": 1},
        {"mode": "first_success", "max_failure_percent": 5},
        {"mode": "all_settled", "max_failures": -1},
        {"mode": "all_settled", "max_failures": 1.5},
        {"mode": "all_settled", "max_failure_percent": 101},
        {"mode": "all_settled", "max_failure_percent": "5%"},
        {"mode": "all_settled", "max_failure_percent": float("nan")},
    ],
)
def test_a_wrong_threshold_is_refused(options):
    with pytest.raises(DefinitionError, match="max_failure"):
        workflow("wrong").for_each("items", handlers.scripted, **options)


def test_retry_failed_runs_only_the_failed_items_with_their_index_and_key(ledger):
    flow = (
        workflow("linked", max_attempts=1)
        .then(handlers.step, name="before")
        .for_each("items", handlers.scripted, mode="all_settled", reducer=handlers.summarise)
        .then(handlers.step, name="after")
    )
    source = finished(flow, [GOOD, BROKEN, GOOD, BROKEN, BAD])
    first_result = workflow_result(source)
    ledger.open_gate("repaired")

    linked = retry_failed(source)
    drain()

    state = workflow_result(linked)
    assert workflow_status(linked).source_id == source != linked
    assert (state["outputs"], state["before"], state["after"]) == ([1, 3], True, True)
    assert (state["items_results"]["total"], state["items_results"]["failures"][0]["index"]) == (3, 4)
    assert [branch.index for branch in workflow_branches(linked)] == [1, 3, 4]
    assert not ledger.entries(run=linked, step="before")
    keys = {entry.index: entry.key for entry in ledger.entries("raise", run=source)}
    again = [entry for entry in ledger.entries("start", run=linked) if entry.index is not None]
    assert [(entry.index, entry.key) for entry in again] == sorted(keys.items())
    assert workflow_result(source) == first_result
    check_invariants(ledger)


def test_asking_again_gives_the_same_run_and_its_own_failures_can_be_retried(ledger):
    source = finished(settled(), [GOOD, BAD])
    linked = retry_failed(source)
    assert retry_failed(source) == retry_failed(source, "scripted") == linked
    drain()
    assert retry_failed(source) == linked
    third = retry_failed(linked)
    drain()
    starts = ledger.entries("start", index=1)
    assert [entry.run for entry in starts] == [source, linked, third]
    assert len({entry.key for entry in starts}) == 1


def test_retry_failed_takes_the_latest_step_with_failures_or_the_one_named(ledger):
    flow = (
        settled(name="first")
        .for_each("more", handlers.scripted, mode="all_settled", name="second")
        .for_each("good", handlers.scripted, mode="all_settled", name="third")
    )
    source = finished(flow, [BAD, GOOD], more=[GOOD, BAD], good=[GOOD])
    latest, named = retry_failed(source), retry_failed(source, "first")
    drain()

    def started(run_id):
        return [(entry.step, entry.index) for entry in ledger.entries("start", run=run_id)]

    assert started(latest) == [("second", 1), ("third", 0)]
    assert started(named) == [("first", 0), ("second", 0), ("second", 1), ("third", 0)]
    with pytest.raises(InvalidTransition, match="no failed branches in 'third'"):
        retry_failed(source, "third")
    with pytest.raises(UsageError, match="'fourth'"):
        retry_failed(source, "fourth")


def test_retry_failed_finds_its_items_anywhere_in_a_long_list(ledger):
    items = [BROKEN if index % 700 == 699 else index for index in range(2500)]
    source = finished(settled(max_attempts=2), items)
    ledger.open_gate("repaired")
    linked = retry_failed(source)
    drain()
    results = workflow_result(linked)["items_results"]["results"]
    assert [(result["index"], result["item"]) for result in results] == [(i, BROKEN) for i in (699, 1399, 2099)]


def test_retry_failed_is_only_for_a_completed_run_with_failures(ledger):
    clean, failed = finished(settled(), [GOOD]), finished(settled(max_failures=0), [BAD])
    running = settled().dispatch({"items": [BAD]})
    for run_id, reason in [(clean, "no failed branches"), (failed, "Use retry_workflow"), (running, "is running")]:
        with pytest.raises(InvalidTransition, match=reason):
            retry_failed(run_id)
    with pytest.raises(RunNotFound):
        retry_failed(running + 1)
