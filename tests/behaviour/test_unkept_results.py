"""`keep_results=False`: successes are counted and leave nothing behind."""

import pytest

from django_queuety.models import Branch, StepRun, Value, WorkflowRun
from django_queuety.testing import drain
from queuety_celery import current, retry_failed, retry_workflow, workflow, workflow_branches, workflow_status

from ..support.big_inputs import SETTLED, counts, in_pages, items_of, over_pages, tenfold, tenfold_async, tenfold_one
from ..support.handlers import echo
from ..support.invariants import check_invariants
from ..support.runs import in_batches, run

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]


def in_child(state):
    tenfold_one(state, state["item"], state["index"])


def fails_once(state, item, index):
    if current().attempt == 1:
        raise ValueError("not yet")


def returns_an_object(state, item, index):
    return object()


def counts_pages(state, items):
    assert len(stored_pages()) <= 10


def stored_pages():
    """The first and last index of each page of the source's items."""
    items = StepRun.objects.exclude(source=None).get().items
    return [
        page[1:] for page in Value.objects.order_by("first").values_list("digest", "first", "last") if page[0] in items
    ]


WORK = {
    "items": (tenfold_one, {}),
    "atomic items": (tenfold_one, {"atomic": True}),
    "chunks": (tenfold, {"chunk_size": 4}),
    "atomic chunks": (tenfold, {"chunk_size": 4, "atomic": True}),
    "async chunks": (tenfold_async, {"chunk_size": 4, "per_slot": 2}),
    "children": (workflow("child").then(in_child), {}),
}
each_kind_of_work = pytest.mark.parametrize(("handler", "options"), WORK.values(), ids=WORK)


@each_kind_of_work
@pytest.mark.parametrize("has_source", [False, True])
def test_successes_are_counted_and_leave_no_rows(handler, options, has_source):
    if has_source:
        flow = over_pages(handler, keep_results=False, **options)
    else:
        flow = workflow("w").for_each("items", handler, "out", keep_results=False, **options)
    ended = run(flow, {"items": range(12), "pages": in_pages(12, 5)})
    aggregate = ended.state["out"]
    assert counts(ended) == ("completed", 12, 12, 0, 0)
    assert (aggregate["succeeded"], aggregate["results"], aggregate["winner"]) == (12, [], None)
    assert list(workflow_branches(ended.id)) == list(Branch.objects.filter(run=ended.id)) == []
    assert not has_source or stored_pages() == []
    assert WorkflowRun.objects.count() == (13 if handler is WORK["children"][0] else 1)
    check_invariants(strict=True)


@each_kind_of_work
def test_a_failure_keeps_its_item_its_error_its_page_and_its_retry(ledger, handler, options):
    flow = over_pages(handler, keep_results=False, **options, **SETTLED)
    first = run(flow, {"pages": in_pages(20, 5), "raises": [7], "returns": [19]})
    assert counts(first) == ("completed", 20, 18, 2, 0)
    failures = first.state["out"]["failures"]
    assert [(one["item"], f"bad {one['item']}" in one["error_message"]) for one in failures] == [(7, True), (19, True)]
    assert [branch.item for branch in workflow_branches(first.id)] == [7, 19]
    assert stored_pages() == [(5, 9), (15, 19)]
    ledger.open_gate("mended")
    again = retry_failed(first.id)
    drain()
    assert counts(workflow_status(again)) == ("completed", 2, 2, 0, 0)
    assert not Branch.objects.filter(run=again).exists()
    assert items_of(first.id, "failed") == [7, 19]
    check_invariants(ledger, retries=1, strict=True)


@each_kind_of_work
def test_retry_runs_no_success_again_though_it_has_no_row(ledger, handler, options):
    ended = run(over_pages(handler, keep_results=False, **options), {"pages": in_pages(20, 5), "raises": [7]})
    assert ended.status == "failed"
    check_invariants()
    ledger.open_gate("mended")
    retry_workflow(ended.id)
    drain()
    assert counts(workflow_status(ended.id)) == ("completed", 20, 20, 0, 0)
    ends = [entry for entry in ledger.entries("end") if "--" not in entry.key]  # a read has a negative index
    keys = [key for entry in ends for key in getattr(entry, "keys", [entry.key])]
    assert len(keys) == len(set(keys)) == 20
    assert stored_pages() == []
    check_invariants(strict=True)


@pytest.mark.parametrize("atomic", [False, True])
def test_a_success_at_a_later_attempt_leaves_no_row(atomic):
    ended = run(over_pages(fails_once, keep_results=False, atomic=atomic), {"pages": in_pages(12, 5)})
    assert (counts(ended), Branch.objects.count(), stored_pages()) == (("completed", 12, 12, 0, 0), 0, [])


@pytest.mark.parametrize("atomic", [False, True])
def test_batches_leave_no_rows(monkeypatch, atomic):
    in_batches(monkeypatch, 7)
    ended = run(over_pages(echo, keep_results=False, atomic=atomic), {"pages": in_pages(60, 20)})
    assert (counts(ended), Branch.objects.count(), stored_pages()) == (("completed", 60, 60, 0, 0), 0, [])


def test_an_output_is_not_even_encoded():
    assert run(over_pages(returns_an_object, keep_results=False), {"pages": [[1]]}).status == "completed"


def test_pages_are_deleted_while_the_step_runs(monkeypatch):
    monkeypatch.setattr("queuety_celery.engine.supply.cutting._MAX_AHEAD", 0)  # or it depends on the handler's speed
    assert run(over_pages(counts_pages, chunk_size=5, keep_results=False), {"pages": in_pages(200, 10)}).error is None


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda: Branch.objects.update(status="succeeded"), "successes leave no rows"),
        (lambda: StepRun.objects.update(skipped=1), "no branch is lost"),
        (lambda: Value.objects.filter(first=5).delete(), "an item is kept until it has succeeded"),
    ],
)
def test_the_invariants_notice_damage_to_a_step_that_keeps_no_results(damage, complaint):
    run(over_pages(tenfold_one, keep_results=False, **SETTLED), {"pages": in_pages(10, 5), "raises": [7]})
    damage()
    with pytest.raises(AssertionError, match=complaint):
        check_invariants()
