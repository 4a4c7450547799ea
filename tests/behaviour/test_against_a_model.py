"""The engine beside a model of a few lines, while claims and reports arrive in any order and any number of times."""

import random
from collections import Counter

import pytest

from queuety_celery import (
    InvalidTransition,
    pause_workflow,
    resume_workflow,
    retry_workflow,
    workflow,
    workflow_branches,
    workflow_status,
)
from queuety_celery.records import Failed, Failure, Succeeded

from ..support.handlers import echo
from ..support.invariants import check_invariants
from ..support.runs import Slots


class Model:
    def __init__(self, total, needed, max_attempts):
        self.total, self.needed, self.max_attempts = total, needed, max_attempts
        self.successes, self.failures, self.running = [], set(), set()
        self.attempts = Counter()
        self.status = "running"
        self.decide()

    def startable(self):
        if self.status != "running":
            return set()
        return set(range(self.total)) - {*self.successes} - self.failures - self.running

    def end(self, index, outcome):
        self.running.remove(index)
        if len(self.successes) == self.needed or outcome is None:
            return
        self.attempts[index] += 1
        if outcome == "success":
            self.successes.append(index)
        elif outcome == "permanent" or self.attempts[index] >= self.max_attempts:
            self.failures.add(index)

    def decide(self):
        if self.status == "running" and self.total - len(self.failures) < self.needed:
            self.status = "failed"
        elif self.status == "running" and len(self.successes) == self.needed:
            self.status = "completed"

    def retry(self):
        self.status, self.failures = "running", set()
        self.attempts = Counter({index: self.attempts[index] for index in self.running})


def _outcome(index, kind):
    if kind == "success":
        return Succeeded(index, str(index))
    return Failed(index, Failure("E", "e", permanent=kind == "permanent"))


def _steer(run_id, model, action):
    if action == "retry" and model.status == "failed":
        retry_workflow(run_id)
        model.retry()
    elif action == "retry":
        with pytest.raises(InvalidTransition):
            retry_workflow(run_id)
    else:
        steer, before, after = {
            "pause": (pause_workflow, "running", "paused"),
            "resume": (resume_workflow, "paused", "running"),
        }[action]
        assert steer(run_id) == (model.status == before)
        model.status = after if model.status == before else model.status


@pytest.mark.django_db
@pytest.mark.parametrize("seed", range(40))
def test_the_engine_agrees_with_the_model(seed):
    dice = random.Random(seed)
    total, max_attempts, quorum = dice.randint(0, 12), dice.randint(1, 3), dice.randint(1, 6)
    needed, rule = dice.choice(
        [(total, {}), (1, {"mode": "first_success"}), (quorum, {"mode": "quorum", "quorum": quorum})]
    )
    cap = dice.choice([1, 2, 99])
    flow = workflow("w", max_concurrency=cap).for_each("items", echo, max_attempts=max_attempts, backoff=[0], **rule)
    slots, model = Slots(flow.dispatch({"items": range(total)})), Model(total, needed, max_attempts)
    held, reported = [], []
    for _ in range(60):
        actions = ["claim", "take", "report", "leave", "repeat", "retry", "pause", "resume"]
        action = dice.choices(actions, [5, 4, 3, 4, 3, 2, 1, 2])[0]
        if action in ("claim", "take"):
            leased = slots.claim(dice.randint(1, 4)) if action == "claim" else slots.take()
            taken, startable = {one.branch for one in leased.attempts} if leased else set(), model.startable()
            assert taken <= startable
            assert taken or not startable or len(model.successes) == needed or action == "take" or len(held) == cap
            if leased:
                assert all(one.number == model.attempts[one.branch] + 1 <= max_attempts for one in leased.attempts)
                model.running |= taken
                held.append(leased)
                assert len(held) <= cap
        elif action in ("report", "leave") and held:
            leased = held.pop(dice.randrange(len(held)))
            kinds = {
                one.branch: dice.choice(["success", "success", "error", "permanent", None]) for one in leased.attempts
            }
            outcomes = [_outcome(index, kind) for index, kind in kinds.items() if kind]
            if action == "leave":
                for _ in range(2):  # as after a lost reply
                    slots.leave(leased, *outcomes, store=not rule)
                outcomes = []
            slots.report(leased, *outcomes)
            for index, kind in kinds.items():
                model.end(index, kind)
            reported.append(leased)
        elif action == "repeat" and reported:
            late = dice.choice(reported)
            slots.leave(late, Succeeded(late.first, "0"), store=not rule)
            assert slots.succeed(late) == 0
        elif action in ("retry", "pause", "resume"):
            _steer(slots.run_id, model, action)
        model.decide()
        status = workflow_status(slots.run_id)
        counted = (status.status, status.progress.succeeded, status.progress.failed)
        assert counted == (model.status, len(model.successes), len(model.failures))

    assert [branch.index for branch in workflow_branches(slots.run_id, status="succeeded")] == sorted(model.successes)
    if model.status == "completed" and total:
        assert status.state["items_results"]["winner"]["index"] == model.successes[0]
    check_invariants(finished=False)
