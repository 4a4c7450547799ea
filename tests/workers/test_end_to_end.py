import pytest

from queuety_celery import workflow, workflow_branches, workflow_result

from ..support import handlers
from ..support.invariants import check_invariants


@pytest.mark.every_database
def test_a_large_fan_out_runs_each_item_once_in_few_tasks(rig_on_each_broker, ledger):
    rig_on_each_broker.worker()
    flow = (
        workflow("large")
        .then(handlers.step, name="plan")
        .for_each("items", handlers.scripted, reducer=handlers.summarise)
        .then(handlers.step, name="publish")
    )
    run_id = flow.dispatch({"items": range(3000)})
    state = workflow_result(run_id, timeout=60)
    assert state["outputs"] == list(range(3000))
    assert state["plan"] and state["publish"]
    assert set(ledger.starts(step="scripted").values()) == {1}
    assert len({branch.task_id for branch in workflow_branches(run_id)}) < 300
    check_invariants(ledger)
