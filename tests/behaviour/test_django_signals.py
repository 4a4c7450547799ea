import pytest
from django.db import transaction

from django_queuety import signals
from django_queuety.models import WorkflowRun
from django_queuety.testing import drain
from queuety_celery import cancel_workflow, retry_workflow, workflow, workflow_status

from ..support import handlers

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]
fan_out = workflow("signalling").for_each("items", handlers.scripted, name="fan")


@pytest.fixture
def connect():
    connected = []

    def add(signal, receiver):
        signal.connect(receiver, sender=WorkflowRun, weak=False)
        connected.append((signal, receiver))

    yield add
    for signal, receiver in connected:
        signal.disconnect(receiver, sender=WorkflowRun)


@pytest.fixture
def heard(connect):
    entries = []
    for kind in ("workflow_completed", "workflow_failed", "workflow_cancelled", "branch_failed"):
        connect(getattr(signals, kind), lambda signal, sender, kind=kind, **facts: entries.append((kind, facts)))
    return entries


def test_a_run_that_recovers_by_itself_signals_only_its_completion(heard):
    run_id = fan_out.dispatch({"items": [{"fail": 2}]})
    drain()
    drain()
    assert heard == [("workflow_completed", {"run_id": run_id, "name": "signalling", "error": None})]


def test_a_failure_and_its_retry_are_each_signalled(heard, ledger):
    run_id = fan_out.dispatch({"items": [{}, {"broken_until": "fixed"}]})
    drain()
    run = {"run_id": run_id, "name": "signalling"}
    assert heard == [
        ("branch_failed", {**run, "error": "ValueError: boom 1", "step": "fan", "index": 1}),
        ("workflow_failed", {**run, "error": workflow_status(run_id).error}),
    ]
    ledger.open_gate("fixed")
    retry_workflow(run_id)
    drain()
    assert heard[2:] == [("workflow_completed", {**run, "error": None})]


def test_drain_sends_the_signal_of_a_cancel_made_in_the_test_once(heard, django_capture_on_commit_callbacks):
    with django_capture_on_commit_callbacks(execute=True):
        run_id = fan_out.dispatch({"items": [1]})
        cancel_workflow(run_id)
        drain()
        assert len(heard) == 1
    assert heard == [("workflow_cancelled", {"run_id": run_id, "name": "signalling", "error": None})]


@pytest.mark.django_db(transaction=True)
def test_a_signal_waits_for_the_commit_and_dies_with_a_rollback(heard):
    run_id = fan_out.dispatch({"items": [1]})
    with transaction.atomic():
        cancel_workflow(run_id)
        transaction.set_rollback(True)
    with transaction.atomic():
        cancel_workflow(run_id)
        assert heard == []
    assert [kind for kind, _ in heard] == ["workflow_cancelled"]


def test_a_receiver_that_raises_harms_neither_the_run_nor_other_receivers(connect, caplog):
    def broken(**_):
        raise RuntimeError("the receiver is broken")

    told = []
    connect(signals.workflow_completed, broken)
    connect(signals.workflow_completed, lambda run_id, **_: told.append(run_id))
    run_id = fan_out.dispatch({"items": [1]})
    drain()
    assert (workflow_status(run_id).status, told) == ("completed", [run_id])
    assert "the receiver is broken" in caplog.text


def test_drain_runs_what_a_receiver_dispatches(connect):
    def follow_up(name, **_):
        if name == "signalling":
            workflow("follow_up").then(handlers.step).dispatch()

    connect(signals.workflow_completed, follow_up)
    fan_out.dispatch({"items": [1]})
    drain()
    assert WorkflowRun.objects.get(name="follow_up").status == "completed"
