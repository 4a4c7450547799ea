"""Typed items and `retry_on`, where the handler runs in another process than the one that built the workflow."""

import subprocess

import pytest

from queuety_celery import paged, workflow, workflow_branches, workflow_result

from ..behaviour import test_dispatched_instances as dispatched
from ..behaviour import test_typed_values as typed
from ..behaviour.test_celery_tasks import raise_named
from ..support.docs import CHECKOUT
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


@pytest.mark.every_database
def test_instances_arrive_as_they_were_from_a_list_and_from_a_source(rig):
    rig.worker()
    expected = list(map(dispatched.exactly, dispatched.INSTANCES))
    assert outputs(fan_out(dispatched.takes_item, dispatched.INSTANCES)) == expected
    paging = workflow("w").for_each(paged(dispatched.read_payments), dispatched.takes_item, "items_results")
    assert outputs(paging.dispatch()) == list(map(dispatched.exactly, dispatched.read_payments({}, None)[0]))


def test_a_worker_of_0_2_0_reads_instances_as_it_always_did(rig, tmp_path):
    archive = subprocess.run(["git", "archive", "0cb3d39"], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.skip("it needs the repository's history")
    (released := tmp_path / "released").mkdir()
    subprocess.run(["tar", "-x", "-C", released], input=archive.stdout, check=True)
    rig.checkout = released
    rig.worker()
    assert outputs(fan_out(typed.takes_order, [typed.ORDER] * 3)) == [True] * 3
    assert outputs(fan_out(typed.takes_point, [typed.Point(1, 2)])) == [2]
    assert outputs(fan_out(typed.takes_points, [typed.Point(1, 2)] * 2, chunk_size=2)) == [[2, 0], [2, 1]]


def test_only_the_exceptions_of_retry_on_are_retried(rig):
    rig.worker()
    run_id = fan_out(raise_named, ["reset", "value"], retry_on=(ConnectionError,), backoff=[0])
    wait_for_end(run_id)
    assert [branch.attempts for branch in workflow_branches(run_id)] == [3, 1]
