import re
from collections import Counter

import pytest
from django.contrib.auth.models import Group

from django_queuety.models import FailedAttempt
from queuety_celery import ForEachMode, workflow, workflow_branches, workflow_result

from ..support import handlers, odd_errors
from ..support.recovery import PATIENCE, failed_attempts


def finish(handler, items, **options):
    flow = workflow("odd").for_each("items", handler, mode=ForEachMode.ALL_SETTLED, backoff=[0], **options)
    run_id = flow.dispatch({"items": items})
    workflow_result(run_id, timeout=PATIENCE)
    return run_id


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_an_odd_exception_costs_its_neighbours_nothing(make_rig, ledger, pool):
    worker = make_rig(QUEUETY={"MIDDLEWARE": [f"{odd_errors.__name__}.passing"]}).worker(pool=pool)
    healthy = 40  # so that batches have grown by the time of the first failure
    expected = [(None, 1)] * healthy + odd_errors.EXPECTED
    for handler, options in [
        (odd_errors.raising, {}),
        (odd_errors.raising, {"timeout": 60}),
        (odd_errors.raising, {"atomic": True}),
        (odd_errors.raising_async, {"per_slot": 10}),
    ]:
        run_id = finish(handler, [None] * healthy + odd_errors.ITEMS, max_attempts=2, **options)
        assert [(branch.error_type, branch.attempts) for branch in workflow_branches(run_id)] == expected
        assert ledger.starts(run=run_id) == {index: attempts for index, (_, attempts) in enumerate(expected)}
    assert "raised unexpected" not in worker.log and "Logging error" not in worker.log


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_forked_child_ends_where_it_leaves_the_handler(make_rig, ledger, pool):
    worker = make_rig(QUEUETY={"MIDDLEWARE": [f"{odd_errors.__name__}.noting_the_end"]}).worker(pool=pool, slots=1)
    statuses = {None: None, "0": 0, "3": 3, "raise": 1, "return": 0}
    items = [None] * 10 + [*statuses] * 2
    for handler, options in [
        (odd_errors.forking, {}),
        (odd_errors.writing_and_forking, {"atomic": True, "timeout": 60}),
        (odd_errors.forking_async, {"per_slot": 5}),
        (odd_errors.forking_behind_a_decorator, {}),
    ]:
        run_id = finish(handler, items, **options)
        assert [branch.output for branch in workflow_branches(run_id)] == [statuses[item] for item in items]
        assert failed_attempts(run_id) == []
        for event in ("start", "left middleware"):
            assert Counter(entry.index for entry in ledger.entries(event, run=run_id)) == Counter(range(len(items)))
    assert Group.objects.count() == len(items)
    assert "ValueError: the child's error" in worker.log


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_a_workers_log_accounts_for_every_failure_in_a_few_lines(rig, pool):
    worker = rig.worker(pool=pool)
    finish(handlers.scripted, [{"fail": 1}] * 100, max_attempts=1)
    worker.shut_down()
    in_full = worker.log.count("ValueError: boom")
    counted = sum(map(int, re.findall(r"(\d+) more attempt", worker.log)))
    assert in_full <= 10 and in_full + counted == 100
    assert FailedAttempt.objects.get(index=99).traceback.endswith("ValueError: boom 99\n")
