"""Runs that a worker cannot read are put off, cost nothing, and keep no other run waiting."""

import pytest
from django.db import transaction

from django_queuety.models import WorkflowRun
from queuety_celery import workflow, workflow_status

from ..support import handlers
from ..support.ledger import wait_until
from ..support.recovery import ENDLESS_LEASE, PATIENCE, check_at_rest, check_unharmed, let_workers_catch_up
from ..support.unreadable import BROKEN, DEFINITIONS, NEWER, says_why, spoil

at_once = workflow("unreadable", max_attempts=1).for_each("items", handlers.scripted)
after_a_delay = workflow("unreadable", max_attempts=1).delay(seconds=0.1).for_each("items", handlers.scripted)


@pytest.mark.parametrize("how", ["unknown option", *BROKEN])
def test_the_timers_of_healthy_runs_fire_behind_hundreds_of_unreadable_ones(make_rig, ledger, how):
    rig = make_rig(QUEUETY=ENDLESS_LEASE)
    with transaction.atomic():
        for _ in range(600):
            spoil(after_a_delay.dispatch({"items": [1]}), how)
    rig.worker()
    for _ in range(2):
        check_unharmed(after_a_delay.dispatch({"items": range(3)}), ledger, 3)
    assert WorkflowRun.objects.filter(finished_at=None).count() == 600


@pytest.mark.parametrize("how", NEWER + BROKEN)
def test_a_run_spends_no_attempt_while_it_is_unreadable_and_then_goes_on_by_itself(make_rig, ledger, how):
    rig = make_rig(QUEUETY=ENDLESS_LEASE)
    runs = [flow.dispatch({"items": range(3)}) for flow in (at_once, after_a_delay)]
    menders = [spoil(run_id, how) for run_id in runs]
    rig.worker(slots=1)
    let_workers_catch_up()
    assert ledger.entries(step="scripted") == []
    assert WorkflowRun.objects.filter(pk__in=runs, finished_at=None).count() == 2
    if how in DEFINITIONS:
        wait_until(lambda: all(says_why(workflow_status(run_id).notice, how) for run_id in runs), PATIENCE, "notices")

    for mend in menders:
        mend()
    for run_id in runs:
        check_unharmed(run_id, ledger, 3)
        assert workflow_status(run_id).notice is None
    check_at_rest(ledger)
