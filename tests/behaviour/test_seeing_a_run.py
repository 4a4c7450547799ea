"""A run's progress and durations, and the stats. `tests/workers/test_blocked.py` has the reasons on real workers."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_queuety.models import StepRun
from django_queuety.testing import drain
from queuety_celery import (
    Backlog,
    pause_workflow,
    workflow,
    workflow_branches,
    workflow_stats,
    workflow_status,
)
from queuety_celery.engine.counting import pace
from queuety_celery.records.runs import StepRun as StepRecord

from ..support import letters
from ..support.command import as_json, queuety
from ..support.controlled import act_async
from ..support.handlers import ALWAYS, echo, scripted, step
from ..support.runs import Slots, in_batches, run

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]
NAP = timedelta(seconds=0.03)


def fan_out(count, **options):
    return Slots(workflow("w").for_each("items", echo, **options).dispatch({"items": range(count)}))


def sleep_through(state, items):
    scripted(state, items[0], 0)


def test_progress_shows_what_runs_what_waits_to_try_again_and_why():
    slots = fan_out(100)
    before = workflow_status(slots.run_id)
    for _ in range(3):
        slots.fail(slots.claim())
    slots.claim(), slots.claim()
    status = workflow_status(slots.run_id)
    progress = status.progress
    assert (progress.done, progress.running, progress.retrying, progress.last_error) == (0, 2, 3, "ValueError: boom")
    assert (progress.rate, progress.eta, status.last_progress_at) == (None, None, before.last_progress_at)
    assert "0/100, 3 retrying" in queuety("status", slots.run_id).out
    assert "ValueError: boom" in queuety("status", slots.run_id).out


def test_the_rate_is_never_above_the_steps_limit():
    slots = fan_out(30, rate_limit="5/h")
    leased, _ = slots.claim(), slots.claim()
    StepRun.objects.update(checkpoints=f"[[{datetime.now(UTC).timestamp() - 1}, 0]]")
    slots.succeed(leased)
    progress = workflow_status(slots.run_id).progress
    assert progress.rate == pytest.approx(5 / 3600)
    assert progress.eta.total_seconds() == pytest.approx(29 * 720, rel=0.01)


def test_a_moving_run_has_a_rate_and_a_time_left_until_it_is_paused():
    slots = fan_out(100)
    leased, _ = slots.claim(), slots.claim()
    began = datetime.now(UTC).timestamp() - 10
    StepRun.objects.update(checkpoints=f"[[{began}, 0]]")
    slots.succeed(leased)
    status = workflow_status(slots.run_id)
    assert status.progress.rate == pytest.approx(1 / (status.last_progress_at.timestamp() - began), rel=0.2)
    assert status.progress.eta.total_seconds() == pytest.approx(99 / status.progress.rate, rel=0.05)
    assert as_json("status", slots.run_id)["progress"]["eta"] > 900
    assert " left" in queuety("status", slots.run_id).out
    pause_workflow(slots.run_id)
    assert (workflow_status(slots.run_id).progress.rate, workflow_status(slots.run_id).progress.eta) == (None, None)


def step_begun_at(time):
    fields = dict.fromkeys(["track", "position", "name", "kind", "key", "state", "mode", "generation", "started_at"])
    record = StepRecord(run_id=1, number=1, total=10**6, **fields)
    pace.begin(record, time)
    return record


def test_the_rate_follows_a_change_of_pace_and_falls_in_a_standstill():
    record, none = step_begun_at(1000), pace.LeaseStats(0, 0)
    for second in range(1, 201):
        record.succeeded, record.progressed_at = record.succeeded + (100 if second <= 100 else 5), 1000 + second
        pace.move_along(record, none, 1000 + second)
        if second in (2, 100, 125, 200):
            assert pace.rate_and_head_start(record, none, 1000.5 + second)[0] == (100 if second <= 100 else 5)
    assert pace.rate_and_head_start(record, none, 2000)[0] < 0.2
    assert pace.rate_and_head_start(record, pace.LeaseStats(1, 1200), 2000)[0] < 0.2


@pytest.mark.parametrize("ended", range(8))
def test_the_rate_is_right_in_the_middle_of_a_wave(ended):
    """Eight slots take 2 s for an item, and the third wave is just ending."""
    record = step_begun_at(1000)
    record.succeeded, record.progressed_at = 16 + ended, 1006
    assert pace.rate_and_head_start(record, pace.LeaseStats(8, 1004 + 2 * ended / 8), 1006)[0] == 4


@pytest.mark.parametrize(
    ("handler", "options"),
    [
        (scripted, {}),
        (scripted, {"atomic": True}),
        (scripted, {"mode": "quorum", "quorum": 3}),
        (act_async, {"per_slot": 3}),
        (sleep_through, {"chunk_size": 2}),
        (workflow("child").then(step), {}),
    ],
    ids=["plain", "atomic", "race", "async", "chunks", "children"],
)
@pytest.mark.parametrize("batch", [1, 3])
def test_a_branch_says_when_it_started_and_how_long_it_took(handler, options, batch, monkeypatch):
    in_batches(monkeypatch, batch)
    nap = {"sleep": NAP.total_seconds()}
    status = run(workflow("w").for_each("items", handler, **options), {"items": [nap] * 3, "scripts": {"step": nap}})
    leeway = timedelta(milliseconds=2)  # SQLite's clock has no smaller unit
    for branch in workflow_branches(status.id):
        assert branch.status == "succeeded" and branch.duration >= NAP - leeway
        assert status.created_at - leeway <= branch.started_at <= status.finished_at - branch.duration + leeway


def test_the_times_are_those_of_the_latest_attempt(ledger):
    items = [{"fail": 1}, {"fail": ALWAYS, "sleep": NAP.total_seconds()}]
    status = run(workflow("w").for_each("items", scripted, mode="all_settled"), {"items": items})
    for branch in workflow_branches(status.id):
        *_, before, last = (entry.time for entry in ledger.entries("start", index=branch.index))
        assert before < branch.started_at.timestamp() <= last
    assert branch.duration >= NAP


def test_a_running_branch_has_a_start_and_a_pending_one_has_none():
    slots = fan_out(2)
    slots.claim()
    running, pending = workflow_branches(slots.run_id)
    assert running.started_at and (running.duration, pending.started_at, pending.duration) == (None, None, None)


def test_a_status_takes_as_many_queries_for_a_large_run_as_for_a_small_one():
    counts = []
    for size in (10, 5000):
        slots = fan_out(size)
        while leased := slots.claim(500):
            slots.fail(leased)
        with CaptureQueriesContext(connection) as queries:
            assert workflow_status(slots.run_id).blocked.reason == "backoff"
        counts.append(len(queries))
    assert counts[0] == counts[1] < 10


def test_the_stats_count_branches_by_queue_and_runs_by_status():
    run(workflow("done").then(step))
    run(workflow("done").wait_for_signal("go"))
    busy = fan_out(10, queue="busy", backoff=[3600])
    busy.succeed(busy.claim())
    busy.fail(busy.claim())
    busy.claim(), busy.claim()
    capped = fan_out(10, queue="capped", max_concurrency=2)
    capped.claim(), capped.claim()
    pause_workflow(fan_out(7, queue="paused").run_id)
    fan_out(5, queue="dead"), fan_out(3, queue="dead", priority=2)
    stats = workflow_stats()
    assert {queue: backlog[:3] for queue, backlog in stats.queues.items()} == {
        "busy": (6, 2, 1),
        "capped": (0, 2, 8),
        "celery": (0, 0, 0),
        "dead": (8, 0, 0),
        "paused": (0, 0, 7),
    }
    assert [queue for queue, one in stats.queues.items() if one.oldest_due_seconds is not None] == ["busy", "dead"]
    printed = as_json("stats")
    assert printed["queues"]["capped"] == Backlog(0, 2, 8)._asdict()
    assert {status: count for status, count in printed["workflows"]["w"].items() if count} == {
        "running": 4,
        "paused": 1,
    }
    assert (printed["workflows"]["done"]["completed"], printed["workflows"]["done"]["waiting"]) == (1, 1)
    assert ["capped", "0", "2", "8", "-"] in [line.split() for line in queuety("stats").out.splitlines()]


def test_what_has_come_due_with_no_worker_running_counts_as_due():
    slots = fan_out(4, queue="retries", backoff=[3600])
    while leased := slots.claim():
        slots.fail(leased)
    workflow("w").delay(3600).then(step).dispatch()
    letters.over_letters(run=False, queue="reads")
    assert {queue: one[:3] for queue, one in workflow_stats().queues.items()} == {
        "celery": (0, 0, 0),
        "reads": (1, 0, 0),
        "retries": (0, 0, 4),
    }
    with connection.cursor() as cursor:
        for table, column in [("branch", "due_at"), ("step", "next_due"), ("run", "due_at")]:
            cursor.execute(f"UPDATE queuety_{table} SET {column} = {column} - 7200 WHERE {column} > 0")
    queues = workflow_stats().queues
    assert (queues["retries"][:3], queues["celery"][:3]) == ((4, 0, 0), (1, 0, 0))
    assert queues["retries"].oldest_due_seconds == pytest.approx(3600, abs=300)
    drain()


def test_the_time_in_a_reason_is_in_the_projects_time_zone(settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    blocked = workflow_status(workflow("w").delay(3600).dispatch()).blocked
    assert f"{blocked.until.astimezone(ZoneInfo('Asia/Tokyo')):%H:%M:%S} JST" in blocked.message
