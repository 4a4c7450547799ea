import re
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest import mock
from uuid import uuid4

import pytest
from celery import current_app
from django.apps import apps
from django.core.management import call_command
from django.db import connection, connections, transaction
from django.test.utils import CaptureQueriesContext

from django_queuety.models import StepRun, WorkflowRun
from django_queuety.testing import drain
from queuety_celery import (
    IdempotencyConflict,
    QueuetyError,
    RunNotFound,
    RunStatus,
    UsageError,
    WorkflowCancelled,
    WorkflowFailed,
    cancel_workflow,
    pause_workflow,
    resume_workflow,
    retry_workflow,
    workflow,
    workflow_branches,
    workflow_result,
    workflow_status,
)
from queuety_celery.transport.publisher import publisher

from ..support.handlers import ALWAYS, echo, scripted, step, summarise
from ..support.runs import Slots, run, statuses

pytestmark = pytest.mark.usefixtures("ledger")

one_step = workflow("w").then(step)
fan_out = workflow("w").for_each("items", scripted, reducer=summarise)


@pytest.fixture
def published(monkeypatch):
    sent = []
    monkeypatch.setattr(publisher, "publish", lambda messages, revoked, wait: sent.extend(messages))
    return sent


def test_dispatch_joins_the_callers_transaction(transactional_db, published):
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        one_step.dispatch()
        raise ZeroDivisionError
    assert (WorkflowRun.objects.count(), published) == (0, [])
    with transaction.atomic():
        run_id = one_step.dispatch()
        assert published == []
    assert type(run_id) is int
    assert [message.args[0] for message in published] == [run_id]


def test_a_dispatch_that_is_interrupted_leaves_nothing_and_the_connection_in_autocommit(transactional_db, published):
    with mock.patch("queuety_celery.engine.dispatch.begin", side_effect=KeyboardInterrupt):
        for key in (None, "with a key, its row is inserted at once"):
            with pytest.raises(KeyboardInterrupt):
                one_step.dispatch(idempotency_key=key)
    assert not WorkflowRun.objects.exists()
    if connection.vendor == "postgresql":
        assert connection.connection.info.transaction_status == 0
    assert published == []


@pytest.mark.on_databases("postgres")
def test_a_role_with_rights_on_the_tables_alone_can_start_runs_and_children(db):
    role = f"queuety_{uuid4().hex}"  # it goes with the test's transaction
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE ROLE {role}; GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}; SET LOCAL ROLE {role}")
    run_id = workflow("parent").for_each("items", one_step).dispatch({"items": [1, 2, 3]})
    drain()
    assert workflow_status(run_id).status is RunStatus.COMPLETED
    assert WorkflowRun.objects.count() == 4


def test_an_idempotency_key_gives_the_same_run_for_the_same_request(db):
    first = one_step.dispatch({"a": 1, "b": {"x": 1, "y": 2}}, idempotency_key="k", context={"t": 1})
    drain()
    assert one_step.dispatch({"b": {"y": 2, "x": 1}, "a": 1}, idempotency_key="k", context={"t": 1}) == first
    for state, context in (({"a": 2}, {"t": 1}), ({"a": 1, "b": {"x": 1, "y": 2}}, {"t": 2})):
        with pytest.raises(IdempotencyConflict, match=f"Run {first} "):
            one_step.dispatch(state, idempotency_key="k", context=context)
    others = [one_step.dispatch(idempotency_key="K"), workflow("W").then(step).dispatch(idempotency_key="k")]
    assert len({first, *others}) == WorkflowRun.objects.count() == 3


def test_simultaneous_dispatches_with_one_key_make_one_run(transactional_db, published):
    together = Barrier(4)

    def dispatch(_):
        together.wait()
        try:
            return one_step.dispatch(idempotency_key=7)
        finally:
            connection.close()

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(dispatch, range(4))) == {WorkflowRun.objects.get().id}


class SecondDatabase:
    def db_for_write(self, model, **hints):
        return "second" if model._meta.app_label in ("django_queuety", "django_celery_results") else None

    def db_for_read(self, model, **hints):
        return "default"  # stands for a replica


@pytest.mark.django_db(databases=["default", "second"])
def test_the_app_can_live_on_another_database_and_never_reads_a_replica(settings, ledger):
    settings.DATABASE_ROUTERS = [SecondDatabase()]
    with CaptureQueriesContext(connections["default"]) as on_default:
        ended = run(fan_out, {"items": [1, {"broken_until": "fixed"}] * 200}, idempotency_key="k")
        ledger.open_gate("fixed")
        retry_workflow(ended.id)
        assert pause_workflow(ended.id) and resume_workflow(ended.id)
        drain()
        assert len(workflow_result(ended.id)["outputs"]) == len(statuses(ended.id)) == 400
    assert on_default.captured_queries == []
    assert WorkflowRun.objects.using("second").count() == 1


@pytest.mark.django_db(databases=["default", "second"])
def test_names_and_errors_in_any_script_fit_a_database_whose_default_is_latin1(settings):
    settings.DATABASE_ROUTERS = [SecondDatabase()]
    ended = workflow_status(workflow("請求 😀").for_each("missing", echo, name="ステップ 😀").dispatch())
    assert (ended.name, ended.current_step) == ("請求 😀", "ステップ 😀")
    assert "ステップ 😀" in ended.error


@pytest.fixture
def eager(transactional_db, monkeypatch):
    monkeypatch.setitem(current_app.conf, "CELERY_TASK_ALWAYS_EAGER", True)


def count_down(state):
    depth, frame = 0, sys._getframe()
    while frame := frame.f_back:
        depth += 1
    return {
        "n": state["n"] - 1,
        "depths": {*state["depths"], depth},
        "_next_step": "count_down" if state["n"] else None,
    }


def dispatches_another(state):
    if state["n"]:
        workflow("nested").then(dispatches_another).dispatch({"n": state["n"] - 1})


def test_eager_mode_runs_at_dispatch_without_recursion(eager, published):
    state = workflow_result(workflow("w").then(count_down).dispatch({"n": 300, "depths": []}), timeout=0)
    assert (state["n"], len(state["depths"])) == (-1, 1)
    assert workflow_result(fan_out.dispatch({"items": [{"fail": 2}, "b"]}), timeout=0)["outputs"] == [0, "b"]
    workflow("nested").then(dispatches_another).dispatch({"n": 120})
    assert WorkflowRun.objects.filter(name="nested", status="completed").count() == 121
    assert published == []


def test_status_of_a_run_that_no_worker_has_picked_up_names_its_queue(db):
    status = workflow_status(workflow("w").then(step, queue="reports").dispatch())
    assert (status.name, status.status, status.current_step) == ("w", RunStatus.RUNNING, "step")
    assert (status.error, status.progress) == (None, None)
    assert "No worker has picked up" in status.notice
    assert "'reports'" in status.notice
    drain()
    assert workflow_status(status.id).notice is None


def test_the_status_says_when_a_step_waits_to_try_again_or_cannot_be_imported(db):
    slots = Slots(fan_out.dispatch({"items": [1]}))
    slots.fail(slots.claim())
    assert re.search("will try again at .* ValueError: boom", workflow_status(slots.run_id).notice)
    StepRun.objects.update(missing_since=1)
    assert "cannot import tests.support.handlers.scripted. Restart" in workflow_status(slots.run_id).notice


@pytest.mark.filterwarnings("ignore:Accessing the database during app initialization")
def test_a_dispatch_at_import_time_is_refused(db):
    with mock.patch.object(apps, "ready", False), pytest.raises(UsageError, match="while Django was starting"):
        one_step.dispatch()


def test_polling_the_status_costs_the_same_at_any_size(db):
    counts = []
    for items in (1, 3000):
        ended = run(workflow("w").for_each("items", echo).then(step), {"items": range(items)})
        with CaptureQueriesContext(connection) as queries:
            assert workflow_status(ended.id).progress.done == items
        assert not [query for query in queries if "queuety_branch" in query["sql"] or "queuety_value" in query["sql"]]
        counts.append(len(queries))
    assert counts[0] == counts[1]


def test_branches_can_be_listed_by_step_and_status_before_during_and_after(db):
    flow = (
        workflow("w").for_each("items", scripted, name="a", mode="quorum", quorum=2).for_each("items", echo, name="b")
    )
    run_id = flow.dispatch({"items": ["x", {"permanent": None}, "y", "z"]})
    assert [(branch.item, branch.status) for branch in workflow_branches(run_id)][::3] == [
        ("x", "pending"),
        ("z", "pending"),
    ]
    assert list(workflow_branches(run_id, "b")) == []
    drain()
    assert statuses(run_id) == ["succeeded"] * 4
    by_status = {status: [b.index for b in workflow_branches(run_id, "a", status)] for status in statuses(run_id, "a")}
    assert by_status == {"succeeded": [0, 2], "failed": [1], "superseded": [3]}
    assert [bool(branch.task_id) for branch in workflow_branches(run_id, "a")] == [True, True, True, False]
    with pytest.raises(UsageError, match="Its steps are: a, b"):
        workflow_branches(run_id, "A")
    with pytest.raises(UsageError, match="status is one of"):
        workflow_branches(run_id, status="done")


def test_branches_are_read_a_few_at_a_time(db):
    ended = run(workflow("w").for_each("items", echo), {"items": range(3000)})
    with CaptureQueriesContext(connection) as queries:
        next(workflow_branches(ended.id))
    limits = [int(query["sql"].rpartition("LIMIT ")[2]) for query in queries if "queuety_branch" in query["sql"]]
    assert 0 < sum(limits) < ended.progress.total / 100


def test_the_result_is_a_plain_dict_or_an_error_that_says_what_happened(transactional_db, published):
    state = workflow_result(run(fan_out, {"items": [[1]]}).id)
    assert (type(state), type(state["items_results"]["results"][0]["output"])) == (dict, list)
    with pytest.raises(WorkflowFailed, match="ValueError: boom 0"):
        workflow_result(run(fan_out, {"items": [{"fail": ALWAYS}]}).id)
    run_id = one_step.dispatch()
    with pytest.raises(TimeoutError, match=r"No worker has picked up.*'celery'") as timeout:
        workflow_result(run_id, timeout=0.01)
    assert isinstance(timeout.value, QueuetyError)
    with transaction.atomic(), pytest.raises(UsageError, match="inside a transaction"):
        workflow_result(run_id)
    cancel_workflow(run_id)
    with pytest.raises(WorkflowCancelled):
        workflow_result(run_id)


def test_steering_says_whether_it_changed_anything(db, ledger):
    run_id = one_step.dispatch()
    assert [resume_workflow(run_id), pause_workflow(run_id), pause_workflow(run_id)] == [False, True, False]
    drain()
    assert (workflow_status(run_id).status, ledger.starts()) == ("paused", {})
    assert [resume_workflow(run_id), cancel_workflow(run_id), cancel_workflow(run_id)] == [True, True, False]
    drain()
    assert (workflow_status(run_id).status, ledger.starts()) == ("cancelled", {})
    completed = run(one_step).id
    assert [steer(completed) for steer in (cancel_workflow, pause_workflow, resume_workflow)] == [False] * 3


@pytest.mark.parametrize("run_id", [10**9, 10**30, -1, None, "abc"])
def test_an_unknown_id_raises_run_not_found(db, run_id):
    steering = (retry_workflow, cancel_workflow, pause_workflow, resume_workflow)
    for function in (workflow_status, workflow_result, workflow_branches, *steering):
        with pytest.raises(RunNotFound, match=f"no workflow run with id {run_id!r}"):
            function(run_id)


@pytest.mark.django_db(databases="__all__")
def test_the_migrations_match_the_models():
    call_command("makemigrations", check=True, dry_run=True, verbosity=0)
