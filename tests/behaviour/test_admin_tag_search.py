"""Finding runs by a tag, however it is typed."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_queuety.admin.run_search import tagged
from django_queuety.models import WorkflowRun
from queuety_celery import workflow

from ..support.admin import listed

pytestmark = pytest.mark.django_db


def with_tags(tags, name="flow"):
    return workflow(name).delay(60).dispatch(tags=tags)


def having(text):
    return list(WorkflowRun.objects.filter(tagged(text)).order_by("-pk").values_list("pk", flat=True))


@pytest.mark.parametrize(
    ("tags", "terms"),
    [
        (
            {"ticket": 987654},
            ["ticket 987654", "ticket:987654", "Ticket=987654", "ticket: 987654", "TICKET = 987654", "ticket #987654"],
        ),
        ({"case": "SUP-77"}, ["sup-77", "Sup-77", "case sup-77", " CASE:sUp-77 "]),
        ({"Customer": "Émile McÖrn"}, ["émile mcörn", "customer ÉMILE MCÖRN", 'customer="émile mcörn"']),
        ({"город": "СПб"}, ["спб", "Город спб"]),
        (
            {"shop:order id": "a=b: (c) 100% [d]\\ 🙂"},
            ["A=B: (C) 100% [D]\\ 🙂", "Shop:Order ID=a=b: (c) 100% [d]\\ 🙂"],
        ),
    ],
    ids=["separators", "case", "accents", "cyrillic", "punctuation"],
)
def test_a_tag_is_found_however_it_is_typed(admin_client, tags, terms):
    run_id = with_tags(tags)
    with_tags({name: f"{value}0" for name, value in tags.items()})
    for term in terms:
        assert having(term) == listed(admin_client, q=term) == [run_id], term


def test_a_name_narrows_the_search_and_other_words_do_too(admin_client):
    refund, order = with_tags({"ticket": 987654}, "refund"), with_tags({"ticket": 987654, "shop": "Oslo"}, "order")
    invoice = with_tags({"invoice": 987654})
    assert listed(admin_client, q="987654") == [invoice, order, refund]
    assert listed(admin_client, q="ticket 987654") == [order, refund]
    assert listed(admin_client, q="refund ticket 987654") == listed(admin_client, q="Ticket: 987654 refund") == [refund]
    assert listed(admin_client, q="shop oslo ticket 987654") == [order]
    assert listed(admin_client, q="shop 987654") == []


def test_values_that_differ_only_in_case_are_all_found():
    runs = [with_tags({"case": value}) for value in ("SUP-77", "sup-77", "Sup-77")]
    assert having("sUP-77") == runs[::-1]


@pytest.mark.parametrize(
    "text",
    ["", " ", "=", "ticket=", "=7", "'", "\0", "\ud800", ".", ".*", "x" * 500, "a:" * 250],
    ids=lambda text: ascii(text)[:12],
)
def test_a_text_that_means_no_tag_matches_no_run(text):
    with_tags({"ticket": 7})
    assert having(text) == []


def test_a_secret_tag_is_not_found_by_its_value(admin_client):
    with_tags({"api_key": "hunter2", "Password": "hunter2"})
    for term in ("hunter2", "HUNTER2", "api_key=hunter2", "api_key hunter2", "password:hunter2", "flow hunter2"):
        assert having(term) == listed(admin_client, q=term) == [], term
    visible = with_tags({"nickname": "hunter2"})
    assert having("hunter2") == [visible] and having("api_key=hunter2") == []


def test_a_right_guess_at_a_secret_takes_the_same_queries_as_a_wrong_one():
    with_tags({"api_key": "111"})
    queries = []
    for guess in ("111", "222"):
        with CaptureQueriesContext(connection) as captured:
            having(guess)
        queries.append([query["sql"].replace(guess, "") for query in captured])
    assert queries[0] == queries[1]


def test_the_longest_search_that_is_allowed_is_answered(admin_client):
    with_tags({"ticket": 7})
    words = [":".join(f"{first}{second}" for second in "abcdefghijkl") for first in "mnopqrst"]
    assert listed(admin_client, q=" ".join(words)) == []
