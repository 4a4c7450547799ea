import io
import json
from datetime import UTC, date, datetime
from decimal import Decimal
from types import SimpleNamespace

import pytest
from django.db import connection

from django_queuety.management import waiting
from django_queuety.models import WorkflowRun
from django_queuety.testing import drain
from queuety_celery import DatabaseUnavailable, PermanentError, current, workflow, workflow_result, workflow_status

from ..support.command import as_json, queuety

pytestmark = pytest.mark.django_db
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e\x7f"
broken = set()


def process(state, item, index):
    if item in broken:
        raise PermanentError(f"cannot do {item}")
    return current().context.get("tenant", item)


strict = workflow("command_strict").for_each("items", process).register()
tolerant = workflow("command_tolerant").for_each("items", process, mode="all_settled").register()
asks = workflow("command_asks").wait_for_signal("approval", timeout=3600).wait_for_signal("second").register()


@pytest.fixture(autouse=True)
def _nothing_is_broken():
    broken.clear()


class Terminal(io.StringIO):
    def isatty(self):
        return True


def drained(flow, state=None):
    run_id = flow.dispatch(state)
    drain()
    return run_id


@pytest.fixture
def between_polls(transactional_db, monkeypatch):
    """between_polls(action) calls action(number) instead of each pause of --wait, on a clock of its own."""

    def install(action):
        polls = []

        def sleep(seconds):
            polls.append(seconds)
            action(len(polls))

        clock = SimpleNamespace(sleep=sleep, monotonic=lambda: sum(polls))
        monkeypatch.setattr(waiting, "time", clock)
        monkeypatch.setattr("django_queuety.management.commands.queuety.time", clock)

    return install


def test_start_dispatches_with_the_given_state_and_context():
    result = queuety("start", "command_strict", "--state", '{"items": ["é"]}', "--context", '{"tenant": "acme"}')
    run_id = WorkflowRun.objects.get().pk
    assert (result.code, result.out) == (0, f"Started run {run_id} (command_strict).\n")
    drain()
    (entry,) = workflow_result(run_id)["items_results"]["results"]
    assert (entry["item"], entry["output"]) == ("é", "acme")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_state_file_is_read_as_editors_and_powershell_save_it(tmp_path, encoding):
    path = tmp_path / "state.json"
    path.write_bytes('{\r\n  "items": ["Zoë", "東京"]\r\n}\r\n'.encode(encoding))
    run_id = as_json("start", "command_strict", "--state-file", path)["id"]
    assert workflow_status(run_id).state["items"] == ["Zoë", "東京"]


def test_the_state_can_come_from_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b'{"items": [7]}')))
    assert workflow_status(as_json("start", "command_strict", "--state-file", "-")["id"]).state["items"] == [7]


def test_start_honours_an_idempotency_key_and_overlap():
    first = as_json("start", "command_asks", "--idempotency-key", "k")["id"]
    assert as_json("start", "command_asks", "--idempotency-key", "k")["id"] == first
    assert as_json("start", "command_asks", "--overlap", "skip") == {"id": None, "skipped": True}
    assert WorkflowRun.objects.count() == 1


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["start", "nope"], "command_asks, command_strict, command_tolerant"),
        (["start", "command_strict", "--state", "{'a': 1}"], "--state is not valid JSON: Expecting property name"),
        (["start", "command_strict", "--state", ""], "--state is not valid JSON"),
        (["start", "command_strict", "--state", "[" * 100_000], "--state is not valid JSON"),
        (["start", "command_strict", "--state", '{"a": 1, "a": 2}'], "the key 'a' is repeated"),
        (["start", "command_strict", "--state", "[1]"], "--state must be a JSON object"),
        (["start", "command_strict", "--state", "null"], "--state must be a JSON object"),
        (["start", "command_strict", "--context", "3"], "--context must be a JSON object"),
        (["start", "command_strict", "--state-file", "/no/such\nfile"], "cannot be read: No such file"),
        (["start", "command_strict", "--timeout", "3"], "--timeout goes with --wait"),
        (["start", "command_strict", "--wait", "--timeout", "nan"], "0 or more"),
        *(
            ([action, run_id], "There is no workflow run with id")
            for action in ("status", "retry", "cancel", "pause", "resume", "retry-failed")
            for run_id in ("abc", "999999999", "9" * 30)
        ),
        (["signal", "1.5", "approval"], "There is no workflow run with id '1.5'"),
        (["list", "--limit", "0"], "--limit is a number from 1"),
        (["prune", "--older-than", "-1"], "number of days"),
    ],
)
def test_bad_input_gets_one_line_and_starts_nothing(arguments, says):
    result = queuety(*arguments)
    assert (result.code, result.out, result.err) == (1, "", "")
    assert says in result.error
    assert "\n" not in result.error
    assert not WorkflowRun.objects.exists()


def test_a_state_file_in_a_legacy_encoding_is_refused_with_its_line(tmp_path):
    path = tmp_path / "state.json"
    path.write_bytes('{\n"items": ["Zoë"]}'.encode("cp1252"))
    assert "is not valid UTF-8 at line 2" in queuety("start", "command_strict", "--state-file", path).error


def test_status_shows_progress_and_the_first_failures():
    broken.update(range(2, 9))
    run_id = drained(tolerant, {"items": range(10)})
    out = queuety("status", run_id).out
    assert out.startswith(f"Run {run_id} (command_tolerant): completed\n")
    assert f"process [{'#' * 24}] 10/10, 7 failed" in out
    assert "branch 2: PermanentError: cannot do 2" in out
    facts = as_json("status", run_id)
    assert facts["progress"] == {
        "step": "process",
        "total": 10,
        "succeeded": 3,
        "failed": 7,
        "superseded": 0,
        "skipped": 0,
        "running": 0,
        "retrying": 0,
        "last_error": "PermanentError: cannot do 8",
        "rate": None,
        "eta": None,
        "estimated_total": None,
        "more_to_read": False,
        "done": 10,
    }
    assert [failure["index"] for failure in facts["failures"]] == [2, 3, 4, 5, 6]
    assert datetime.fromisoformat(facts["finished_at"]) == workflow_status(run_id).finished_at
    assert "state" not in facts


def test_status_prints_any_state_as_strict_json():
    state = {"day": date(2030, 1, 31), "at": datetime(2030, 1, 31, tzinfo=UTC), "sum": Decimal("1.10")}
    run_id = asks.dispatch({**state, "raw": b"\xff", "odd": float("nan"), "by id": {1: None}})
    assert as_json("status", run_id, "--show-state")["state"] == {
        "day": "2030-01-31",
        "at": "2030-01-31T00:00:00+00:00",
        "sum": "1.10",
        "raw": "/w==",
        "odd": "NaN",
        "by id": {"1": None},
    }
    assert '"sum": "1.10"' in queuety("status", run_id, "--show-state").out


def test_status_names_the_queue_of_a_run_that_no_worker_has_picked_up():
    run_id = workflow("routed", queue="reports").for_each("items", process).dispatch({"items": [1]})
    assert "No worker has picked up step 'process'. It waits on the queue 'reports'" in queuety("status", run_id).out
    assert as_json("status", run_id)["unclaimed_queue"] == "reports"
    drain()
    assert "No worker" not in queuety("status", run_id).out


def test_users_text_cannot_steer_the_terminal(between_polls):
    broken.add(ESCAPES)
    between_polls(lambda poll: drain())
    state = json.dumps({"items": [ESCAPES], ESCAPES: 1})
    results = [queuety("start", "command_strict", "--state", state, "--wait")]
    run_id = WorkflowRun.objects.get().pk
    for arguments in (["status", run_id, "--show-state"], ["start", ESCAPES], ["cancel", ESCAPES]):
        results += [queuety(*arguments), queuety(*arguments, "--json")]
    for result in results:
        text = f"{result.out}{result.err}{result.error}"
        assert "title" in text
        assert text.replace("\n", "").isprintable()


def test_list_filters_and_shows_the_newest_first():
    broken.add(1)
    failed, completed = drained(strict, {"items": [1]}), drained(tolerant, {"items": [1, 2]})
    parent = drained(workflow("command_parent").then(asks))

    def ids(*arguments):
        return [run["id"] for run in as_json("list", *arguments)]

    assert ids() == [parent, completed, failed]
    assert ids("--children", "--limit", 2) == [parent + 1, parent]
    assert ids("--status", "failed", "--status", "completed") == [completed, failed]
    assert ids("--name", "command_strict") == [failed]
    assert queuety("list", "--name", "nul\0 \udcff").out == "No runs.\n"
    header, *rows = queuety("list").out.splitlines()
    assert header.split() == ["ID", "WORKFLOW", "STATUS", "STEP", "PROGRESS", "STARTED"]
    assert " ".join(rows[1].split()).startswith(
        f"{completed} command_tolerant completed (failed items) process 2/2, 1 failed"
    )


def test_retry_goes_on_past_a_run_that_refuses():
    broken.add(1)
    first, completed, last = (drained(strict, {"items": [item]}) for item in (1, 2, 1))
    broken.clear()
    result = queuety("retry", first, completed, last)
    assert result.out == f"Retrying run {first}.\nRetrying run {last}.\n"
    assert (result.code, result.error) == (1, f"Run {completed} is completed; only a failed run can be retried.")
    drain()
    assert {workflow_status(run_id).status for run_id in (first, last)} == {"completed"}
    assert as_json("retry", completed) == [{"id": completed, "changed": False, "refused": result.error}]


def test_pause_resume_and_cancel_say_whether_they_changed_anything():
    run_id = strict.dispatch({"items": [1]})
    for action, says, status in [
        ("pause", f"Paused run {run_id}.", "paused"),
        ("pause", f"Run {run_id} is paused: nothing to pause.", "paused"),
        ("resume", f"Resumed run {run_id}.", "running"),
        ("cancel", f"Cancelled run {run_id}.", "cancelled"),
    ]:
        result = queuety(action, run_id)
        assert (result.code, result.out, workflow_status(run_id).status) == (0, f"{says}\n", status)
    (entry,) = as_json("cancel", run_id)
    assert (entry["id"], entry["changed"], entry["status"]) == (run_id, False, "cancelled")


def test_retry_failed_starts_one_linked_run_over_the_failures():
    broken.add("b")
    run_id = drained(tolerant, {"items": ["a", "b"]})
    broken.clear()
    linked = as_json("retry-failed", run_id, "--step", "process")
    assert linked["source_id"] == run_id
    assert queuety("retry-failed", run_id).out == f"Run {linked['id']} retries the failures of run {run_id}.\n"
    drain()
    assert [entry["item"] for entry in workflow_result(linked["id"])["items_results"]["results"]] == ["b"]
    assert "has no failed branches" in queuety("retry-failed", linked["id"]).error


def test_signal_ends_the_wait_that_status_shows():
    run_id = drained(asks)
    assert "waiting for the signal 'approval' until 20" in queuety("status", run_id).out
    token = as_json("status", run_id)["wait_token"]
    assert queuety("signal", run_id, "approval", "--payload", '["yes"]', "--token", token).code == 0
    assert workflow_status(run_id).state["approval"] == ["yes"]
    assert "is over" in queuety("signal", run_id, "approval", "--token", token).error
    assert "the signal was dropped" in queuety("signal", run_id, "approval").error
    assert "It waits for: approval, second" in queuety("signal", run_id, "aproval").error


def test_sweep_acts_on_a_timer_that_is_due():
    run_id = workflow("late").must_complete_within(seconds=60).wait_for_signal("never").dispatch()
    WorkflowRun.objects.update(deadline=1, due_at=1)
    assert as_json("sweep") == {"reaped": 0, "due": 1, "resent": 0, "more": False}
    assert workflow_status(run_id).status == "failed"


def test_prune_spares_failed_runs_unless_told():
    broken.add(1)
    drained(strict, {"items": [1]})
    drained(strict, {"items": [2]})
    live = strict.dispatch({"items": [2]})
    assert as_json("prune", "--older-than", 1) == {"runs": 0, "spared": 0, "dry_run": False}
    assert queuety("prune", "--older-than", 0, "--dry-run").out.startswith("Would delete 1 run(s).")
    assert queuety("prune", "--older-than", 0).out.startswith("Deleted 1 run(s).\nSpared 1 old run(s): failed")
    assert queuety("prune", "--older-than", 0, "--include-failed").out == "Deleted 1 run(s).\n"
    assert WorkflowRun.objects.get().pk == live


def test_wait_shows_a_bar_and_keeps_standard_output_for_json(between_polls):
    between_polls(lambda poll: drain())
    result = queuety("start", "command_strict", "--state", '{"items": [1, 2]}', "--wait", "--json")
    assert (result.code, json.loads(result.out)["status"]) == (0, "completed")
    assert result.err == f"[{'.' * 24}] 0/2  process: running (no_worker)\n[{'#' * 24}] 2/2  completed\n"


def test_on_a_terminal_the_bar_is_one_line_that_is_redrawn(between_polls):
    between_polls(lambda poll: poll == 3 and drain())
    result = queuety("start", "command_strict", "--state", '{"items": [1, 2]}', "--wait", stderr=Terminal())
    assert result.err == f"\r[{'.' * 24}] 0/2  process: running (no_worker)\r[{'#' * 24}] 2/2  completed{' ' * 19}\n"
    assert result.out.endswith(" completed.\n")


def test_wait_fails_for_a_failed_or_cancelled_run_and_follows_a_retry(between_polls):
    between_polls(lambda poll: drain())
    broken.add(1)
    result = queuety("start", "command_strict", "--state", '{"items": [1]}', "--wait")
    run_id = WorkflowRun.objects.get().pk
    assert result.code == 1
    assert result.error.startswith(f"Run {run_id} failed.") and result.error.endswith("cannot do 1")
    assert queuety("status", run_id).code == 0
    broken.clear()
    assert queuety("retry", run_id, "--wait").out == f"Retrying run {run_id}.\nRun {run_id} completed.\n"
    cancelled = asks.dispatch()
    queuety("cancel", cancelled)
    assert queuety("status", cancelled, "--wait").error == f"Run {cancelled} was cancelled."


@pytest.mark.parametrize(("polls", "notices"), [(5, 0), (100, 1)])
def test_wait_says_once_that_no_worker_has_come_but_not_for_a_moments_gap(between_polls, polls, notices):
    between_polls(lambda poll: poll == polls and drain())
    result = queuety("start", "command_strict", "--state", '{"items": [1]}', "--wait")
    assert (result.code, result.err.count("No worker has picked up")) == (0, notices)


def test_a_timeout_or_ctrl_c_stops_the_wait_and_not_the_run(between_polls):
    def interrupt(poll):
        raise KeyboardInterrupt

    run_id = strict.dispatch({"items": [1]})
    between_polls(lambda poll: None)
    result = queuety("status", run_id, "--wait", "--timeout", 1)
    assert result.code == 3
    assert "No worker has picked up" in result.err
    between_polls(interrupt)
    assert queuety("status", run_id, "--wait").code == 130
    assert workflow_status(run_id).status == "running"


def test_wait_outlasts_a_database_outage(between_polls, monkeypatch):
    def unavailable(run_id):
        raise DatabaseUnavailable("connection refused")

    run_id = drained(strict, {"items": [1]})
    monkeypatch.setattr(waiting, "workflow_status", unavailable)
    between_polls(lambda poll: poll == 5 and monkeypatch.setattr(waiting, "workflow_status", workflow_status))
    result = queuety("status", run_id, "--wait")
    assert (result.code, result.err.count("Waiting for the database: connection refused")) == (0, 1)


def test_wait_refuses_to_hang_inside_a_transaction():
    assert "inside a transaction" in queuety("start", "command_strict", "--state", '{"items": [1]}', "--wait").error


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(
    "arguments", [["list"], ["status", 1], ["start", "command_asks"], ["prune", "--older-than", 1]]
)
def test_a_forgotten_migrate_is_named(arguments):
    with connection.cursor() as cursor:
        cursor.execute("ALTER TABLE queuety_run RENAME TO queuety_hidden")
        try:
            assert "Run `manage.py migrate`" in queuety(*arguments).error
        finally:
            cursor.execute("ALTER TABLE queuety_hidden RENAME TO queuety_run")


def test_the_command_leads_from_tolerated_failures_to_their_items_and_the_right_retry():
    broken.update("bcdefgh")
    run_id = drained(tolerant, {"items": list("abcdefgh")})
    assert "and 2 more. --failures" in queuety("status", run_id).out
    assert 'branch 7 (item "h"): PermanentError' in queuety("status", run_id, "--failures").out
    assert [failure["item"] for failure in as_json("status", run_id, "--failures")["failures"]] == list("bcdefgh")
    assert "queuety retry-failed" in queuety("retry", run_id).error

    broken.difference_update("bcdefg")
    linked = as_json("retry-failed", run_id)["id"]
    drain()
    assert f"use `queuety retry-failed {linked}`" in queuety("retry-failed", run_id).out
    assert f"by run {linked}, which is completed" in queuety("status", run_id).out


def test_the_command_says_what_a_stuck_or_failed_run_needs_next():
    broken.add("b")
    flow = workflow("strict").for_each("items", process)
    run_id = flow.dispatch({"items": ["a", "b"]})
    assert "'typo'" in queuety("update", run_id, "--queue", "typo").out
    assert "running (no_worker)" in queuety("list").out
    drain()
    assert "Use `queuety retry`" in queuety("retry-failed", run_id).error
    assert f"continues after `queuety retry {run_id}`" in queuety("skip", run_id).out
