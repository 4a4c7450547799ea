"""A dry run, a trial and the rest of a backfill, while their workers are killed."""

import pytest

from queuety_celery import resume_workflow, workflow_status
from testproject.backfill.models import Account
from testproject.backfill.workflows import grant_bonus

from ..support.big_inputs import counts
from ..support.invariants import check_invariants
from ..support.ledger import wait_until
from ..support.recovery import PATIENCE, SHORT_LEASE, wait_for_end

ROWS, TRIAL = 6000, 2750


@pytest.mark.every_database
def test_each_leaves_exactly_the_right_rows(make_rig):
    def kill_a_worker_at_work(run_id):
        worker = rig.worker(wait=False)
        wait_until(lambda: workflow_status(run_id).progress.succeeded, PATIENCE, "a chunk to end")
        worker.kill()
        return rig.worker()

    def changed():
        return list(Account.objects.exclude(points=0).order_by("pk").values_list("pk", "points"))

    rig = make_rig(QUEUETY=SHORT_LEASE)
    Account.objects.bulk_create(Account() for _ in range(ROWS))
    keys = list(Account.objects.order_by("pk").values_list("pk", flat=True))

    dry = grant_bonus.dispatch(dry_run=True)
    worker = kill_a_worker_at_work(dry)
    assert (counts(wait_for_end(dry)), changed()) == (("completed", ROWS, ROWS, 0, 0), [])
    worker.kill()

    trial = grant_bonus.dispatch(pause_after=TRIAL)
    kill_a_worker_at_work(trial)
    wait_until(lambda: workflow_status(trial).status == "paused", PATIENCE, "the trial to end")
    assert changed() == [(key, 1) for key in keys[:TRIAL]]
    resume_workflow(trial)
    assert (counts(wait_for_end(trial)), changed()) == (("completed", ROWS, ROWS, 0, 0), [(key, 1) for key in keys])
    check_invariants()
