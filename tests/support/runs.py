"""Running workflows without a broker: all at once, or one claim at a time as slots would."""

from uuid import uuid4

from django_queuety.testing import drain
from queuety_celery import workflow_branches, workflow_status
from queuety_celery.backend import get_backend
from queuety_celery.engine.claim import Ask
from queuety_celery.engine.core import Engine
from queuety_celery.records import Failed, Failure, Report, Succeeded


def run(flow, state=None, **options):
    """Dispatch, drain, and give the status."""
    run_id = flow.dispatch(state, **options)
    drain()
    return workflow_status(run_id)


def statuses(run_id, step=None):
    return [branch.status for branch in workflow_branches(run_id, step)]


class Slots:
    """Plays the slots of a for_each against the real engine, so that a test decides what happens in which order."""

    def __init__(self, run_id):
        self.run_id = run_id
        self.effects = []
        self.engine = Engine(get_backend().shared_store, self.effects.append, inline=True)

    def claim(self, size=1):
        ask = Ask(token=uuid4().hex, task_id=str(uuid4()), holder="test", route=None)
        return self.engine.exchange(self.run_id, [], ask, lambda call: size).grant

    def report(self, grant, *outcomes):
        return self.engine.exchange(self.run_id, [Report(grant.token, outcomes)], None, lambda call: 1).counted

    def succeed(self, grant):
        return self.report(grant, *(Succeeded(held.branch, str(held.branch * 10)) for held in grant.held))

    def fail(self, grant, permanent=False):
        failure = Failure("ValueError", "boom", permanent=permanent)
        return self.report(grant, *(Failed(held.branch, failure) for held in grant.held))
