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
from queuety_celery.records.branches import Failed, Failure, Skipped, Stored, Succeeded
from queuety_celery.records.sources import PageRead

from ..support.big_inputs import SETTLED, counts, items_of, over_pages, tenfold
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
                    slots.leave(leased, *outcomes)
                outcomes = []
            slots.report(leased, *outcomes)
            for index, kind in kinds.items():
                model.end(index, kind)
            reported.append(leased)
        elif action == "repeat" and reported:
            late = dice.choice(reported)
            slots.leave(late, Succeeded(late.first, "0"))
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


class SourceModel(Model):
    """The same, for items that come in pages and may be skipped. The read of a page is the branch -1, -2 and so on."""

    def __init__(self, page_sizes, needed, max_attempts, is_settled):
        self.page_sizes, self.pages_read, self.skips, self.is_settled = page_sizes, 0, set(), is_settled
        super().__init__(0, needed, max_attempts)

    @property
    def next_reads(self):
        return {-1 - self.pages_read} if self.pages_read < len(self.page_sizes) else set()

    @property
    def failed_items(self):
        return self.failures - self.next_reads

    def startable(self):
        reads = self.next_reads - self.running - self.failures if self.status == "running" else set()
        return (super().startable() - self.skips) | reads

    def end(self, index, outcome):
        if index < 0 and outcome == "success":
            self.running.remove(index)
            if self.status != "completed":
                self.total, self.pages_read = self.total + self.page_sizes[self.pages_read], self.pages_read + 1
        elif outcome == "skip" and len(self.successes) != self.needed:
            self.running.remove(index)
            self.skips.add(index)
        else:
            super().end(index, outcome)

    def decide(self):
        if self.status != "running":
            return
        could_succeed = self.total - len(self.failed_items) - len(self.skips)
        if self.needed:
            is_won, is_lost = len(self.successes) == self.needed, not self.next_reads and could_succeed < self.needed
        else:
            is_won = not self.next_reads and could_succeed == len(self.successes)
            is_lost = self.failed_items and not self.is_settled
        if is_lost or (self.failures & self.next_reads and not is_won):
            self.status = "failed"
        elif is_won:
            self.status = "completed"


def _in_the_model(leased):
    return [-1 - leased.first] if leased.is_read else [attempt.branch for attempt in leased.attempts]


class SourcePlay:
    """Plays slots that read pages and run items or chunks, and tells the model what they have done."""

    def __init__(self, dice):
        self.dice, self.held, self.reported = dice, [], []
        needed, rule = dice.choice([(None, {}), (None, SETTLED), (None, SETTLED), (4, {"mode": "quorum", "quorum": 4})])
        self.chunk_size, self.cap = dice.choice([None, 1, 3, 8]), dice.choice([1, 2, 99])
        self.keeps, max_attempts = bool(needed) or dice.random() < 0.5, dice.randint(1, 3)
        page_sizes = [dice.choice([0, 1, 5, 12]) for _ in range(dice.randint(1, 5))]
        self.model = SourceModel(page_sizes, needed, max_attempts, rule is SETTLED)
        options = {"chunk_size": self.chunk_size, "keep_results": self.keeps, "max_concurrency": self.cap, **rule}
        flow = over_pages(tenfold if self.chunk_size else echo, max_attempts=max_attempts, backoff=[0], **options)
        self.slots = Slots(flow.dispatch())

    def lease(self, *, locks):
        model = self.model
        leased = self.slots.claim(self.dice.randint(1, 4)) if locks else self.slots.take()
        if leased:
            taken = _in_the_model(leased)
            assert set(taken) <= model.startable()
            for index, attempt in zip(taken, leased.attempts, strict=True):
                assert attempt.number == model.attempts[index] + 1 <= model.max_attempts
            assert not self.chunk_size or (taken == sorted(taken) and len(taken) <= self.chunk_size)
            model.running |= set(taken)
            self.held.append(leased)
            assert len(self.held) <= self.cap
        elif locks and not self.held:
            assert not model.startable(), "work is never left with nothing running"

    def outcome(self, index, kind):
        model = self.model
        if kind == "success" and index < 0:
            items = [str(model.total + offset) for offset in range(model.page_sizes[-1 - index])]
            return PageRead(index, items, str(-index) if -index < len(model.page_sizes) else None, None)
        if kind == "success" and not self.keeps:
            return Stored(index)
        return Skipped(index) if kind == "skip" else _outcome(index, kind)

    def finish(self, ending, choices=("success", "success", "success", "skip", "error", "permanent", None)):
        """`ending` is "returns", "raises" or "is lost"."""
        leased, slots, model = self.held.pop(self.dice.randrange(len(self.held))), self.slots, self.model
        indexes, is_chunk = _in_the_model(leased), self.chunk_size and not leased.is_read
        if ending == "returns":
            kinds = {i: self.dice.choice([one for one in choices if one != "skip" or i >= 0]) for i in indexes}
        else:
            kinds = dict.fromkeys(indexes, "error")
        outcomes = [self.outcome(index, kind) for index, kind in kinds.items() if kind]
        if leased.is_read:
            outcomes = [outcome._replace(branch=leased.first) for outcome in outcomes]
        if is_chunk and ending == "raises":
            outcomes = [Failed(leased.first, Failure("E", "e"), of_chunk=True)]
        if ending == "is lost":
            if model.max_attempts == 1 and self.keeps and not (self.chunk_size or model.needed):
                kinds = self.store_some(leased, indexes)
            slots.lose(leased)
        elif self.dice.random() < 0.5:
            slots.leave(leased, *outcomes)
        slots.report(leased, *outcomes)
        if is_chunk and ending != "returns" and len(indexes) > 1 and model.max_attempts > 1:
            kinds = dict.fromkeys(indexes)  # it has been split
        for index, kind in kinds.items():
            model.end(index, kind)
        self.reported.append((leased, outcomes))

    def store_some(self, leased, indexes):
        """As a slot does between branches that have one attempt. Only the next can then have started."""
        count = self.dice.randrange(len(indexes))
        for index in indexes[:count]:
            assert self.slots.store(leased, index)
        return dict.fromkeys(indexes) | dict.fromkeys(indexes[:count], "success") | {indexes[count]: "error"}

    def repeat(self):
        leased, outcomes = self.dice.choice(self.reported)
        self.slots.leave(leased, *outcomes)
        self.slots.report(leased, *outcomes)

    def compare(self):
        model = self.model
        model.decide()
        expected = (model.status, model.total, len(model.successes), len(model.failed_items), len(model.skips))
        assert counts(workflow_status(self.slots.run_id)) == expected


@pytest.mark.django_db
@pytest.mark.parametrize("seed", range(40))
def test_sources_and_chunks_agree_with_the_model_and_can_always_be_finished(seed):
    play = SourcePlay(dice := random.Random(seed))
    model, run_id = play.model, play.slots.run_id
    actions = ["claim", "take", "returns", "raises", "is lost", "repeat", "retry", "pause", "resume"]
    weights = [8, 4, *dice.choice([(7, 2), (3, 9)]), 1, 2, 3, 1, 3]
    for action in dice.choices(actions, weights, k=70):
        if action in ("claim", "take"):
            play.lease(locks=action == "claim")
        elif action in ("retry", "pause", "resume"):
            _steer(run_id, model, action)
        elif action == "repeat" and play.reported:
            play.repeat()
        elif action != "repeat" and play.held:
            play.finish(action)
        play.compare()
    check_invariants(finished=False)

    for action in ("resume", "retry"):
        _steer(run_id, model, action)
        play.compare()
    while model.status == "running" or play.held:
        play.lease(locks=True)
        play.finish("returns", ["success"])
        play.compare()
    assert model.status == "completed" or model.needed
    assert items_of(run_id, "succeeded") == (sorted(model.successes) if play.keeps else [])
    assert items_of(run_id, "failed") == sorted(model.failed_items)
    check_invariants(strict=True)
