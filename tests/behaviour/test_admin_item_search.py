"""The search of a step's items finds what its page shows, and its forms and downloads keep the search."""

import csv
import io
import json
import re
from datetime import date
from decimal import Decimal

import pytest

from django_queuety.admin import item_search
from queuety_celery import workflow
from queuety_celery.values.csv_row import CsvRow

from ..support import handlers
from ..support.admin import BROKEN, download, fan_out, links, url

pytestmark = pytest.mark.usefixtures("db", "ledger")
ITEMS = [
    "000006",
    "0000061",
    {"id": 105, "name": "Émile, Straße", "amount": Decimal("24.00")},
    {"id": 1050, "tags": ["red", 105], "day": date(2030, 1, 31), "paid": None},
    "Émile\x01",
    'it\'s "C:\\new"',
    CsvRow([("sku", "A-7"), ("note", "red wine")], line=4242),
    {7: True, "$ref": 2.5},
]


def over(items, key="items"):
    return workflow("w").for_each(key, handlers.echo).dispatch({key: items})


def page_of(client, run_id, **query):
    return client.get(url("step", run_id, 1), query).context["page"]


def found(client, run_id, phrase, **query):
    return [branch.row.index for branch in page_of(client, run_id, item=phrase, **query).branches]


def test_every_item_is_found_by_the_text_of_its_row_and_of_its_download(admin_client):
    run_id = over(ITEMS)
    downloaded = download(admin_client, url("download_step", run_id, 1))
    for index, branch in enumerate(page_of(admin_client, run_id).branches):
        for phrase in (branch.item.line, json.dumps(downloaded[index]["item"], separators=(",", ":"))):
            assert index in found(admin_client, run_id, phrase), phrase
            assert found(admin_client, run_id, phrase, exact=1) == [index], phrase


def test_a_part_of_an_item_is_found_in_any_spelling_and_case(admin_client):
    run_id = over(ITEMS)
    for phrases, indexes in [
        (["'000006'", '"000006"'], [0]),
        (["'id': 105", '"id": 105', '"id":105'], [2, 3]),
        (["Decimal('24.00')", "24.00", "STRASSE", '"name": "émile, straße"'], [2]),
        (["émile", "ÉMILE", "\\u00c9mile"], [2, 4]),
        (["00"], [0, 1, 2]),
        (["2030-01-31", "date(2030, 1, 31)", "None", "null", '["red", 105]'], [3]),
        (["C:\\new", "C:\\\\new", "it's"], [5]),
        (['"sku": "a-7"', '"sku":"A-7","note"', "'sku': 'A-7'"], [6]),
        (["4242", "u00", ".*", "\\ud800"], []),
    ]:
        for phrase in phrases:
            assert found(admin_client, run_id, phrase) == indexes, phrase


def test_an_exact_match_is_a_whole_item_or_a_whole_value(admin_client):
    run_id = over(ITEMS)
    for phrases, indexes in [
        (["000006", "'000006'"], [0]),
        (["105"], [2, 3]),
        (["'id': 105", '"id":105', "24.00", "Decimal('24.00')", "émile, straße"], [2]),
        (["RED", "2030-01-31"], [3]),
        (["a-7"], [6]),
        (["10", "id", "émile", "wine", "24"], []),
    ]:
        for phrase in phrases:
            assert found(admin_client, run_id, phrase, exact=1) == indexes, phrase


@pytest.mark.parametrize("exact", ["", "1"])
def test_plain_items_are_found_in_any_spelling_and_decoded_only_if_one_may_match(admin_client, monkeypatch, exact):
    run_id = over(["Ada", "it's", None, True, 17, 2.5e30, ""])
    spellings = ["'ADA'", '"it\'s"', "None", "True", "17", "2.5e+30", "''"]
    for index, phrase in [*enumerate(spellings), (0, '"ada"'), (0, "\\u0041da"), (2, "null")]:
        assert found(admin_client, run_id, phrase, exact=exact) == [index], phrase
    monkeypatch.setattr(item_search, "codec", None)
    assert found(admin_client, run_id, "'bob'", exact=exact) == []


def test_a_row_that_was_cut_short_finds_its_item(admin_client):
    run_id = over(["a" * 500, "b" * 500])
    assert found(admin_client, run_id, page_of(admin_client, run_id).branches[1].item.line) == [1]


def test_an_empty_list_and_a_number_too_long_to_write_can_be_searched(admin_client):
    assert found(admin_client, over([]), "x") == found(admin_client, over([10**5000]), "no such thing") == []


@pytest.mark.parametrize("exact", ["", "1"])
@pytest.mark.parametrize(
    "item",
    [
        {"user": "ada", "password": "hunter2"},
        CsvRow([("user", "ada"), ("password", "hunter2")]),
        {"user": "ada", 'api"x': "hunter2"},
    ],
    ids=["dict", "row", "odd key"],
)
def test_a_secret_changes_neither_what_is_found_nor_how_far_the_search_gets(admin_client, monkeypatch, item, exact):
    monkeypatch.setattr(item_search, "_BUDGET", 1)
    run_id = over([item] * 1001)
    assert found(admin_client, run_id, "ada", exact=exact)
    for guess in ("hunter2", "'hunter2'", '"hunter2"', "hunter3"):
        assert page_of(admin_client, run_id, item=guess, exact=exact) == ([], 1000)
        assert download(admin_client, url("download_step", run_id, 1), item=guess, exact=exact) == []


def test_a_masked_item_is_found_as_it_is_shown(admin_client):
    run_id = over([{"user": user, "token": "hunter2"} for user in ("ada", "bob")])
    assert found(admin_client, run_id, page_of(admin_client, run_id).branches[1].item.line, exact=1) == [1]


def test_the_download_of_a_secret_list_cannot_be_searched(admin_client):
    address = url("download_step", over(["hunter2", "other"], key="tokens"), 1)
    assert download(admin_client, address, item="hunter2") == download(admin_client, address)


@pytest.mark.parametrize("query", [{"item": "7"}, {"item": "7", "exact": "1"}, {"slowest": "1"}, {"status": "failed"}])
def test_from_branch_keeps_what_has_narrowed_the_list(admin_client, query):
    page = admin_client.get(url("step", over([7, 77, 7]), 1), query).text
    form = re.search(r'<form id="q-jump".*?</form>', page, re.DOTALL)[0]
    assert dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', form)) == query


def test_the_downloads_have_all_the_matches_and_no_more(admin_client, monkeypatch):
    failing = [{"city": city, **BROKEN} for city in ("Oslo & Co", "Bergen", "Oslo & Co AS")]
    run_id = fan_out([*failing, *[{"city": "Oslo & Co"}] * 60], mode="all_settled")
    monkeypatch.setattr(item_search, "_BUDGET", -1)
    offered = links(admin_client, url("step", run_id, 2), item="oslo & co", exact=1)

    def fetched(view):
        (link,) = (link for link in offered if link.partition("?")[0] == url(view, run_id, 2))
        return b"".join(admin_client.get(link).streaming_content).decode("utf-8-sig")

    assert [branch["index"] for branch in json.loads(fetched("download_step"))] == [0, *range(3, 63)]
    assert [row["branch"] for row in csv.DictReader(io.StringIO(fetched("download_failures")))] == ["0"]
