"""Finding what needs a person, and searching runs and items."""

import pytest
from django.urls import reverse

from django_queuety.admin import item_search, run_list
from django_queuety.testing import drain
from queuety_celery import (
    PermanentError,
    cancel_workflow,
    pause_workflow,
    retry_failed,
    retry_workflow,
    workflow,
    workflow_branches,
)
from queuety_celery.backend import get_backend
from queuety_celery.engine.flow import stopping

from ..support import handlers, letters
from ..support.admin import BROKEN, fan_out, listed, text, url
from ..support.runs import Slots

pytestmark = pytest.mark.usefixtures("db", "ledger")
BRANCH_LIST = "admin:django_queuety_branch_changelist"


def fail_as_told(state, item, index):
    raise type(item[0], (PermanentError,), {})(item[1])


def needs(client):
    return {kind: count for kind, _, count in client.get(url("changelist")).context["cl"].needs}


def red_counts(client):
    return {run.pk: run.failed_branches for run in client.get(url("changelist")).context["cl"].result_list}


def a_worker_consumes(*queues):
    get_backend().inline_store.write_unlocked(lambda db: db.note_worker("test", queues, 3600))


def test_what_needs_a_person_is_counted_listed_and_explained(admin_client):
    failed, tolerated = fan_out([BROKEN]), fan_out([BROKEN], mode="all_settled")
    fan_out([1]), fan_out([BROKEN, 1], mode="first_success")
    a_worker_consumes("celery")
    dead = workflow("dead").then(handlers.step, queue="typo").dispatch()
    parent = workflow("parent").then(workflow("child").then(handlers.step, queue="typo")).dispatch()
    Slots(parent).claim()
    missing = Slots(workflow("missing").then(handlers.step).dispatch())
    missing.engine.decide(missing.run_id, action=lambda txn: stopping.handler_missing(txn, 1, "gone", 300))
    healthy = [fan_out([1], run=False) for _ in range(13)]
    pause_workflow(workflow("paused").then(handlers.step, queue="typo").dispatch())

    assert needs(admin_client) == {"failed": 1, "tolerated": 1, "stuck": 3, "late": 0}
    assert listed(admin_client, needs="stuck") == [missing.run_id, parent, dead]
    assert listed(admin_client, needs="any") == [missing.run_id, parent, dead, tolerated, failed]
    page = text(admin_client, url("changelist"))
    assert "1 failed 1 completed with failed items 3 stuck" in page
    assert "Workers cannot import tests.support.handlers.step" in page and page.count("No worker") == 2
    a_worker_consumes()
    assert set(listed(admin_client, needs="stuck")) == {missing.run_id, parent, dead, *healthy}


def test_a_row_shows_the_rate_and_the_time_left(admin_client):
    slots = Slots(workflow("w").for_each("items", handlers.echo).dispatch({"items": range(100)}))
    slots.succeed(slots.claim())
    slots.claim()
    a_worker_consumes("celery")
    for address in (url("changelist"), url("change", slots.run_id), url("step", slots.run_id, 1)):
        assert " left" in text(admin_client, address)


def test_tolerated_failures_stop_counting_once_they_are_retried(admin_client, ledger):
    run_id = fan_out([BROKEN, BROKEN], mode="all_settled")
    cancel_workflow(retry_failed(run_id))
    assert (needs(admin_client)["tolerated"], red_counts(admin_client)[run_id]) == (1, 2)
    linked = retry_failed(run_id)
    drain()
    assert listed(admin_client, needs="tolerated") == [linked]
    ledger.open_gate("fixed")
    retry_failed(linked)
    drain()
    assert needs(admin_client)["tolerated"] == 0 and not any(red_counts(admin_client).values())


@pytest.mark.parametrize("mode", ["all", "all_settled"])
def test_a_child_that_has_completed_by_its_own_retry_is_not_shown_as_failed(admin_client, ledger, mode):
    child = workflow("child", max_attempts=1).then(handlers.step)
    run_id = workflow("w").for_each("items", child, mode=mode).dispatch({"items": [1], "scripts": {"step": BROKEN}})
    drain()
    ledger.open_gate("fixed")
    retry_workflow(next(workflow_branches(run_id)).child_id)
    drain()
    assert "1 failed (1 since resolved)" in text(admin_client, url("change", run_id))
    assert "0 retried in #" in text(admin_client, url("step", run_id, 1))
    assert red_counts(admin_client) == {run_id: 0} and needs(admin_client)["tolerated"] == 0


def test_runs_are_found_by_tag_by_printed_name_and_by_any_branchs_error(admin_client):
    flow = workflow("index_site").for_each("items", fail_as_told, mode="all_settled")
    errors = [["CardError", "Card DECLINED"], ["ConnectionError", "the cluster hung up"], ["E", "100% ж answered 503"]]
    troubled = flow.dispatch({"items": errors}, tags={"order": 987654, "customer": "Ada King"})
    other = flow.dispatch({"items": [["E", "hung"]]}, tags={"invoice": 987654})
    drain()
    terms = ["declined", "ConnectionError", "hung up", '"cluster hung"', "503", "0%", "Ж", "order=987654", "Ada King"]
    for term in [*terms, f"index_site #{troubled}", f"#{troubled}", "index_site declined"]:
        assert listed(admin_client, q=term) == [troubled], term
    assert listed(admin_client, q="987654") == [other, troubled]
    assert listed(admin_client, q=f"other_name #{troubled}") == listed(admin_client, q="h_ng") == []


@pytest.mark.parametrize("remembered", [1000, 70], ids=["few matches", "many matches"])
def test_a_search_pages_through_its_matches_newest_first(admin_client, monkeypatch, remembered):
    monkeypatch.setattr(run_list, "_NEWEST_MATCHES", remembered)
    newest_first = [workflow("wanted").delay(60).dispatch() for _ in range(110)][::-1]
    workflow("other").delay(60).dispatch()
    assert listed(admin_client, q="wanted") + listed(admin_client, q="wanted", p=2) == newest_first[:100]
    assert listed(admin_client, q="wanted", o=6) == newest_first[::-1][:50]


@pytest.mark.parametrize("term", ["word " * 1200, "x" * 5000], ids=["words", "length"])
def test_a_search_that_is_too_long_says_so(admin_client, term):
    assert "A search takes at most" in text(admin_client, url("changelist"), q=term)


def test_filtering_by_a_child_workflows_name_lists_the_children(admin_client):
    workflow("parent").for_each("items", workflow("child").then(handlers.step)).dispatch({"items": [1, 2]})
    drain()
    assert len(listed(admin_client, name="child")) == 2


def test_the_branches_list_has_items_and_the_branches_that_are_running(admin_client):
    slots = Slots(workflow("w").for_each("items", handlers.echo).dispatch({"items": ["ant", "bee", "cat"]}))
    slots.succeed(slots.claim())
    slots.claim()
    assert "Branch 0 succeeded w" in (page := text(admin_client, reverse(BRANCH_LIST))) and "'ant'" in page
    running = text(admin_client, reverse(BRANCH_LIST), status__exact="running")
    assert f"Branch 1 running w #{slots.run_id} echo 'bee' 1" in running and "'cat'" not in running
    assert "'bee'" not in text(admin_client, reverse(BRANCH_LIST), status__exact="running", q=slots.run_id + 1)


def test_the_read_of_a_page_is_not_a_running_branch(admin_client):
    assert Slots(letters.over_letters(run=False)).claim()
    assert not admin_client.get(reverse(BRANCH_LIST), {"status__exact": "running"}).context["cl"].result_list


def found(client, run_id, phrase, number=1, **query):
    page = client.get(url("step", run_id, number), {"item": phrase, **query}).context["page"]
    return [branch.row.index for branch in page.branches], page.next_start


def over(items, key="items"):
    return workflow("w").for_each(key, handlers.echo).dispatch({key: items})


@pytest.mark.parametrize("has_run", [False, True])
def test_a_branch_is_found_by_its_item(admin_client, has_run):
    urls = [f"https://example.com/articles/{number * 337 % 1000}" for number in range(1000)]
    run_id = over([*urls, {"city": "Malmö", "note": 'say "hi"'}])
    if has_run:
        drain()
    assert found(admin_client, run_id, "Articles/777") == ([urls.index("https://example.com/articles/777")], None)
    assert found(admin_client, run_id, "malmö") == found(admin_client, run_id, '"hi"') == ([1000], None)
    assert found(admin_client, run_id, "example") == (list(range(50)), 50)
    assert found(admin_client, run_id, "example", start=990) == (list(range(990, 1000)), None)
    assert found(admin_client, run_id, "%") == ([], None)


def test_the_items_of_a_source_and_of_a_short_list_are_searched_too(admin_client):
    assert found(admin_client, letters.over_letters(), "w") == ([22], None)
    assert found(admin_client, over([7, 77, 8]), "7") == ([0, 1], None)


def test_a_search_of_very_many_items_goes_on_where_it_stopped(admin_client, monkeypatch):
    monkeypatch.setattr(item_search, "_BUDGET", 1)
    run_id = over([f"{number:0>1000}" for number in range(600)])
    indexes, start = found(admin_client, run_id, "0599")
    assert not indexes and 0 < start < 599
    while start is not None:
        indexes, start = found(admin_client, run_id, "0599", start=start)
    assert indexes == [599]


def test_no_search_finds_a_masked_value(admin_client, monkeypatch):
    monkeypatch.setattr(item_search, "_BUDGET", 1)
    items = [{"user": "ada" * 300, "deep": [{"Password": "hunter2", 'api"key': "hunter2"}]}] * 600
    run_id, secret_list = over(items), over(["hunter2"], key="tokens")
    assert found(admin_client, run_id, "ada")[0]
    assert found(admin_client, run_id, "hunter") == found(admin_client, run_id, "no such thing")
    assert found(admin_client, secret_list, "hunter") == found(admin_client, secret_list, "no such thing")
    assert 'name="item"' not in admin_client.get(url("step", secret_list, 1)).text
    assert listed(admin_client, q="hunter") == []
