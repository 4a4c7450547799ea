"""Projects whose PostgreSQL connection is not on Django's defaults."""

from unittest import mock

import pytest
from django.db import connection

from queuety_celery import WorkflowFailed, retry_failed, retry_workflow, workflow, workflow_result

from ..support.handlers import scripted, step, summarise
from ..support.invariants import check_invariants

SERIALIZABLE = 4
child = workflow("child").then(step).compensate_with(step)
flow = (
    workflow("w", backoff=[0])
    .for_each("items", scripted, mode="all_settled", reducer=summarise, name="plain")
    .for_each("few", scripted, atomic=True, rate_limit="100/s", name="atomic")
    .for_each("few", child)
)


@pytest.fixture(params=[{"server_side_binding": True}, {"pool": True}, {"isolation_level": SERIALIZABLE}], ids=str)
def _options(request, transactional_db):
    connection.close()
    with mock.patch.dict(connection.settings_dict, OPTIONS=request.param):
        yield
        connection.close()
        connection.close_pool()


@pytest.mark.usefixtures("_options")
def test_runs_fail_retry_and_complete(rig, ledger):
    rig.worker(DEBUG=True)
    items = [*range(500), {"permanent": None}]
    run_id = flow.dispatch({"items": items, "few": [1, 2, {"broken_until": "fixed"}]}, idempotency_key="k")
    with pytest.raises(WorkflowFailed):
        workflow_result(run_id, timeout=90)
    ledger.open_gate("fixed")
    retry_workflow(run_id)
    assert workflow_result(run_id, timeout=90)["outputs"] == list(range(500))
    assert workflow_result(retry_failed(run_id), timeout=90)["items_results"]["failed"] == 1
    check_invariants(ledger, retries=1)
