"""What must wait for the branches that a cancelled run still has running."""

import signal

import pytest

from queuety_celery import InvalidTransition, cancel_workflow, retry_failed, workflow, workflow_result, workflow_status
from testproject.backfill.models import Account

from ..support import handlers
from ..support.controlled import points
from ..support.ledger import Ledger, wait_until
from ..support.recovery import (
    ENDLESS_LEASE,
    PATIENCE,
    SHORT_LEASE,
    check_at_rest,
    fan_out,
    let_workers_catch_up,
    wait_for_end,
)


def import_row(state, item, index):
    handlers.follow({"wait": "go"})
    Account.objects.create(points=item)


def import_own_row(state):
    import_row(state, state["item"], state["index"])


def delete_rows(state):
    handlers.follow({})
    Ledger().note("deleted", rows=Account.objects.all().delete()[0])


child = workflow("row").then(import_own_row)
IMPORTS = {
    "branches": workflow("import").for_each("items", import_row),
    "atomic branches": workflow("import").for_each("items", import_row, atomic=True),
    "children": workflow("import").for_each("items", child),
    "grandchildren": workflow("import").then(workflow("rows").for_each("items", child)),
}


@pytest.mark.parametrize("shape", IMPORTS)
def test_on_cancel_hooks_wait_for_whatever_still_writes(make_rig, ledger, shape):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(pool="threads", slots=5)
    run_id = IMPORTS[shape].on_cancel(delete_rows).dispatch({"items": [1, 2, 3]})
    ledger.wait_for("start", 3)
    cancel_workflow(run_id)
    let_workers_catch_up()
    assert ledger.entries("deleted") == []
    assert (workflow_status(run_id).status, workflow_status(run_id).ending) == ("running", "cancelled")

    ledger.open_gate("go")
    assert wait_for_end(run_id).status == "cancelled"
    check_at_rest(ledger)
    assert [entry.rows for entry in ledger.entries("deleted")] == [3]
    assert points() == []


@pytest.mark.parametrize("shape", IMPORTS)
def test_a_run_is_not_cancelled_until_its_handlers_have_ended(make_rig, ledger, shape):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(pool="threads", slots=5)
    run_id = IMPORTS[shape].dispatch({"items": [1, 2, 3]})
    ledger.wait_for("start", 3)
    assert cancel_workflow(run_id)
    let_workers_catch_up()
    assert (workflow_status(run_id).status, workflow_status(run_id).ending) == ("running", "cancelled")

    ledger.open_gate("go")
    assert wait_for_end(run_id).status == "cancelled"
    assert points() == [1, 2, 3]
    check_at_rest(ledger)


@pytest.mark.on_databases("postgres", "mariadb")
@pytest.mark.parametrize("shape", ["atomic branches", "children"])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_lost_worker_delays_a_cancel_only_until_its_leases_run_out(make_rig, ledger, shape, fault):
    rig = make_rig(QUEUETY=SHORT_LEASE)
    lost = rig.worker(pool="threads", slots=3)
    run_id = IMPORTS[shape].dispatch({"items": [1, 2, 3]})
    ledger.wait_for("start", 3)
    lost.signal_all(fault)
    cancel_workflow(run_id)
    assert workflow_status(run_id).status == "running"
    rig.worker()
    assert wait_for_end(run_id).status == "cancelled"
    assert len(ledger.entries("start")) == 3


def test_a_cancelled_linked_run_is_not_replaced_until_its_running_branches_have_ended(make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=1)
    ledger.open_gate("go")
    # In one range, the second branch could start before the slot had heard of the cancel.
    run_id = fan_out([{"wait": "go", "broken_until": "fixed"}] * 2, mode="all_settled", max_attempts=1, max_batch=1)
    workflow_result(run_id, PATIENCE)
    (ledger.directory / "gate-go").unlink()
    ledger.open_gate("fixed")
    cancelled = retry_failed(run_id)
    ledger.wait_for("start", run=cancelled)
    cancel_workflow(cancelled)
    with pytest.raises(InvalidTransition):
        retry_failed(run_id)

    ledger.open_gate("go")
    wait_until(lambda: workflow_status(cancelled).progress.succeeded, PATIENCE, "the running branch")
    check_at_rest(ledger)
    workflow_result(retry_failed(run_id), PATIENCE)
    assert sorted(entry.index for entry in ledger.entries("end")) == [0, 1]
