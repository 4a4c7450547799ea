from unittest.mock import ANY

import pytest

from django_queuety.models import Branch
from django_queuety.testing import drain
from queuety_celery import (
    ForEachMode,
    cancel_workflow,
    pause_workflow,
    resume_workflow,
    workflow,
    workflow_branches,
    workflow_result,
    workflow_status,
)

from ..support.handlers import ALWAYS, echo, scripted, step, summarise
from ..support.invariants import check_invariants
from ..support.runs import Slots, run, statuses

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]

OK, BAD = {}, {"fail": ALWAYS}
MODES = {
    "all": {},
    "first": {"mode": ForEachMode.FIRST_SUCCESS},
    "quorum1": {"mode": ForEachMode.QUORUM, "quorum": 1},
    "quorum2": {"mode": ForEachMode.QUORUM, "quorum": 2},
}


def fan_out(mode="all", **options):
    return workflow("w").for_each("items", scripted, **MODES[mode], **options)


@pytest.mark.parametrize(
    ("mode", "items", "status", "succeeded", "failed"),
    [
        ("all", [], "completed", 0, 0),
        ("all", [OK], "completed", 1, 0),
        ("all", [BAD], "failed", 0, 1),
        ("all", [OK, OK], "completed", 2, 0),
        ("all", [OK, BAD], "failed", 1, 1),
        ("first", [], "failed", 0, 0),
        ("first", [OK], "completed", 1, 0),
        ("first", [BAD], "failed", 0, 1),
        ("first", [OK, OK], "completed", 1, 0),
        ("first", [BAD, OK], "completed", 1, 1),
        ("first", [BAD, BAD], "failed", 0, 2),
        ("quorum1", [], "failed", 0, 0),
        ("quorum1", [OK], "completed", 1, 0),
        ("quorum1", [OK, OK], "completed", 1, 0),
        ("quorum2", [OK], "failed", 0, 0),
        ("quorum2", [OK, OK], "completed", 2, 0),
        ("quorum2", [BAD, OK], "failed", 0, 1),
        ("quorum2", [OK, BAD, OK, OK], "completed", 2, 1),
    ],
)
def test_each_mode_decides_as_its_table_says(ledger, mode, items, status, succeeded, failed):
    ended = run(fan_out(mode, max_attempts=1), {"items": items})
    aggregate = ended.state["items_results"]
    assert (ended.status, aggregate["succeeded"], aggregate["failed"]) == (status, succeeded, failed)
    assert aggregate["settled"] is (status == "completed")
    assert ledger.starts().total() == succeeded + failed
    check_invariants(ledger)


def test_the_aggregate_has_exactly_the_documented_shape():
    items = ["a", {"permanent": {"code": 402}}, {"output": None}, "d", "e"]
    ended = run(fan_out("quorum2"), {"items": items})
    ids = dict(Branch.objects.values_list("index", "id"))
    first = {"index": 0, "item": "a", "output": "a", "branch_id": ids[0]}
    expected = {
        "mode": "quorum",
        "quorum": 2,
        "total": 5,
        "succeeded": 2,
        "failed": 1,
        "skipped": 0,
        "settled": True,
        "winner": first,
        "results": [first, {"index": 2, "item": items[2], "output": None, "branch_id": ids[2]}],
        "failures": [
            {
                "index": 1,
                "item": items[1],
                "error_type": "PermanentError",
                "error_message": "declined",
                "details": {"code": 402},
                "branch_id": ids[1],
            }
        ],
    }
    assert repr(workflow_result(ended.id)["items_results"]) == repr(expected)
    assert statuses(ended.id) == ["succeeded", "failed", "succeeded", "superseded", "superseded"]
    assert (ended.progress.superseded, ended.progress.done) == (2, 5)


def test_results_are_in_item_order_and_the_winner_was_counted_first():
    slots = Slots(fan_out().dispatch({"items": "a b c".split()}))  # noqa: SIM905
    for leased in reversed([slots.claim() for _ in range(3)]):
        slots.succeed(leased)
    aggregate = workflow_result(slots.run_id)["items_results"]
    assert [(result["item"], result["output"]) for result in aggregate["results"]] == [("a", 0), ("b", 10), ("c", 20)]
    assert aggregate["winner"] == aggregate["results"][2]
    assert aggregate["quorum"] is None


def test_a_branch_in_backoff_has_not_failed():
    slots = Slots(fan_out("quorum2").dispatch({"items": [OK, OK]}))
    slots.fail(slots.claim())
    slots.succeed(slots.claim())
    assert slots.claim() is None
    assert (workflow_status(slots.run_id).status, statuses(slots.run_id)) == ("running", ["pending", "succeeded"])
    drain()
    assert workflow_status(slots.run_id).status == "completed"


def test_the_next_step_does_not_wait_for_a_loser_whose_late_outcome_changes_nothing():
    slots = Slots(fan_out("first").then(step).dispatch({"items": [OK] * 4}))
    late_success, late_failure, winner = slots.claim(), slots.claim(), slots.claim()
    slots.succeed(winner)
    drain()
    before = workflow_result(slots.run_id)
    assert statuses(slots.run_id) == ["superseded", "superseded", "succeeded", "superseded"]
    assert slots.succeed(late_success) == 0
    slots.fail(late_failure, permanent=True)
    assert workflow_result(slots.run_id) == before
    assert [branch.index for branch in workflow_branches(slots.run_id, status="superseded")] == [0, 1, 3]
    check_invariants()


def test_a_claim_never_holds_more_than_the_successes_still_needed():
    slots = Slots(fan_out("quorum2").dispatch({"items": [OK] * 50}))
    assert slots.claim(size=100).size == 2


@pytest.mark.parametrize("stop", ["fail", "cancel", "pause"])
def test_a_stopped_run_starts_nothing_more_but_records_what_was_running(stop):
    slots = Slots(fan_out().dispatch({"items": [OK] * 4}))
    running, other = slots.claim(), slots.claim()
    if stop == "fail":
        slots.fail(other, permanent=True)
    else:
        {"cancel": cancel_workflow, "pause": pause_workflow}[stop](slots.run_id)
    assert slots.claim() is None
    assert slots.succeed(running) == 1
    assert statuses(slots.run_id) == ["succeeded", "failed" if stop == "fail" else "running", "pending", "pending"]
    if stop != "pause":
        aggregate = workflow_status(slots.run_id).state["items_results"]
        assert (aggregate["settled"], aggregate["total"], aggregate["succeeded"]) == (False, 4, 1)


def test_counting_stops_at_the_deciding_success_while_paused_too():
    slots = Slots(fan_out("first").dispatch({"items": [OK, OK]}))
    leases = slots.claim(), slots.claim()
    pause_workflow(slots.run_id)
    assert [slots.succeed(leased) for leased in leases] == [1, 0]
    assert workflow_status(slots.run_id).status == "paused"
    resume_workflow(slots.run_id)
    assert workflow_result(slots.run_id)["items_results"]["succeeded"] == 1


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({}, "'items' is missing from the state"),
        ({"items": "abc"}, "is not a list"),
        ({"items": {"a": 1}}, "is not a list"),
        ({"items": None}, "is not a list"),
        ({"items": "[" * 500}, "is not a list"),
    ],
)
def test_a_missing_list_fails_the_run_and_says_so(state, message):
    ended = run(fan_out(), state)
    assert ended.status == "failed"
    assert message in ended.error


def checks_its_arguments(state, for_each):
    assert for_each is state["out"]
    return {"count": for_each["succeeded"]}


def returns_the_result_key(state, for_each):
    return {"out": 1}


def test_the_reducer_sees_the_aggregate_and_its_output_is_merged_beside_it():
    ended = run(workflow("w").for_each("items", echo, "out", reducer=checks_its_arguments), {"items": [1, 2]})
    assert ended.state == {"items": [1, 2], "out": ANY, "count": 2}


def test_a_reducer_cannot_replace_the_aggregate():
    ended = run(workflow("w").for_each("items", echo, "out", reducer=returns_the_result_key), {"items": [1]})
    assert "returned 'out', the result_key" in ended.error
    assert ended.state["out"]["succeeded"] == 1


def unstorable_first(state, item, index):
    return object() if index == 0 else "fine"


def test_an_unstorable_output_cannot_win_a_race_or_complete_a_run():
    race = run(workflow("w").for_each("items", unstorable_first, mode="first_success"), {"items": [1, 2]})
    assert race.state["items_results"]["winner"]["index"] == 1
    everything = run(workflow("w").for_each("items", unstorable_first), {"items": [1, 2]})
    assert everything.status == "failed"
    assert "output is an object" in everything.error
    assert next(workflow_branches(everything.id)).attempts == 1


def test_items_and_results_line_up_across_pages_and_batches():
    items = [{"n": n, "pad": "x" * (300_000 if n == 1500 else n % 700)} for n in range(2600)]
    ended = run(workflow("w").for_each("items", echo, reducer=summarise), {"items": items})
    assert ended.state["outputs"] == items
    assert [(branch.item, branch.output) for branch in workflow_branches(ended.id)] == [(item, item) for item in items]
    check_invariants()


def first(state):
    return {"shared": "first", "first": True}


def second(state):
    return {"shared": "second", "saw_first": "first" in state}


class FailsOnce:
    def handle(self, state):
        step({"scripts": {"both": {"fail": 1}}})
        return {"shared": "retried"}

    def config(self):
        return {"max_attempts": 2}


def test_parallel_merges_in_list_order_whatever_order_they_finish_in():
    flow = workflow("w", max_attempts=1).parallel([FailsOnce, first, second], name="both")
    ended = run(flow)
    assert ended.state == {"shared": "second", "first": True, "saw_first": False}
    assert (ended.progress.step, ended.progress.succeeded) == ("both", 3)
    assert [branch.attempts for branch in workflow_branches(ended.id)] == [2, 1, 1]


def test_parallel_needs_every_handler_to_succeed():
    ended = run(workflow("w").parallel([first, step], name="both"), {"scripts": {"both": BAD}})
    assert ended.status == "failed"
    assert "first" not in ended.state
