"""How the places under a `concurrency_key` are divided. `tests/workers/test_shared_caps.py` runs it on workers."""

import random

import pytest
from django.db import connection
from hypothesis import given
from hypothesis import strategies as st

from django_queuety.models import Range, RunEvent, Share
from queuety_celery import (
    DefinitionError,
    cancel_workflow,
    pause_workflow,
    resume_workflow,
    update_workflow,
    workflow,
    workflow_status,
)
from queuety_celery.backend import get_backend
from queuety_celery.engine.supply.shares import divide
from queuety_celery.records import limits

from ..support.handlers import echo, step
from ..support.invariants import check_invariants
from ..support.runs import Slots


@pytest.fixture
def worker(db):
    """As far as the database knows."""
    get_backend().inline_store.write_unlocked(lambda db: db.note_worker("test", ["celery"], 3600))


def sharing(count, cap, key="tenant:7", **options):
    flow = workflow("w").for_each("items", echo, max_concurrency=cap, concurrency_key=key, **options)
    return Slots(flow.dispatch({"items": range(count)}), enforces_limits=True)


def claim_all(slots):
    return list(iter(slots.claim, None))


def let_turns_end():
    with connection.cursor() as cursor:
        cursor.execute("UPDATE queuety_share SET turn_began_at = turn_began_at - 60")


def is_told(slots):
    return RunEvent.objects.filter(run=slots.run_id).exists()


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(1, 20))
def test_places_are_divided_evenly_and_none_is_left_that_somebody_wants(wanted, cap):
    line = [limits.Share(run_id=1, step_number=1, key="", cap=cap, wanted=count, queued_at=0) for count in wanted]
    places = divide(line, cap)
    assert sum(places) == min(cap, sum(wanted)) and all(map(int.__le__, places, wanted))
    assert all(own == want or own >= max(places) - 1 for own, want in zip(places, wanted, strict=True))


def test_a_second_run_gets_half_as_the_first_ones_branches_end(worker):
    first, second, other_key = sharing(50, 4), sharing(50, 4), sharing(50, 4, "tenant:8")
    held = claim_all(first)
    assert (len(held), len(claim_all(second)), len(claim_all(other_key))) == (4, 0, 4)
    for leased in held:
        first.succeed(leased)
    assert is_told(second)
    assert (len(claim_all(first)), len(claim_all(second))) == (2, 2)


def test_more_runs_than_places_take_turns(worker):
    runs = [sharing(50, 1) for _ in range(3)]
    order = []
    for _ in range(6):
        ((slots, leased),) = [(slots, leased) for slots in runs if (leased := slots.claim())]
        order.append(runs.index(slots))
        let_turns_end()
        slots.succeed(leased)
    assert order == [0, 1, 2] * 2


@pytest.mark.parametrize("stop", [pause_workflow, cancel_workflow])
def test_a_run_that_stops_keeps_a_place_only_while_its_branch_runs(worker, stop):
    first, second = sharing(9, 1), sharing(9, 1)
    leased = first.claim()
    assert second.claim() is None
    stop(first.run_id)
    first.engine.process(first.run_id)
    assert second.claim() is None
    first.succeed(leased)
    assert is_told(second) and second.claim()


def test_a_loser_that_still_runs_keeps_its_place(worker):
    race, waiting = sharing(2, 2, mode="first_success"), sharing(9, 2)
    winner, loser = claim_all(race)
    race.succeed(winner)
    assert len(claim_all(waiting)) == 1
    race.succeed(loser)
    assert len(claim_all(waiting)) == 1 and not Share.objects.filter(run=race.run_id)


def test_a_run_in_backoff_or_on_a_dead_queue_holds_no_place(worker):
    backing_off, dead, healthy = sharing(1, 1), sharing(9, 1, queue="dead"), sharing(9, 1)
    backing_off.fail(backing_off.claim())
    dead.engine.process(dead.run_id)
    assert healthy.claim() and workflow_status(dead.run_id).blocked.reason == "no_worker"
    assert dead.take() is None and dead.claim() is None


def test_a_key_needs_a_cap_and_a_child_takes_none():
    with pytest.raises(DefinitionError, match="needs max_concurrency"):
        workflow("w").then(step, concurrency_key="k")
    with pytest.raises(DefinitionError, match="Set it on the child's own steps"):
        workflow("w").for_each("items", workflow("child").then(step), concurrency_key="k", max_concurrency=1)
    workflow("w", concurrency_key="k").then(step).for_each("items", echo, max_concurrency=2)


@pytest.mark.parametrize("seed", range(12))
def test_whatever_slots_and_operators_do_the_cap_holds_and_nobody_is_forgotten(worker, seed):
    """A run moves only on what would reach it on workers: a wake-up, an event, a timer or its own report."""
    rng = random.Random(seed)
    cap = rng.choice([1, 2, 5])
    runs = {slots.run_id: slots for slots in (sharing(rng.choice([1, 3, 15]), cap) for _ in range(6))}
    held, paused = [], set()

    def offered():
        return sorted(set(Range.objects.filter(state="offered").values_list("run_id", flat=True)))

    def wake():
        if choices := offered():
            slots = runs[rng.choice(choices)]
            held.extend(filter(None, [slots.take() or slots.claim()]))

    def report():
        if held:
            slots = runs[(leased := held.pop(rng.randrange(len(held)))).run_id]
            if rng.random() < 0.5:
                slots.succeed(leased)
            else:
                slots.leave(leased, *slots.successes(leased))
                held.extend(filter(None, [slots.take()]))

    def sweep():
        reported = Range.objects.filter(state="reported").values_list("run_id", flat=True)
        for run_id in [*get_backend().inline_store.read(lambda db: db.due_runs(99, newest=False)), *reported]:
            runs[run_id].engine.process(run_id)

    def steer():
        run_id = rng.choice(list(runs))
        if workflow_status(run_id).status.finished:
            return
        if rng.random() < 0.3:
            update_workflow(run_id, timeout=rng.randint(1, 9))
        elif pause_workflow(run_id):
            paused.add(run_id)
        else:
            resume_workflow(run_id)

    for _ in range(150):
        rng.choice([wake, wake, wake, report, report, sweep, steer, let_turns_end])()
        assert len(held) <= cap
    for run_id in paused:
        resume_workflow(run_id)
    for _ in range(300):
        for move in (sweep, wake, report):
            move()
            assert len(held) <= cap
        if not (held or Range.objects.exists() or RunEvent.objects.exists()):
            break
    sweep()
    check_invariants()
    assert not Share.objects.exists()
