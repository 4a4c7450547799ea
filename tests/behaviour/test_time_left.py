"""The time left is never less than a wait that is known. `tests/workers/test_time_left.py` has real workers."""

import time

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_queuety.models import StepRun, WorkflowRun
from queuety_celery import paged, pause_workflow, workflow, workflow_status
from queuety_celery.backend import get_backend
from queuety_celery.definition.options import Options
from queuety_celery.engine.supply import rate_limits
from queuety_celery.records.branches import HandedOff, HeldBack
from queuety_celery.records.sources import PageRead
from queuety_celery.status import waits
from queuety_celery.status.progress import progress_of
from queuety_celery.status.runs import status_snapshot

from ..support import handlers, holds
from ..support.admin import text, url
from ..support.command import as_json
from ..support.runs import Slots

pytestmark = pytest.mark.usefixtures("db", "ledger", "a_worker")
HOUR = 3600
CHILD = workflow("child", backoff=[HOUR])


@pytest.fixture
def a_worker(db):
    get_backend().inline_store.write_unlocked(lambda db: db.note_worker("test", ["celery"], HOUR))


def about(seconds):
    """It leaves a slow machine two minutes."""
    return pytest.approx(seconds, abs=120)


def left(slots):
    progress = workflow_status(slots.run_id).progress
    assert progress.rate
    return None if progress.eta is None else progress.eta.total_seconds()


def at_pace(slots, seconds=0.001):
    """As if each branch so far had taken so long."""
    step = StepRun.objects.filter(run=slots.run_id, number=1)
    began = step.get().progressed_at.timestamp() - seconds * step.get().succeeded
    step.update(checkpoints=f"[[{began}, 0]]")
    return slots


def one_done(count, **options):
    """A fan-out in which the first branch has succeeded, and `count` more have not started."""
    slots = Slots(workflow("w").for_each("items", handlers.echo, **options).dispatch({"items": range(count + 1)}))
    slots.succeed(slots.claim())
    return slots


def deferred(hours, **options):
    slots = one_done(len(hours), **options)
    for each in hours:
        slots.defer(slots.claim(), each * HOUR)
    return at_pace(slots)


def children_of(slots):
    slots.engine.decide(slots.run_id)
    slots.claim()
    return [
        Slots(pk) for pk in WorkflowRun.objects.filter(parent=slots.run_id).order_by("pk").values_list("pk", flat=True)
    ]


def parent_of(child, count=1, state=None, **options):
    """A fan-out that has `count` running children, and is told that another has succeeded."""
    slots = Slots(workflow("w").for_each("items", child, **options).dispatch({"items": range(count), **(state or {})}))
    children = children_of(slots)
    total = count + 1
    StepRun.objects.filter(run=slots.run_id).update(
        total=total, end=total, cursor=total, succeeded=1, progressed_at=time.time()
    )
    return at_pace(slots), children


def test_it_goes_by_the_last_waiting_branch_in_every_interface(admin_client):
    slots = deferred([1, 5.5, 2])
    assert left(slots) == about(5.5 * HOUR)
    assert as_json("status", slots.run_id)["progress"]["eta"] == about(5.5 * HOUR)
    for address in (url("changelist"), url("change", slots.run_id), url("step", slots.run_id, 1)):
        assert any(f"5 h {minutes} min left" in text(admin_client, address) for minutes in (30, 29, 28))


def test_a_backoff_counts_while_other_branches_run():
    slots = one_done(5, backoff=[HOUR])
    slots.fail(slots.claim())
    slots.claim()
    assert left(at_pace(slots)) >= HOUR - 120


@pytest.mark.parametrize(("quorum", "hours"), [(2, 1), (3, 2), (4, 3), (5, 4)])
def test_a_race_waits_for_only_as_many_as_decide_it(quorum, hours):
    assert left(deferred([4, 1, 3, 2], mode="quorum", quorum=quorum)) == about(hours * HOUR)


def test_a_race_that_a_fresh_branch_can_win_waits_for_none():
    slots = one_done(3, mode="quorum", quorum=2)
    slots.defer(slots.claim(), HOUR)
    assert left(at_pace(slots)) < HOUR / 2


def test_a_quorum_of_more_than_can_be_read_errs_on_the_long_side(monkeypatch):
    monkeypatch.setattr(waits, "_MAX_DUE_TIMES", 1)
    assert left(deferred([4, 1, 3, 2], mode="quorum", quorum=3)) == about(4 * HOUR)


def hold_key(slots, key, seconds):
    step = slots.engine.store.read(lambda reader: reader.step(slots.run_id, 1))
    assert rate_limits.book(slots.engine.store, step, Options(rate_key=key), 0, 1)
    rate_limits.hold_back(slots.engine.store, step, Options(rate_key=key), seconds)


def test_a_retry_after_on_its_key_is_followed_by_the_work_that_remains():
    slots = one_done(101, rate_key="api")
    hold_key(slots, "api", HOUR)
    Slots(slots.run_id, enforces_limits=True).claim()
    assert left(at_pace(slots, 36)) == about(2 * HOUR)


def test_a_retry_after_on_its_key_holds_a_retry_that_is_due_sooner():
    slots = deferred([1], rate_key="api")
    hold_key(slots, "api", 3 * HOUR)
    assert left(slots) == about(3 * HOUR)


def test_retries_that_come_due_together_are_then_paced_by_the_rate_limit():
    assert left(deferred([5, 5, 5], rate_limit="1/h")) == about(7 * HOUR)


def test_a_cost_limit_makes_each_burst_wait():
    slots = one_done(3, cost=holds.its_value, cost_limit="1/h")
    slots.report(leased := slots.claim(), HeldBack(leased.first, time.time() + HOUR))
    assert left(at_pace(slots)) == pytest.approx(3 * HOUR, rel=0.05)


def test_the_time_that_it_has_already_waited_does_not_make_the_rest_seem_slow():
    slots = deferred([1] * 5)
    StepRun.objects.update(progressed_at=time.time() - 10 * HOUR)
    assert left(at_pace(slots, 1)) == about(HOUR)


def test_the_next_read_of_a_source_is_followed_by_its_unread_items():
    slots = Slots(workflow("w").for_each(paged(holds.read_hundreds), handlers.echo).dispatch())
    slots.report(read := slots.claim(), PageRead(read.attempts[0].branch, ["1"], "1", 102))
    while leased := slots.claim():
        if leased.is_read:
            slots.defer(leased, HOUR)
        else:
            slots.succeed(leased)
    assert left(at_pace(slots, 36)) == about(2 * HOUR)


def test_an_outage_has_no_known_end():
    slots = at_pace(one_done(5))
    StepRun.objects.update(outage_seconds=1)
    assert left(slots) is None


def test_a_hold_while_has_no_known_end():
    slots = at_pace(one_done(5))
    assert left(slots) is not None
    StepRun.objects.update(hold_message="the replica lags")
    assert left(slots) is None


@pytest.mark.parametrize(("options", "is_known"), [({}, False), ({"mode": "quorum", "quorum": 2}, True)])
def test_a_pending_branch_has_no_known_end_if_it_is_needed(options, is_known):
    slots = one_done(2, **options)
    slots.report(leased := slots.claim(), HandedOff(leased.first, 9 * HOUR))
    slots.defer(slots.claim(), HOUR)
    assert left(at_pace(slots)) == (about(HOUR) if is_known else None)


def test_it_waits_for_the_retry_of_a_child():
    slots, (first, second, _) = parent_of(CHILD.then(handlers.step), 3)
    assert left(slots) < HOUR / 2
    first.fail(first.claim())
    assert left(slots) == about(HOUR)
    second.defer(second.claim(), 2 * HOUR)
    assert left(slots) == about(2 * HOUR)


def test_it_waits_for_the_delay_of_a_grandchild():
    slots, (child,) = parent_of(CHILD.then(workflow("grandchild").delay(HOUR)))
    assert len(children_of(child)) == 1
    assert left(slots) == about(HOUR)


@pytest.mark.parametrize(("mode", "hours"), [("all", 3), ("first_success", 1)])
def test_a_child_waits_for_as_many_of_its_own_branches_as_it_needs(mode, hours):
    slots, (child,) = parent_of(CHILD.for_each("parts", handlers.echo, mode=mode), state={"parts": range(3)})
    for each in (2, 3, 1):
        child.defer(child.claim(), each * HOUR)
    assert left(slots) == about(hours * HOUR)


def test_it_waits_for_the_rate_limit_and_the_held_key_of_a_child():
    flow = CHILD.for_each("parts", handlers.echo, rate_limit="1/h", rate_key="api")
    slots, (child,) = parent_of(flow, state={"parts": range(3)})
    assert left(slots) == about(2 * HOUR)
    hold_key(child, "api", 5 * HOUR)
    assert left(slots) == about(7 * HOUR)


def test_a_race_of_children_waits_for_only_as_many_as_decide_it():
    slots, children = parent_of(CHILD.then(handlers.step), 4, mode="quorum", quorum=3)
    for child, hours in zip(children, (3, 1, 2), strict=False):
        child.defer(child.claim(), hours * HOUR)
    assert left(slots) == about(HOUR)
    pause_workflow(children[3].run_id)
    assert left(slots) == about(2 * HOUR)


def test_the_time_that_its_children_have_waited_is_taken_off():
    slots, _ = parent_of(CHILD.delay(HOUR))
    StepRun.objects.filter(run=slots.run_id).update(progressed_at=time.time() - 4 * HOUR)
    assert left(at_pace(slots, 5 * HOUR)) == about(HOUR)


def test_a_child_that_waits_for_a_signal_has_no_known_end():
    slots, _ = parent_of(CHILD.wait_for_signal("go"))
    assert left(slots) is None


def test_more_descendants_than_can_be_looked_at_give_no_time(monkeypatch):
    slots, _ = parent_of(CHILD.delay(HOUR), 3)
    assert left(slots) == about(HOUR)
    monkeypatch.setattr(waits, "_MAX_DESCENDANTS", 2)
    assert left(slots) is None


def queries(slots):
    snapshot = status_snapshot(slots.run_id)
    run, step = snapshot.run, snapshot.step
    with CaptureQueriesContext(connection) as captured:
        assert slots.engine.store.read(lambda reader: progress_of(run, step, reader, time.time())).eta is not None
    return [query["sql"] for query in captured]


def test_the_queries_do_not_grow_with_the_waiting_branches_or_children():
    assert len(queries(deferred([1] * 2))) == len(queries(deferred([1] * 20)))
    limited = CHILD.then(handlers.step, rate_limit="1/h", rate_key="api")
    assert len(queries(parent_of(limited, 5)[0])) == len(queries(parent_of(limited, 20)[0]))


def test_a_step_with_no_waits_is_asked_for_none():
    slots = one_done(5)
    slots.claim()
    assert not [sql for sql in queries(at_pace(slots)) if "queuety_branch" in sql or "queuety_rate_limit" in sql]
