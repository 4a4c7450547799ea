import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from django.db import connection

from django_queuety.models import Branch, Range
from queuety_celery import (
    InvalidTransition,
    WorkflowFailed,
    cancel_workflow,
    current,
    retry_workflow,
    workflow,
    workflow_branches,
    workflow_result,
    workflow_status,
)
from testproject.environment import service_url
from testproject.indexing.workflows import index_site
from testproject.rig import Process

from ..support.handlers import ALWAYS, follow, scripted, step, summarise
from ..support.invariants import check_invariants
from ..support.ledger import wait_until
from ..support.recovery import revoked_groups
from ..support.runs import statuses

fan_out = workflow("w").for_each("items", scripted, reducer=summarise, name="branches")
race = workflow("w").for_each("items", scripted, mode="first_success", name="branches").then(step, name="after")


def result(run_id):
    return workflow_result(run_id, timeout=90)


def at_rest():
    wait_until(lambda: not Range.objects.exists(), what="the last reports")


@pytest.mark.every_database
def test_a_large_fan_out_runs_each_item_once_in_few_tasks(rig_on_each_broker, ledger):
    rig_on_each_broker.worker()
    flow = workflow("w").then(step, name="plan").for_each("items", scripted, reducer=summarise).then(step, name="last")
    run_id = flow.dispatch({"items": range(3000)})
    state = result(run_id)
    assert (state["outputs"], state["plan"], state["last"]) == (list(range(3000)), True, True)
    assert set(ledger.starts(step="scripted").values()) == {1}
    assert len({branch.task_id for branch in workflow_branches(run_id)}) < 300
    check_invariants(ledger)


def test_results_are_in_item_order_when_they_finish_in_reverse(rig, ledger):
    rig.worker(slots=3)
    run_id = fan_out.dispatch({"items": [{"wait": str(index)} for index in range(3)]})
    ledger.wait_for("start", 3)
    assert statuses(run_id) == ["running"] * 3
    for done, gate in enumerate("210", 1):
        ledger.open_gate(gate)
        wait_until(lambda done=done: workflow_status(run_id).progress.succeeded == done)
    state = result(run_id)
    assert (state["outputs"], state["items_results"]["winner"]["index"]) == ([0, 1, 2], 2)


def test_a_fan_out_widens_to_every_free_slot_even_after_its_handler_was_quick(rig, ledger):
    rig.worker(pool="threads", slots=40)
    result(fan_out.dispatch({"items": range(300)}))
    run_id = fan_out.dispatch({"items": [{"wait": "go"}] * 60})
    ledger.wait_for("start", 40, run=run_id)
    ledger.open_gate("go")
    assert result(run_id)["outputs"] == list(range(60))
    check_invariants(ledger)


@pytest.mark.every_database
def test_branches_released_together_join_once_and_a_race_has_one_winner(rig, ledger):
    rig.worker()
    for round_ in range(6):
        for flow, follower in ((fan_out, "branches"), (race, "after")):
            gate = f"{round_}-{follower}"
            run_id = flow.dispatch({"items": [{"wait": gate}] * 2})
            ledger.wait_for("start", 2, run=run_id)
            ledger.open_gate(gate)
            assert result(run_id)["items_results"]["succeeded"] == (2 if flow is fan_out else 1)
            at_rest()
            assert len(ledger.entries("start", run=run_id, step=follower, index=None)) == 1
    check_invariants(ledger)


def test_a_quick_failure_does_not_win_a_race(rig, ledger):
    rig.worker()
    run_id = race.dispatch({"items": [{"fail": ALWAYS}, {"permanent": None}, {"wait": "slow"}]})
    wait_until(lambda: workflow_status(run_id).progress.failed)
    ledger.open_gate("slow")
    assert result(run_id)["items_results"]["winner"]["index"] == 2
    assert statuses(run_id) == ["superseded", "failed", "succeeded"]


def test_backoff_comes_due_on_a_worker(rig, ledger):
    rig.worker()
    flow = workflow("w").for_each("items", scripted, mode="quorum", quorum=2, backoff=[0.2, 2.5])
    assert result(flow.dispatch({"items": [{"fail": 2}, {}]}))["items_results"]["succeeded"] == 2
    first, second, third = (entry.time for entry in ledger.entries("start", index=0))
    assert second - first >= 0.2 and third - second >= 2.5


def until_cancelled(state, item, index):
    follow(item)
    if not item:
        wait_until(lambda: current().cancelled)
        follow({"wait": "leave"})


@pytest.mark.parametrize("how", ["superseded", "cancelled"])
def test_a_running_branch_learns_that_it_is_no_longer_wanted(rig, ledger, how):
    rig.worker(slots=3)
    flow = workflow("w").for_each("items", until_cancelled, mode="first_success").then(step)
    run_id = flow.dispatch({"items": [{}, {"wait": "win"}]})
    assert not ledger.wait_for("end", index=0)[0].cancelled
    if how == "superseded":
        ledger.open_gate("win")
        assert result(run_id)["step"]
    else:
        cancel_workflow(run_id)
    ledger.wait_for("start", 2, index=0)
    assert statuses(run_id)[0] == ("superseded" if how == "superseded" else "running")


def _lose_a_race_behind_another_task(rig, ledger, *worker_arguments):
    """One slot: the winner runs, then a blocker, and only then do the losers' messages get their turn."""
    run_id = race.dispatch({"items": [{}] * 4})
    workflow("blocker").then(step).dispatch({"scripts": {"step": {"wait": "unblock"}}})
    worker = rig.worker(*worker_arguments, slots=1)
    ledger.wait_for("start", step="step")
    return run_id, worker


def test_a_worker_discards_the_losers_revoked_messages(rig_on_each_broker, ledger):
    run_id, worker = _lose_a_race_behind_another_task(rig_on_each_broker, ledger)
    wait_until(lambda: revoked_groups(rig_on_each_broker))
    ledger.open_gate("unblock")
    wait_until(lambda: worker.log.count("Discarding revoked task: queuety.branch") >= 3)
    assert result(run_id)["after"]
    inspect = rig_on_each_broker.app.control.inspect(limit=1, timeout=30)
    assert list(inspect.revoked().values()) == [[]], "Celery's own revoked set is left to the project"
    wait_until(lambda: list(inspect.reserved().values()) == [[]], what="the worker to forget the messages")
    assert ledger.starts(step="branches") == {0: 1}


def test_without_revocation_still_no_waiting_loser_starts(rig, ledger):
    run_id, worker = _lose_a_race_behind_another_task(rig, ledger, "--include", "tests.support.no_revocation")
    ledger.open_gate("unblock")
    assert result(run_id)["after"]
    wait_until(lambda: worker.log.count("succeeded in") >= 5)
    assert "Discarding" not in worker.log
    assert ledger.starts(step="branches") == {0: 1}


def test_a_retry_after_revocation_works_on_the_same_live_worker(rig_on_each_broker, ledger):
    rig_on_each_broker.worker(slots=1)
    flow = workflow("w").for_each("items", scripted, reducer=summarise, max_attempts=1)
    run_id = flow.dispatch({"items": [{"broken_until": "fixed"}, {}, {}, {}]})
    with pytest.raises(WorkflowFailed):
        result(run_id)
    wait_until(lambda: revoked_groups(rig_on_each_broker))
    ledger.open_gate("fixed")
    retry_workflow(run_id)
    assert result(run_id)["outputs"] == [0, 1, 2, 3]


@pytest.mark.every_database
def test_two_retries_at_once_while_a_sibling_still_runs(rig, ledger):
    rig.worker()
    flow = workflow("w").for_each("items", scripted, reducer=summarise, max_attempts=1)
    run_id = flow.dispatch({"items": [{"wait": "sibling"}, {"broken_until": "fixed"}]})
    with pytest.raises(WorkflowFailed):
        result(run_id)
    ledger.open_gate("fixed")
    together = Barrier(2)

    def retry(_):
        together.wait()
        try:
            return retry_workflow(run_id) or "retried"
        except InvalidTransition:
            return "refused"
        finally:
            connection.close()

    with ThreadPoolExecutor(2) as threads:
        assert sorted(threads.map(retry, range(2))) == ["refused", "retried"]
    ledger.wait_for("end", index=1)
    ledger.open_gate("sibling")
    assert result(run_id)["outputs"] == [0, 1]
    assert ledger.starts() == {0: 1, 1: 2, None: 1}


def results_so_far(state, item, index):
    return Branch.objects.filter(run_id=current().run_id, status="succeeded").count()


def test_max_batch_of_one_commits_each_result_before_the_next_branch_starts(rig):
    rig.worker(slots=1)
    flow = workflow("w").for_each("items", results_so_far, reducer=summarise, max_batch=1)
    assert result(flow.dispatch({"items": range(60)}))["outputs"] == list(range(60))


class Elsewhere:
    queue = None

    def handle(self, state):
        follow({})

    def config(self):
        return {"queue": self.queue}


def test_each_step_and_each_parallel_handler_runs_on_its_own_queue(rig, ledger, monkeypatch):
    monkeypatch.setattr(Elsewhere, "queue", rig.queue("other"))
    flow = workflow("w").then(step, name="a").parallel([Elsewhere, step], name="b").then(Elsewhere, name="c")
    here = rig.worker(pool="solo")
    run_id = flow.dispatch()
    wait_until(lambda: workflow_status(run_id).unclaimed_queue == rig.queue("other") and ledger.entries("end", index=1))
    there = rig.worker("-Q", rig.queue("other"), pool="solo")
    result(run_id)
    ran = [(entry.step, entry.index, entry.pid) for entry in ledger.entries("start")]
    assert ran == [("a", None, here.pid), ("b", 1, here.pid), ("b", 0, there.pid), ("c", None, there.pid)]


def test_a_message_is_a_group_member_with_its_priority_and_only_ids(rig_on_each_broker):
    rig = rig_on_each_broker
    run_id = (
        workflow("w").for_each("items", scripted, priority=6).dispatch({"items": ["secret"]}, context={"a": "secret"})
    )
    wait_until(rig.queue_length)
    with rig.app.connection_for_read() as broker:
        message = wait_until(lambda: broker.default_channel.basic_get(rig.queue(), no_ack=True))
    assert (message.headers["task"], message.properties["priority"]) == ("queuety.branch", 6)
    assert message.headers["group"] and not message.headers["eta"] and not message.headers["expires"]
    assert str(run_id) in message.headers["argsrepr"]
    assert "secret" not in f"{message.body}{message.headers}"


@pytest.mark.every_database
def test_environment_variables_point_the_site_and_a_plain_worker_at_servers(rig_on_each_broker, settings, tmp_path):
    rig, name = rig_on_each_broker, connection.settings_dict["NAME"]
    server = (
        "sqlite://" if settings.TEST_DATABASE == "sqlite" else service_url(settings.TEST_DATABASE).rpartition("/")[0]
    )
    # Only what keeps this test's messages apart from others' is passed the rig's way.
    isolation = {key: value for key, value in rig.settings.items() if key != "CELERY_BROKER_URL"}
    environment = os.environ | {
        "DJANGO_SETTINGS_MODULE": "testproject.settings",
        "DATABASE_URL": f"{server}/{name}",
        "BROKER_URL": rig.settings["CELERY_BROKER_URL"],
        "EXTRA_SETTINGS": json.dumps(isolation),
    }
    command = [sys.executable, "-m", "celery", "-A", "testproject", "worker"]
    rig.processes.append(Process(command, environment, tmp_path / "plain.log"))
    site = tmp_path / "site"
    site.mkdir()
    (site / "a.md").write_text("alpha beta alpha\n")
    (site / "b.txt").write_bytes(b"\xef\xbb\xbfalpha\r\n\xff\r\n")
    state = result(index_site.dispatch({"folder": str(site), "index_path": str(tmp_path / "index.json")}))
    assert state["summary"] == {"pages": 2, "lines": 3, "words": 4, "longest": "b.txt", "keywords": ["alpha", "beta"]}
    assert json.loads((tmp_path / "index.json").read_text()) == {"a.md": ["alpha", "beta"], "b.txt": ["alpha"]}
