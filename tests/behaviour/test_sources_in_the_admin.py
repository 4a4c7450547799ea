"""What the admin shows of sources and chunks."""

import re

import pytest

from django_queuety.models import WorkflowRun
from django_queuety.sources import rows
from django_queuety.testing import drain
from queuety_celery import paged, pause_workflow, workflow, workflow_status
from queuety_celery.records.branches import Failed, Failure
from queuety_celery.records.sources import PageRead
from testproject.backfill.models import Account

from ..support import letters
from ..support.admin import download, links, press, text, url
from ..support.letters import broken, over_letters
from ..support.runs import Slots

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def _nothing_is_broken():
    broken.clear()


def accounts(state):
    return Account.objects.all()


def close_the_rest(state, chunk):
    Account.objects.filter(pk__gt=chunk[-1].pk).delete()


def with_a_secret(state, item, index):
    return {"password": "hunter2", "letter": item}


def with_a_page_read(estimate=None, **options):
    """A run whose source has given ten items and has more, with no branch started."""
    slots = Slots(over_letters(run=False, **options))
    slots.report(slots.claim(), PageRead(0, ['"a"'] * 10, "10", estimate))
    return slots


def bar_width(client, address):
    widths = re.findall(r'<rect class="q-\w+" x="[^"]*" width="([\d.]+)%"', client.get(address).content.decode())
    return round(sum(map(float, widths)))


@pytest.mark.parametrize(
    ("estimate", "says", "listed", "width"),
    [
        (40, "10 items read so far, of about 40.", "0 of about 40", 25),
        (None, "10 items read so far.", "0 of 10 read so far", 100),
        (4, "10 items read so far.", "0 of 10 read so far", 100),
    ],
)
def test_a_source_that_is_being_read_shows_how_far_it_is(admin_client, estimate, says, listed, width):
    run_id = with_a_page_read(estimate).run_id
    for page in (url("change", run_id), url("step", run_id, 1)):
        assert f"Still reading: {says}" in text(admin_client, page)
        assert bar_width(admin_client, page) == width
    assert "10 branches so far" in text(admin_client, url("change", run_id))
    assert listed in text(admin_client, url("changelist"))
    pause_workflow(run_id)
    assert f"Reading is paused: {says}" in text(admin_client, url("change", run_id))


def test_a_source_that_has_ended_shows_its_items_and_options(admin_client):
    run_id = over_letters(chunk_size=4)
    page = text(admin_client, url("change", run_id))
    assert f"shout_all over paged({letters.__name__}.read) all must succeed" in page and "chunk_size=4" in page
    assert "26 branches in all" in page and "read so far" not in page and "keep_results" not in page
    assert re.search(r"25 succeeded 'z' 1 [\d.]+ m?s 'Z'", text(admin_client, url("step", run_id, 1)))
    assert "Item 'm' Output 'M'" in text(admin_client, url("branch", run_id, 1, 12))
    assert [branch["item"] for branch in download(admin_client, url("download_state", run_id))["done"]] == list(
        letters.LETTERS
    )


def test_the_read_of_a_page_is_not_shown_as_a_branch(admin_client):
    slots = with_a_page_read(chunk_size=4)
    firsts = sorted((leased.kind, leased.first) for leased in iter(slots.claim, None))
    assert firsts == [("fresh", 0), ("fresh", 4), ("read", 1)]
    assert "8 running 2 pending" in text(admin_client, url("change", slots.run_id))
    step = url("step", slots.run_id, 1)
    assert "8 running 2 pending" in text(admin_client, step)
    for query, count in (({}, 10), ({"status": "running"}, 8)):
        listed = download(admin_client, url("download_step", slots.run_id, 1), **query)
        assert [branch["index"] for branch in listed] == list(range(count))
        assert len([link for link in links(admin_client, step, **query) if "/branches/" in link]) == count


def test_a_source_out_of_attempts_shows_its_traceback_and_retry_goes_on_from_that_page(admin_client):
    broken.add(20)
    run_id = over_letters()
    for address in (url("change", run_id), url("step", run_id, 1)):
        page = text(admin_client, address)
        assert "Page 3 of the source could not be read ConnectionError: no letters after 20 Traceback" in page
        assert "Reading has stopped: 20 items read so far" in page and "Branch -" not in page
    assert "Retry Goes on reading the source at page 3;" in text(admin_client, url("change", run_id))
    broken.clear()
    press(admin_client, url("retry", run_id))
    drain()
    assert workflow_status(run_id).progress.succeeded == 26
    assert "could not be read" not in text(admin_client, url("change", run_id))
    step = text(admin_client, url("step", run_id, 1))
    assert re.findall(r"Page 3, attempt (\d)", step) == ["2", "1"] and "in read raise ConnectionError" in step


def test_a_read_that_will_be_tried_again_shows_why_and_when(admin_client):
    slots = Slots(over_letters(run=False, backoff=[3600]))
    slots.report(slots.claim(), Failed(0, Failure("ConnectionError", "refused")))
    page = text(admin_client, url("change", slots.run_id))
    assert "Page 1 of the source could not be read ConnectionError: refused" in page
    assert "The next attempt is due in" in page


def test_rows_that_have_gone_are_shown_as_skipped(admin_client):
    Account.objects.bulk_create(Account(pk=key) for key in range(101, 106))
    run_id = workflow("gone").for_each(rows(accounts), close_the_rest, chunk_size=2).dispatch()
    drain()
    page = text(admin_client, url("change", run_id))
    assert f"over rows({__name__}.accounts)" in page
    assert "2 succeeded 3 skipped 5 branches in all" in page
    listed = text(admin_client, url("step", run_id, 1), status="skipped")
    assert re.findall(r"\d skipped (10\d)", listed) == ["103", "104", "105"]


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_a_step_that_keeps_no_results_lists_its_failures_and_can_retry_them(admin_client, chunk_size):
    broken.update("lz")
    run_id = over_letters(mode="all_settled", keep_results=False, chunk_size=chunk_size)
    page = text(admin_client, url("change", run_id))
    assert "keep_results=False" in page and "24 succeeded 2 failed" in page and "Branch 11 'l'" in page
    assert "counted but not listed" in text(admin_client, url("step", run_id, 1))
    assert [branch["item"] for branch in download(admin_client, url("download_step", run_id, 1))] == ["l", "z"]
    for view in ("branch", "download_branch"):
        assert admin_client.get(url(view, run_id, 1, 0)).status_code == 404
    broken.remove("l")
    press(admin_client, url("retry_failed", run_id), step="work")
    drain()
    linked = WorkflowRun.objects.get(source=run_id).pk
    assert "1 succeeded 1 failed 2 branches in all" in text(admin_client, url("change", linked))
    assert "25 failed 'z'" in text(admin_client, url("step", linked, 1))


def test_retry_says_that_successes_which_left_no_result_are_not_repeated(admin_client):
    broken.add("z")
    run_id = over_letters(keep_results=False)
    assert "Re-runs 1 failed branch; does not repeat the 25 that succeeded." in text(
        admin_client, url("change", run_id)
    )
    broken.clear()
    press(admin_client, url("retry", run_id))
    drain()
    assert workflow_status(run_id).status == "completed"


def test_the_results_of_a_childs_source_download_masked_and_a_part_at_a_time(admin_client, monkeypatch):
    monkeypatch.setattr("django_queuety.attachments._CHUNK_LENGTH", 1)
    child = workflow("child").for_each(paged(letters.read), with_a_secret, "done")
    run_id = workflow("parent").for_each("items", child).dispatch({"items": [0]})
    drain()
    for address in (url("download_step", run_id, 1), url("download_branch", run_id, 1, 0)):
        found = download(admin_client, address)
        results = (found[0] if isinstance(found, list) else found)["output"]["done"]["results"]
        assert [result["output"]["letter"] for result in results] == list(letters.LETTERS)
        assert "hunter2" not in str(found)

    loaded = letters.watch_loads(monkeypatch)
    next(chunk for chunk in admin_client.get(address).streaming_content if b'"index":1,' in chunk)
    assert 0 < max(loaded) < 6


def test_a_progress_page_gets_the_estimate_only_until_the_source_has_ended():
    run_id = with_a_page_read(1000).run_id
    assert workflow_status(run_id).as_dict()["progress"]["estimated_total"] == 1000
    drain()
    progress = workflow_status(run_id).as_dict()["progress"]
    assert (progress["more_to_read"], progress["estimated_total"]) == (False, None)
