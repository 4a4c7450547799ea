"""The aggregate of a source, whose results and failures load as they are read."""

import copy
import pickle
from collections.abc import Sequence

import pytest
from django.db import connection

from django_queuety import pruning
from django_queuety.models import Branch, WorkflowRun
from queuety_celery import RunNotFound, UsageError, paged, workflow, workflow_result
from queuety_celery.values import aggregate

from ..support.big_inputs import SETTLED, in_pages, over_pages, read_page, tenfold
from ..support.runs import run

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]

BAD = [*range(10, 32), 40]  # so that some parts are empty
GOOD = [item for item in range(50) if item not in BAD]


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(aggregate, "_LAZY_OUTPUTS_PER_READ", 10)
    monkeypatch.setattr(aggregate, "_FAILURES_PER_READ", 10)


def finish(**options):
    flow = over_pages(tenfold, chunk_size=20, max_attempts=1, **SETTLED, **options)
    return run(flow, {"pages": in_pages(50, 20), "returns": BAD})


def sums(state, for_each):
    return {"sum": sum(one["output"] for one in for_each["results"]), "lost": for_each["failures"]}


async def sums_async(state, for_each):
    return sums(state, for_each)


def plan(state):
    return {"pages": in_pages(3, 2)}


def copies_results(state):
    return {"copied": [one["output"] for one in state["out"]["results"]]}


@pytest.mark.parametrize(("key", "expected"), [("results", GOOD), ("failures", BAD)])
def test_they_behave_as_lists_do(key, expected):
    entries = finish().state["out"][key]
    whole = list(entries)
    assert isinstance(entries, Sequence) and not isinstance(entries, list)
    assert ([one["item"] for one in whole], len(entries)) == (expected, len(expected))
    for index in (-1, 0, 15, 9, 10, -len(whole), slice(8, 13), slice(None, None, -3), slice(100, None)):
        assert entries[index] == whole[index]
    assert entries == whole and entries != whole[1:] and list(reversed(entries)) == whole[::-1]
    assert whole[12] in entries and entries.index(whole[12]) == 12
    assert copy.deepcopy(entries) == pickle.loads(pickle.dumps(entries)) == whole
    with pytest.raises(IndexError):
        entries[len(whole)]


def test_they_and_their_entries_are_read_only():
    results = finish().state["out"]["results"]
    for change in (lambda: results.append(1), results.sort, lambda: results[0].update(output=1)):
        with pytest.raises(TypeError, match="read-only"):
            change()


def test_they_load_a_part_at_a_time_as_they_are_read():
    ended, reads = finish(), []

    def note(execute, sql, *rest):
        reads.append("queuety_branch" in sql)
        return execute(sql, *rest)

    with connection.execute_wrapper(note):
        out = ended.state["out"]
        assert (len(out["results"]), len(out["failures"]), out["winner"]["index"]) == (27, 23, 0)
        for entries, items in ((out["results"], GOOD), (out["failures"], BAD)):
            before = sum(reads)
            assert entries[0]["item"] == items[0]
            for_the_first = sum(reads)
            assert [entries[index]["item"] for index in range(10)] == items[:10]
            assert before < for_the_first == sum(reads), "the first part is read when it is wanted, and once"
            assert entries[-1]["item"] == items[-1]
            assert sum(reads) > for_the_first, "the last part was not read with the first"


@pytest.mark.parametrize("reducer", [sums, sums_async])
def test_a_reducer_reads_them_and_may_return_them(reducer):
    result = workflow_result(finish(reducer=reducer).id)
    assert (result["sum"], [one["item"] for one in result["lost"]]) == (sum(GOOD) * 10, BAD)
    assert (result["out"]["skipped"], [one["item"] for one in result["out"]["results"]]) == (0, GOOD)


def test_a_parent_reads_those_of_its_child():
    child = workflow("child").then(plan).for_each(paged(read_page), tenfold, "out", chunk_size=2)
    assert run(workflow("w").then(child).then(copies_results)).state["copied"] == [0, 10, 20]


def prune_whole(run_id):
    assert pruning.delete_runs([run_id]).deleted == [run_id]


def prune_half(run_id):
    """As a prune leaves a run between two of its transactions."""
    WorkflowRun.objects.filter(pk=run_id).update(pruned=True)
    Branch.objects.filter(run=run_id, index__in=[0, 1, 10]).delete()


@pytest.mark.parametrize("prune", [prune_whole, prune_half])
@pytest.mark.parametrize("key", ["results", "failures"])
def test_once_the_run_is_pruned_every_way_to_read_them_raises(prune, key):
    ended = finish()
    entries = ended.state["out"][key]
    begun = iter(entries)
    next(begun)
    prune(ended.id)
    for read in (
        lambda: list(entries),
        lambda: list(begun),
        lambda: entries[0],
        lambda: entries[-1],
        lambda: entries[2:5],
        lambda: entries == [None] * len(entries),
        lambda: None in entries,
        lambda: entries.index(None),
        lambda: list(reversed(entries)),
        lambda: copy.deepcopy(entries),
    ):
        with pytest.raises(RunNotFound):
            read()


@pytest.mark.parametrize("prune", [prune_whole, prune_half])
@pytest.mark.parametrize("is_lazy", [True, False])
def test_an_aggregate_is_not_built_from_what_a_prune_has_left(prune, is_lazy):
    listed = workflow("w").for_each("items", tenfold, "out", chunk_size=5)
    ended = finish() if is_lazy else run(listed, {"items": range(5)})
    prune(ended.id)
    with pytest.raises(RunNotFound):
        ended.state["out"]


def test_entries_that_a_retry_has_taken_away_are_not_passed_over():
    ended = finish()
    failures = ended.state["out"]["failures"]
    Branch.objects.filter(run=ended.id, index=40).update(status="pending")
    with pytest.raises(UsageError, match="have changed"):
        list(failures)
