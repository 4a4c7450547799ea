"""Storage and memory grow no faster than the values themselves."""

import tracemalloc
from contextlib import contextmanager

import pytest
from django.db.models import Sum
from django.db.models.functions import Length

from django_queuety.models import Value
from django_queuety.testing import drain
from queuety_celery import workflow, workflow_branches, workflow_result

from ..support.handlers import echo, step
from ..support.runs import run

pytestmark = pytest.mark.django_db


def ids(start, stop):
    return [f"{number:032x}" for number in range(start, stop)]


def appends(state):
    have = len(state["ids"])
    more = ids(have, have + state["each"])
    return {"ids": [*state["ids"], *more], "_next_step": "appends" if have + len(more) < state["wanted"] else None}


@contextmanager
def tracing():
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("each", [10, 100])
def test_a_list_that_grows_is_stored_only_a_few_times_over(each):
    wanted = 100 * each
    ended = run(workflow("w").then(appends).for_each("ids", echo), {"ids": [], "each": each, "wanted": wanted})
    assert ended.state["ids"] == ids(0, wanted)
    assert [result["output"] for result in ended.state["ids_results"]["results"]] == ids(0, wanted)
    assert [branch.item for branch in workflow_branches(ended.id)] == ids(0, wanted)
    assert Value.objects.aggregate(size=Sum(Length("text")))["size"] < 7 * 36 * wanted


def reads_its_list(state):
    return {"count": len(state["rows"])}


def test_the_cache_counts_the_memory_that_values_take_and_not_their_text():
    # One emoji makes Python keep four bytes for each character: 40 MB of text, and 160 MB in memory.
    flow = workflow("w").then(reads_its_list)
    run_ids = [flow.dispatch({"rows": ["😀" + "x" * 10_000] * 100}) for _ in range(40)]
    with tracing():
        drain()
        peak = tracemalloc.get_traced_memory()[1]
    assert [workflow_result(run_id)["count"] for run_id in run_ids[::39]] == [100, 100]
    assert peak < 145e6  # the cache holds 100 MB, and the values in use or not yet collected take about 25 more


def test_dispatch_holds_the_text_of_a_generator_once_and_never_its_objects():
    rows = ({"id": number, "name": "x" * 500} for number in range(10_000))
    with tracing():
        workflow("w").then(step).dispatch({"rows": rows})
        peak = tracemalloc.get_traced_memory()[1]
    assert peak < 2 * Value.objects.aggregate(size=Sum(Length("text")))["size"]
