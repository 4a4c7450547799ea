"""Typed items and `retry_on`, where the handler runs in another process than the one that built the workflow."""

import pytest

from queuety_celery import workflow, workflow_branches, workflow_result

from ..behaviour import test_typed_values as typed
from ..behaviour.test_celery_tasks import raise_named
from ..support.recovery import PATIENCE, outputs, wait_for_end


def fan_out(handler, items, **options):
    return workflow("w").for_each("items", handler, mode="all_settled", **options).dispatch({"items": items})


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_items_are_rebuilt_and_an_invalid_one_fails_alone_and_at_once(rig, pool):
    worker = rig.worker("--include", typed.__name__, pool=pool)
    for handler in (typed.takes_order, typed.takes_either, typed.TakesOrder, typed.task_takes_order):
        run_id = fan_out(handler, [typed.ORDER, typed.PLAIN_ORDER | {"price": "private"}])
        assert outputs(run_id) == [True]
        assert workflow_result(run_id, PATIENCE)["items"][0] == typed.PLAIN_ORDER
        (failed,) = workflow_branches(run_id, status="failed")
        assert (failed.error_type, failed.attempts) == ("InvalidItem", 1) and "price" in failed.error_message
    assert outputs(fan_out(typed.takes_points, [typed.Point(1, 2), [1], ["3", "4"]], chunk_size=3)) == [[2, 0], [4, 2]]
    assert outputs(fan_out(typed.takes_anything, [typed.PARCEL])) == [[3, 0]]
    assert "private" not in worker.log


def test_only_the_exceptions_of_retry_on_are_retried(rig):
    rig.worker()
    run_id = fan_out(raise_named, ["reset", "value"], retry_on=(ConnectionError,), backoff=[0])
    wait_for_end(run_id)
    assert [branch.attempts for branch in workflow_branches(run_id)] == [3, 1]
