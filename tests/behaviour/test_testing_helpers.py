import threading
import traceback
from datetime import timedelta
from unittest import mock

import pytest
from django.contrib.auth.models import Group
from django.db import transaction
from django.test import TestCase
from django_celery_results.models import TaskResult

from django_queuety.models import WorkflowRun
from django_queuety.testing import drain, fake_current
from queuety_celery import (
    RetryAfter,
    UsageError,
    current,
    pause_workflow,
    resume_workflow,
    signal_workflow,
    workflow,
    workflow_branches,
    workflow_result,
    workflow_status,
)
from queuety_celery.transport.broker import Broker, celery_app
from queuety_celery.transport.publisher import publisher

pytestmark = pytest.mark.django_db


def list_groups(state):
    return {"names": Group.objects.order_by("name").values_list("name", flat=True), "thread": threading.get_ident()}


class Shout:
    def handle_item(self, state, item, index):
        return item.upper()


async def fetch(state):
    return {"groups": await Group.objects.acount()}


def add_group(state):
    Group.objects.create(name="staff")


def reluctant(state, item, index):
    if current().attempt < 3:
        raise ConnectionError
    return current().attempt


def start_another(state):
    return {"other": shouting.dispatch()}


def insist(state):
    assert state["answer"] == 42


async def insist_async(state):
    insist(state)


def nothing(state):
    pass


shouting = workflow("shouting").then(list_groups).for_each("names", Shout)


def finish(flow, state=None, **options):
    run_id = flow.dispatch(state)
    drain(**options)
    return run_id


def outputs(run_id):
    return [branch.output for branch in workflow_branches(run_id)]


def test_drain_works_in_the_tests_thread_and_transaction_without_a_broker():
    Group.objects.create(name="staff")
    with mock.patch.object(publisher, "publish") as publish, mock.patch.object(Broker, "_connected") as connect:
        run_id = shouting.dispatch()
        assert workflow_status(run_id).status == "running"
        drain()
    assert outputs(run_id) == ["STAFF"]
    assert workflow_result(run_id)["thread"] == threading.get_ident()
    assert not publish.called and not connect.called


def test_an_async_handler_sees_the_tests_transaction():
    Group.objects.create(name="staff")
    assert workflow_result(finish(workflow("async").then(fetch)))["groups"] == 1


class InDjangosTestCase(TestCase):
    @classmethod
    def setUpTestData(cls):
        Group.objects.create(name="staff")
        cls.run_id = shouting.dispatch()

    def test_a_run_from_the_class_data_is_drained(self):
        self.assertEqual(workflow_status(self.run_id).status, "running")
        drain()
        self.assertEqual(outputs(self.run_id), ["STAFF"])

    def test_each_test_gets_that_run_afresh(self):
        Group.objects.create(name="admins")
        drain()
        self.assertEqual(outputs(self.run_id), ["ADMINS", "STAFF"])


def test_a_function_can_be_patched():
    with mock.patch(f"{__name__}.list_groups", return_value={"names": ["a"]}) as patched:
        assert outputs(finish(shouting, {"site": 1})) == ["A"]
    patched.assert_called_once_with({"site": 1})
    assert outputs(finish(shouting)) == []


@pytest.mark.parametrize("autospec", [None, True])
def test_a_class_can_be_patched(autospec):
    Group.objects.create(name="staff")
    with mock.patch(f"{__name__}.Shout", autospec=autospec) as patched:
        patched.return_value.handle_item.return_value = "mocked"
        assert outputs(finish(shouting)) == ["mocked"]
    patched.return_value.handle_item.assert_called_once_with(mock.ANY, "staff", 0)


def test_a_method_can_be_patched_to_fail_and_then_succeed():
    Group.objects.create(name="staff")
    with mock.patch.object(Shout, "handle_item", side_effect=[TimeoutError, "at last"]):
        (branch,) = workflow_branches(finish(shouting))
    assert (branch.output, branch.attempts) == ("at last", 2)


def test_an_async_function_can_be_patched():
    flow = workflow("async").then(fetch)
    with mock.patch(f"{__name__}.fetch", return_value={"groups": 7}) as patched:
        assert workflow_result(finish(flow))["groups"] == 7
    patched.assert_awaited_once()


def test_backoff_rate_limits_delays_and_retry_after_are_skipped():
    flow = workflow("slow").delay(days=30).for_each("items", reluctant, backoff=[86400], rate_limit="1/h").then(nothing)
    with mock.patch(f"{__name__}.nothing", side_effect=[RetryAfter(86400), None]):
        run_id = finish(flow.must_complete_within(seconds=600), {"items": range(3)})
    assert (workflow_status(run_id).status, outputs(run_id)) == ("completed", [3, 3, 3])


@pytest.mark.parametrize(
    ("flow", "error"),
    [
        (workflow("timeout").then(nothing).wait_for_signal("go", timeout=timedelta(hours=2)), "timed out"),
        (workflow("deadline").then(nothing).wait_for_signal("go").must_complete_within(hours=2), "deadline"),
        (workflow("nested").then(workflow("child").wait_for_signal("go", timeout=7200)), "timed out"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_only_advance_reaches_a_timeout_or_deadline_and_advances_add_up(flow, error):
    run_id = finish(flow, advance=timedelta(hours=1))
    drain()
    drain(timedelta(minutes=50))
    assert not workflow_status(run_id).status.finished
    drain(timedelta(minutes=10))
    assert error in workflow_status(run_id).error


def test_advance_reaches_a_timeout_that_lies_behind_a_delay_and_a_backoff():
    flow = workflow("behind").for_each("items", reluctant).delay(minutes=5).wait_for_signal("go", timeout=3600)
    assert workflow_status(finish(flow, {"items": [1]}, advance=timedelta(minutes=62))).status == "waiting"
    assert "timed out" in workflow_status(finish(flow, {"items": [1]}, advance=timedelta(hours=2))).error


def test_advance_lets_a_delay_run_into_a_deadline():
    flow = workflow("too slow").delay(days=2).then(nothing).must_complete_within(days=1)
    assert "deadline" in workflow_status(finish(flow, advance=timedelta(days=3))).error


def test_advance_lets_a_backoff_run_into_a_deadline():
    def outcome(minutes):
        flow = workflow("backs off").for_each("items", reluctant, backoff=[600]).must_complete_within(minutes=minutes)
        return workflow_status(finish(flow, {"items": [1]}, advance=timedelta(hours=1))).status

    assert (outcome(15), outcome(25)) == ("failed", "completed")


def test_advance_passes_through_one_timeout_after_another():
    flow = workflow("reminders").then(nothing).wait_for_signal("paid", timeout=timedelta(days=1), on_timeout="nothing")
    with mock.patch(f"{__name__}.nothing", return_value=None) as remind:
        finish(flow, advance=timedelta(days=3, hours=1))
    assert remind.call_count == 1 + 3


@pytest.mark.parametrize("advance", [60, timedelta(seconds=-1)])
def test_advance_must_be_a_timedelta_that_goes_forward(advance):
    with pytest.raises(UsageError, match="timedelta"):
        drain(advance)


def test_drain_leaves_waiting_and_paused_runs_for_the_test_to_move():
    waiting, paused = workflow("asks").wait_for_signal("go").then(nothing).dispatch(), shouting.dispatch()
    pause_workflow(paused)
    drain()
    assert [workflow_status(run_id).status for run_id in (waiting, paused)] == ["waiting", "paused"]
    signal_workflow(waiting, "go")
    resume_workflow(paused)
    drain()
    assert {workflow_status(run_id).status for run_id in (waiting, paused)} == {"completed"}


def test_drain_runs_what_a_handler_dispatches():
    other = workflow_result(finish(workflow("starter").then(start_another)))["other"]
    assert workflow_status(other).status == "completed"


@pytest.mark.parametrize("handler", [insist, insist_async])
def test_a_handlers_assertion_reaches_the_test_at_once_with_its_traceback(handler):
    run_id = workflow("asserts").then(handler).dispatch({"answer": 41})
    with pytest.raises(AssertionError, match="41 == 42") as raised:
        drain()
    assert traceback.extract_tb(raised.tb)[-1].name == "insist"
    assert WorkflowRun.objects.get(pk=run_id).failed_attempts.count() == 1


def test_pytests_own_failure_in_a_handler_reaches_the_test():
    workflow("fails").then(nothing).dispatch()
    with (
        mock.patch(f"{__name__}.nothing", side_effect=lambda state: pytest.fail("must not be called")),
        pytest.raises(pytest.fail.Exception, match="must not be called"),
    ):
        drain()


def test_a_handlers_database_error_leaves_the_tests_transaction_usable():
    Group.objects.create(name="staff")
    assert "IntegrityError" in workflow_status(finish(workflow("clash").then(add_group))).error
    assert Group.objects.count() == 1


def test_a_dispatch_that_was_rolled_back_is_not_drained():
    flow = workflow("undone").then(add_group)
    with transaction.atomic():
        flow.dispatch()
        transaction.set_rollback(True)
    drain()
    assert not Group.objects.exists()


def test_drain_writes_the_runs_task_result():
    task_id = workflow_status(finish(shouting)).task_id
    assert list(TaskResult.objects.values_list("task_id", "status")) == [(task_id, "SUCCESS")]


def test_drain_works_in_a_project_whose_tests_are_eager(monkeypatch):
    monkeypatch.setitem(celery_app().conf, "task_always_eager", True)
    run_id = workflow("eager").then(add_group).dispatch()
    assert celery_app().conf.task_always_eager and not Group.objects.exists()
    drain()
    assert (workflow_status(run_id).status, Group.objects.count()) == ("completed", 1)


def test_fake_current_serves_a_handler_that_is_called_directly():
    with fake_current(attempt=3, context={"tenant": "acme"}, key="k", cancelled=True) as fake:
        assert reluctant({}, "item", 0) == 3
        assert current() is fake
        assert (fake.context, fake.key, fake.cancelled) == ({"tenant": "acme"}, "k", True)
    with pytest.raises(UsageError, match="fake_current"):
        current()
