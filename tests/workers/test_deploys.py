"""Warm shutdowns, and new code under runs that are in flight."""

import importlib
import sys

import pytest

from queuety_celery import workflow_branches, workflow_result, workflow_status

from ..support.ledger import wait_until
from ..support.recovery import ENDLESS_LEASE, PATIENCE, check_at_rest, check_unharmed, failed_attempts, fan_out
from ..support.runs import leases

RELEASE = """
from queuety_celery import workflow
from tests.support import handlers

def {handler}(state, item, index):
    return handlers.scripted(state, item, index)

flow = workflow("deployed").then(handlers.step, name="first"){rest}.register()
"""
FIRST_RELEASE = RELEASE.format(handler="work", rest='.for_each("items", work, max_attempts=1)')


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    """deploy(source) replaces the module `deployed_app` for workers that start later."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def deploy(source):
        (tmp_path / "deployed_app.py").write_text(source)
        importlib.invalidate_caches()

    yield deploy
    sys.modules.pop("deployed_app", None)


def dispatch_first_release(deploy, state):
    deploy(FIRST_RELEASE.replace(".register()", ""))
    return importlib.import_module("deployed_app").flow.dispatch(state)


@pytest.mark.parametrize(
    ("broker", "pool"),
    [("redis", "prefork"), ("rabbitmq", "prefork"), ("redis", "threads"), ("redis", "solo"), ("redis", "gevent")],
)
def test_a_warm_shutdown_hands_back_what_has_not_started_at_no_cost(make_rig, ledger, broker, pool):
    rig = make_rig(broker, QUEUETY=ENDLESS_LEASE)
    leaving = rig.worker(pool=pool)
    run_id = fan_out([*range(300), *[{"wait": "go", "sleep": 0.2}] * 100])
    ledger.wait_for("start", index=300)
    leaving.popen.terminate()
    wait_until(lambda: "Warm shutdown" in leaving.log)
    ledger.open_gate("go")
    assert leaving.popen.wait(PATIENCE) == 0
    assert not leases().exists()
    assert workflow_status(run_id).progress.succeeded == len(ledger.entries("start")) < 400
    assert {branch.attempts for branch in workflow_branches(run_id, status="pending")} == {0}
    rig.worker(pool="threads", slots=8)
    check_unharmed(run_id, ledger, 400)
    check_at_rest(ledger)


def test_a_run_keeps_its_definition_through_a_deploy_that_changes_it(make_rig, ledger, deploy):
    rig = make_rig(QUEUETY=ENDLESS_LEASE)
    # The sleep outlasts a slice, so that the old worker leaves before the next step.
    run_id = dispatch_first_release(deploy, {"items": [7, 8], "scripts": {"first": {"wait": "go", "sleep": 1}}})
    old = rig.worker(slots=1)
    ledger.wait_for("start")
    old.popen.terminate()
    wait_until(lambda: "Warm shutdown" in old.log)
    ledger.open_gate("go")
    old.popen.wait(PATIENCE)
    assert workflow_status(run_id).current_step == "work"

    deploy(RELEASE.format(handler="work", rest='.then(handlers.step, name="added").for_each("other", work)'))
    rig.worker("--include", "deployed_app", slots=1)
    state = workflow_result(run_id, PATIENCE)
    assert [result["output"] for result in state["items_results"]["results"]] == [7, 8]
    assert [entry.step for entry in ledger.entries("start")] == ["first", "work", "work"]
    check_at_rest(ledger)


@pytest.mark.parametrize(
    "bad_release", [RELEASE.format(handler="renamed", rest=""), "import not_there"], ids=["renamed", "broken"]
)
def test_a_deploy_that_briefly_lacks_a_handler_costs_no_attempts(make_rig, ledger, deploy, bad_release):
    rig = make_rig(QUEUETY=ENDLESS_LEASE)
    run_id = dispatch_first_release(deploy, {"items": range(5)})
    deploy(bad_release)
    lacking = rig.worker(slots=1)
    wait_until(lambda: lacking.log.count("workers cannot import deployed_app") >= 3)
    assert workflow_status(run_id).status == "running"
    deploy(FIRST_RELEASE)
    rig.worker(slots=1)
    assert workflow_result(run_id, PATIENCE)["items_results"]["succeeded"] == 5
    assert ledger.starts(step="work") == dict.fromkeys(range(5), 1) and failed_attempts(run_id) == []
    check_at_rest(ledger)
