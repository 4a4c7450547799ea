"""`paged`: a fan-out over a function that gives a page of items and a cursor."""

import asyncio
import contextlib
import itertools
import json
from datetime import UTC, datetime

import pytest

from django_queuety.models import Branch, FailedAttempt, Range, StepRun, Value, WorkflowRun
from django_queuety.testing import drain
from queuety_celery import (
    RetryAfter,
    cancel_workflow,
    current,
    paged,
    pause_workflow,
    resume_workflow,
    retry_failed,
    retry_workflow,
    signal_workflow,
    workflow,
    workflow_branches,
    workflow_status,
)
from queuety_celery.engine.counting import sources
from queuety_celery.records.sources import PageRead

from ..support.big_inputs import (
    SETTLED,
    calls,
    counts,
    cursors,
    in_pages,
    items_of,
    over_pages,
    read_page,
    tenfold,
    tenfold_async,
    tenfold_one,
)
from ..support.handlers import ALWAYS, echo, step
from ..support.invariants import check_invariants
from ..support.ledger import Ledger
from ..support.runs import Slots, run

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]

RETURNS = {
    "a list": lambda: [1, 2],
    "nothing": lambda: None,
    "three values": lambda: ([1], None, 3),
    "text": lambda: ("abc", None),
    "a mapping": lambda: ({"a": 1}, None),
    "an odd item": lambda: ([object()], None),
    "an odd cursor": lambda: ([1], object()),
    "no end": lambda: (itertools.count(), None),
}
CURSORS = [0, " ", False, [], {"after": datetime(2026, 1, 2, tzinfo=UTC)}, "null"]


def misshapen(state, cursor):
    Ledger().note("read", cursor=cursor)
    return RETURNS[state["returns"]]()


def with_odd_cursors(state, cursor):
    position = 0 if cursor is None else [(type(one), one) for one in CURSORS].index((type(cursor), cursor)) + 1
    return iter([position]), CURSORS[position] if position < len(CURSORS) else None


def stuck(state, cursor):
    return [1], "same"


def by_table(state, cursor):
    """An API that takes an empty cursor for none. Its one item is the cursor that it was given."""
    return [cursor], state["next"][cursor or "start"]


def in_a_ring(state, cursor):
    return [], (cursor or 0) % state["pages"] + 1


def endless(state, cursor):
    Ledger().note("read", cursor=cursor)
    first = cursor or 0
    return range(first, first + 10), first + 10


def throttled(state, cursor):
    if len(Ledger().entries("deferred")) < 4:
        Ledger().note("deferred")
        raise RetryAfter(30)
    return [current().attempt], None


async def read_page_async(state, cursor):
    return read_page(state, cursor)


async def never_returns(state, cursor):
    await asyncio.Event().wait()


def steers(state, item, index):
    Ledger().note("start", items=[item])
    if item == 25:
        {"pause": pause_workflow, "cancel": cancel_workflow}[state["action"]](current().run_id)


def notes_progress(state, item, index):
    progress = workflow_status(current().run_id).progress
    return [progress.total, progress.estimated_total]


def in_child(state):
    return {"tenfold": tenfold_one(state, state["item"], state["index"])}


@contextlib.contextmanager
def noting(attempt):
    Ledger().note("middleware")
    yield


CHILD = workflow("child").then(in_child)
WORK = {
    "items": (tenfold_one, {}),
    "chunks": (tenfold, {"chunk_size": 4}),
    "async chunks": (tenfold_async, {"chunk_size": 4, "per_slot": 3}),
    "one at a time": (tenfold_one, {"max_concurrency": 1}),
    "children": (CHILD, {}),
    "one child at a time": (CHILD, {"max_concurrency": 1}),
}
each_kind_of_work = pytest.mark.parametrize(("handler", "options"), WORK.values(), ids=WORK)


@each_kind_of_work
def test_each_page_is_read_once_and_each_item_is_a_branch(ledger, settings, handler, options):
    settings.QUEUETY = {"MAX_ITEMS": 6}
    ended = run(over_pages(handler, **options), {"pages": [[], [0, 1, 2], [], [], [3], [4, 5, 6, 7, 8, 9], []]})
    assert counts(ended) == ("completed", 10, 10, 0, 0)
    assert cursors(ledger) == [None, 1, 2, 3, 4, 5, 6]
    assert sorted(itertools.chain(*calls(ledger))) == list(range(10))
    assert [(one["index"], one["item"]) for one in ended.state["out"]["results"]] == [(n, n) for n in range(10)]
    assert not Branch.objects.filter(index__lt=0).exists()
    check_invariants(ledger, strict=True)


def test_the_result_key_is_named_after_the_step():
    flow = workflow("w").for_each(paged(read_page), echo).for_each(paged(read_page), echo)
    ended = run(flow.for_each(paged(read_page), echo, name="third"), {"pages": [[1]]})
    assert set(ended.state) == {"pages", "echo_results", "echo_2_results", "third_results"}


def test_any_value_but_none_and_the_empty_text_is_a_cursor_and_any_iterable_a_page():
    ended = run(workflow("w").for_each(paged(with_odd_cursors), echo))
    assert items_of(ended.id, "succeeded") == list(range(7))


def test_the_function_may_be_async(ledger):
    state = {"pages": in_pages(9, 3), "reads": {"1": {"fail": 1}}}
    assert counts(run(workflow("w").for_each(paged(read_page_async), echo), state)) == ("completed", 9, 9, 0, 0)
    assert cursors(ledger) == [None, 1, 1, 2]


@pytest.mark.parametrize(
    ("rule", "pages", "bad", "expected"),
    [
        ({}, [[]], [], ("completed", 0, 0, 0)),
        ({}, [[0], [1]], [1], ("failed", 2, 1, 1)),
        (SETTLED, [[]], [], ("completed", 0, 0, 0)),
        (SETTLED, [[0], [], [1], [2]], [0, 2], ("completed", 3, 1, 2)),
        ({**SETTLED, "max_failures": 1}, [[0], [1], [2]], [0, 2], ("failed", 3, 1, 2)),
        ({"mode": "first_success"}, [[]], [], ("failed", 0, 0, 0)),
        ({"mode": "first_success"}, [[0], [], [], [1], [], [], [2]], [0, 1], ("completed", 3, 1, 2)),
        ({"mode": "first_success"}, [[0], [1]], [0, 1], ("failed", 2, 0, 2)),
        ({"mode": "quorum", "quorum": 2}, [[0], [], [], [1], [], [], [2]], [1], ("completed", 3, 2, 1)),
        ({"mode": "quorum", "quorum": 3}, [[0], [], [], [], [1], [], [], []], [], ("failed", 2, 2, 0)),
    ],
)
def test_no_mode_takes_the_items_so_far_for_all_of_them(ledger, rule, pages, bad, expected):
    ended = run(over_pages(tenfold_one, max_attempts=1, **rule), {"pages": pages, "raises": bad})
    assert counts(ended)[:4] == expected
    check_invariants(ledger, strict=True)


@each_kind_of_work
@pytest.mark.parametrize("rule", [{"mode": "first_success"}, {"mode": "quorum", "quorum": 15}])
def test_a_race_over_a_source_without_end_stops_reading_when_it_is_won(handler, options, rule):
    ended = run(workflow("w").for_each(paged(endless), handler, "out", **rule, **options))
    assert (ended.status, len(ended.state["out"]["results"])) == ("completed", rule.get("quorum", 1))
    assert ended.progress.done == ended.progress.total < 400
    assert ended.state["out"]["winner"]["item"] == 0
    check_invariants(strict=True)


def test_a_failed_step_stops_reading():
    ended = run(workflow("w").for_each(paged(endless), tenfold_one, max_attempts=1), {"raises": [25]})
    assert ended.status == "failed" and ended.progress.total <= 100


def test_reading_stays_a_bounded_distance_ahead_and_progress_shows_it():
    ended = run(over_pages(notes_progress), {"pages": in_pages(200, 20), "estimate": 190})
    seen = [(one["index"], *one["output"]) for one in ended.state["out"]["results"]]
    assert all(index < total <= index + 80 and estimate == 190 for index, total, estimate in seen)
    assert seen[0][1] == 20, "the first branch waits for one page only"
    assert any(total > index + 20 for index, total, _ in seen), "the next page is read before it is needed"


def test_reading_waits_while_many_branches_wait_for_another_attempt(ledger, monkeypatch):
    monkeypatch.setattr(sources, "_MAX_QUEUED", 10)
    state = {"pages": in_pages(150, 10), "raises": list(range(150))}
    ended = run(over_pages(tenfold_one, max_attempts=2, backoff=[600], **SETTLED), state)
    assert counts(ended) == ("completed", 150, 0, 150, 0)
    before_any_retry = itertools.takewhile(lambda entry: entry.attempt == 1, ledger.entries())
    assert sum(entry.event == "read" for entry in before_any_retry) < 8


def test_reading_waits_while_many_children_are_unfinished(monkeypatch):
    monkeypatch.setattr(sources, "_MAX_QUEUED", 10)
    ended = run(over_pages(workflow("child").wait_for_signal("go")), {"pages": in_pages(50, 5)})
    assert counts(ended) == ("running", 10, 0, 0, 0)
    for branch in list(workflow_branches(ended.id))[:2]:
        signal_workflow(branch.child_id, "go")
    drain()
    assert counts(workflow_status(ended.id)) == ("running", 15, 2, 0, 0)


def test_a_pause_stops_the_reading_and_resume_goes_on_from_the_cursor(ledger):
    ended = run(over_pages(steers), {"pages": in_pages(150, 10), "action": "pause"})
    assert (ended.status, ended.progress.succeeded) == ("paused", 26)
    assert ended.progress.total <= 80 and not Range.objects.exists()
    resume_workflow(ended.id)
    drain()
    assert counts(workflow_status(ended.id)) == ("completed", 150, 150, 0, 0)
    assert cursors(ledger) == [None, *range(1, 15)]
    assert calls(ledger) == [[item] for item in range(150)]
    check_invariants(ledger)


def test_a_cancel_stops_the_reading(ledger):
    ended = run(workflow("w").for_each(paged(endless), steers).on_cancel(step), {"action": "cancel"})
    assert (ended.status, ended.progress.succeeded, ended.state["step"]) == ("cancelled", 26, True)
    assert len(cursors(ledger)) <= 8
    check_invariants(strict=True)


@pytest.mark.parametrize(
    ("estimate", "bad", "status", "is_read_whole"),
    [
        (None, 10, "completed", True),
        (None, 11, "failed", True),
        (100, 10, "completed", True),
        (100, 11, "failed", False),
        (1000, 11, "failed", True),
    ],
)
def test_a_percentage_is_of_the_estimate_and_at_the_end_of_the_total(estimate, bad, status, is_read_whole):
    flow = over_pages(tenfold_one, max_attempts=1, max_failure_percent=10, **SETTLED)
    ended = run(flow, {"pages": in_pages(100, 5), "estimate": estimate, "raises": list(range(bad))})
    assert (ended.status, ended.progress.total == 100) == (status, is_read_whole)
    assert ended.progress.estimated_total == estimate


@pytest.mark.parametrize("estimate", [-1, "many", 1.5, True])
def test_an_estimate_must_be_a_whole_number(estimate):
    assert "total= must return a whole number" in run(over_pages(echo), {"pages": [[1]], "estimate": estimate}).error


def test_a_read_has_attempts_of_its_own_and_middleware(ledger, settings):
    settings.QUEUETY = {"MIDDLEWARE": [f"{__name__}.noting"]}
    ended = run(over_pages(echo), {"pages": [[], [], [7]], "reads": {"0": {"fail": 2}, "2": {"fail": 2}}})
    assert counts(ended) == ("completed", 1, 1, 0, 0)
    assert [(entry.index, entry.attempt) for entry in ledger.entries("middleware")] == [
        *[(None, attempt) for attempt in (1, 2, 3, 1, 1, 2, 3)],
        (0, 1),
    ]
    failed = FailedAttempt.objects.order_by("id").values_list("index", "number")
    assert list(failed) == [(-1, 1), (-1, 2), (-3, 1), (-3, 2)]
    assert len({entry.key for entry in ledger.entries("read")}) == 3
    check_invariants(ledger)


def test_a_read_that_has_failed_waits_out_its_backoff_and_the_status_says_so():
    slots = Slots(over_pages(echo, backoff=[600]).dispatch())
    slots.fail(slots.claim())
    assert slots.claim() is None
    assert 590 < (WorkflowRun.objects.get().due_at - datetime.now(UTC)).total_seconds() < 700
    assert "could not read its source, and will try again" in workflow_status(slots.run_id).notice


def test_retry_after_costs_a_read_no_attempt():
    assert items_of(run(workflow("w").for_each(paged(throttled), echo, max_attempts=1)).id, "succeeded") == [1]


def test_a_read_goes_to_the_steps_queue_and_takes_a_place_under_its_cap():
    slots = Slots(over_pages(echo, max_concurrency=1, queue="bulk", priority=3).dispatch())
    first = slots.claim()
    slots.report(first, PageRead(0, ["0"], "1", None))
    branch = slots.claim()
    assert (branch.first, branch.route, slots.claim()) == (0, first.route, None)
    assert "bulk" in first.route
    slots.succeed(branch)
    assert slots.claim().is_read


def test_a_page_that_is_reported_twice_is_taken_once():
    slots = Slots(over_pages(echo).dispatch())
    read, page = slots.claim(), PageRead(0, ["0", "1"], "1", None)
    slots.leave(read, page)
    for _ in range(2):
        slots.report(read, page)
    assert workflow_status(slots.run_id).progress.total == 2
    check_invariants(finished=False)


@each_kind_of_work
def test_a_source_out_of_attempts_fails_the_run_and_retry_goes_on_from_its_cursor(ledger, handler, options):
    ended = run(over_pages(handler, **options), {"pages": in_pages(20, 5), "reads": {"2": {"broken_until": "up"}}})
    assert (ended.status, ended.progress.total, ended.progress.failed) == ("failed", 10, 0)
    assert "page 3 of its source could not be read. ValueError: boom" in ended.error
    ledger.open_gate("up")
    retry_workflow(ended.id)
    drain()
    assert counts(workflow_status(ended.id)) == ("completed", 20, 20, 0, 0)
    assert cursors(ledger) == [None, 1, 2, 2, 2, 2, 3]
    assert sorted(itertools.chain(*calls(ledger))) == list(range(20))
    check_invariants(ledger, retries=1, strict=True)


def test_a_step_that_tolerates_failures_does_not_tolerate_its_sources():
    assert run(over_pages(echo, **SETTLED), {"pages": [[1], []], "reads": {"1": {"fail": ALWAYS}}}).status == "failed"


@each_kind_of_work
def test_retry_after_a_failed_item_reads_no_page_again(ledger, handler, options):
    ended = run(over_pages(handler, **options), {"pages": in_pages(20, 5), "raises": [6]})
    assert (ended.status, items_of(ended.id, "failed")) == ("failed", [6])
    ledger.open_gate("mended")
    retry_workflow(ended.id)
    drain()
    assert counts(workflow_status(ended.id)) == ("completed", 20, 20, 0, 0)
    assert cursors(ledger) == [None, 1, 2, 3]
    check_invariants(ledger, retries=1, strict=True)


@each_kind_of_work
def test_retry_failed_runs_the_failures_and_does_not_read_the_source(ledger, handler, options):
    first = run(over_pages(handler, **options, **SETTLED), {"pages": in_pages(12, 5), "raises": [3, 11]})
    ledger.open_gate("mended")
    again = retry_failed(first.id)
    drain()
    assert counts(workflow_status(again)) == ("completed", 2, 2, 0, 0)
    assert [(one["index"], one["item"]) for one in workflow_status(again).state["out"]["results"]] == [(3, 3), (11, 11)]
    assert cursors(ledger) == [None, 1, 2]
    check_invariants(strict=True)


@pytest.mark.parametrize(
    ("returns", "advice"),
    [
        ("a list", "misshapen returned a list. Return a pair"),
        ("nothing", "misshapen returned None. Return a pair"),
        ("three values", "misshapen returned a tuple of 3. Return a pair"),
        ("text", "misshapen returned a str for its items"),
        ("a mapping", "misshapen returned a dict for its items"),
        ("an odd item", "items[0]"),
        ("an odd cursor", "cursor"),
        ("no end", "more than QUEUETY['MAX_ITEMS'], 50 items. End it sooner, with a cursor"),
    ],
)
def test_a_page_of_the_wrong_shape_fails_the_run_at_once_and_names_the_fix(ledger, settings, returns, advice):
    settings.QUEUETY = {"MAX_ITEMS": 50}
    ended = run(workflow("w").for_each(paged(misshapen), echo), {"returns": returns})
    assert counts(ended) == ("failed", 0, 0, 0, 0)
    assert "page 1 of its source" in ended.error and advice in ended.error
    assert cursors(ledger) == [None]


def test_a_cursor_equal_to_the_last_fails_the_step():
    ended = run(workflow("w").for_each(paged(stuck), echo))
    assert (ended.status, ended.progress.total) == ("failed", 1)
    assert "stuck returned the cursor that it was given" in ended.error


def test_an_empty_cursor_ends_the_source():
    ended = run(workflow("w").for_each(paged(by_table), echo), {"next": {"start": "p2", "p2": ""}})
    assert (ended.status, items_of(ended.id, "succeeded")) == ("completed", [None, "p2"])


def test_a_cursor_that_comes_round_again_fails_the_run_before_its_page_is_read_again():
    state = {"next": {"start": "A", "A": "B", "B": "A"}}
    ended = run(workflow("w").for_each(paged(by_table), echo), state)
    assert (ended.status, [branch.item for branch in workflow_branches(ended.id)]) == ("failed", [None, "A"])
    assert "by_table returned the cursor of an earlier page" in ended.error and "[cursor, page_number]" in ended.error
    retry_workflow(ended.id)
    drain()
    assert counts(workflow_status(ended.id))[:2] == ("failed", 2)


def test_only_the_latest_cursors_are_kept(monkeypatch):
    monkeypatch.setattr(sources, "_CURSORS_KEPT", 10)
    assert "page 11 of" in run(workflow("w").for_each(paged(in_a_ring), echo), {"pages": 10}).error
    run_id = workflow("w").for_each(paged(in_a_ring), echo).dispatch({"pages": 20})
    drain(until=lambda: json.loads(StepRun.objects.get(run=run_id).source)["pages"] > 50)
    assert Value.objects.filter(run=run_id).count() == 10 + 1  # and the definition


def test_each_pass_of_a_loop_and_each_step_has_cursors_of_its_own():
    flow = workflow("w").for_each(paged(read_page), echo).for_each(paged(read_page), echo)
    assert counts(run(flow, {"pages": in_pages(6, 2)})) == ("completed", 6, 6, 0, 0)


@pytest.mark.parametrize("size", [3, 5, 40])
@pytest.mark.parametrize("work", ["items", "one at a time", "one child at a time"])
def test_the_next_page_is_read_as_a_page_begins(ledger, work, size):
    handler, options = WORK[work]
    run(over_pages(handler, **options), {"pages": in_pages(4 * size, size)})
    started, started_by_read = 0, []
    for entry in ledger.entries():
        started += entry.event == "start" and hasattr(entry, "items")
        started_by_read += [started] * (entry.event == "read")
    assert [count <= page * size + 1 for page, count in enumerate(started_by_read[1:])] == [True] * 3


def test_the_steps_timeout_ends_a_read_that_never_returns():
    ended = run(workflow("w").for_each(paged(never_returns), echo, timeout=0.05, max_attempts=2))
    assert "page 1 of its source could not be read. AttemptTimeout" in ended.error


def test_a_source_has_a_limit_too(monkeypatch):
    monkeypatch.setattr(sources, "MAX_SOURCE_ITEMS", 30)
    ended = run(workflow("w").for_each(paged(endless), echo))
    assert (ended.progress.total, "it has more than 30 items" in ended.error) == (30, True)


def large_page(state, cursor):
    return ['"' * 500] * 20_000, None


def lengths(state, items):
    return list(map(len, items))


def test_a_page_may_be_larger_than_the_statement_that_mariadb_allows():
    ended = run(workflow("w").for_each(paged(large_page), lengths, "out", chunk_size=5000))
    assert (ended.status, ended.state["out"]["succeeded"]) == ("completed", 20_000)
