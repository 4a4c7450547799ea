import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connections

from django_queuety.models import WorkflowRun
from django_queuety.tasks import prune
from django_queuety.testing import drain
from queuety_celery import UnknownWorkflow, UsageError, cancel_workflow, pause_workflow, start_workflow, workflow
from queuety_celery.tasks import start

pytestmark = pytest.mark.django_db
waits = workflow("scheduled_wait").wait_for_signal("go").register()
workflow("scheduled_delay").delay(days=1).register()


def deliver(*args, task_id=None, **kwargs):
    return start.apply(args, kwargs, task_id=task_id, throw=True).result


def test_overlap_is_allowed_unless_told():
    assert deliver("scheduled_wait") != deliver("scheduled_wait")


def test_skip_holds_while_a_run_of_that_name_and_state_is_unfinished(caplog):
    first = deliver("scheduled_wait", {"site": 1, "full": True}, overlap="skip")
    assert deliver("scheduled_wait", {"full": True, "site": 1}, overlap="skip") is None
    assert f"Skipped a start of scheduled_wait: run {first} has not finished." in caplog.text
    assert deliver("scheduled_wait", {"site": 2, "full": True}, overlap="skip")
    assert deliver("scheduled_delay", {"site": 1, "full": True}, overlap="skip")
    pause_workflow(first)
    assert deliver("scheduled_wait", {"site": 1, "full": True}, overlap="skip") is None
    cancel_workflow(first)
    assert deliver("scheduled_wait", {"site": 1, "full": True}, overlap="skip")


def test_skip_counts_a_run_that_was_dispatched_by_hand():
    waits.dispatch({"site": 1})
    assert deliver("scheduled_wait", {"site": 1}, overlap="skip") is None


@pytest.mark.django_db(transaction=True)
def test_simultaneous_starts_with_skip_make_one_run():
    starters, rounds = 6, 12
    together = threading.Barrier(starters)

    def start_each_round(_):
        try:
            for number in range(rounds):
                together.wait(60)
                # Every other round finds the lock's row already there.
                if run_id := start_workflow("scheduled_wait", {"site": number // 2}, overlap="skip"):
                    made.append(number)
                together.wait(60)
                if run_id:
                    cancel_workflow(run_id)
        except BaseException:
            together.abort()
            raise
        finally:
            connections.close_all()

    made = []
    with ThreadPoolExecutor(starters) as threads:
        list(threads.map(start_each_round, range(starters)))
    assert made == list(range(rounds))
    assert WorkflowRun.objects.count() == rounds


@pytest.mark.parametrize("overlap", ["allow", "skip"])
def test_a_redelivered_start_makes_one_run_even_after_it_has_finished(overlap):
    for _ in range(3):
        deliver("scheduled_delay", task_id="one message", overlap=overlap)
        deliver("scheduled_delay", task_id="one message", overlap=overlap)
        drain()
    assert WorkflowRun.objects.get().status == "completed"


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "says"),
    [
        (["nightyl"], {}, UnknownWorkflow, "'nightyl'. The registered ones are: .*scheduled_delay, .*scheduled_wait"),
        ([f"{__name__}.waits"], {}, UnknownWorkflow, "No workflow is registered"),
        (["scheduled_wait", [1]], {}, UsageError, "must be a dict"),
        (["scheduled_wait"], {"overlap": True}, UsageError, '"allow" or "skip"'),
    ],
)
def test_a_bad_entry_says_what_is_wrong(args, kwargs, error, says):
    with pytest.raises(error, match=says):
        deliver(*args, **kwargs)


def test_the_prune_task_keeps_a_month_unless_told():
    recent, old = deliver("scheduled_delay"), deliver("scheduled_delay")
    drain()
    finished = WorkflowRun.objects.get(pk=old).finished_at.timestamp()
    for run_id, days in ((recent, 29), (old, 31)):
        WorkflowRun.objects.filter(pk=run_id).update(finished_at=finished - days * 86400)
    prune.apply(throw=True)
    assert WorkflowRun.objects.get().pk == recent
    prune.apply([7], throw=True)
    assert not WorkflowRun.objects.exists()
