"""The bookings that rate limits are made of, with the database's clock in the test's hands."""

from collections import deque
from itertools import count, pairwise
from types import SimpleNamespace

import pytest

from django_queuety.models import StepRun
from django_queuety.store.transaction import SqlTransaction
from queuety_celery import cancel_workflow, workflow
from queuety_celery.backend import get_backend
from queuety_celery.engine import pacing
from queuety_celery.engine.claim import Ask
from queuety_celery.engine.core import Engine
from queuety_celery.records import Deferred, Report

from ..support import controlled, handlers

pytestmark = pytest.mark.django_db


class Slots:
    def __init__(self):
        self.now = 2e9
        self._tokens = count()
        self._engine = Engine(get_backend().shared_store, lambda effects: None)

    def ask(self, run_id, *reports):
        ask = Ask(token=str(next(self._tokens)), task_id="task", holder="test", route=None)
        return self._engine.exchange(run_id, reports, ask, lambda call: 1000).grant

    def starts(self, run_id):
        """The times of the starts that a slot gets if it asks now."""
        grant = self.ask(run_id)
        if grant is None:
            return []
        first = self.now + grant.booking.first - grant.booking.made_at
        return [first + position * grant.booking.interval for position in range(len(grant.held))]


@pytest.fixture
def slots(monkeypatch):
    made, lock = Slots(), SqlTransaction.lock
    monkeypatch.setattr(SqlTransaction, "lock", lambda *args, **kwargs: lock(*args, **kwargs)._replace(now=made.now))
    monkeypatch.setattr(pacing, "_preparations", deque([0.0] * 3, maxlen=3))
    return made


def paced(**options):
    return workflow("paced").for_each("items", handlers.echo, **options).dispatch({"items": range(2000)})


@pytest.mark.parametrize(("limit", "per_second"), [("1/s", 1), ("20/s", 20), ("200/s", 200), ("90/m", 1.5)])
def test_runs_that_share_a_key_get_evenly_spaced_starts_at_nine_tenths_of_the_rate_or_more(slots, limit, per_second):
    runs = [paced(rate_limit=limit, rate_key="api") for _ in range(2)]
    starts = []
    for tick in range(60):
        booked = slots.starts(runs[tick % 2])
        assert all(-1e-6 <= start - slots.now <= 0.1 for start in booked), "no slot is held through a long wait"
        starts += booked
        slots.now += 0.06
    assert len(starts) >= 3
    assert all(0.9 * per_second <= 1 / (later - earlier) <= per_second for earlier, later in pairwise(starts))


def test_an_idle_budget_saves_up_no_burst(slots):
    run_id = paced(rate_limit="5/s")
    assert len(slots.starts(run_id)) == 1
    slots.now += 3600
    assert [len(slots.starts(run_id)) for _ in range(2)] == [1, 0]


def test_budgets_are_apart_unless_the_key_is_exactly_the_same(slots):
    runs = [paced(rate_limit="1/h", rate_key=key) for key in (None, None, "api", "API", "api")]
    assert [len(slots.starts(run_id)) for run_id in runs] == [1, 1, 1, 1, 0]


@pytest.mark.parametrize("limit", [None, "10/s"])
def test_retry_after_holds_back_everything_on_its_key(slots, limit):
    first, second = (paced(rate_limit=limit, rate_key="api") for _ in range(2))
    elsewhere = paced(rate_limit=limit, rate_key="other")
    grant = slots.ask(first)
    assert slots.ask(first, Report(grant.token, (Deferred(0, 30),))) is None
    until = slots.now + 30
    slots.now += 29
    assert (slots.starts(first), slots.starts(second)) == ([], [])
    assert slots.starts(elsewhere)
    slots.now += 0.95
    assert slots.starts(second)[0] == pytest.approx(until, abs=1e-4)


def wakes_in(slots, run_id):
    return StepRun.objects.get(run_id=run_id).quiet_until.timestamp() - slots.now


def test_waiting_runs_are_woken_in_turn_but_cancelled_ones_do_not_hold_up_the_rest(slots):
    runs = [paced(rate_limit="1/m", rate_key="api") for _ in range(30)]
    for run_id in runs:
        slots.ask(run_id)
    assert [wakes_in(slots, run_id) for run_id in runs[:3]] == pytest.approx([63, 126, 189], abs=0.1)
    assert wakes_in(slots, runs[-1]) < 22 * 63
    for run_id in runs:
        cancel_workflow(run_id)
    slots.now += 200
    later = paced(rate_limit="1/m", rate_key="api")
    assert slots.starts(later)
    assert wakes_in(slots, later) == pytest.approx(63, abs=0.1)


def test_a_paced_handler_does_not_hold_up_its_parallel_siblings(slots):
    assert slots.starts(workflow("earlier").then(controlled.Hourly).dispatch())
    run_id = workflow("mixed").parallel([controlled.Hourly, controlled.Plain]).dispatch()

    def taken():
        return [grant.call.handler.name for grant in (slots.ask(run_id), slots.ask(run_id)) if grant]

    assert taken() == ["Plain"]
    slots.now += 4000
    assert taken() == ["Hourly"]


@pytest.fixture
def clock(monkeypatch):
    """The slot's monotonic clock."""
    reading = SimpleNamespace(now=0.0)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: reading.now))
    return reading


@pytest.mark.parametrize(
    ("limit", "late", "missed"), [("200/s", 0.02, False), ("200/s", 0.04, True), ("1/s", 0.04, True), ("1/h", 5, False)]
)
def test_a_start_is_missed_once_it_could_crowd_the_limits_window(slots, clock, limit, late, missed):
    booking = slots.ask(paced(rate_limit=limit)).booking
    clock.now = booking.first + late
    assert booking.is_missed(0) == missed


def test_a_slot_far_from_the_database_learns_to_book_ahead(slots, clock):
    run_id, missed = paced(rate_limit="1/s"), []
    for _ in range(5):
        booking = slots.ask(run_id).booking
        clock.now = booking.made_at + 0.3
        booking.note_ready()
        missed.append(booking.is_missed(0))
        slots.now += 1.1
    assert missed == [True, True, False, False, False]
