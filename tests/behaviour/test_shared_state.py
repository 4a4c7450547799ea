"""Attempts share loaded values, and must not be able to tell."""

import heapq

import pytest
from celery import Celery

from queuety_celery import current, workflow

from ..support.runs import run

pytestmark = pytest.mark.django_db

CHANGES = {
    "heapify": heapq.heapify,
    "pop": heapq.heappop,
    "push": lambda heap: heapq.heappush(heap, 10**9),
    "replace": lambda heap: heapq.heapreplace(heap, 10**9),
}


def sorted_but_for_the_middle(length):
    """Making a heap of it changes neither end."""
    numbers = list(range(length))
    numbers[length // 4] = length
    return numbers


def find(state):
    heap = current().context["heap"] if state["path"] == "context" else state
    for key in () if state["path"] == "context" else state["path"]:
        heap = heap[key]
    return heap


def looks_then_changes(state, item=None, index=None):
    heap = find(state)
    seen = hash(tuple(heap))
    CHANGES[state["change"]](heap)
    return {"seen": [*state.get("seen", []), seen]}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("length", [12, 2000, 30_000])
@pytest.mark.parametrize("path", [["heap"], ["nested", "heaps", 0], "context"], ids=str)
def test_heapq_changes_nothing_for_later_branches_and_steps(change, length, path):
    heap = sorted_but_for_the_middle(length)
    state = {"heap": heap, "nested": {"heaps": [heap]}, "path": path, "change": change, "items": range(12)}
    flow = workflow("w").for_each("items", looks_then_changes).then(looks_then_changes, name="a")
    ended = run(flow.then(looks_then_changes, name="b"), state, context={"heap": heap})
    intact = hash(tuple(heap))
    assert [result["output"]["seen"] for result in ended.state["items_results"]["results"]] == [[intact]] * 12
    assert ended.state["seen"] == [intact] * 2


def test_a_change_deep_in_a_large_value_does_not_reach_the_next_step():
    flow = workflow("w").then(looks_then_changes, name="a").then(looks_then_changes, name="b")
    state = {"rows": [{"tags": [3, 2, 1]}] * 20_000, "path": ["rows", 9000, "tags"], "change": "heapify"}
    assert run(flow, state).state["seen"] == [hash((3, 2, 1))] * 2


def drains_the_heap(state):
    heapq.heapify(state["heap"])
    return {"sorted": [heapq.heappop(state["heap"]) for _ in range(3)]}


def test_an_attempt_keeps_seeing_its_own_change():
    assert run(workflow("w").then(drains_the_heap), {"heap": [3, 1, 2]}).state["sorted"] == [1, 2, 3]


def identity(state, item, index):
    kept.append(state["big"])


kept = []


def test_branches_that_only_read_get_one_object_and_no_copies():
    kept.clear()
    run(workflow("w").for_each("items", identity), {"items": range(300), "big": range(50_000)})
    assert (len(kept), len(set(map(id, kept)))) == (300, 1)


app = Celery(set_as_current=False, broker="memory://", fixups=[])
app.conf.task_default_queue = "state_as_argument"


@app.task(shared=False)
def notify(state):
    """Never run: the test reads its message."""


def passes_on(state):
    notify.delay(state)


def test_the_state_can_be_an_argument_of_a_task():
    state = {"name": "ada", "rows": [{"n": n} for n in range(100)]}
    assert run(workflow("w").then(passes_on), state).error is None
    with app.connection_for_read() as connection, connection.SimpleQueue("state_as_argument") as queue:
        message = queue.get_nowait()
        message.ack()
    assert (message.content_type, message.payload[0]) == ("application/json", [state])
