"""What the tests of recovery share: their settings, and ways to ask what a fault has cost."""

from unittest import mock

from django_queuety.models import FailedAttempt, Range, RunEvent, Share
from queuety_celery import workflow, workflow_result, workflow_status
from queuety_celery.transport.broker import REVOKE_COMMAND
from queuety_celery.transport.publisher import publisher

from . import handlers
from .invariants import check_invariants
from .ledger import wait_until

LEASE = 3
SHORT_LEASE = {"LEASE_SECONDS": LEASE, "SWEEP_SECONDS": 0.2}
# With this, whatever is recovered within a test was not recovered by waiting for a lease.
ENDLESS_LEASE = {"LEASE_SECONDS": 3600, "SWEEP_SECONDS": 0.2}
PATIENCE = 120


def fan_out(items, **options):
    """Dispatch a fan-out of scripted items, whose outputs are their indexes."""
    return workflow("recovery").for_each("items", handlers.scripted, **options).dispatch({"items": items})


def dispatch_unannounced(items, **options):
    with mock.patch.object(publisher, "publish"):
        return fan_out(items, **options)


def revoked_groups(rig):
    """How many groups of messages the rig's one worker knows to be revoked."""
    replies = rig.app.control.broadcast(REVOKE_COMMAND, {"group_ids": []}, reply=True, limit=1)
    return sum(answer["revoked_groups"] for reply in replies for answer in reply.values())


def got(result):
    return result.get(timeout=PATIENCE, interval=0.01)


def outputs(run_id):
    return [result["output"] for result in workflow_result(run_id, timeout=PATIENCE)["items_results"]["results"]]


def failed_attempts(run_id):
    return sorted(FailedAttempt.objects.filter(run_id=run_id).values_list("index", "number", "error_type"))


def check_at_rest(ledger):
    try:
        wait_until(lambda: not any(model.objects.exists() for model in (Range, Share, RunEvent)), 60)
    except AssertionError:
        raise AssertionError(f"ranges are left: {list(Range.objects.values()[:5])}") from None
    check_invariants(ledger, strict=True)


def check_unharmed(run_id, ledger, total):
    """The run ends with the right result, and every branch started once, in its first attempt."""
    assert outputs(run_id) == list(range(total))
    assert ledger.starts(run=run_id, step="scripted") == dict.fromkeys(range(total), 1)
    assert failed_attempts(run_id) == []


def let_workers_catch_up():
    """Returns once a free slot has passed the messages sent so far, and a sweeper the timers that were due."""
    workflow_result(workflow("catch up").delay(seconds=0.3).then(handlers.step).dispatch(), PATIENCE)


def wait_for_end(run_id):
    """The run's status, once it has finished in any way."""
    wait_until(lambda: workflow_status(run_id).status.finished, PATIENCE, f"run {run_id} to finish")
    return workflow_status(run_id)
