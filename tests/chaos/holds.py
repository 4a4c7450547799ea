"""The runs of the mix that are held: by an outage, a `hold_while` or a `cost_limit`."""

from contextlib import suppress

from django.db.models import Q

from django_queuety.models import FailedAttempt, StepRun
from queuety_celery import (
    InvalidTransition,
    RunStatus,
    cancel_workflow,
    paged,
    pause_workflow,
    resume_workflow,
    retry_branches,
    retry_workflow,
    workflow,
    workflow_status,
)

from ..support.handlers import follow
from ..support.holds import ServiceDown, its_value
from ..support.ledger import Ledger
from .scenarios import ATTEMPTS, Scenario

COST_LIMIT = 2000


def call_service(state, items):
    """A call that is refused notes no start, since it is to cost no attempt."""
    if not Ledger().is_open(state["gate"]):
        raise ServiceDown("connection refused")
    follow({})
    return items


def call_for_item(state, item, index):
    return call_service(state, [item])[0]


async def call_async(state, item, index):
    return call_for_item(state, item, index)


def read_items(state, cursor):
    first = cursor or 0
    return state["items"][first : first + 40], first + 40 if first + 40 < len(state["items"]) else None


def until_the_gate_opens(state):
    return None if Ledger().is_open(state["gate"]) else "The gate is shut."


def spend(state, cost, index):
    follow({})
    return index


class Held(Scenario):
    """Its step has any shape, may share a cap and may be a child's. It may be paused, cancelled or late while held."""

    def define(self, flow):
        shape = self.rng.choice(
            [
                {"handler": call_for_item},
                {"handler": call_async, "per_slot": 5},
                {"handler": call_service, "chunk_size": 4},
            ]
        )
        cap = self.rng.choice([{}, {"max_concurrency": 3, "concurrency_key": "held"}])
        items, self.is_nested = self.rng.choice(["items", paged(read_items)]), self.rng.random() < 0.3
        self.fate = self.rng.choice([None, None, "pause", "cancel", "deadline"])
        self.ending = RunStatus.CANCELLED if self.fate == "cancel" else RunStatus.COMPLETED
        flow = flow.must_complete_within(4) if self.fate == "deadline" else flow
        own = workflow("held", max_attempts=ATTEMPTS, backoff=[0.5]) if self.is_nested else flow
        own = own.for_each(items, result_key="items_results", **shape, **cap, **self.options)
        return flow.then(own) if self.is_nested else own, {"items": list(range(self.rng.randint(40, 150)))}

    def steer(self, status):
        if self.fate == "deadline" and status.status is RunStatus.FAILED:
            self.ledger.open_gate(self.gate)
            self.act(retry_workflow)
            return False
        if status.status is RunStatus.PAUSED:
            self.ledger.open_gate(self.gate)
            self.act(resume_workflow)
        elif self.fate != "deadline" and not (self.actions or self.ledger.is_open(self.gate)) and self.is_held():
            self._act_on_hold()
        return status.status.finished

    def _act_on_hold(self):
        if self.fate:
            assert self.act(pause_workflow if self.fate == "pause" else cancel_workflow)
            return
        self.ledger.open_gate(self.gate)
        if not self.is_nested and self.rng.random() < 0.5:
            with suppress(InvalidTransition):  # it may have just completed
                self.act(retry_branches)

    def steps(self):
        return StepRun.objects.filter(Q(run=self.run_id) | Q(run__parent=self.run_id))

    def check(self, noted):
        if self.fate == "cancel":
            assert not self.steps().filter(succeeded__gt=0).exists()
        else:
            self.check_all_succeeded()


class Outage(Held):
    options = {}

    def is_held(self):
        return self.steps().filter(outage_seconds__gt=0).exists()


class OutageInAnUpgrade(Outage):
    """A worker of 0.2.0 hands out an item's last attempt before any new item, so the run may fail unheld."""

    def steer(self, status):
        if status.status is RunStatus.FAILED and not self.ledger.is_open(self.gate) and "ServiceDown" in status.error:
            self.fate, self.ending = "deadline" if self.fate == "deadline" else None, RunStatus.COMPLETED
            self.ledger.open_gate(self.gate)
            self.act(retry_workflow)
            return False
        return super().steer(status)


class Gated(Held):
    options = {"hold_while": until_the_gate_opens}

    def is_held(self):
        return self.steps().exclude(hold_message=None).exists()

    def check(self, noted):
        super().check(noted)
        refusals = FailedAttempt.objects.filter(run__in=self.steps().values("run"), error_type=ServiceDown.__name__)
        assert not refusals.exists(), "nothing starts while it is held"


class Costly(Scenario):
    """All runs of this kind share one cost limit."""

    def define(self, flow):
        limits = {"cost": its_value, "cost_limit": f"{COST_LIMIT}/s", "rate_key": "tokens"}
        return flow.for_each("items", spend, **limits), {"items": self.several(5, 20, lambda: self.rng.randint(1, 800))}

    def check(self, noted):
        self.check_all_succeeded()
        # A freeze can delay a start but never hasten one, and nothing is paid before its run is made.
        created, spent = workflow_status(self.run_id).created_at.timestamp(), 0
        for entry in sorted(
            (entry for entry in noted[self.run_id] if entry.event == "start"), key=lambda one: one.time
        ):
            spent += self.state["items"][entry.index]
            assert spent <= COST_LIMIT * (1 + int(entry.time - created)), "the cost limit holds"


MIX = [Outage, Outage, Gated, Costly]
