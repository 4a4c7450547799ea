"""A project's Celery tasks as handlers."""

from dataclasses import dataclass
from itertools import pairwise

import pytest
from celery import shared_task
from django.db import connection

from queuety_celery import retry_workflow, workflow, workflow_branches, workflow_result
from testproject.environment import service_url

from ..support import celery_tasks as tasks
from ..support.celery_tasks import CELERY_TASKS
from ..support.recovery import PATIENCE, SHORT_LEASE, outputs, wait_for_end


def fan_out(task, items, **options):
    return workflow("w").for_each("items", task, mode="all_settled", **options).dispatch({"items": items})


def endings(run_id):
    wait_for_end(run_id)
    return [branch.error_type or branch.output for branch in workflow_branches(run_id)]


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_a_task_gets_the_item_or_the_state_and_its_result_is_stored(rig, pool):
    worker = rig.worker(*CELERY_TASKS, pool=pool)
    flow = (
        workflow("w")
        .then(tasks.echo.s("extra"), "first")
        .parallel([tasks.echo.si(1), tasks.echo.si(2), tasks.scale.si(4)])
        .for_each("items", tasks.scale.s(by=111_111))
    )
    state = workflow_result(flow.dispatch({"items": [7, 8]}), PATIENCE)
    assert state["first"] == [[{"items": [7, 8]}, "extra"], {}]
    assert (state["echo"], state["echo_2"], state["scale"]) == ([[1], {}], [[2], {}], 8)
    assert [result["output"] for result in state["items_results"]["results"]] == [777_777, 888_888]
    assert "777777" not in worker.log and "extra" not in worker.log


def test_hooks_signals_and_retries_are_those_of_a_worker(rig, ledger):
    rig.worker(*CELERY_TASKS)
    for item, last, count in (("flaky", "task_postrun", 2), ("broken", "task_postrun", 1), ("down", "task_postrun", 5)):
        own = tasks.hooked.delay(item).id
        ledger.wait_for(last, count, id=own)
        before = len(ledger.entries())
        assert endings(fan_out(tasks.hooked, [item])) == [
            {"broken": "ValueError", "down": "ConnectionError"}.get(item, item)
        ]
        under_celery, as_branch = ledger.entries(id=own), ledger.entries()[before:]
        assert len({entry.id for entry in as_branch}) == 1
        assert [vars(one) | {"id": 0, "time": 0} for one in as_branch] == [
            vars(one) | {"id": 0, "time": 0} for one in under_celery
        ]
        starts = [entry.time for entry in as_branch if entry.event == "before_start"]
        assert all(later - earlier >= 0.3 for earlier, later in pairwise(starts))


def test_a_branch_keeps_its_task_id_through_a_retry_of_the_run(rig, ledger):
    rig.worker(*CELERY_TASKS)
    run_id = workflow("w").for_each("items", tasks.hooked).dispatch({"items": ["fine", "broken"]})
    assert wait_for_end(run_id).status == "failed"
    ledger.open_gate("fixed")
    retry_workflow(run_id)
    assert outputs(run_id) == ["fine", "broken"]
    assert ledger.entries("on_failure")[0].id == ledger.entries("on_success", value="broken")[0].id
    assert len({entry.id for entry in ledger.entries("on_success")}) == 2


def test_a_crash_starts_a_task_again_only_with_acks_late(make_rig, ledger):
    rig = make_rig(QUEUETY=SHORT_LEASE)
    rig.worker(*CELERY_TASKS)
    items = [*range(20), "fatal", *range(20, 40)]
    run_id = workflow("w", max_attempts=5).for_each("items", tasks.dies).dispatch({"items": items})
    assert "WorkerLost" in wait_for_end(run_id).error
    assert len(ledger.entries("start", item="fatal")) == 1
    retry_workflow(run_id)
    assert outputs(run_id) == items
    assert len(ledger.entries("start")) == len(items) + 1

    (ledger.directory / "ledger.jsonl").unlink()
    assert endings(fan_out(tasks.dies_late, items)) == items


def test_a_task_runs_where_it_is_routed(make_rig):
    rig = make_rig()
    rig.app.conf.task_routes = {"tests.where": {"queue": rig.queue("routed")}}
    rig.worker(*CELERY_TASKS)
    rig.worker(*CELERY_TASKS, "-Q", rig.queue("routed"))
    assert endings(fan_out(tasks.where, [1])) == ["worker1"]
    assert endings(fan_out(tasks.where.s().set(queue=rig.queue()), [1])) == ["worker0"]


def test_a_tasks_rate_limit_holds_across_runs(rig, ledger):
    rig.worker(*CELERY_TASKS)
    for run_id in [fan_out(tasks.paced, range(8)) for _ in range(2)]:
        wait_for_end(run_id)
    times = sorted(entry.time for entry in ledger.entries("paced"))
    assert len(times) == 16 and times[-1] - times[0] > 1.2


def test_a_task_may_clean_up_at_its_soft_limit_and_is_stopped_at_its_hard_one(rig, ledger):
    rig.worker(*CELERY_TASKS, slots=1)
    assert endings(fan_out(tasks.slow, ["stubborn", "polite"])) == ["TimeLimitExceeded", "cleaned up"]
    assert len(ledger.entries("soft")) == 2


def test_a_task_may_replace_itself_or_retry_in_any_way_but_must_have_a_result(rig):
    rig.worker(*CELERY_TASKS)
    run_id = fan_out(tasks.unusual, ["replace", "other arguments", "queue", "without raising", "ignore"])
    assert endings(run_id) == [[[], {}], *["retried"] * 3, "PermanentError"]
    assert "Ignore" in next(workflow_branches(run_id, status="failed")).error_message


def test_a_steps_timeout_is_the_tasks_time_limit(rig):
    rig.worker(*CELERY_TASKS)
    assert endings(fan_out(tasks.gated, ["slow"], timeout=0.5)) == ["TimeLimitExceeded"]


def test_a_signatures_callbacks_go_for_each_branch(rig, ledger):
    rig.worker(*CELERY_TASKS)
    signature = tasks.hooked.s().on_error(tasks.errback.s())
    signature.link(tasks.same.s())
    wait_for_end(fan_out(signature, ["fine", "broken"]))
    assert [entry.value for entry in ledger.wait_for("same")] == ["fine"]
    assert [entry.error for entry in ledger.entries("errback")] == ["ValueError"]


@dataclass
class Parcel:
    weight: int


@shared_task(bind=True)
def weigh_twice(task, parcel: Parcel):
    if not task.request.retries:
        raise task.retry(countdown=0)
    return 10 // parcel.weight


def test_a_result_backend_that_stores_arguments_gets_a_typed_item_as_plain_data(make_rig):
    rig = make_rig(CELERY_RESULT_BACKEND=service_url("redis"), CELERY_RESULT_EXTENDED=True)
    rig.worker("-I", __name__)
    run_id = fan_out(weigh_twice, [Parcel(5), Parcel(0)])
    assert endings(run_id) == [2, "ZeroDivisionError"]
    results = [rig.app.AsyncResult(branch.task_id) for branch in workflow_branches(run_id)]
    assert [(one.state, one.args) for one in results] == [("SUCCESS", [{"weight": 5}]), ("FAILURE", [{"weight": 0}])]


@shared_task
def refuse_in_polish(item):
    raise ValueError("Łódź")


@pytest.mark.on_databases("mariadb")
def test_a_tasks_error_is_kept_when_the_result_backend_cannot_store_it(make_rig):
    make_rig(CELERY_RESULT_BACKEND="django-db").worker("-I", __name__)
    convert = "ALTER TABLE django_celery_results_taskresult MODIFY traceback longtext CHARACTER SET {}".format
    with connection.cursor() as cursor:
        cursor.execute(convert("latin1"))
        try:
            assert endings(fan_out(refuse_in_polish, [0])) == ["ValueError"]
        finally:
            cursor.execute(convert("utf8mb4"))
