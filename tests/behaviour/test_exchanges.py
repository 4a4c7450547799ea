"""The ways in which a slot's dealings with the database are kept few, and that none of them misses a change."""

import pytest

from django_queuety.models import Branch, Range, RunEvent, WorkflowRun
from django_queuety.testing import drain
from queuety_celery import (
    cancel_workflow,
    current,
    pause_workflow,
    resume_workflow,
    signal_workflow,
    workflow,
    workflow_result,
    workflow_status,
)
from queuety_celery.records import Report, StepId, Succeeded

from ..support import handlers, sagas
from ..support.invariants import check_invariants
from ..support.runs import Slots, run

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]
STEERING = {
    "pause": pause_workflow,
    "cancel": cancel_workflow,
    "signal": lambda run_id: signal_workflow(run_id, "go", 7),
}


def steer_own_run(state):
    STEERING[state["action"]](current().run_id)


def test_slots_that_share_a_transaction_each_keep_their_own_lease_and_task():
    run_id = workflow("shared").for_each("items", handlers.echo).dispatch({"items": range(12)})
    slots, step = Slots(run_id), StepId(run_id, 1)
    held = [slots.claim() for _ in range(3)]
    reported = [(one, Report(one.number, one.token, (Succeeded(one.first, "1"),))) for one in held]
    holders = [slots.holder() for _ in held]

    def exchange(db):
        db.report(step, run_id, reported, store=True, offer=True, leaving=False)
        return db.take(step, holders, None, None).ranges

    taken = slots.engine.store.write_unlocked(exchange)
    assert dict(Branch.objects.values_list("index", "task_id")) == {one.first: one.task_id for one in held}
    leased = Range.objects.filter(state="leased").order_by("number").values_list("number", "token", "task_id")
    assert list(leased) == [
        (one.number, holder.token, holder.task_id) for one, holder in zip(taken, holders, strict=True)
    ]
    assert [one.token for one in taken] == [holder.token for holder in holders]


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


def test_a_slot_starts_quick_children_and_runs_them_itself():
    child = workflow("child").then(handlers.step)
    run_id = workflow("parent").for_each("items", child).dispatch({"items": range(50)})
    slots = Slots(run_id)
    slots.claim(1000)
    assert WorkflowRun.objects.filter(parent=run_id).count() == 20
    assert {wake_up.run_id for wake_up in slots.effects[-1].wake_ups} == {run_id}
    kept = Range.objects.filter(state="leased")
    assert kept.count() == 20
    slots.claim(1)
    assert len(slots.effects[-1].wake_ups) == 20 + 1, "slow ones get a message each"
    for one in kept:
        slots.engine.decide(one.run_id, one.step_number, [Report(one.number, one.token)])
    drain()
    assert workflow_result(run_id)["items_results"]["succeeded"] == 50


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
    slots.leave(leased := slots.claim(), Succeeded(leased.first, "1"), store=True)
    slots.engine.put_off(run_id, RuntimeError("for a moment"))
    cancel_workflow(run_id)
    assert slots.engine.store.read(lambda reader: reader.due_runs(10, newest=False)) == [run_id]
