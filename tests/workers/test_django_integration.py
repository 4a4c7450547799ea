"""The command line, signals and middleware, each in processes of its own."""

import json
import signal

import pytest

from django_queuety.models import WorkflowRun
from queuety_celery import workflow, workflow_branches, workflow_result

from ..support import handlers, tenants
from ..support.ledger import wait_until
from ..support.scheduled import INCLUDED, nightly


def manage(rig, *arguments):
    # As an installed app, the module is imported when Django starts.
    apps = ["django_queuety", "tests.support.scheduled"]
    return rig.start("testproject.manage", "queuety", *arguments, INSTALLED_APPS=apps)


def test_the_command_waits_for_a_worker_and_exits_as_the_run_ends(rig, ledger):
    state = json.dumps({"items": [1, 2, {"broken_until": "fixed"}]})
    started = manage(rig, "start", nightly.name, "--state", state, "--wait")
    wait_until(lambda: f"It waits on the queue {rig.queue()!r}" in started.log, 120, "the notice")
    rig.worker(*INCLUDED)
    assert started.popen.wait(60) == 1
    run_id = WorkflowRun.objects.get().pk
    assert started.log.splitlines()[-1].startswith(f"CommandError: Run {run_id} failed.")

    ledger.open_gate("fixed")
    retried = manage(rig, "retry", str(run_id), "--wait")
    assert retried.popen.wait(120) == 0
    assert retried.log.endswith(f"[{'#' * 24}] 3/3  completed\nRun {run_id} completed.\n")


def test_start_gets_its_message_out_before_it_exits(rig_on_each_broker):
    assert manage(rig_on_each_broker, "start", nightly.name, "--state", '{"items": [1]}').popen.wait(120) == 0
    wait_until(lambda: rig_on_each_broker.queue_length() == 1, 10, "the message")


def test_a_mistake_is_one_line_and_ctrl_c_no_traceback(rig):
    mistaken = manage(rig, "status", "seven", "--settings", "tests.settings")
    assert (mistaken.popen.wait(120), mistaken.log) == (1, "CommandError: There is no workflow run with id 'seven'.\n")
    # A shell starts background jobs with SIGINT ignored, which their children would inherit.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    waiting = manage(rig, "start", nightly.name, "--state", '{"items": [1]}', "--wait")
    signal.signal(signal.SIGINT, inherited)
    wait_until(lambda: "0/1" in waiting.log, 120, "the bar")
    waiting.popen.send_signal(signal.SIGINT)
    assert waiting.popen.wait(60) == 130
    assert "Traceback" not in waiting.log


def test_output_survives_a_pipe_that_takes_only_ascii(rig, monkeypatch):
    run_id = workflow("café").then(handlers.step).dispatch()
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    status = manage(rig, "status", str(run_id))
    assert (status.popen.wait(120), status.log.splitlines()[0]) == (0, f"Run {run_id} (caf\\xe9): running")


def test_a_worker_sends_each_signal_once_and_after_the_commit(rig, ledger):
    rig.worker("--include", "tests.support.receivers")
    flow = workflow("signalling").for_each("items", handlers.scripted, mode="all_settled", max_failures=1)
    completed = flow.dispatch({"items": [*range(50), {"permanent": 1}]})
    failed = workflow("signalling").then(handlers.step).dispatch({"scripts": {"step": {"permanent": 1}}})
    path = ledger.directory / "signals.jsonl"
    wait_until(lambda: path.exists() and path.read_text().count("\n") >= 3, what="three signals")
    heard = sorted(map(json.loads, path.read_text().splitlines()), key=lambda entry: entry["signal"])
    assert [(entry["signal"], entry["run_id"]) for entry in heard] == [
        ("branch_failed", completed),
        ("workflow_completed", completed),
        ("workflow_failed", failed),
    ]
    assert (heard[0]["index"], heard[1]["status"], heard[2]["status"]) == (50, "completed", "failed")


@pytest.mark.django_db(transaction=True, databases=["default", "second"])
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_runs_of_two_tenants_side_by_side_each_read_their_own_database(make_rig, pool):
    tenants.create_groups()
    make_rig(**tenants.SETTINGS).worker(pool=pool)
    flows = [
        workflow("sync").for_each("items", tenants.lazy_groups),
        workflow("async").for_each("items", tenants.lazy_groups_async, per_slot=5),
    ]
    runs = {
        flow.dispatch({"items": range(40)}, context={"tenant": alias}): alias
        for flow in flows
        for alias in ("second", "default")
    }
    for run_id, alias in runs.items():
        workflow_result(run_id, timeout=60)
        assert [branch.output for branch in workflow_branches(run_id)] == [{"groups": [f"staff of {alias}"]}] * 40
