"""Many slots of one process at work on one run."""

import pytest
from celery import current_task

from django_queuety.models import WorkflowRun
from queuety_celery import workflow, workflow_branches, workflow_result

from ..support import handlers
from ..support.faults import SABOTAGED, Fault, Switches
from ..support.ledger import wait_until
from ..support.recovery import ENDLESS_LEASE, PATIENCE, check_at_rest, check_unharmed, fan_out

pytestmark = pytest.mark.every_database


def own_task_id(state, item, index):
    handlers.follow({"sleep": 0.02})
    return current_task.request.id


def wait_if_chosen(state):
    handlers.follow({"wait": "go"} if state["item"] == state["chosen"] else {})


@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_each_branch_runs_once_and_is_recorded_with_the_task_that_ran_it(make_rig, ledger, pool):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(pool=pool, slots=24)
    run_id = workflow("together").for_each("items", own_task_id, max_batch=1).dispatch({"items": range(600)})
    workflow_result(run_id, PATIENCE)
    branches = list(workflow_branches(run_id))
    assert [branch.task_id for branch in branches] == [branch.output for branch in branches]
    assert len({branch.task_id for branch in branches}) > 1
    assert ledger.starts() == dict.fromkeys(range(600), 1)
    check_at_rest(ledger)


def test_a_commit_whose_acknowledgement_is_lost_costs_no_slot_anything(make_rig, ledger):
    switches = Switches(ledger.directory)
    make_rig(QUEUETY=ENDLESS_LEASE).worker(*SABOTAGED, pool="threads", slots=12)
    run_id = fan_out([{"wait": "go"}] * 100, max_attempts=1)
    ledger.wait_for("start", 12)
    switches.turn_on(Fault.LOSE_ACKNOWLEDGEMENTS)
    ledger.open_gate("go")
    wait_until(lambda: switches.strikes(Fault.LOSE_ACKNOWLEDGEMENTS) >= 10)
    switches.turn_off(Fault.LOSE_ACKNOWLEDGEMENTS)
    check_unharmed(run_id, ledger, 100)
    check_at_rest(ledger)


def test_one_slow_child_among_quick_ones_holds_up_no_other(make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=2)
    flow = workflow("parent").for_each("items", workflow("child").then(wait_if_chosen))
    run_id = flow.dispatch({"items": range(300), "chosen": 242})
    wait_until(lambda: WorkflowRun.objects.filter(parent=run_id, status="completed").count() == 299, PATIENCE)
    ledger.open_gate("go")
    assert workflow_result(run_id, PATIENCE)["items_results"]["succeeded"] == 300
    check_at_rest(ledger)
