import json
import time

import pytest
from django.apps import apps
from django.db import connection

from django_queuety.models import WorkflowRun
from django_queuety.testing import drain
from queuety_celery import workflow, workflow_result, workflow_status
from testproject.environment import service_url

from ..support.ledger import wait_until
from ..support.scheduled import INCLUDED, nightly
from ..support.servers import Relay

START = "queuety.start"


def beat(rig, *arguments, **schedule):
    command = ("celery", "-A", "testproject", "beat", "-s", str(rig.directory / "schedule"), "--max-interval", "1")
    return rig.start(*command, *arguments, CELERY_BEAT_SCHEDULE=schedule)


def first_run():
    return wait_until(WorkflowRun.objects.order_by("pk").first, 120, "a run").pk


def test_beat_starts_a_workflow_and_skips_while_it_runs(rig, ledger):
    worker = rig.worker(*INCLUDED)
    state = {"items": [{"wait": "gate", "output": "done"}]}
    beat(rig, entry={"task": START, "schedule": 0.2, "args": [nightly.name, state], "kwargs": {"overlap": "skip"}})
    run_id = first_run()
    wait_until(lambda: worker.log.count(f"run {run_id} has not finished") >= 3, what="three skipped starts")
    assert WorkflowRun.objects.count() == 1
    ledger.open_gate("gate")
    assert workflow_result(run_id, timeout=60)["items_results"]["winner"]["output"] == "done"
    wait_until(lambda: WorkflowRun.objects.count() > 1, what="the next run")


@pytest.mark.skipif(not apps.is_installed("django_celery_beat"), reason="needs the beat extra")
def test_the_database_scheduler_starts_a_workflow(rig):
    every_second = apps.get_model("django_celery_beat.IntervalSchedule").objects.create(every=1, period="seconds")
    apps.get_model("django_celery_beat.PeriodicTask").objects.create(
        name="Nightly",
        task=START,
        interval=every_second,
        args=json.dumps([nightly.name, {"items": ["a"]}]),
        kwargs=json.dumps({"overlap": "skip", "context": {"tenant": "acme"}}),
    )
    beat(rig, "--scheduler", "django_celery_beat.schedulers:DatabaseScheduler")
    rig.worker(*INCLUDED)
    assert workflow_result(first_run(), timeout=60)["items_results"]["winner"]["output"] == "a"


def test_beat_sweeps_and_prunes(rig):
    old = nightly.dispatch({"items": []})
    drain()
    late = workflow("late").must_complete_within(hours=1).wait_for_signal("never").dispatch()
    beat(
        rig,
        sweep={"task": "queuety.sweep", "schedule": 0.5},
        prune={"task": "queuety.prune", "schedule": 0.5, "kwargs": {"older_than_days": 0}},
    )
    rig.worker(QUEUETY={"SWEEP_SECONDS": 3600})  # so that only the task can sweep
    wait_until(lambda: not WorkflowRun.objects.filter(pk=old).exists(), 120, "the prune")
    WorkflowRun.objects.filter(pk=late).update(deadline=time.time(), due_at=time.time())
    wait_until(lambda: workflow_status(late).status == "failed", what="the sweep")


@pytest.mark.every_database
def test_workers_make_one_run_of_simultaneous_starts_and_one_of_a_repeated_message(rig):
    worker = rig.worker(*INCLUDED, slots=4)
    for _ in range(12):
        rig.app.send_task(START, [nightly.name, {"items": [{"wait": "never"}]}], {"overlap": "skip"})
    for _ in range(12):
        rig.app.send_task(START, [nightly.name, {"items": []}], task_id="redelivered")
    rig.app.send_task(START, ["nightyl"])
    wait_until(lambda: sum(f"{START}[" in line and "succeeded" in line for line in worker.log.splitlines()) == 24)
    assert sorted(WorkflowRun.objects.values_list("status", flat=True)) == ["completed", "running"]
    wait_until(lambda: "No workflow is registered as 'nightyl'. The registered ones are: " in worker.log)


@pytest.mark.parametrize("reuse", [None, 1000], ids=["fresh connections", "reused connections"])
def test_a_start_that_arrives_while_the_database_is_away_is_not_lost(rig, reuse):
    with Relay(service_url("postgres")) as relay:
        databases = {"default": {**connection.settings_dict, "HOST": "127.0.0.1", "PORT": relay.port}}
        worker = rig.worker(*INCLUDED, slots=1, DATABASES=databases, CELERY_DB_REUSE_MAX=reuse)
        rig.app.send_task(START, [nightly.name, {"items": []}])
        earlier = first_run()
        relay.stop()
        rig.app.send_task(START, [nightly.name, {"items": ["late"]}])
        wait_until(lambda: "Retry in 2s" in worker.log, what="a second try")
        relay.start()
        run = wait_until(WorkflowRun.objects.exclude(pk=earlier).first, what="the start")
        assert workflow_result(run.pk, timeout=60)["items"] == ["late"]
