"""The failures of all runs: narrowing them in the admin, and their CSV file."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db.models import F
from django.utils import timezone

from django_queuety import exports
from django_queuety.admin import WorkflowRunAdmin, failures_page
from django_queuety.exports import failures_csv
from django_queuety.models import FailedAttempt, WorkflowRun
from django_queuety.testing import drain
from queuety_celery import PermanentError, UsageError, retry_failed, workflow, workflow_branches, workflow_status
from queuety_celery.values.csv_row import CsvRow

from ..support import handlers
from ..support.admin import BROKEN, fan_out, links, staff_client, text, url
from ..support.agreement import csv_rows
from ..support.unreadable import DEFINITIONS, spoil

pytestmark = pytest.mark.usefixtures("db", "ledger")


def decline(state, item, index):
    raise PermanentError(state.get("why", "Card DÉCLINED"), details={"code": 51, "token": "hunter2"})


def decline_the_item(state):
    decline(state, None, 0)


def declined(items, name="invoices", tags=None, **state):
    run_id = (
        workflow(name).for_each("items", decline, mode="all_settled").dispatch({"items": items, **state}, tags=tags)
    )
    drain()
    return run_id


def sheet(client, **query):
    return csv_rows(client.get(url("download_all_failures"), query))


def runs_in(client, **query):
    """Those of the download, which are also those of the page."""
    found = [int(row["run"]) for row in sheet(client, **query)]
    assert [failure.run.id for failure, _ in client.get(url("failures"), query).context["rows"]] == found
    return found


def move_back(run_id, hours):
    seconds = hours * 3600
    FailedAttempt.objects.filter(run_id=run_id).update(failed_at=F("failed_at") - seconds)
    WorkflowRun.objects.filter(pk=run_id).update(**{name: F(name) - seconds for name in ("created_at", "finished_at")})


def typed(hours_ago):
    return f"{timezone.localtime(datetime.now(UTC) - timedelta(hours=hours_ago)):%Y-%m-%dT%H:%M}"


def test_one_file_has_the_failures_of_all_runs_with_the_fields_of_their_items(admin_client):
    first = declined([{"id": 7, "run": "=x", "password": "hunter2"}])
    second = declined([{"name": "Émile", "id": 8}, "plain"], name="reminders")
    newest, plain, oldest = sheet(admin_client)
    assert (newest["run"], newest["workflow"], newest["step"]) == (str(second), "reminders", "decline")
    assert (newest["id"], newest["name"], newest["item.run"]) == ("8", "Émile", "")
    assert (plain["item"], plain["id"], plain["branch"]) == ("plain", "", "1")
    assert (oldest["run"], oldest["id"], oldest["item.run"]) == (str(first), "7", "'=x")
    assert json.loads(oldest["details"])["code"] == 51 and "hunter2" not in str(oldest)
    assert abs(datetime.fromisoformat(oldest["time"]) - datetime.now(UTC)) < timedelta(minutes=10)
    assert csv_rows(failures_csv([first, second])) == [newest, plain, oldest]
    assert "hunter2" not in text(admin_client, url("failures"))


def test_the_file_is_not_cut_where_the_page_is(admin_client):
    flow = workflow("w").for_each("items", decline, mode="all_settled", max_batch=500)
    flow.dispatch({"items": [*range(1100), {"only": "last"}]})
    drain()
    rows = sheet(admin_client)
    assert [row["branch"] for row in rows] == list(map(str, range(1101))) and rows[-1]["only"] == "last"
    assert "These are the first 25" in text(admin_client, url("failures"))


def test_a_large_file_begins_before_its_end_has_been_read(monkeypatch):
    monkeypatch.setattr(exports, "_READ_FOR_THE_HEADING", 1)
    monkeypatch.setattr("django_queuety.attachments._CHUNK_LENGTH", 1)
    seen = []
    chunks = iter(failures_csv([declined([{"id": 7}] * 9)], reason=lambda kind, message: seen.append(kind) or "No."))
    assert next(chunk for chunk in chunks if b"No." in chunk) and len(seen) < 9


@pytest.mark.parametrize("limit", ["_READ_FOR_THE_HEADING", "MAX_FIELDS"])
def test_a_field_that_has_no_column_is_still_in_the_file(monkeypatch, limit):
    monkeypatch.setattr(exports, limit, 1)
    items = [{"id": 7}, {"id": 8, "late": "é"}]
    run_id = declined(items)
    assert [(row["id"], json.loads(row["item"])) for row in csv_rows(failures_csv([run_id]))] == [
        ("7", items[0]),
        ("8", items[1]),
    ]
    assert csv_rows(failures_csv([run_id], reason=lambda kind, message: "No.")) == [
        {"line": "1", "id": "7", "other_fields": "", "reason": "No."},
        {"line": "2", "id": "8", "other_fields": '{"late": "é"}', "reason": "No."},
    ]


def test_a_page_that_stops_looking_says_so(admin_client, monkeypatch):
    monkeypatch.setattr(failures_page, "_RUNS_EXAMINED", 1)
    declined([1]), declined([2])
    assert "looked through only the newest" in text(admin_client, url("failures")) and len(sheet(admin_client)) == 2


def test_failures_are_narrowed_by_time_workflow_tag_and_error(admin_client, settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    old, night = declined([1], tags={"region": "EU"}), declined([1], why="Timed out")
    new = declined([1], name="reminders")
    move_back(old, 40), move_back(night, 8)
    assert runs_in(admin_client, since=typed(12), until=typed(2)) == [night]
    assert runs_in(admin_client, since=typed(12)) == [new, night]
    assert runs_in(admin_client, until=typed(12)) == runs_in(admin_client, tag="region=eu") == [old]
    assert runs_in(admin_client, workflow="invoices") == [night, old]
    assert runs_in(admin_client, error="card déclined") == [new, old]
    assert runs_in(admin_client, error="PermanentError: timed", workflow="invoices") == [night]
    assert runs_in(admin_client, error="%") == []
    assert f"{url('download_all_failures')}?error=card" in links(admin_client, url("failures"), error="card")


@pytest.mark.parametrize(
    "query", [{"since": "last night"}, {"since": "2030-01-02", "until": "2030-01-01"}, {"run": 2**70}, {"error": "\0"}]
)
def test_a_filter_that_cannot_be_read_gives_the_form_and_no_file(admin_client, query):
    declined([1])
    response = admin_client.get(url("download_all_failures"), query)
    assert not response.streaming and response.context["form"].errors and "DÉCLINED" not in response.text


def test_the_losers_of_a_race_that_was_won_are_left_out(admin_client):
    fan_out([BROKEN, 1], mode="first_success")
    lost = fan_out([BROKEN], mode="first_success")
    assert runs_in(admin_client) == [lost]


def test_a_failed_child_is_counted_once(admin_client, ledger):
    child = workflow("charge").then(decline_the_item)
    run_id = (
        workflow("all").for_each("items", child, mode="all_settled").dispatch({"items": [{"id": 7}]}, tags={"a": "b"})
    )
    drain()
    (branch,) = workflow_branches(run_id)
    for query in ({}, {"workflow": "all"}, {"tag": "a=b"}, {"run": run_id}, {"error": "card"}):
        assert runs_in(admin_client, **query) == [run_id]
    assert len(csv_rows(failures_csv([run_id, branch.child_id]))) == 1
    assert [(row["run"], row["id"]) for row in sheet(admin_client, workflow="charge")] == [(str(branch.child_id), "7")]


def test_a_child_that_another_has_replaced_is_left_out(admin_client, ledger):
    child = workflow("charge", max_attempts=1).then(handlers.step)
    run_id = (
        workflow("all")
        .for_each("items", child, mode="all_settled")
        .dispatch({"items": [1], "scripts": {"step": BROKEN}})
    )
    drain()
    ledger.open_gate("fixed")
    retry_failed(run_id)
    drain()
    assert runs_in(admin_client) == runs_in(admin_client, workflow="charge") == []
    assert workflow_status(next(workflow_branches(run_id)).child_id).unresolved_failures == 0


def test_a_failure_of_last_night_stays_in_its_file_when_it_has_failed_again_today(admin_client):
    move_back(run_id := declined([1]), 8)
    linked = retry_failed(run_id)
    drain()
    assert runs_in(admin_client) == [linked]
    assert [row["retried"] for row in sheet(admin_client, until=typed(2))] == [f"retried in #{linked}, failed"]


def test_a_user_gets_only_the_failures_of_runs_that_they_may_see(admin_client, monkeypatch):
    mine, _ = declined([1], name="mine"), declined([1], name="theirs")
    for view in ("failures", "download_all_failures"):
        assert staff_client("view_branch").get(url(view)).status_code == 403
    everything = WorkflowRunAdmin.get_queryset
    monkeypatch.setattr(WorkflowRunAdmin, "get_queryset", lambda *given: everything(*given).filter(name="mine"))
    assert runs_in(admin_client) == [mine]


def test_a_file_for_the_supplier_has_only_their_fields_and_a_reason():
    response = failures_csv([declined([{"id": 7}])], reason=lambda kind, message: "No.", filename="bad rows.csv")
    assert csv_rows(response) == [{"line": "1", "id": "7", "reason": "No."}]
    assert "bad rows.csv" in response["Content-Disposition"]


def test_the_cells_of_a_csv_row_are_masked_for_all_but_its_supplier():
    run_id = declined([CsvRow({"author": "Tolkien"}.items(), 2, None), {"token": "hunter2"}])
    own, other = csv_rows(failures_csv([run_id], reason=lambda kind, message: "No."))
    assert (own["author"], other["token"].strip("*")) == ("Tolkien", "")
    assert b"Tolkien" not in b"".join(failures_csv([run_id]))


def test_a_suppliers_numbers_come_back_as_they_were_and_formulas_as_text():
    kept = ["007", "+49 (30) 123-45", "-1,5", "1/2"]
    marked = ["=1+1", "+SUM(A1)", "-2+3", "@x", "+1\n=2", "\t=1"]
    rows = csv_rows(failures_csv([declined(kept + marked)], reason=lambda kind, message: "No."))
    assert [row["item"] for row in rows] == kept + [f"'{cell}" for cell in marked]


def test_a_suppliers_file_names_no_line_that_has_not_failed():
    child = workflow("charge").then(handlers.step).then(decline_the_item)
    parent = workflow("all").for_each("items", child, mode="all_settled").then(decline_the_item)
    run_id = parent.dispatch({"items": [{"id": 7}, {"id": 8}]})
    drain()
    rows = csv_rows(failures_csv([run_id], reason=lambda kind, message: "No."))
    assert [(row["line"], row["id"]) for row in rows] == [("1", "7"), ("2", "8"), ("", "")]
    second = list(workflow_branches(run_id))[1].child_id
    assert csv_rows(failures_csv([second], reason=lambda kind, message: "No.")) == [rows[1]]


def test_the_end_of_a_long_error_is_searched_too(admin_client):
    run_id, _ = declined([1], why=f"{'é' * 600} code 51"), declined([1], why="é" * 600)
    assert runs_in(admin_client, error="code 51") == [run_id]


def test_a_workflow_takes_in_the_runs_below_it_at_any_depth(admin_client):
    inner = workflow("inner").for_each("items", decline, mode="all_settled")
    region = workflow("region").then(workflow("shop").then(inner))
    workflow("all").then(region).then(workflow("other").then(inner)).dispatch({"items": [1]})
    drain()
    of_other, of_region = runs_in(admin_client, workflow="all")
    assert runs_in(admin_client, workflow="region") == runs_in(admin_client, workflow="shop") == [of_region]
    assert runs_in(admin_client, workflow="other") == [of_other]


def test_the_failures_of_a_dry_run_are_given_only_when_that_run_is_asked_for(admin_client):
    flow = workflow("invoices").for_each("items", decline, mode="all_settled", atomic=True)
    real, dry = flow.dispatch({"items": [1]}), flow.dispatch({"items": [1]}, dry_run=True)
    drain()
    assert runs_in(admin_client) == runs_in(admin_client, workflow="invoices") == [real]
    assert runs_in(admin_client, run=dry) == [dry] and len(csv_rows(failures_csv([dry]))) == 1


@pytest.mark.parametrize("how", DEFINITIONS)
def test_a_run_whose_definition_cannot_be_read_has_its_failures_without_their_items(admin_client, how):
    sound, spoilt = declined([1]), fan_out([{**BROKEN, "name": "hunter2"}], mode="all_settled")
    spoil(spoilt, how)
    assert runs_in(admin_client) == [spoilt, sound]
    assert "hunter2" not in str(sheet(admin_client)) + text(admin_client, url("failures"))


@pytest.mark.parametrize("which", [0, 1], ids=["the first", "its linked run"])
def test_a_damaged_run_is_named_and_hides_no_other(admin_client, which):
    family = [first := declined([1]), retry_failed(first)]
    sound = declined([2])
    spoil(family[which], "broken state")
    rows = [(int(row["run"]), row["error_type"]) for row in sheet(admin_client)]
    assert rows == [(sound, "PermanentError"), (family[1 - which], "PermanentError"), (family[which], "UnreadableRun")]
    assert f"failures are missing: #{family[which]}." in text(admin_client, url("failures"))
    for address in (url("changelist"), url("change", family[1 - which])):
        assert "invoices" in text(admin_client, address)


def test_times_are_local_without_time_zone_support(admin_client, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Tokyo"
    old, new = declined([1]), declined([2])
    move_back(old, 4)
    assert runs_in(admin_client, since=typed(2)) == [new] and runs_in(admin_client, until=typed(2)) == [old]
    assert sheet(admin_client)[0]["time"].endswith("+09:00")


def test_one_id_in_place_of_a_list_is_refused():
    with pytest.raises(UsageError, match=r"failures_csv\(\['12'\]\)"):
        failures_csv("12")


def test_under_asgi_the_file_is_sent_while_its_failures_are_still_being_read(monkeypatch):
    monkeypatch.setattr(exports, "_READ_FOR_THE_HEADING", 1)
    run_id, worded, worded_at_each_chunk = declined(["x" * 10_000] * 30), [], []

    def download():
        return failures_csv([run_id], reason=lambda *error: worded.append(error) or "no")

    async def serve(response):
        async for chunk in response:  # as Django's ASGI handler does
            worded_at_each_chunk.append((len(worded), chunk))

    async_to_sync(serve)(download())
    counts, chunks = zip(*worded_at_each_chunk, strict=True)
    assert counts[0] < counts[-1] == 30
    assert b"".join(chunks) == b"".join(download())
