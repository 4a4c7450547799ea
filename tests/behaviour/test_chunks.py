"""`chunk_size`: one call for many items, each of which is still a branch with its own result, error and retry."""

import asyncio
import time
from collections import Counter
from datetime import UTC, datetime
from itertools import chain

import pytest
from django.contrib.auth.models import Group
from django.db import connection

from django_queuety.models import Branch, FailedAttempt, StepRun
from django_queuety.testing import drain, fake_current
from queuety_celery import (
    ChunkHandler,
    PermanentError,
    RetryAfter,
    cancel_workflow,
    current,
    pause_workflow,
    resume_workflow,
    retry_failed,
    retry_workflow,
    workflow,
    workflow_branches,
    workflow_status,
)
from queuety_celery.engine.supply import rate_limits
from queuety_celery.records.branches import Failed, Failure, Succeeded

from ..support.big_inputs import SETTLED, calls, counts, in_pages, items_of, over_pages, tenfold, tenfold_async
from ..support.invariants import check_invariants
from ..support.ledger import Ledger
from ..support.runs import Slots, run, statuses

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]

RETURNS = {
    "nothing": lambda items: None,
    "a generator": lambda items: (item + 1 for item in items),
    "too few": lambda items: items[1:],
    "too many": lambda items: [*items, 0],
    "no end": lambda items: iter(int, 1),
    "a count": len,
    "a set": set,
    "a mapping": dict.fromkeys,
    "text": lambda items: "x" * len(items),
    "an odd output": lambda items: [object() if item == 1 else item for item in items],
    "one declined": lambda items: [PermanentError("no", details=[1]) if item == 1 else item for item in items],
    "all declined": lambda items: [PermanentError("no")] * len(items),
}


class Doubler(ChunkHandler):
    def handle_items(self, state, items):
        return [items.pop(0) * 2 for _ in range(len(items))]


def writes(state, items):
    Ledger().note("start", items=items)
    Group.objects.bulk_create(Group(name=f"{item}") for item in items if item not in state.get("unwritten", ()))
    return RETURNS[state["returns"]](items)


def declines(state, items):
    Ledger().note("start", items=items)
    if set(items).intersection(state["raises"]):
        raise PermanentError("declined")


def throttled(state, items):
    Ledger().note("start", items=items)
    if len(calls(Ledger())) <= 4:
        if state["how"] == "raised":
            raise RetryAfter(30)
        return [RetryAfter(30) if item == 1 else None for item in items]
    return None


def hangs(state, items):
    while 2 in items:
        time.sleep(0.01)


async def hangs_async(state, items):
    if 2 in items:
        await asyncio.Event().wait()


def steers(state, items):
    if items == list(range(8)):
        {"pause": pause_workflow, "cancel": cancel_workflow}[state["action"]](current().run_id)
    return tenfold(state, items)


def identifies(state, items):
    Ledger().note("call", items=items, indexes=current().indexes, item_keys=current().keys)
    return tenfold(state, items)


def chunked(handler=tenfold, chunk_size=4, **options):
    return workflow("w").for_each("items", handler, "out", chunk_size=chunk_size, **options)


def outputs(status):
    return {one["index"]: one["output"] for one in status.state["out"]["results"]}


def attempts(run_id):
    return [branch.attempts for branch in workflow_branches(run_id)]


def written():
    return sorted(map(int, Group.objects.values_list("name", flat=True)))


@pytest.mark.parametrize(("handler", "options"), [(tenfold, {}), (tenfold_async, {}), (tenfold_async, {"per_slot": 2})])
def test_a_call_gets_up_to_so_many_items_in_order_and_each_has_its_result(ledger, handler, options):
    ended = run(chunked(handler, **options), {"items": range(10)})
    assert calls(ledger) == in_pages(10, 4)
    assert counts(ended) == ("completed", 10, 10, 0, 0)
    assert outputs(ended) == {item: item * 10 for item in range(10)}
    check_invariants(ledger, strict=True)


def test_a_class_has_handle_items_and_may_change_its_list():
    assert outputs(run(chunked(Doubler, 2), {"items": [5, 6, 7]})) == {0: 10, 1: 12, 2: 14}


@pytest.mark.parametrize("page_size", [1, 3, 25])
def test_a_chunk_from_a_source_is_short_only_at_the_end(ledger, page_size):
    run(over_pages(tenfold, chunk_size=10), {"pages": in_pages(53, page_size)})
    assert calls(ledger) == in_pages(53, 10)


@pytest.mark.parametrize(("returns", "expected"), [("nothing", [None] * 3), ("a generator", [1, 2, 3])])
def test_it_may_return_none_or_any_iterable(returns, expected):
    assert list(outputs(run(chunked(writes), {"items": range(3), "returns": returns})).values()) == expected


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("returns", ["too few", "too many", "no end", "a count", "a set", "a mapping", "text"])
def test_another_shape_fails_every_item_with_no_second_call(ledger, returns, atomic):
    ended = run(chunked(writes, atomic=atomic), {"items": range(3), "returns": returns})
    assert [branch.error_type for branch in workflow_branches(ended.id)] == ["InvalidOutput"] * 3
    assert "for a chunk of 3. Return None, or a list" in ended.error
    assert (calls(ledger), written()) == ([[0, 1, 2]], [] if atomic else [0, 1, 2])


@pytest.mark.parametrize("atomic", [False, True])
def test_an_output_that_cannot_be_stored_fails_only_its_item(atomic):
    ended = run(chunked(writes, atomic=atomic, **SETTLED), {"items": range(4), "returns": "an odd output"})
    assert statuses(ended.id) == ["succeeded", "failed", "succeeded", "succeeded"]
    assert written() == ([0, 2, 3] if atomic else [0, 1, 2, 3])


def test_a_returned_exception_fails_its_item_as_if_it_had_been_raised(ledger):
    ended = run(chunked(**SETTLED), {"items": range(4), "returns": [1, 3]})
    assert calls(ledger) == [[0, 1, 2, 3], [1, 3], [1, 3]]
    failures = [(one["index"], one["error_type"], one["error_message"]) for one in ended.state["out"]["failures"]]
    assert failures == [(1, "ValueError", "bad 1"), (3, "ValueError", "bad 3")]
    assert (attempts(ended.id), FailedAttempt.objects.count()) == ([1, 3, 1, 3], 6)
    check_invariants(ledger, strict=True)


@pytest.mark.parametrize(("returns", "expected"), [("one declined", [0, 2]), ("all declined", [])])
def test_with_atomic_returned_exceptions_let_the_rest_commit_if_there_is_any(ledger, returns, expected):
    ended = run(chunked(writes, atomic=True, **SETTLED), {"items": range(3), "returns": returns, "unwritten": [1]})
    assert written() == items_of(ended.id, "succeeded") == expected
    assert len(calls(ledger)) == 1
    assert ended.state["out"]["failures"][0]["details"] == ([1] if expected else None)


def test_scattered_returned_exceptions_cost_few_calls(ledger):
    bad = list(range(7, 5000, 50))
    ended = run(chunked(chunk_size=1000, **SETTLED), {"items": range(5000), "returns": bad})
    assert items_of(ended.id, "failed") == bad
    assert len(calls(ledger)) <= 5 * 3


def test_the_items_of_further_attempts_are_in_order_too():
    slots = Slots(chunked(backoff=[600]).dispatch({"items": range(8)}))
    for leased in reversed([slots.claim(), slots.claim()]):
        outcomes = [Succeeded(one.branch, "0") for one in leased.attempts]
        outcomes[1:3] = [Failed(one.branch, Failure("ValueError", "bad")) for one in outcomes[1:3]]
        slots.report(leased, *outcomes)
    Branch.objects.filter(index__in=[5, 6]).update(due_at=datetime(2020, 1, 1, tzinfo=UTC))
    Branch.objects.filter(index__in=[1, 2]).update(due_at=datetime(2020, 1, 2, tzinfo=UTC))
    StepRun.objects.update(next_due=datetime(2020, 1, 1, tzinfo=UTC))
    assert [attempt.branch for attempt in slots.claim().attempts] == [1, 2, 5, 6]


@pytest.mark.parametrize("bad", [0, 500, 777, 999])
def test_one_bad_item_in_a_thousand_takes_at_most_25_calls_and_its_own_attempts(ledger, bad):
    ended = run(chunked(chunk_size=1000, **SETTLED), {"items": range(1000), "raises": [bad]})
    assert items_of(ended.id, "failed") == [bad]
    assert calls(ledger).count([bad]) == 3
    assert len(calls(ledger)) - 3 <= 25
    assert Counter(attempts(ended.id)) == {1: 999, 3: 1}
    assert set(FailedAttempt.objects.values_list("index", flat=True)) == {bad}
    assert len(ledger.entries("end")) == len([items for items in calls(ledger) if bad not in items])
    check_invariants(ledger, strict=True)


@pytest.mark.parametrize("handler", [tenfold, tenfold_async, declines])
@pytest.mark.parametrize("bad", [range(0, 32, 2), range(20), range(32)], ids=["every other", "a long row", "all"])
def test_however_many_are_bad_only_they_fail_and_each_in_a_call_of_its_own(ledger, handler, bad):
    ended = run(chunked(handler, 16, max_attempts=2, **SETTLED), {"items": range(32), "raises": bad})
    assert counts(ended) == ("completed", 32, 32 - len(bad), len(bad), 0)
    assert items_of(ended.id, "failed") == list(bad)
    last_calls = {item: items for items in calls(ledger) for item in items}
    assert [last_calls[item] for item in bad] == [[item] for item in bad]
    check_invariants(ledger)


def test_with_one_attempt_a_chunk_is_never_called_twice(ledger):
    ended = run(chunked(max_attempts=1, **SETTLED), {"items": range(8), "raises": [5]})
    assert (calls(ledger), items_of(ended.id, "failed")) == (in_pages(8, 4), [4, 5, 6, 7])
    check_invariants(ledger, strict=True)


@pytest.mark.parametrize(("how", "again"), [("raised", [0, 1, 2]), ("returned", [1])])
def test_retry_after_defers_the_chunk_or_its_item_at_no_cost(ledger, how, again):
    ended = run(chunked(throttled, max_attempts=1), {"items": range(3), "how": how})
    assert (ended.status, attempts(ended.id)) == ("completed", [1, 1, 1])
    assert calls(ledger) == [[0, 1, 2], *[again] * 4]


@pytest.mark.parametrize("handler", [hangs, hangs_async])
def test_a_call_that_times_out_is_split(handler):
    ended = run(chunked(handler, timeout=0.3, max_attempts=2, **SETTLED), {"items": range(4)})
    assert [branch.error_type for branch in workflow_branches(ended.id)] == [None, None, "AttemptTimeout", None]


def test_max_concurrency_counts_calls():
    slots = Slots(chunked(max_concurrency=2).dispatch({"items": range(20)}))
    assert [leased and leased.size for leased in (slots.claim(), slots.claim(), slots.claim())] == [4, 4, None]


def test_a_rate_limit_counts_calls(ledger, monkeypatch):
    booked, book = [], rate_limits.book
    monkeypatch.setattr(rate_limits, "book", lambda *arguments: booked.append(arguments[-1]) or book(*arguments))
    monkeypatch.setattr(rate_limits, "interval", lambda options, is_enforced: options.rate_limit and 1e-6)
    assert run(chunked(rate_limit="1000/s"), {"items": range(10)}).status == "completed"
    assert booked == [1, 1, 1]


def test_current_names_each_item_and_an_items_key_is_the_same_in_every_chunk(ledger):
    run(chunked(identifies, **SETTLED), {"items": range(100, 108), "raises": [105]})
    entries = ledger.entries("call")
    assert all(one.index is None and [100 + index for index in one.indexes] == one.items for one in entries)
    keys = {pair for one in entries for pair in zip(one.items, one.item_keys, strict=True)}
    assert len(keys) == len({key for _, key in keys}) == 8
    chunk_keys = {(tuple(one.items), one.key) for one in entries}
    assert len(chunk_keys) == len({key for _, key in chunk_keys}) == len({items for items, _ in chunk_keys})


def test_fake_current_can_stand_for_a_chunk():
    with fake_current(indexes=[3, 4]):
        assert (current().index, current().indexes, len(set(current().keys))) == (None, [3, 4], 2)


@pytest.mark.parametrize(
    ("rule", "winners"), [({"mode": "first_success"}, [1]), ({"mode": "quorum", "quorum": 5}, [1, 2, 3, 4, 5])]
)
def test_a_race_counts_the_items_of_a_chunk_only_until_it_is_won(ledger, rule, winners):
    ended = run(chunked(max_attempts=1, **rule), {"items": range(20), "returns": [0]})
    assert (ended.status, list(outputs(ended)), ended.progress.done) == ("completed", winners, 20)
    assert calls(ledger) == in_pages(20, 4)[: winners[-1] // 4 + 1]
    check_invariants(ledger, strict=True)


@pytest.mark.parametrize("action", ["pause", "cancel"])
def test_a_pause_or_a_cancel_stops_a_split(ledger, action):
    ended = run(chunked(steers, 8, **SETTLED), {"items": range(16), "raises": [5], "action": action})
    assert len(calls(ledger)) == 1
    resume_workflow(ended.id)
    drain()
    expected = ("completed", 16, 15, 1, 0) if action == "pause" else ("cancelled", 16, 0, 0, 0)
    assert counts(workflow_status(ended.id)) == expected
    check_invariants(ledger, strict=True)


@pytest.mark.parametrize("fault", ["raises", "returns"])
@pytest.mark.parametrize(("rule", "retry"), [({}, retry_workflow), (SETTLED, retry_failed)])
def test_a_retry_runs_no_success_again(ledger, fault, rule, retry):
    first = run(chunked(chunk_size=8, **rule), {"items": range(24), fault: [3, 17]})
    before = len(calls(ledger))
    left = sorted({*range(24)} - {*items_of(first.id, "succeeded")})
    ledger.open_gate("mended")
    retry(first.id)
    drain()
    assert sorted(chain(*calls(ledger)[before:])) == left and 3 in left
    check_invariants(strict=True)


def refuse_some_once(state, items):
    return [ValueError() if item % 50 == 0 and current().attempt == 1 else item for item in items]


def branch_rows_read():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'queuety_branch'"
        )
        return cursor.fetchone()[0]


@pytest.mark.on_databases("postgres")
def test_a_failure_is_counted_without_reading_the_rows_of_other_chunks():
    flow = workflow("scattered").for_each("items", refuse_some_once, chunk_size=200, atomic=True)
    with connection.cursor() as cursor:
        cursor.execute("TRUNCATE queuety_branch")  # or its size as earlier tests left it would sway the planner
        cursor.execute("SET LOCAL enable_seqscan = off")  # which is the right choice for a table this small
    before = branch_rows_read()
    assert run(flow, {"items": range(20_000)}).progress.succeeded == 20_000
    assert branch_rows_read() - before < 10 * 20_000  # reading them all for each chunk would take a million
