"""retry_failed runs what is still failed, and never what has succeeded: in loops, after a cancel, and with children."""

from collections import Counter
from contextlib import suppress

import pytest

from django_queuety.testing import drain
from queuety_celery import (
    END,
    InvalidTransition,
    PermanentError,
    cancel_workflow,
    current,
    retry_failed,
    retry_workflow,
    signal_workflow,
    workflow,
    workflow_result,
    workflow_status,
)

from ..support import sagas
from ..support.invariants import check_invariants
from ..support.ledger import Ledger

pytestmark = pytest.mark.django_db

ROWS = [10, 11, 20, 21, 30, 31]
broken = set()
cancels_its_run = set()


@pytest.fixture(autouse=True)
def _all_is_well(ledger):
    broken.clear()
    cancels_its_run.clear()


def next_page(state):
    Ledger().note("paged")
    page = state.get("page", 0) + 1
    return {"page": page, "rows": [page * 10, page * 10 + 1]} if page <= 3 else {"_next_step": state["then"]}


def charge(state, item, index):
    Ledger().note("tried", item=item, page=state.get("page"))
    if item in broken:
        raise PermanentError("declined")
    if item in cancels_its_run:
        cancel_workflow(current().run_id)
    Ledger().note("charged", item=item)
    return item


def add_up(state, for_each):
    Ledger().note("reduced", page=state["page"], outputs=[result["output"] for result in for_each["results"]])
    return None if state["page"] == state.get("last_page") else {"_next_step": "next_page"}


def report(state):
    Ledger().note("reported")


pages = workflow("pages").then(next_page).for_each("rows", charge, mode="all_settled", reducer=add_up).then(report)


def completed(flow, state, failing):
    """A run in which these items failed. Their cause is then mended."""
    broken.update(failing)
    run_id = flow.dispatch(state)
    drain()
    assert workflow_status(run_id).status == "completed"
    broken.clear()
    return run_id


def retried(run_id, *step):
    linked = retry_failed(run_id, *step)
    drain()
    return linked


def tried(run_id):
    return [entry.item for entry in Ledger().entries("tried", run=run_id)]


def charges():
    return Counter(entry.item for entry in Ledger().entries("charged"))


@pytest.mark.parametrize("step", [(), ("charge",)], ids=["latest", "named"])
@pytest.mark.parametrize("failing", [[11], [31], [11, 31], [10, 11, 20, 31]], ids=str)
def test_one_retry_runs_the_failed_items_of_every_pass_and_no_others(ledger, failing, step):
    run_id = completed(pages, {"then": END}, failing)
    linked = retried(run_id, *step)
    assert tried(linked) == failing
    assert charges() == dict.fromkeys(ROWS, 1)
    assert (workflow_status(linked).status, workflow_status(linked).source_id) == ("completed", run_id)
    assert retried(run_id, *step) == linked
    assert charges() == dict.fromkeys(ROWS, 1)
    check_invariants(ledger)


def test_each_pass_has_the_state_and_keys_that_it_had_and_then_its_reducer(ledger):
    run_id = completed(pages, {"then": END}, [11, 30])
    linked = retried(run_id)
    before = {entry.item: (entry.page, entry.index, entry.key) for entry in ledger.entries("tried", run=run_id)}
    again = {entry.item: (entry.page, entry.index, entry.key) for entry in ledger.entries("tried", run=linked)}
    assert again == {11: before[11], 30: before[30]}
    assert [entry.event for entry in ledger.entries(run=linked)] == ["tried", "charged", "reduced"] * 2
    assert [(entry.page, entry.outputs) for entry in ledger.entries("reduced", run=linked)] == [(1, [11]), (3, [30])]


@pytest.mark.parametrize(
    ("state", "reports"),
    [({"then": END}, 0), ({"then": "report"}, 1), ({"last_page": 3}, 1)],
    ids=["ended", "jumped out", "fell through"],
)
@pytest.mark.parametrize("failing", [[11], [11, 31]], ids=str)
def test_after_the_last_pass_it_goes_on_where_the_original_left_the_loop(ledger, state, reports, failing):
    linked = retried(completed(pages, state, failing))
    events = [entry.event for entry in ledger.entries(run=linked)]
    assert events == ["tried", "charged", "reduced"] * len(failing) + ["reported"] * reports
    assert workflow_status(linked).status == "completed"


def test_what_fails_again_in_any_pass_can_be_retried_from_the_linked_run(ledger):
    run_id = completed(pages, {"then": END}, [10, 11, 21, 31])
    broken.update([11, 31])
    first = retried(run_id)
    broken.clear()
    assert tried(retried(first)) == [11, 31]
    assert charges() == dict.fromkeys(ROWS, 1)
    assert len({entry.key for entry in ledger.entries("tried", item=11)}) == 1
    check_invariants(ledger)


def tolerant(**options):
    return workflow("tolerant").for_each("rows", charge, mode="all_settled", max_batch=1, **options)


def test_the_share_of_failures_is_of_the_original_total(ledger):
    failing = [3, 20, 40, 60, 80, 100, 119]
    run_id = completed(tolerant(max_failure_percent=10), {"rows": range(120)}, failing)
    broken.add(3)
    linked = retried(run_id)
    assert workflow_status(linked).status == "completed"
    assert charges() == dict.fromkeys(set(range(120)) - {3}, 1)

    hopeless = retried(linked)  # all of its one item fails, which is still 1 in 120
    assert tried(hopeless) == [3]
    assert [failure["item"] for failure in workflow_result(hopeless)["rows_results"]["failures"]] == [3]
    check_invariants(ledger)


def test_a_linked_run_that_was_cancelled_before_it_began_is_replaced(ledger):
    run_id = completed(tolerant(), {"rows": range(5)}, [1, 3])
    cancelled = retry_failed(run_id)
    cancel_workflow(cancelled)
    replacement = retried(run_id)
    assert replacement != cancelled
    assert tried(replacement) == [1, 3]
    assert retry_failed(run_id) == replacement
    check_invariants(ledger)


@pytest.mark.parametrize(
    ("flow", "state"), [(tolerant(), {"rows": ROWS}), (pages, {"then": END})], ids=["one pass", "loop"]
)
def test_each_replacement_of_a_cancelled_linked_run_takes_only_what_is_still_failed(ledger, flow, state):
    run_id = completed(flow, state, [10, 11, 21, 30, 31])
    broken.add(10)
    cancels_its_run.update([11, 21])
    first = retried(run_id)
    broken.clear()
    second, third = retried(run_id), retried(run_id)
    assert sagas.statuses([first, second, third]) == ["cancelled", "cancelled", "completed"]
    assert [tried(linked) for linked in (first, second, third)] == [[10, 11], [10, 21], [30, 31]]
    assert charges() == dict.fromkeys(ROWS, 1)
    assert len({(entry.item, entry.key) for entry in ledger.entries("tried")}) == len(ROWS)
    check_invariants(ledger)


def test_it_is_refused_when_a_cancelled_linked_run_left_nothing_failed():
    broken.add(1)
    run_id = tolerant().wait_for_signal("go").dispatch({"rows": range(3)})
    signal_workflow(run_id, "go")
    drain()
    broken.clear()
    assert cancel_workflow(retried(run_id))
    with pytest.raises(InvalidTransition):
        retry_failed(run_id)
    assert charges() == {0: 1, 1: 1, 2: 1}


def charge_own_item(state):
    return {"paid": charge(state, state["item"], state["index"])}


order = workflow("order").then(charge_own_item)


def test_a_child_that_completed_by_its_own_retry_is_a_success_and_does_not_run_again(ledger):
    run_id = completed(sagas.over(order, mode="all_settled"), {"items": [7, 8, 9]}, [7, 9])
    retry_workflow(sagas.children_of(run_id)[0])
    drain()
    aggregate = workflow_result(retried(run_id))["items_results"]
    assert charges() == {7: 1, 8: 1, 9: 1}
    assert {result["index"]: result["output"] for result in aggregate["results"]} == {0: {"paid": 7}, 2: {"paid": 9}}
    assert aggregate["failures"] == []
    check_invariants(ledger, retries=1)


def test_nor_does_it_if_it_was_the_only_failure():
    run_id = completed(sagas.over(order, mode="all_settled"), {"items": [7, 8]}, [7])
    retry_workflow(sagas.children_of(run_id)[0])
    drain()
    with suppress(InvalidTransition):
        retried(run_id)
    assert charges() == {7: 1, 8: 1}


def test_it_is_refused_while_a_failed_child_is_running_by_its_own_retry():
    run_id = completed(sagas.over(order, mode="all_settled"), {"items": [7, 8]}, [7, 8])
    retry_workflow(sagas.children_of(run_id)[0])
    with pytest.raises(InvalidTransition):
        retry_failed(run_id)
    drain()
    assert workflow_result(retried(run_id))["items_results"]["succeeded"] == 2
    assert charges() == {7: 1, 8: 1}
