import threading
import time

import pytest
from django.db import connection, connections, models, transaction
from django.test.utils import CaptureQueriesContext

from django_queuety import pruning
from django_queuety.models import Branch, FailedAttempt, Range, RateLimit, RunEvent, StepRun, Value, WorkflowRun
from django_queuety.pruning import delete_runs, prune
from django_queuety.testing import drain
from queuety_celery import (
    PermanentError,
    RunNotFound,
    UsageError,
    cancel_workflow,
    pause_workflow,
    retry_failed,
    retry_workflow,
    workflow,
    workflow_result,
    workflow_status,
)

from ..support.handlers import echo

pytestmark = pytest.mark.django_db
TABLES = (WorkflowRun, StepRun, Branch, FailedAttempt, Value, Range, RunEvent)
DAY = 86400


def refuse_odd(state, item, index):
    if item % 2:
        raise PermanentError("odd")
    return item


def check_item(state):
    refuse_odd(state, state["item"], 0)


plain = workflow("plain").for_each("items", refuse_odd)
tolerant = workflow("tolerant").for_each("items", refuse_odd, mode="all_settled")
parent = workflow("parent").for_each("items", workflow("child").then(check_item), mode="all_settled")


def finished(flow, items, **options):
    run_id = flow.dispatch({"items": items}, **options)
    drain()
    return run_id


def age(days, **which):
    WorkflowRun.objects.filter(**which).exclude(finished_at=None).update(finished_at=time.time() - days * DAY)


def rows():
    return {model.__name__: model.objects.count() for model in TABLES if model.objects.exists()}


def remaining():
    return set(WorkflowRun.objects.values_list("pk", flat=True))


def test_prune_leaves_no_row_of_an_old_family():
    root = finished(parent, list(range(100)))
    retry_failed(root)
    drain()
    assert set(rows()) == {"WorkflowRun", "StepRun", "Branch", "FailedAttempt", "Value"}
    age(31)
    assert prune(30).runs == 1 + 100 + 1 + 50
    assert rows() == {}
    with pytest.raises(RunNotFound):
        workflow_status(root)


def test_prune_spares_recent_failed_and_unfinished_runs():
    old, failed = finished(plain, [0]), finished(plain, [1])
    cancelled = plain.dispatch({"items": [0]})
    cancel_workflow(cancelled)
    waiting = finished(workflow("waits").wait_for_signal("go"), [])
    age(31)
    recent = finished(plain, list(range(0, 400, 2)))
    age(29, pk=recent)
    running, paused = plain.dispatch({"items": [0]}), plain.dispatch({"items": [0]})
    pause_workflow(paused)
    WorkflowRun.objects.update(created_at=0)

    assert prune(30) == pruning.Pruned(runs=2, spared=1)
    assert remaining() == {failed, waiting, recent, running, paused}
    assert old not in remaining()
    assert workflow_result(recent)["items_results"]["succeeded"] == 200
    prune(0, include_failed=True)
    assert remaining() == {waiting, running, paused}
    drain()
    assert workflow_status(running).status == "completed"


def test_a_dry_run_counts_what_would_go_and_deletes_nothing():
    finished(parent, [0, 1, 2])
    finished(plain, [1])
    before = rows()
    counted = prune(0, dry_run=True)
    assert rows() == before
    assert counted == prune(0) == pruning.Pruned(runs=4, spared=1)


def test_a_run_stays_while_the_run_that_retries_its_failures_needs_its_values():
    root = finished(tolerant, list(range(200)))
    age(31)
    linked = retry_failed(root)
    assert prune(30).runs == 0  # unfinished
    drain()
    assert prune(30).runs == 0  # recent
    assert workflow_result(linked)["items"] == list(range(200))
    age(31)
    assert prune(30).runs == 2


def test_a_finished_run_stays_while_a_branch_of_it_still_runs():
    run_id = finished(plain, [0])
    Range.objects.create(
        run_id=run_id, step_number=1, number=0, state="leased", first=0, size=1, overdue=False, succeeded=0
    )
    assert prune(0).runs == 0
    assert delete_runs([run_id]).skipped == {run_id: f"Run {run_id} still has branches running."}


def test_a_family_stays_while_a_child_has_an_order_to_act_on():
    root = finished(parent, [1])
    child = WorkflowRun.objects.get(parent=root).pk
    RunEvent.objects.create(run_id=child, sender_id=root, kind="cancel")
    assert delete_runs([root]).skipped == {root: f"Run {child} has yet to act on an order from its parent."}


def test_an_idempotency_key_is_free_once_its_run_is_pruned():
    first = finished(plain, [0], idempotency_key="once")
    prune(0)
    assert plain.dispatch({"items": [2]}, idempotency_key="once") != first


def test_delete_runs_says_what_it_deleted_and_why_it_skipped_the_rest():
    failed, whole, kept = finished(plain, [1]), finished(parent, [0]), finished(parent, [0])
    own_child, other_child = (WorkflowRun.objects.get(parent=root).pk for root in (whole, kept))
    live = plain.dispatch({"items": [0]})
    result = delete_runs([failed, own_child, whole, other_child, live, 10**9, failed])
    assert result.deleted == [failed, own_child, whole]
    assert result.skipped == {
        other_child: f"It belongs to run {kept}, and is deleted only with that run.",
        live: f"Run {live} has not finished.",
        10**9: "There is no workflow run with id 1000000000.",
    }
    assert remaining() == {kept, other_child, live}


def test_rows_go_in_bounded_chunks(monkeypatch):
    finished(workflow("wide").for_each("items", echo), list(range(250)))
    monkeypatch.setattr(pruning, "_ROWS_PER_CHUNK", 100)
    sizes = []

    def measure(execute, sql, params, many, context):
        result = execute(sql, params, many, context)
        if sql.startswith("DELETE") and "queuety_branch" in sql:
            sizes.append(context["cursor"].rowcount)
        return result

    with connection.execute_wrapper(measure):
        prune(0)
    assert sum(sizes) == 250 and max(sizes) <= 100


def test_many_small_runs_take_no_more_statements_than_one():
    def statements(runs):
        for _ in range(runs):
            plain.dispatch({"items": [0]})
        drain()
        with CaptureQueriesContext(connection) as queries:
            assert prune(0).runs == runs
        return len(queries)

    assert statements(40) == statements(1)


@pytest.mark.parametrize("survives", range(8))
def test_the_next_prune_finishes_what_a_crash_left(monkeypatch, survives):
    root = finished(workflow("fails").for_each("items", workflow("child").then(check_item)), [0, 1])
    delete, calls = pruning._delete_in_chunks, iter(range(100))

    def crash(*arguments):
        if next(calls) >= survives * 1.5:
            raise KeyboardInterrupt
        return delete(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pruning, "_delete_in_chunks", crash)
        delete_runs([root])
    with pytest.raises(RunNotFound):
        retry_workflow(root)
    WorkflowRun.objects.update(report_due=1)  # as a reporter that was already writing its entry would
    drain()
    prune(365)
    assert rows() == {}


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("revive", [retry_workflow, retry_failed])
def test_a_retry_that_commits_while_prune_waits_for_the_lock_keeps_the_family(revive, monkeypatch):
    run_id = finished(plain if revive is retry_workflow else tolerant, [1], idempotency_key="kept")
    other = finished(plain, [0])
    has_looked, look = threading.Event(), pruning._obstacles

    def look_and_tell(*arguments):
        found = look(*arguments)
        has_looked.set()
        return found

    def prune_in_thread():
        try:
            results.append(prune(0, include_failed=True))
        finally:
            connections.close_all()

    monkeypatch.setattr(pruning, "_obstacles", look_and_tell)
    results, thread = [], threading.Thread(target=prune_in_thread)
    with transaction.atomic():
        live = revive(run_id) or run_id
        thread.start()
        assert has_looked.wait(60)
    thread.join()
    assert results == [pruning.Pruned(runs=1, spared=1)]
    assert other not in remaining()
    assert WorkflowRun.objects.get(pk=run_id).idempotency
    drain()
    assert workflow_status(live).status.finished


def test_a_run_that_the_project_protects_is_spared_whole(monkeypatch):
    protected, free = finished(plain, [0]), finished(plain, [2])
    # Any foreign key to a run will do as the project's own.
    RunEvent.objects.create(run_id=10**9, sender_id=protected, kind="finished")
    monkeypatch.setattr(RunEvent._meta.get_field("sender").remote_field, "on_delete", models.PROTECT)
    result = delete_runs([protected, free])
    assert result == pruning.Deleted([free], {protected: f"Run {protected} is protected by a run event."}, runs=1)
    assert workflow_result(protected)["items_results"]["succeeded"] == 1


def test_prune_drops_only_rate_budgets_that_have_long_been_idle():
    now = time.time()
    for key, start, turn in [("idle", now - 2 * DAY, 0), ("held back", now + 60, 0), ("queued for", 0, now + 60)]:
        RateLimit.objects.create(key=key, last_start=start, held_until=turn)
    prune(0)
    assert set(RateLimit.objects.values_list("key", flat=True)) == {"held back", "queued for"}


@pytest.mark.parametrize(
    "arguments",
    [
        *({"older_than_days": days} for days in (-1, "30", None, True, float("nan"), float("inf"))),
        {"older_than_days": 0, "include_failed": "false"},
    ],
)
def test_a_bad_argument_deletes_nothing(arguments):
    run_id = finished(plain, [0])
    with pytest.raises(UsageError, match=r"number of days|true or false"):
        prune(**arguments)
    assert remaining() == {run_id}
