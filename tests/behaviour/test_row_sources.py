"""`rows`: a fan-out over a queryset, read by primary key."""

import random
from datetime import date
from uuid import UUID

import pytest
from django.db import connection
from django.db.models import Count, Exists, F, OuterRef, Window
from django.db.models.expressions import RawSQL
from django.db.models.functions import RowNumber
from django.test.utils import CaptureQueriesContext

from django_queuety import sources
from django_queuety.sources import rows
from django_queuety.testing import drain
from queuety_celery import current, retry_failed, retry_workflow, workflow, workflow_branches, workflow_status

from ..keyed.models import ByEnum, ByPair, ByRelation, ByText, ByUuid, Letter, Note, Numbered
from ..support.big_inputs import SETTLED, counts, items_of
from ..support.invariants import check_invariants
from ..support.ledger import Ledger
from ..support.runs import in_batches, run, statuses

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]

dice = random.Random(0)
TABLES = {
    "integer": (Numbered, list(range(1, 24))),
    "sparse": (Numbered, [-(2**62), -7, 0, 1, 2, *(3**power for power in range(2, 20)), 2**62]),
    "uuid": (ByUuid, [UUID(int=dice.getrandbits(128), version=dice.choice([1, 4])) for _ in range(23)]),
    "text": (ByText, ["", "10", "9", "a", "B", "c d", "Z", "ñ", "o'clock", "x\ny", "100%", "null", "日本"]),
    "composite": (ByPair, [(date(2026, 1, day), number) for day in (3, 1, 20) for number in range(7)]),
    "relation": (ByRelation, list(range(1, 24))),
    "enum": (ByEnum, list(Letter)),
}
PLACE = Window(RowNumber(), order_by="id")
QUERYSETS = {
    "all": lambda: Numbered.objects.all(),
    "manager": lambda: Numbered.objects,
    "unchanged": lambda: Numbered.objects.filter(changes=0),
    "reversed": lambda: Numbered.objects.order_by("id").reverse(),
    "shuffled": lambda: Numbered.objects.order_by("?"),
    "joined": lambda: Numbered.objects.filter(notes__isnull=False),
    "annotated": lambda: Numbered.objects.annotate(note_count=Count("notes")).filter(note_count=2),
    "prefetched": lambda: Numbered.objects.prefetch_related("notes").only("id"),
    "locked": lambda: Numbered.objects.select_for_update(),
    "none": lambda: Numbered.objects.none(),
    "sliced": lambda: Numbered.objects.all()[:5],
    "values": lambda: Numbered.objects.values(),
    "values_list": lambda: Numbered.objects.values_list("id", flat=True),
    "union": lambda: Numbered.objects.order_by().union(Numbered.objects.order_by()),
    "distinct": lambda: Numbered.objects.distinct("changes"),
    "window": lambda: Numbered.objects.annotate(place=PLACE),
    "window in a filter": lambda: Numbered.objects.alias(place=PLACE).filter(place=1),
    "window in a sum": lambda: Numbered.objects.annotate(place=PLACE + 1),
    "raw window": lambda: Numbered.objects.annotate(place=RawSQL("ROW_NUMBER() OVER (ORDER BY id)", [])),
    "extra window": lambda: Numbered.objects.extra(select={"place": "ROW_NUMBER() OVER (ORDER BY id)"}),
    "window in a subquery": lambda: Numbered.objects.filter(
        pk__in=Note.objects.annotate(place=Window(RowNumber(), "about_id")).filter(place=1).values("about_id")
    ),
    "subquery": lambda: Numbered.objects.annotate(is_noted=Exists(Note.objects.filter(about=OuterRef("pk")))),
    "unique": lambda: Numbered.objects.filter(notes__isnull=False).distinct(),
    "skip_locked": lambda: Numbered.objects.select_for_update(skip_locked=True),
    "list": lambda: list(Numbered.objects.all()),
}


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(sources, "_KEYS_PER_PAGE", 5)


def fill(count=23):
    Numbered.objects.bulk_create(Numbered(id=key) for key in range(1, count + 1))


def changes(model=Numbered):
    return dict(model.objects.values_list("pk", "changes"))


def chosen(state):
    return TABLES[state["table"]][0].objects.all() if "table" in state else QUERYSETS[state.get("queryset", "all")]()


def change_all(state, instances):
    """Adds one to each row's `changes`, after it has done what the state says to the table."""
    keys, ledger = [instance.pk for instance in instances], Ledger()
    ledger.note("call", count=len(keys), indexes=current().indexes)
    if 1 in keys:
        Numbered.objects.filter(pk__in=state.get("deletes", ())).delete()
        Numbered.objects.filter(pk__in=state.get("alters", ())).update(changes=100)
        Numbered.objects.bulk_create(Numbered(id=key) for key in state.get("inserts", ()))
    for instance in instances:
        type(instance).objects.filter(pk=instance.pk).update(changes=F("changes") + 1)
    if not ledger.is_open("mended") and set(keys).intersection(state.get("raises", ())):
        raise ValueError("bad row")


def change(state, instance, index):
    change_all(state, [instance])


def key_of(state, instance, index):
    return instance.pk


def keys_of(state, instances):
    return [instance.pk for instance in instances]


async def key_of_async(state, instance, index):
    return instance.pk


async def keys_of_async(state, instances):
    return keys_of(state, instances)


def owners_changes(state, instances):
    return [instance.owner.changes for instance in instances]


def with_owners(state):
    return ByRelation.objects.select_related("owner")


def show_item(state):
    return {"seen": state["item"]}


def over_rows(handler, **options):
    return workflow("w").for_each(rows(chosen), handler, "out", **options)


def changing(chunk_size, **options):
    return over_rows(change_all if chunk_size else change, chunk_size=chunk_size, **options)


def selects(queries):
    return [query["sql"] for query in queries if query["sql"].startswith("SELECT") and "keyed_" in query["sql"]]


each_way = pytest.mark.parametrize("chunk_size", [None, 4])


@each_way
@pytest.mark.parametrize("table", TABLES)
def test_each_row_is_taken_once_in_the_order_of_its_key(small_pages, table, chunk_size):
    model, keys = TABLES[table]
    if model is ByRelation:
        fill()
    model.objects.bulk_create(model(pk=key) for key in keys)
    with CaptureQueriesContext(connection) as queries:
        ended = run(changing(chunk_size), {"table": table})
    assert counts(ended) == ("completed", len(keys), len(keys), 0, 0)
    assert changes(model) == dict.fromkeys(keys, 1)
    in_order = model.objects.order_by("owner_id" if model is ByRelation else "pk").values_list("pk", flat=True)
    as_stored = {ByPair: list, ByEnum: lambda key: key.value}.get(model, lambda key: key)
    assert items_of(ended.id, "succeeded") == list(map(as_stored, in_order))
    assert ended.progress.estimated_total == len(keys)
    assert not [sql for sql in selects(queries) if "OFFSET" in sql]
    check_invariants()


def test_a_large_chunk_of_composite_keys_is_loaded_whole():
    ByPair.objects.bulk_create(ByPair(pk=(date(2026, 1, 1), number)) for number in range(2100))
    ended = run(over_rows(keys_of, chunk_size=2100, max_attempts=1, keep_results=False), {"table": "composite"})
    assert counts(ended) == ("completed", 2100, 2100, 0, 0), ended.error


@pytest.mark.parametrize(
    "queryset",
    [
        *("manager", "unchanged", "reversed", "shuffled", "joined", "annotated", "prefetched", "locked"),
        *("window in a subquery", "subquery", "unique"),
    ],
)
def test_whatever_the_queryset_orders_joins_or_loads_each_row_is_taken_once(small_pages, queryset):
    fill()
    Note.objects.bulk_create(Note(about_id=key) for key in [*range(1, 24)] * 2)
    ended = run(changing(4, atomic=True), {"queryset": queryset})
    assert counts(ended) == ("completed", 23, 23, 0, 0)
    assert items_of(ended.id, "succeeded") == list(range(1, 24))
    assert set(changes().values()) == {1}
    assert ended.progress.estimated_total == 23


@pytest.mark.parametrize(("count", "queryset"), [(0, "all"), (3, "none"), (5, "all"), (10, "all")])
def test_a_table_may_be_empty_or_end_with_a_full_page(small_pages, count, queryset):
    fill(count)
    ended, total = run(changing(4), {"queryset": queryset}), count * (queryset == "all")
    assert (counts(ended), ended.progress.estimated_total) == (("completed", total, total, 0, 0), total)


@pytest.mark.parametrize(
    ("queryset", "advice"),
    [
        ("sliced", "is sliced. Use filter()"),
        ("values", "not model instances"),
        ("values_list", "not model instances"),
        ("union", "made with union()"),
        ("distinct", "distinct() with fields"),
        *((name, "has a window function") for name in QUERYSETS if "window" in name and "subquery" not in name),
        ("skip_locked", "has skip_locked=True"),
        ("list", "must return a queryset for rows(), not a list"),
    ],
)
def test_a_queryset_that_cannot_be_read_by_key_is_refused(queryset, advice):
    fill()
    ended = run(changing(None), {"queryset": queryset})
    assert counts(ended) == ("failed", 0, 0, 0, 0)
    assert advice in ended.error and "chosen" in ended.error


def test_rows_above_the_highest_key_at_the_start_are_left_out(small_pages):
    fill(60)
    ended = run(changing(None), {"inserts": [61, 62]})
    assert counts(ended) == ("completed", 60, 60, 0, 0)
    assert [key for key, count in changes().items() if count != 1] == [62, 61]


@each_way
@pytest.mark.parametrize("atomic", [False, True])
def test_a_row_that_is_gone_or_no_longer_matches_is_skipped(ledger, chunk_size, atomic):
    fill(16)
    gone = [5, 7, 9, 10, 11, 12]  # the first of a chunk, one inside it, and a whole chunk
    state = {"queryset": "unchanged", "deletes": gone[::2], "alters": gone[1::2]}
    ended = run(changing(chunk_size, atomic=atomic), state)
    assert (counts(ended), ended.progress.done) == (("completed", 16, 10, 0, 6), 16)
    assert items_of(ended.id, "skipped") == gone
    assert (ended.state["out"]["skipped"], len(ended.state["out"]["results"])) == (6, 10)
    called = [index + 1 for entry in ledger.entries("call") for index in entry.indexes]
    assert called == items_of(ended.id, "succeeded") == [key for key in range(1, 17) if key not in gone]
    check_invariants(strict=True)


def test_a_row_that_is_gone_is_skipped_even_if_its_chunk_fails():
    fill(8)
    ended = run(changing(4, max_attempts=1, **SETTLED), {"deletes": [5, 7], "raises": [6]})
    assert statuses(ended.id)[4:] == ["skipped", "failed", "skipped", "failed"]
    check_invariants(strict=True)


def test_skips_are_no_successes_in_a_quorum():
    fill(4)
    ended = run(changing(None, mode="quorum", quorum=3), {"deletes": [2, 3]})
    assert ended.status == "failed" and "a quorum of 3 cannot be reached" in ended.error


@pytest.mark.parametrize("keep_results", [True, False])
def test_with_atomic_each_good_row_of_a_split_chunk_is_written_once(small_pages, keep_results):
    fill(40)
    flow = changing(16, atomic=True, keep_results=keep_results, **SETTLED)
    ended = run(flow, {"raises": [1, 20, 21]})
    assert items_of(ended.id, "failed") == [1, 20, 21]
    assert changes() == {key: int(key not in (1, 20, 21)) for key in range(1, 41)}
    check_invariants(strict=True)


@each_way
def test_retry_failed_reads_the_rows_again_and_skips_those_that_have_gone(ledger, chunk_size):
    fill(9)
    first = run(changing(chunk_size, atomic=True, **SETTLED), {"raises": [2, 5, 8]})
    ledger.open_gate("mended")
    Numbered.objects.filter(pk=5).delete()
    Numbered.objects.create(pk=10)
    again = retry_failed(first.id)
    drain()
    assert counts(workflow_status(again)) == ("completed", 3, 2, 0, 1)
    assert [result["item"] for result in workflow_status(again).state["out"]["results"]] == [2, 8]
    assert changes() == {**dict.fromkeys([1, 2, 3, 4, 6, 7, 8, 9], 1), 10: 0}
    check_invariants(strict=True)


def test_deleting_a_bad_row_lets_retry_complete_the_run(small_pages):
    fill()
    ended = run(changing(4, atomic=True), {"raises": [6]})
    assert ended.status == "failed"
    Numbered.objects.filter(pk=6).delete()
    retry_workflow(ended.id)
    drain()
    assert counts(workflow_status(ended.id)) == ("completed", 23, 22, 0, 1)
    assert set(changes().values()) == {1}
    check_invariants(strict=True)


@pytest.mark.parametrize("atomic", [False, True])
def test_a_chunk_and_its_related_rows_take_one_query(atomic):
    fill(100)
    ByRelation.objects.bulk_create(ByRelation(pk=key) for key in range(1, 101))

    def reads(chunk_size):
        flow = workflow("w").for_each(rows(with_owners), owners_changes, chunk_size=chunk_size, atomic=atomic)
        with CaptureQueriesContext(connection) as queries:
            ended = run(flow)
        assert counts(ended) == ("completed", 100, 100, 0, 0)
        return sum(" FOR " not in sql for sql in selects(queries))

    in_two_chunks, in_four_chunks = reads(50), reads(25)
    assert in_four_chunks - in_two_chunks == 2 and in_four_chunks < 25


def change_the_next(state, instance, index):
    """The first of each pair of rows deletes or changes the second, and every call saves its own."""
    second = Numbered.objects.filter(pk=instance.pk + 1)
    if instance.pk % 2:
        second.delete() if state["action"] == "delete" else second.update(changes=10)
    instance.changes += 1
    instance.save()


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize(
    ("action", "queryset", "second"), [("delete", "all", None), ("update", "all", 11), ("update", "unchanged", 10)]
)
def test_each_call_of_a_batch_gets_its_row_as_the_calls_before_have_left_it(
    monkeypatch, atomic, action, queryset, second
):
    in_batches(monkeypatch, 10)
    fill(40)
    ended = run(over_rows(change_the_next, atomic=atomic), {"action": action, "queryset": queryset})
    assert [changes().get(key) for key in range(1, 41)] == [1, second] * 20
    assert (ended.status, ended.progress.skipped) == ("completed", 0 if second == 11 else 20)


def test_the_table_is_counted_once_and_after_the_first_branch_has_started(small_pages):
    fill()
    with CaptureQueriesContext(connection) as queries:
        run(changing(5))
    kinds = [query["sql"].split("(")[0].split(" ")[:2] for query in queries if "keyed_" in query["sql"]]
    assert kinds.count(["SELECT", "COUNT"]) == 1
    assert [kind[0] for kind in kinds].index("UPDATE") < kinds.index(["SELECT", "COUNT"])


def test_a_page_has_ten_thousand_keys_whatever_max_items_is(settings):
    settings.QUEUETY = {"MAX_ITEMS": 10}
    fill(10_001)
    with CaptureQueriesContext(connection) as queries:
        ended = run(over_rows(keys_of, chunk_size=6000, keep_results=False))
    assert counts(ended) == ("completed", 10_001, 10_001, 0, 0)
    assert sum("LIMIT 10000" in sql for sql in selects(queries)) == 2


@pytest.mark.parametrize(("handler", "chunk_size"), [(key_of_async, None), (keys_of_async, 4)])
def test_an_async_handler_gets_instances(small_pages, handler, chunk_size):
    fill()
    ended = run(over_rows(handler, chunk_size=chunk_size, per_slot=3))
    assert [result["output"] for result in ended.state["out"]["results"]] == list(range(1, 24))


def test_a_child_workflow_gets_the_key(small_pages):
    keys = TABLES["uuid"][1][:7]
    ByUuid.objects.bulk_create(ByUuid(pk=key) for key in keys)
    ended = run(over_rows(workflow("child").then(show_item)), {"table": "uuid"})
    assert {branch.item: branch.output for branch in workflow_branches(ended.id)} == {k: {"seen": k} for k in keys}
