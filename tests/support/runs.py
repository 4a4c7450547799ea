"""Running workflows without a broker: all at once, or one range at a time as slots would."""

from datetime import UTC, datetime
from uuid import uuid4

from django_queuety.models import Range, StepRun
from django_queuety.testing import drain
from queuety_celery import workflow_branches, workflow_status
from queuety_celery.backend import get_backend
from queuety_celery.definition.overrides import definition_of
from queuety_celery.engine.counting.reports import store_report
from queuety_celery.engine.engine import Engine
from queuety_celery.engine.supply.cutting import LeaseRequest
from queuety_celery.records.branches import Deferred, Failed, Failure, Succeeded
from queuety_celery.records.ranges import Holder, Report
from queuety_celery.records.refs import writes_to_output
from queuety_celery.records.runs import StepId


def run(flow, state=None, **options):
    """Dispatch, drain, and give the status."""
    run_id = flow.dispatch(state, **options)
    drain()
    return workflow_status(run_id)


def statuses(run_id, step=None):
    return [branch.status for branch in workflow_branches(run_id, step)]


def in_batches(monkeypatch, size):
    """Have drain() run whole batches of this size, however quick or slow the machine is."""
    monkeypatch.setattr("queuety_celery.worker.batch_sizing.BatchSizer.size", lambda self, call: size)
    monkeypatch.setattr("queuety_celery.worker.slot.sync_executor.START_WINDOW", 600)


class Slots:
    """Plays the slots of a for_each against the real engine, so that a test decides what happens in which order."""

    def __init__(self, run_id, enforces_limits=False):
        self.run_id = run_id
        self.effects = []
        self.engine = Engine(get_backend().inline_store, self.effects.append, enforces_limits)

    def claim(self, size=1):
        """A range, under the run's lock."""
        request = LeaseRequest(holder=self.holder(), route=None, woken=True, room=1)
        return next(iter(self.engine.decide(self.run_id, request=request, batch_sizes=lambda call: size)[1]), None)

    def take(self, step_number=1):
        """A range that is on offer, without the lock."""
        step = StepId(self.run_id, step_number)
        return next(
            iter(self.engine.store.write_unlocked(lambda db: db.take(step, self.holder(), 1, None, None)).ranges), None
        )

    def holder(self):
        return Holder(uuid4().hex, str(uuid4()), "test")

    def report(self, leased, *outcomes):
        """Report, and have it counted. Gives the number of successes that were."""
        before = self._succeeded(leased)
        self._store_report(leased, outcomes, offer=False)
        self.engine.decide(self.run_id, leased.step_number)
        return self._succeeded(leased) - before

    def leave(self, leased, *outcomes):
        """Report without the lock, and pass the range's place on."""
        self._store_report(leased, outcomes, offer=bool(outcomes))

    def _store_report(self, leased, outcomes, offer):
        run, step = self.engine.store.read(lambda reader: reader.run_and_step(leased.step_id))
        spec = self.engine.store.read(lambda reader: definition_of(run, reader)).spec(step.track, step.position)
        report = Report(leased.number, leased.token, outcomes)
        self.engine.store.write_unlocked(lambda db: store_report(db, run.family, spec, leased, report, offer=offer))

    def store(self, leased, index):
        """One success, while the lease goes on."""
        success = Succeeded(index, str(index))
        return self.engine.store.write_unlocked(lambda db: db.put_while_leased(leased, self.run_id, [success], (0, 0)))

    def lose(self, leased):
        Range.objects.filter(number=leased.number).update(overdue=True, expires_at=datetime(2020, 1, 1, tzinfo=UTC))
        self.engine.decide(self.run_id, leased.step_number)

    def _succeeded(self, leased):
        return StepRun.objects.get(run=self.run_id, number=leased.step_number).succeeded

    def successes(self, leased):
        return [Succeeded(one.branch, str(one.branch * 10)) for one in leased.attempts]

    def empty_outputs(self, leased):
        """For a step that is no for_each."""
        return [Succeeded(one.branch, writes_to_output({})) for one in leased.attempts]

    def succeed(self, leased):
        return self.report(leased, *self.successes(leased))

    def defer(self, leased, seconds):
        self.report(leased, *(Deferred(one.branch, seconds) for one in leased.attempts))

    def fail(self, leased, permanent=False, error_type="ValueError"):
        failure = Failure(error_type, "boom", permanent=permanent)
        return self.report(leased, *(Failed(one.branch, failure) for one in leased.attempts))


def leases():
    return Range.objects.filter(state="leased")


def no_range_is_left():
    """Nothing runs, and every report has been counted."""
    return not Range.objects.exists()
