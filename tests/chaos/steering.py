"""The runs of the mix that an operator steers in flight, or that share a cap or a rate."""

from contextlib import suppress
from itertools import accumulate

from queuety_celery import (
    InvalidTransition,
    RunStatus,
    retry_branches,
    retry_workflow,
    skip_branches,
    update_workflow,
    workflow_result,
    workflow_status,
)

from ..support.handlers import scripted
from . import handlers
from .scenarios import Scenario

SHARED_CAP = 3
SHARED_RATE = 25


class Misrouted(Scenario):
    """Begins on a dead queue, and then at a hopeless rate. Later its cap goes up and down."""

    def define(self, flow):
        items = self.several(30, 80, lambda: {"sleep": 0.02})
        return flow.for_each("items", scripted, queue=f"{self.forking_queue}-dead", rate_limit="1/h"), {"items": items}

    def steer(self, status):
        if not self.actions:
            self.act(update_workflow, queue=None)
        elif status.status is RunStatus.RUNNING and status.blocked and status.blocked.reason == "rate_limit":
            self.act(update_workflow, "scripted", rate_limit=None)
        elif status.status is RunStatus.RUNNING and self.rng.random() < 0.3:
            with suppress(InvalidTransition):  # it may have just completed
                self.act(update_workflow, "scripted", max_concurrency=self.rng.choice([1, 4, None]))
        return status.status.finished

    def check(self, noted):
        self.check_all_succeeded()


class Hopeless(Scenario):
    """One item can never succeed. It is skipped, and Retry goes on without it."""

    def define(self, flow):
        items = self.several(10, 60, lambda: False)
        items[self.rng.randrange(len(items))] = True
        return flow.for_each("items", handlers.charge), {"items": items}

    def steer(self, status):
        if status.status is RunStatus.FAILED and not self.actions:
            assert self.act(skip_branches, error_type="PermanentError") == 1
            self.act(retry_workflow)
            return False
        return status.status.finished

    def check(self, noted):
        assert list(self.outputs()) == self.indexes(lambda item: not item)
        assert workflow_result(self.run_id)["items_results"]["skipped"] == 1


class Impatient(Scenario):
    """Its failures would wait for an hour, but the operator runs them now."""

    def define(self, flow):
        items = [{"fail": 1}, *self.several(5, 40, lambda: {"fail": self.rng.random() < 0.3})]
        return flow.for_each("items", scripted, backoff=[3600]), {"items": items}

    def steer(self, status):
        if status.status is RunStatus.RUNNING and status.progress.retrying:
            with suppress(InvalidTransition):
                self.act(retry_branches)
        return status.status.finished

    def check(self, noted):
        self.check_all_succeeded()


class Tenant(Scenario):
    """All runs of this kind share one cap."""

    spans = []

    def define(self, flow):
        limits = {"max_concurrency": SHARED_CAP, "concurrency_key": "tenant"}
        return flow.for_each("items", handlers.timed, **limits), {"items": self.several(1, 30, lambda: {"sleep": 0.04})}

    def check(self, noted):
        own = self.outputs()
        assert list(own) == self.indexes()
        Tenant.spans += own.values()
        changes = sorted(change for began, ended in Tenant.spans for change in ((began, 1), (ended, -1)))
        assert max(accumulate(change for _, change in changes)) <= SHARED_CAP, "the shared cap holds"


class Metered(Scenario):
    """All runs of this kind share one rate."""

    runs = []

    def define(self, flow):
        limits = {"rate_limit": f"{SHARED_RATE}/s", "rate_key": "provider"}
        return flow.for_each("items", scripted, **limits), {"items": self.several(5, 40, dict)}

    def check(self, noted):
        self.check_all_succeeded()
        Metered.runs.append(self.run_id)
        # A freeze can delay a start but never hasten one, and no start is booked before its run is made.
        first = Metered.runs[-3:][0]
        created = workflow_status(first).created_at.timestamp()
        starts = sorted(entry.time for run in Metered.runs[-3:] for entry in noted[run] if entry.event == "start")
        assert all(at - created >= earlier / SHARED_RATE for earlier, at in enumerate(starts)), "the shared rate holds"


MIX = [Misrouted, Hopeless, Impatient, *[Tenant, Metered] * 3]
