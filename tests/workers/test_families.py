"""Parents and children on real workers."""

import contextlib
import random
import time

import pytest
from django.db import transaction

from django_queuety.models import RunEvent, WorkflowRun
from queuety_celery import (
    InvalidTransition,
    cancel_workflow,
    pause_workflow,
    resume_workflow,
    retry_workflow,
    workflow,
    workflow_result,
    workflow_status,
)

from ..support.invariants import check_invariants
from ..support.ledger import wait_until
from ..support.sagas import (
    act,
    alert,
    children_of,
    history,
    over,
    runs_named,
    saga,
    statuses,
    undo,
    undo_all,
    wait_for_status,
)


def wait_for_rest():
    unfinished = WorkflowRun.objects.filter(finished_at=None)
    # A letter can reopen a finished run, and a run that finishes sends one.
    wait_until(lambda: not (unfinished.exists() or RunEvent.objects.exists() or unfinished.exists()), 120, "rest")


def assert_undone_or_counted(parent):
    """Each child is either in its parent's aggregate, or has undone all that it did."""
    counted = {result["index"] for result in workflow_status(parent).state["items_results"]["results"]}
    for child in WorkflowRun.objects.filter(parent=parent):
        done = [what for what in history(child.pk) if not what.startswith("undo")]
        is_counted = child.parent_index in counted and child.pk in children_of(parent)
        undone = [] if is_counted else [f"undo {what}" for what in reversed(done)]
        assert (child.status, history(child.pk)) == ("completed" if is_counted else "cancelled", done + undone)
    return sorted(counted)


def test_children_that_finish_while_their_parent_is_being_cancelled_do_not_deadlock(rig, ledger):
    worker = rig.worker()
    flow = over(saga("a")).compensate_with(undo_all)
    run_id = flow.dispatch({"items": [{"a": {"wait": "finish"}}] * 2})
    ledger.wait_for("start", 2)
    children = children_of(run_id)
    with transaction.atomic():
        cancel_workflow(run_id)
        ledger.open_gate("finish")
        wait_for_status(children, "completed")
        # This takes their locks too, which they must not be holding while they wait for their parent's.
        assert not any(map(cancel_workflow, children))
    wait_for_status([run_id], "cancelled")
    assert history() == ["a", "a", "undo [0, 1]"]
    assert "deadlock" not in worker.log.lower()
    check_invariants(ledger)


@pytest.mark.every_database
def test_a_cancel_among_finishing_children_undoes_each_exactly_once(rig, ledger):
    rig.worker(slots=4)
    flow = over(saga("a", "b"), max_concurrency=8).compensate_with(undo_all).wait_for_signal("never")
    for finished_first in (1, 5, 10, 15, 19):
        run_id = flow.dispatch({"items": range(20)})
        wait_until(lambda: workflow_status(run_id).progress.succeeded >= finished_first)  # noqa: B023
        assert cancel_workflow(run_id)
        wait_for_status([run_id], "cancelled")
        assert history(run_id) == [f"undo {assert_undone_or_counted(run_id)}"]
    check_invariants(ledger)


@pytest.mark.every_database
def test_of_children_that_finish_together_only_the_quorum_keep_their_work(rig, ledger):
    rig.worker(slots=4)
    for round_ in range(5):
        gate = f"round {round_}"
        run_id = over(saga("a", "b"), mode="quorum", quorum=2).dispatch({"items": [{"b": {"wait": gate}}] * 4})
        ledger.wait_for("start", 4 * (round_ + 1), step="b")
        ledger.open_gate(gate)
        workflow_result(run_id, timeout=60)
        wait_for_rest()
        assert len(assert_undone_or_counted(run_id)) == 2
    check_invariants(ledger)


def test_max_concurrency_holds_for_children_across_workers(rig, ledger):
    rig.worker()
    rig.worker()
    items = [{"a": {"wait": "go"}}] * 12
    run_id = over(saga("a", "b"), max_concurrency=3).dispatch({"items": items})
    ledger.wait_for("start", 3)
    ledger.open_gate("go")
    workflow_result(run_id, timeout=60)
    under_way, most = set(), 0
    for entry in ledger.entries():
        if entry.event == "did" and entry.what == "b":
            under_way.remove(entry.run)
        else:
            under_way.add(entry.run)
        most = max(most, len(under_way))
    assert most == 3


def test_a_pause_stops_grandchildren_after_their_running_steps(rig, ledger):
    rig.worker()
    run_id = over(workflow("middle").then(saga("a", "b"))).dispatch({"items": [{"a": {"wait": "go"}}] * 2})
    ledger.wait_for("start", 2)
    pause_workflow(run_id)
    wait_for_status(runs_named("saga"), "paused")
    ledger.open_gate("go")
    ledger.wait_for("did", 2)
    workflow_result(saga("other", name="other").dispatch(), timeout=60)
    assert history() == ["a", "a", "other"]
    resume_workflow(run_id)
    workflow_result(run_id, timeout=60)
    check_invariants(ledger)


def test_compensation_waits_for_a_childs_running_step(rig, ledger):
    rig.worker()
    flow = saga("before", name="parent").for_each("items", saga("a", "b", "c"))
    run_id = flow.dispatch({"items": [{"b": {"wait": "go"}}]})
    ledger.wait_for("start", step="b")
    cancel_workflow(run_id)
    workflow_result(saga("other").dispatch(), timeout=60)  # the free slot has had its chance
    assert statuses([run_id, *children_of(run_id)]) == ["running", "running"]
    ledger.open_gate("go")
    wait_for_status([run_id], "cancelled")
    assert history() == ["before", "a", "other", "b", "undo b", "undo a", "undo before"]


def test_compensations_and_hooks_survive_the_death_of_their_process(make_rig, ledger):
    make_rig(QUEUETY={"LEASE_SECONDS": 4}).worker()
    flow = workflow("w").then(act, name="a").compensate_with(undo).then(act, name="b")
    scripts = {"b": {"permanent": None}, "undo a": {"kill": 1}, "alert": {"kill": 1}}
    run_id = flow.compensate_on_failure().on_failure(alert).dispatch({"scripts": scripts})
    wait_for_status([run_id], "failed")
    assert [(entry.what, entry.attempt) for entry in ledger.entries("did")] == [("a", 1), ("undo a", 2), ("alert", 2)]


@pytest.mark.every_database
def test_operators_who_race_the_workers_leave_nothing_stuck_or_half_undone(rig, ledger):
    rig.worker(slots=3)
    rng = random.Random(0)
    leaf = saga("a", "b", "c")
    flow = over(over(leaf, "middle", max_concurrency=2).compensate_with(undo_all)).compensate_with(undo_all)
    items = [{}, {"b": {"broken_until": "never"}}, {"c": {"sleep": 0.02}}]
    roots = [flow.wait_for_signal("never").dispatch({"items": items}) for _ in range(4)]
    for _ in range(150):
        run_id = rng.choice(rng.choice([roots, list(WorkflowRun.objects.values_list("pk", flat=True))]))
        actions = [pause_workflow, resume_workflow, resume_workflow, retry_workflow, retry_workflow]
        with contextlib.suppress(InvalidTransition):
            rng.choice(actions if run_id in roots else [*actions, cancel_workflow])(run_id)
        time.sleep(rng.uniform(0, 0.01))
    for root in roots:
        assert cancel_workflow(root)
    wait_for_rest()
    assert statuses(roots) == ["cancelled"] * 4
    for middle in runs_named("middle"):
        counted = assert_undone_or_counted(middle)
        assert history(middle) == ([f"undo {counted}"] if any(children_of(middle)) else [])
    check_invariants()
