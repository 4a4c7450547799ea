"""Random operators at work on random nested workflows. COMPOSITION_SEEDS=1000 searches longer.

Handlers act as operators too, and call drain(), so that runs move on while others have branches running and
letters unread.
"""

import contextlib
import os
import random
from datetime import timedelta
from functools import partial
from itertools import groupby
from typing import NamedTuple

import pytest

from django_queuety.models import Branch, Range, RunEvent, WorkflowRun
from django_queuety.testing import drain
from queuety_celery import (
    DefinitionError,
    InvalidTransition,
    PermanentError,
    UsageError,
    cancel_workflow,
    current,
    pause_workflow,
    resume_workflow,
    retry_branches,
    retry_workflow,
    signal_workflow,
    skip_branches,
    update_workflow,
    workflow,
)
from queuety_celery.backend import get_backend
from queuety_celery.definition.overrides import definition_of, steps_by_name
from queuety_celery.engine.flow.transitions import cleanup_failed
from queuety_celery.status.lookup import load_run

from ..support.invariants import check_invariants

SEEDS = range(int(os.environ.get("COMPOSITION_SEEDS", 40)))
MODES = [{}, {"mode": "all_settled"}, {"mode": "first_success"}, {"mode": "quorum", "quorum": 2}]
UNDOES_ON_FAILURE = "undoes on failure"


class Deed(NamedTuple):
    run: int
    key: str

    @property
    def visit(self):
        return self.key.rpartition("-")[0]


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.failure_rate = self.random.choice([0, 0.05, 0.2])
        self.meddling_rate = self.random.choice([0, 0.1, 0.3])
        self.actions_left = 12
        self.done = []
        self.undone = []
        self.handed_back = []  # the completed children that their parents' compensations were given
        self.compensating = []  # the run of each compensation, in order

    def live_through_a_step(self):
        if self.random.random() < self.meddling_rate and self.operate() and self.random.random() < 0.5:
            drain()
        if self.random.random() < self.failure_rate:
            raise PermanentError("bad luck")

    def operate(self):
        if not self.actions_left:
            return False
        self.actions_left -= 1
        runs = list(WorkflowRun.objects.order_by("pk").values_list("pk", "status"))
        run_id, status = runs[0] if self.random.random() < 0.4 else self.random.choice(runs)
        fitting = {"failed": retry_workflow, "paused": resume_workflow, "waiting": signal}.get(status, pause_workflow)
        action = self.random.choice([cancel_workflow, pause_workflow, retry_workflow, signal, *[fitting] * 4])
        if self.random.random() < 0.35:
            action = self.random.choice([self.update, self.update, self.skip, retry_branches])
        with contextlib.suppress(InvalidTransition):
            action(run_id)
        return True

    def update(self, run_id):
        definition = get_backend().shared_store.read(partial(definition_of, load_run(run_id)))
        name = self.random.choice([None, *(name for name, _ in steps_by_name(definition))])
        changes = [{"max_concurrency": 1}, {"max_concurrency": None}, {"queue": "other"}, {"max_failures": 0}]
        with contextlib.suppress(DefinitionError):  # it may not fit that step
            update_workflow(run_id, name, **self.random.choice(changes))

    def skip(self, run_id):
        with contextlib.suppress(UsageError):  # it may have no such branch
            skip_branches(run_id, self.random.choice([None, [0], [1, 2]]))


world = None


def signal(run_id):
    with contextlib.suppress(UsageError):  # it may have no such wait
        signal_workflow(run_id, "go")


def do_item(state, item, index):
    world.live_through_a_step()
    world.done.append(Deed(current().run_id, current().key))
    return current().key


def do(state):
    return {"key": do_item(state, None, None), "run": current().run_id}


def compensate(keys=(), children=()):
    world.live_through_a_step()
    world.undone += [Deed(current().run_id, key) for key in keys]
    world.handed_back += children
    world.compensating.append(current().run_id)
    return {"key": None, "run": None}


def undo(state):
    return compensate(keys=[state["key"]])


def undo_items(state):
    return compensate(keys=[result["output"] for result in reversed(state["all"]["results"])])


def undo_child(state):
    return compensate(children=[state["run"]])


def undo_children(state):
    return compensate(children=[result["output"]["run"] for result in state["all"]["results"]])


def hook(state):
    world.live_through_a_step()


def random_workflow(rng, depth):
    """Every step that does something has a compensation, and the last one writes its run's id."""
    undoes_on_failure = rng.random() < 0.3
    flow = workflow(UNDOES_ON_FAILURE if undoes_on_failure else "plain")
    kinds = ["do", "items", "delay", "signal"] + ["child", "children", "children"] * depth
    for kind in [*rng.choices(kinds, k=rng.randint(1, 3)), "do"]:
        if kind == "do":
            flow = flow.then(do).compensate_with(undo)
        elif kind == "items":
            flow = flow.for_each("items", do_item, "all", **rng.choice(MODES[:2])).compensate_with(undo_items)
        elif kind == "delay":
            flow = flow.delay(hours=1)
        elif kind == "signal":
            flow = flow.wait_for_signal("go", timeout=rng.choice([None, 7200]))
        elif kind == "child":
            flow = flow.then(random_workflow(rng, depth - 1)).compensate_with(undo_child)
        else:
            options = {**rng.choice(MODES), "max_concurrency": rng.choice([None, 1, 2])}
            flow = flow.for_each("items", random_workflow(rng, depth - 1), "all", **options)
            flow = flow.compensate_with(undo_children)
    if rng.random() < 0.3:
        flow = flow.on_failure(hook).on_cancel(hook)
    if rng.random() < 0.2:
        flow = flow.must_complete_within(hours=2)
    return flow.compensate_on_failure() if undoes_on_failure else flow


def let_everything_end(root, cancel):
    """Nothing fails any more, and a patient operator does what each run is waiting for."""
    world.failure_rate = world.actions_left = 0
    if cancel:
        cancel_workflow(root)
    for _ in range(100):
        drain()
        helped = False
        for run in map(load_run, WorkflowRun.objects.order_by("pk").values_list("pk", flat=True)):
            if run.status == "paused":
                helped |= resume_workflow(run.id)
            elif run.status == "waiting":
                helped |= signal_workflow(run.id, "go")
            elif cleanup_failed(run) and not helped:  # else its parent's retry may be on its way
                retry_workflow(run.id)
                helped = True
        if not helped:
            return
    raise AssertionError("the runs never came to rest")


def visits_of(deeds, run_id):
    return [visit for visit, _ in groupby(deed.visit for deed in deeds if deed.run == run_id)]


@pytest.mark.django_db
@pytest.mark.parametrize("seed", SEEDS)
def test_every_run_ends_and_what_was_done_is_undone_exactly_once_newest_first(seed, monkeypatch):
    monkeypatch.setitem(globals(), "world", World(seed))
    rng = world.random
    root = random_workflow(rng, 2).dispatch({"items": range(rng.choice([2, 3]))})
    for _ in range(rng.randint(1, 6)):
        drain(advance=timedelta(hours=3) if rng.random() < 0.15 else None)
        for _ in range(rng.randint(1, 3)):
            world.operate()
    let_everything_end(root, cancel=rng.random() < 0.5)

    check_invariants()
    assert not RunEvent.objects.exists() and not Range.objects.exists()
    keys = [deed.key for deed in world.done]
    assert len(keys) == len(set(keys)), "no success is repeated, and no key is used again once undone"
    assert len(world.handed_back) == len(set(world.handed_back))
    runs = {run.pk: run for run in WorkflowRun.objects.all()}
    counted = set(Branch.objects.filter(status="succeeded").values_list("child_id", flat=True))
    losers = set(Branch.objects.filter(status="superseded").values_list("child_id", flat=True))

    def is_called_off(run):
        return run.status == "cancelled" or (run.status == "failed" and run.name == UNDOES_ON_FAILURE)

    for run in runs.values():
        done, undone = ([deed for deed in deeds if deed.run == run.pk] for deeds in (world.done, world.undone))
        assert sorted(undone) == (sorted(done) if is_called_off(run) else []), run
        if undone:
            assert visits_of(world.undone, run.pk) == visits_of(world.done, run.pk)[::-1], run
        parent_is_called_off = run.parent_id is not None and is_called_off(runs[run.parent_id])
        assert (run.pk in world.handed_back) == (parent_is_called_off and run.pk in counted), run
        if run.pk in losers or (parent_is_called_off and run.pk not in counted):
            assert is_called_off(run), run
        if run.parent_id in world.compensating:
            assert run.pk not in world.compensating[world.compensating.index(run.parent_id) :], "children first"
