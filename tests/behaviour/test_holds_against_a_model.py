"""Holds beside a model, while a service comes and goes, slots die and an operator steers, in any order."""

import random
from collections import Counter
from datetime import timedelta

import pytest

from django_queuety.models import StepRun, WorkflowRun
from django_queuety.testing import drain
from queuety_celery import (
    cancel_workflow,
    paged,
    pause_workflow,
    resume_workflow,
    retry_branches,
    retry_workflow,
    workflow,
    workflow_branches,
    workflow_status,
)
from queuety_celery.engine.steering.fast_forward import skip_waiting
from queuety_celery.records.branches import Checked, Failed, Failure, HeldBack, Succeeded
from queuety_celery.records.sources import PageRead

from ..support import holds
from ..support.big_inputs import SETTLED
from ..support.invariants import check_invariants
from ..support.runs import Slots

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger", "a_worker")]

COUNT = 250
DOWN = Failure("ServiceDown", "refused")


class Play:
    """Plays the slots. The model is who has succeeded, what the last check said, and what was leased in an outage."""

    def __init__(self, dice):
        self.dice, self.held, self.probes, self.successes = dice, [], [], Counter()
        self.is_down, self.sentence, self.calls_in_a_row = False, None, 0
        self.chunk_size, self.cap = dice.choice([None, None, 4]), dice.choice([1, 3, 99])
        self.has_check = dice.random() < 0.5
        options = {
            "chunk_size": self.chunk_size,
            "max_concurrency": self.cap,
            "concurrency_key": dice.choice([None, "shared"]),
            "hold_while": holds.unless_open if self.has_check else None,
            **({} if self.chunk_size else dice.choice([{}, {"per_slot": 3}])),
        }
        handler = holds.call_for_chunk if self.chunk_size else holds.call_async if "per_slot" in options else holds.call
        items = dice.choice(["items", paged(holds.read_hundreds)])
        flow = workflow("w").for_each(items, handler, "out", max_attempts=50, backoff=[600], **options, **SETTLED)
        flow = flow.must_complete_within(days=1)
        self.root = (workflow("parent").then(flow) if dice.random() < 0.3 else flow).dispatch(
            {"items": range(COUNT), "count": COUNT}
        )
        Slots(self.root).claim() if WorkflowRun.objects.get().name == "parent" else None
        self.slots = Slots(WorkflowRun.objects.get(name="w").pk, enforces_limits=True)

    @property
    def step(self):
        return StepRun.objects.get(run=self.slots.run_id)

    def lease(self):
        is_in_outage = self.step.outage_seconds is not None
        self.probes = [probe for probe in self.probes if is_in_outage and probe in self.held]
        leased = self.slots.claim(self.dice.randint(1, 3)) if self.dice.random() < 0.6 else self.slots.take()
        if not leased:
            return
        assert leased.is_check or self.sentence is None, "nothing starts while hold_while says no"
        assert leased.is_check or not self.has_check or self.step.checked_at, "nor before it has been asked"
        if leased.has_branches:
            assert self.successes.keys().isdisjoint(attempt.branch for attempt in leased.attempts)
            self.probes += [leased] * is_in_outage
            assert not is_in_outage or (leased.size, len(self.probes)) == (1, 1), "one item at a time"
        self.held.append(leased)
        assert len(self.held) <= self.cap

    def finish(self):
        leased, was_in_outage = self.held.pop(self.dice.randrange(len(self.held))), self.step.outage_seconds is not None
        branches, retrying = [attempt.branch for attempt in leased.attempts], self.step.retrying
        if self.dice.random() < 0.04:
            self.slots.lose(leased)
            self.sentence = "lost" if leased.is_check else self.sentence
            return
        if leased.is_check:
            self.sentence = self.dice.choice([None, None, "Wait."])
            outcomes = [Checked(0, self.sentence)]
        elif leased.is_read:
            items, cursor = holds.read_hundreds({"count": COUNT}, 100 * leased.first)
            outcomes = [PageRead(leased.first, list(map(str, items)), cursor and str(cursor), None)]
        elif self.dice.random() < 0.05:
            outcomes = [HeldBack(branch, 0) for branch in branches]
        elif self.is_down:
            calls = branches[:1] if self.chunk_size else branches
            outcomes = [Failed(branch, DOWN, of_chunk=bool(self.chunk_size), may_be_outage=True) for branch in calls]
            self.calls_in_a_row += len(calls)
        else:
            outcomes = [Succeeded(branch, str(branch)) for branch in branches]
            self.successes.update(branches)
            self.calls_in_a_row = 0
        self.slots.leave(leased, *outcomes) if self.dice.random() < 0.5 else None
        self.slots.report(leased, *outcomes)
        step = self.step
        if step.outage_seconds is not None and step.status == "open":
            assert self.calls_in_a_row >= 20, "it takes twenty calls, and the first success ends it"
            is_first_attempt = all(attempt.number == 1 for attempt in leased.attempts)
            assert step.retrying <= retrying or not (was_in_outage and is_first_attempt), "it costs no attempts"

    def steer(self):
        run_id, status = self.slots.run_id, workflow_status(self.slots.run_id).status
        if status == "failed":
            retry_workflow(run_id)
            self.sentence = None
        elif status == "paused":
            resume_workflow(run_id)
        elif status == "running" and (action := self.dice.choice([pause_workflow, retry_branches, None])):
            action(run_id)
        elif status == "running":
            WorkflowRun.objects.filter(pk=run_id).update(deadline=1)
            self.slots.engine.process(run_id)

    def let_time_pass(self):
        if checked_at := self.step.checked_at:
            StepRun.objects.filter(run=self.slots.run_id).update(checked_at=checked_at - timedelta(seconds=3))
        self.slots.engine.steer(self.slots.run_id, skip_waiting)


@pytest.mark.parametrize("seed", range(16))
def test_holds_agree_with_the_model_and_the_run_can_always_be_finished(seed, ledger):
    play, dice = Play(random.Random(seed)), random.Random(-seed)
    for turn in range(260):
        play.is_down = 15 <= turn < 200 or (turn > 215 and dice.random() < 0.3)
        action = dice.choices([play.lease, play.finish, play.let_time_pass, play.steer], [12, 10, 2, 0.2])[0]
        if workflow_status(play.slots.run_id).status in ("paused", "failed") and dice.random() < 0.3:
            action = play.steer
        if action != play.finish or play.held:
            action()
    check_invariants(finished=False)

    play.is_down = False
    while play.held:
        play.finish()
    ledger.open_gate("open")
    if dice.random() < 0.2:
        cancel_workflow(play.root)
    elif workflow_status(play.slots.run_id).status != "running":
        play.steer()
    drain()
    if workflow_status(play.root).status == "failed":
        retry_workflow(play.root)
        drain()
    play.successes.update(holds.served(ledger))
    succeeded = [branch.item for branch in workflow_branches(play.slots.run_id, status="succeeded")]
    assert play.successes == Counter(succeeded)
    assert len(succeeded) == COUNT or workflow_status(play.root).status == "cancelled"
    check_invariants(strict=True)
