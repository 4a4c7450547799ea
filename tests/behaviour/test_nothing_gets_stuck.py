"""One step with many features at once, while slots, callbacks and an operator act in any order."""

import random
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from functools import partial

import pytest
from django.db.models import Min

from django_queuety.models import Branch, Range, StepRun, WorkflowRun
from django_queuety.testing import drain
from queuety_celery import (
    InvalidTransition,
    cancel_workflow,
    complete_branch,
    fail_branch,
    paged,
    pause_workflow,
    resume_workflow,
    retry_branches,
    retry_workflow,
    skip_branches,
    update_workflow,
    workflow,
)
from queuety_celery.engine.steering.fast_forward import pass_time
from queuety_celery.records.branches import Checked, Deferred, Failed, Failure, HandedOff, Stored, Succeeded
from queuety_celery.records.sources import PageRead
from queuety_celery.records.tokens import Address
from queuety_celery.status.lookup import load_run

from ..support import handlers, holds
from ..support.invariants import check_invariants
from ..support.runs import Slots

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger", "a_worker")]

PAGE = 7
DOWN = Failure("ServiceDown", "refused")


def read_page(state, cursor):
    first = cursor or 0
    return range(first, min(first + PAGE, state["count"])), first + PAGE if first + PAGE < state["count"] else None


class Play:
    """Plays all who act on the first step of a run. The second step waits for a signal that never comes."""

    def __init__(self, dice):
        self.dice, self.held, self.started, self.successes, self.is_down = dice, [], set(), Counter(), False
        self.count, self.chunk_size = dice.choice([3, 12, 40]), dice.choice([None, None, 3])
        self.trial_size, self.keeps_results = dice.choice([None, None, 2, 9]), True
        mode = dice.choice([{}, {"mode": "all_settled"}, {"mode": "all_settled"}, {"mode": "quorum", "quorum": 3}])
        if "quorum" in mode:
            self.chunk_size = None
        else:
            self.keeps_results = dice.random() < 0.6
        cap = dice.choice([{}, {"max_concurrency": 2}, {"max_concurrency": 3, "concurrency_key": "shared"}])
        flow = workflow("w").for_each(
            dice.choice(["items", paged(read_page)]),
            holds.call_for_chunk if self.chunk_size else holds.call,
            "out",
            chunk_size=self.chunk_size,
            keep_results=self.keeps_results,
            hold_while=dice.choice([None, holds.unless_open]),
            max_attempts=dice.choice([2, 4]),
            backoff=dice.choice([[0], [5]]),
            **mode,
            **cap,
        )
        flow = flow.compensate_with(handlers.step) if dice.random() < 0.3 else flow
        state = {"items": range(self.count), "count": self.count}
        self.run_id = flow.wait_for_signal("never").dispatch(state, pause_after=self.trial_size)
        self.slots = Slots(self.run_id, enforces_limits=True)

    def lease(self):
        leased = self.slots.claim(self.dice.randint(1, 4)) if self.dice.random() < 0.6 else self.slots.take()
        if leased and leased.step_number > 1:
            self.slots.report(leased, *self.slots.empty_outputs(leased))
        elif leased:
            self.held.append(leased)
            branches = {attempt.branch for attempt in leased.attempts if leased.has_branches}
            assert self.successes.keys().isdisjoint(branches), "no success runs again"
            assert max(branches, default=0) < (load_run(self.run_id).flow.pause_after or self.count)
            self.started |= branches

    def finish(self):
        if not self.held:
            return
        leased = self.held.pop(self.dice.randrange(len(self.held)))
        if self.dice.random() < 0.05:
            self.slots.lose(leased)
        else:
            outcomes = self.outcomes(leased)
            self.successes.update(end.branch for end in outcomes if type(end) in (Succeeded, Stored))
            self.slots.report(leased, *outcomes)

    def outcomes(self, leased):
        if leased.is_check:
            return [Checked(0, self.dice.choice([None, None, "Wait."]))]
        if leased.is_read and self.dice.random() < 0.8:
            items, cursor = read_page({"count": self.count}, PAGE * leased.first)
            return [PageRead(leased.first, list(map(str, items)), cursor and str(cursor), None)]
        if leased.is_read or (self.is_down and self.chunk_size):
            return [Failed(leased.first, DOWN, of_chunk=not leased.is_read, may_be_outage=True)]
        ended = leased.attempts[: self.dice.choice([0, 1, *[leased.size] * 8])]
        return [self.outcome(attempt.branch) for attempt in ended]

    def outcome(self, branch):
        if self.is_down:
            return Failed(branch, DOWN, may_be_outage=True)
        success = Succeeded(branch, "0") if self.keeps_results else Stored(branch)
        ends = success, HandedOff(branch, 8), Deferred(branch, 3), Failed(branch, Failure("ValueError", "bad"))
        return self.dice.choices(ends, [8, 4, 1, 2])[0]

    def answer(self):
        if self.started:
            token = Address(self.run_id, 1, self.dice.choice(sorted(self.started))).token(load_run(self.run_id).key)
            fail = partial(fail_branch, message="no", retry=self.dice.random() < 0.7)
            self.dice.choice([complete_branch, complete_branch, fail])(token)

    def steer(self):
        indexes = self.dice.sample(range(total := StepRun.objects.get(number=1).total), min(total, 3))
        change = self.dice.choice([{"backoff": [1]}, {"max_concurrency": 2}, {"hold_while": holds.unless_open}])
        actions = {
            pause_workflow: 4,
            cancel_workflow: 0.3,
            retry_branches: 4,
            skip_branches: 2,
            partial(skip_branches, indexes=indexes): 4,
            partial(update_workflow, step=StepRun.objects.get(number=1).name, **change): 4,
        }
        with suppress(InvalidTransition):
            self.dice.choices(list(actions), list(actions.values()))[0](self.run_id)

    def go_on(self):
        if not resume_workflow(self.run_id):
            with suppress(InvalidTransition):
                retry_workflow(self.run_id)

    def let_time_pass(self):
        self.slots.engine.steer(self.run_id, partial(pass_time, seconds=self.dice.choice([1, 5])))

    def check(self):
        run, step = WorkflowRun.objects.get(), StepRun.objects.get(number=1)
        if run.status == "running" and not self.held:
            assert run.due_at or Range.objects.filter(state="offered").exists(), "something will move it on"
        if step.status == "open" and not step.reviving:
            queued = Branch.objects.filter(visit=1, status="pending", due_at__gte=0)
            assert step.next_due == queued.aggregate(first=Min("due_at"))["first"], "no queued row is overlooked"


@pytest.mark.parametrize("seed", range(20))
def test_something_always_moves_the_run_on_and_a_cancel_ends_it(seed, ledger):
    play = Play(dice := random.Random(seed))
    actions = {play.lease: 12, play.finish: 10, play.answer: 3, play.let_time_pass: 3, play.steer: 1, play.go_on: 2}
    outage = range(dice.choice([10, 200]), 110)
    for turn in range(160):
        play.is_down = turn in outage
        dice.choices(list(actions), list(actions.values()))[0]()
        play.check()
        if not play.held and WorkflowRun.objects.filter(status__in=["waiting", "cancelled"]).exists():
            break
    while play.held:
        play.finish()
    check_invariants(finished=False)

    cancel_workflow(play.run_id)
    drain(advance=timedelta(seconds=20))
    check_invariants(strict=True)
