"""A slot that goes from one piece of work to the next misses no change."""

import pytest

from django_queuety.models import RunEvent, WorkflowRun
from django_queuety.testing import drain
from queuety_celery import (
    cancel_workflow,
    current,
    pause_workflow,
    resume_workflow,
    signal_workflow,
    workflow,
    workflow_branches,
    workflow_status,
)
from queuety_celery.backend import get_backend
from queuety_celery.errors import DatabaseUnavailable
from queuety_celery.records.branches import Succeeded
from queuety_celery.store import Taken
from queuety_celery.worker.inline import Inline
from queuety_celery.worker.process import WorkerProcess

from ..support import handlers, sagas
from ..support.invariants import check_invariants
from ..support.runs import Slots, run, statuses

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]
STEERING = {
    "pause": pause_workflow,
    "cancel": cancel_workflow,
    "signal": lambda run_id: signal_workflow(run_id, "go", 7),
}


def steer_own_run(state):
    STEERING[state["action"]](current().run_id)


@pytest.mark.parametrize(("action", "status"), [("pause", "paused"), ("cancel", "cancelled"), ("signal", "completed")])
def test_a_slot_that_goes_from_step_to_step_sees_what_changed_during_each(ledger, action, status):
    flow = workflow("steered").then(handlers.step).then(steer_own_run).then(handlers.step, "last").wait_for_signal("go")
    ended = run(flow, {"action": action})
    assert ended.status == status
    assert bool(ledger.entries("start", step="last")) == (action == "signal")
    if action == "pause":
        resume_workflow(ended.id)
        drain()
        assert workflow_status(ended.id).waiting_for == "go"
    check_invariants(finished=False)


def test_a_child_is_counted_though_it_has_yet_to_read_of_an_earlier_turn():
    child = workflow("child").wait_for_signal("go")
    parent = run(workflow("parent").then(child))
    child_id = WorkflowRun.objects.get(parent=parent.id).pk
    signal_workflow(child_id, "go")
    RunEvent.objects.create(run_id=child_id, sender_id=child_id, kind="turn")
    Slots(parent.id).engine.decide(parent.id)
    assert workflow_status(parent.id).status == "completed"


def test_steering_a_run_that_is_put_off_leaves_it_a_timer():
    flow = workflow("put off").for_each("items", handlers.echo).on_cancel(sagas.tidy)
    slots = Slots(run_id := flow.dispatch({"items": [1]}))
    slots.leave(leased := slots.claim(), Succeeded(leased.first, "1"))
    slots.engine.put_off(run_id, RuntimeError("for a moment"))
    cancel_workflow(run_id)
    assert slots.engine.store.read(lambda reader: reader.due_runs(10, newest=False)) == [run_id]


def test_a_range_whose_reply_was_lost_does_not_start_after_a_pause_that_came_meanwhile(monkeypatch):
    run_id = workflow("w").for_each("items", handlers.echo).dispatch({"items": range(20)})
    store, lost = get_backend().inline_store, []
    write = store.write_unlocked

    def lose_the_first_reply(work, **options):
        reply = write(work, **options)
        if isinstance(reply, Taken) and reply.ranges and not lost:
            lost.extend(reply.ranges)
            pause_workflow(run_id)
            raise DatabaseUnavailable("the connection was lost")
        return reply

    monkeypatch.setattr(store, "write_unlocked", lose_the_first_reply)
    monkeypatch.setattr(Inline, "patiently", WorkerProcess.patiently)
    drain()
    assert statuses(run_id)[lost[0].first] == "pending"
    resume_workflow(run_id)
    drain()
    assert {(branch.status, branch.attempts) for branch in workflow_branches(run_id)} == {("succeeded", 1)}
