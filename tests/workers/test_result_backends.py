import json
from uuid import uuid4

import pytest
from django_celery_results.models import TaskResult

from django_queuety.models import WorkflowRun
from queuety_celery import (
    WorkflowCancelled,
    WorkflowFailed,
    cancel_workflow,
    retry_workflow,
    workflow,
    workflow_result,
    workflow_status,
)
from testproject.environment import service_url

from ..support import handlers
from ..support.ledger import wait_until
from ..support.recovery import revoked_groups
from ..support.servers import Relay

QUICK = {"SWEEP_SECONDS": 0.1}
# A project's defaults that would give every task of ours an entry.
EAGER_TO_STORE = {"CELERY_TASK_TRACK_STARTED": True, "CELERY_TASK_STORE_ERRORS_EVEN_IF_IGNORED": True}
fan_out = workflow("reported").for_each("items", handlers.scripted, max_attempts=1)
race = workflow("race").for_each("items", handlers.scripted, mode="first_success")


def reported(rig, run_id):
    """Its entry, once the run has finished and the entry is up to date."""
    settled = WorkflowRun.objects.filter(pk=run_id, report_due=None).exclude(finished_at=None)
    wait_until(settled.exists, what=f"the report of run {run_id}")
    return rig.app.AsyncResult(workflow_status(run_id).task_id)


def entries():
    return sorted(TaskResult.objects.values_list("task_id", "status"))


def cancel_one_that_waits_in_a_busy_worker(rig, worker, ledger):
    blocker = fan_out.dispatch({"items": [{"wait": "blocker"}]})
    ledger.wait_for("start", run=blocker)
    cancelled = fan_out.dispatch({"items": [1]})
    cancel_workflow(cancelled)
    wait_until(lambda: revoked_groups(rig), what="the revocation")
    ledger.open_gate("blocker")
    wait_until(lambda: "Discarding revoked task" in worker.log, what="the revoked message")
    return blocker, cancelled


@pytest.mark.parametrize("backend", ["django-db", "redis"])
def test_a_runs_one_entry_follows_it_through_failure_and_retry(make_rig, ledger, backend):
    url = service_url("redis") if backend == "redis" else backend
    rig = make_rig(CELERY_RESULT_BACKEND=url, QUEUETY=QUICK, **EAGER_TO_STORE)
    rig.worker()
    run_id = fan_out.dispatch({"items": [*range(30), {"broken_until": "fixed", "wait": "go"}], "secret": "hunter2"})
    task_id = workflow_status(run_id).task_id
    ledger.open_gate("go")
    with pytest.raises(WorkflowFailed, match="boom 30") as raised:
        reported(rig, run_id).get(timeout=60)
    assert raised.value.run_id == run_id

    (ledger.directory / "gate-go").unlink()
    retry_workflow(run_id)
    wait_until(lambda: rig.app.AsyncResult(task_id).state == "STARTED", what="the entry to show the retry")
    ledger.open_gate("fixed")
    ledger.open_gate("go")
    assert reported(rig, run_id).get(timeout=60) == {"run_id": run_id, "workflow": "reported", "status": "completed"}
    if backend == "redis":
        assert len(rig.app.backend.client.keys(f"{rig.namespace}:*celery-task-meta-*")) == 1
    else:
        assert entries() == [(task_id, "SUCCESS")]
        assert TaskResult.objects.get().task_name == "reported"
        assert "hunter2" not in json.dumps(TaskResult.objects.get().as_dict(), default=str)


def test_revoked_messages_and_killed_tasks_leave_no_entries(make_rig, ledger):
    rig = make_rig(CELERY_RESULT_BACKEND="django-db", QUEUETY=QUICK, **EAGER_TO_STORE)
    blocker, cancelled = cancel_one_that_waits_in_a_busy_worker(rig, rig.worker(slots=1), ledger)
    raced = race.dispatch({"items": [{"kill": 1}, *range(10)]})
    with pytest.raises(WorkflowCancelled):
        reported(rig, cancelled).get(timeout=60)
    expected = [(blocker, "SUCCESS"), (raced, "SUCCESS"), (cancelled, "REVOKED")]
    expected = sorted((reported(rig, run_id).id, status) for run_id, status in expected)
    assert entries() == expected


@pytest.mark.every_database
def test_the_entry_is_written_although_the_worker_died_just_after_the_last_commit(make_rig):
    rig = make_rig(CELERY_RESULT_BACKEND="django-db")
    doomed = rig.worker("--include", "tests.support.receivers", DIE_ON_SIGNAL=True, QUEUETY={"SWEEP_SECONDS": 3600})
    run_id = fan_out.dispatch({"items": [{"sleep": 0.5}]})
    doomed.popen.wait(60)
    assert (workflow_status(run_id).status, entries()) == ("completed", [])
    rig.worker()
    task_id = reported(rig, run_id).id
    assert entries() == [(task_id, "SUCCESS")]


def test_a_result_backend_that_is_down_delays_only_the_entries(make_rig):
    with Relay(service_url("redis")) as relay:
        options = {"global_keyprefix": f"queuety-{uuid4().hex}:", "retry_policy": {"max_retries": 0}}
        rig = make_rig(
            CELERY_RESULT_BACKEND=relay.url,
            CELERY_RESULT_BACKEND_TRANSPORT_OPTIONS=options,
            CELERY_RESULT_EXPIRES=300,
            QUEUETY=QUICK,
        )
        relay.stop()
        worker = rig.worker()
        run_ids = [fan_out.dispatch({"items": range(5)}) for _ in range(5)]
        for run_id in run_ids:
            workflow_result(run_id, timeout=60)
        wait_until(lambda: relay.turned_away >= 10, what="several tries")
        assert worker.log.count("will keep trying") == 1
        relay.start()
        assert {reported(rig, run_id).state for run_id in run_ids} == {"SUCCESS"}


@pytest.mark.parametrize("backend", [None, "rpc://"])
def test_without_a_backend_that_can_keep_entries_nothing_complains(make_rig, ledger, backend):
    rig = make_rig(CELERY_RESULT_BACKEND=backend, QUEUETY=QUICK)
    worker = rig.worker(slots=1)
    before = len(worker.log)
    run_ids = [*cancel_one_that_waits_in_a_busy_worker(rig, worker, ledger)]
    run_ids += [race.dispatch({"items": range(10)}) for _ in range(10)]
    wait_until(lambda: WorkflowRun.objects.filter(report_due=None).exclude(finished_at=None).count() == len(run_ids))
    assert [line for line in worker.log[before:].splitlines() if "WARNING" in line or "ERROR" in line] == []
