"""The bookings that rate limits are made of, with the database's clock in the test's hands."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
from django.db import connection

from django_queuety.databases import database_of
from django_queuety.models import StepRun
from queuety_celery import cancel_workflow, pause_workflow, workflow
from queuety_celery.definition.overrides import definition_of
from queuety_celery.engine.supply import rate_limits
from queuety_celery.engine.supply.rate_limits import Booking
from queuety_celery.records.branches import Succeeded

from ..support import controlled, handlers
from ..support.runs import Slots

pytestmark = pytest.mark.django_db


class Cluster:
    """Asks for starts as slots would. The slots' own clock stands at 0."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        monkeypatch.setattr(rate_limits, "time", SimpleNamespace(monotonic=lambda: 0))
        monkeypatch.setattr(database_of(connection), "statement_age", "0")
        self.now = 2e9
        self.wait(0)

    def wait(self, seconds):
        self.now += seconds
        now = f"CAST({self.now!r} AS {'DOUBLE' if connection.vendor == 'mysql' else 'DOUBLE PRECISION'})"
        self._monkeypatch.setattr(database_of(connection), "now", now)

    def _step_and_options(self, slots, leased):
        run, step = slots.engine.store.read(lambda reader: reader.run_and_step(leased.step_id))
        definition = slots.engine.store.read(lambda reader: definition_of(run, reader))
        return step, definition.spec(step.track, step.position).call_options(leased.first)

    def starts(self, run_id, retry_after=None):
        """The times of the starts that a slot gets if it asks now."""
        slots = Slots(run_id, enforces_limits=True)
        if not (leased := slots.claim(1000)):
            return []
        step, options = self._step_and_options(slots, leased)
        interval = rate_limits.interval(options, True)
        booking = rate_limits.book(slots.engine.store, step, options, interval, leased.size)
        if retry_after:
            rate_limits.hold_back(slots.engine.store, step, options, retry_after)
        if booking is None:
            slots.report(leased)
            return []
        slots.report(leased, *(Succeeded(attempt.branch, "@{}") for attempt in leased.attempts))
        return [self.now + booking.seconds_until(position) for position in range(leased.size)]

    def wakes_in(self, run_id):
        Slots(run_id, enforces_limits=True).engine.decide(run_id)
        return StepRun.objects.get(run_id=run_id).quiet_until.timestamp() - self.now


@pytest.fixture
def cluster(monkeypatch):
    return Cluster(monkeypatch)


def limited(**options):
    return workflow("limited").for_each("items", handlers.echo, **options).dispatch({"items": range(2000)})


@pytest.mark.parametrize(("limit", "per_second"), [("1/s", 1), ("20/s", 20), ("200/s", 200), ("90/m", 1.5)])
def test_runs_that_share_a_key_get_evenly_spaced_starts_at_nine_tenths_of_the_rate_or_more(cluster, limit, per_second):
    runs = [limited(rate_limit=limit, rate_key="api") for _ in range(2)]
    starts = []
    for _ in range(120):
        booked = [start for run_id in runs for start in cluster.starts(run_id)]
        assert all(-1e-4 <= start - cluster.now <= 0.1 for start in booked), "no slot is held through a long wait"
        starts += booked
        cluster.wait(0.02)
    assert len(starts) >= 3  # the first two are ranges of one, cut before a slot said how many fit
    assert all(0.9 * per_second <= 1 / (later - earlier) <= per_second for earlier, later in pairwise(starts[2:]))


def test_an_idle_limit_saves_up_no_burst(cluster):
    run_id = limited(rate_limit="5/s")
    assert len(cluster.starts(run_id)) == 1
    cluster.wait(3600)
    assert [len(cluster.starts(run_id)) for _ in range(2)] == [1, 0]


def test_limits_are_apart_unless_the_key_is_exactly_the_same(cluster):
    runs = [limited(rate_limit="1/h", rate_key=key) for key in (None, None, "api", "API", "api")]
    assert [len(cluster.starts(run_id)) for run_id in runs] == [1, 1, 1, 1, 0]


def test_a_step_waits_one_interval_of_its_own_rate_after_the_last_start_on_its_key(cluster):
    (slow,) = cluster.starts(limited(rate_limit="5/h", rate_key="api"))
    assert cluster.starts(limited(rate_limit="100/s", rate_key="api"))[0] == pytest.approx(slow + 0.0105, abs=1e-4)


@pytest.mark.parametrize("limit", [None, "10/s"])
def test_retry_after_holds_back_everything_on_its_key(cluster, limit):
    first, second = (limited(rate_limit=limit, rate_key="api") for _ in range(2))
    elsewhere = limited(rate_limit=limit, rate_key="other")
    assert cluster.starts(first, retry_after=30)
    until = cluster.now + 30
    cluster.wait(29)
    assert (cluster.starts(second), cluster.starts(first)) == ([], [])
    assert cluster.starts(elsewhere)
    cluster.wait(0.96)
    assert cluster.starts(second)[0] == pytest.approx(until, abs=1e-4)


def test_waiting_runs_are_woken_in_turn_and_one_that_stops_gives_up_its_turn(cluster):
    runs = [limited(rate_limit="1/m", rate_key="api") for _ in range(30)]
    for run_id in runs:
        cluster.starts(run_id)
    assert [cluster.wakes_in(run_id) for run_id in runs] == pytest.approx([63 * n for n in range(1, 31)], abs=0.1)
    pause_workflow(runs[1])
    assert cluster.wakes_in(runs[-1]) == pytest.approx(126, abs=0.1)
    for run_id in runs:
        cancel_workflow(run_id)
    later = limited(rate_limit="1/m", rate_key="api")
    assert cluster.starts(later) == []
    assert cluster.wakes_in(later) == pytest.approx(63, abs=0.1)


def test_a_limited_handler_does_not_hold_up_its_parallel_siblings(cluster):
    assert cluster.starts(workflow("earlier").then(controlled.Hourly).dispatch())
    slots = Slots(workflow("mixed").parallel([controlled.Hourly, controlled.Plain]).dispatch(), enforces_limits=True)

    def taken():
        return [leased.first for leased in (slots.claim(), slots.claim()) if leased]

    assert taken() == [1]
    cluster.wait(4000)
    assert taken() == [0]


@pytest.mark.parametrize(
    ("interval", "late", "missed"), [(0.005, 0.02, False), (0.005, 0.04, True), (1, 0.04, True), (3600, 5, False)]
)
def test_a_start_is_missed_once_it_could_crowd_the_limits_window(cluster, interval, late, missed):
    assert Booking(-late, interval).is_missed(0) == missed
