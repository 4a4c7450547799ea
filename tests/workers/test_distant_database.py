"""Limits on workers whose database is far away. Each test runs its workflows side by side, since they mostly wait."""

import sys

import pytest
from django.db import connection

from benchmarks.distant import relayed
from django_queuety.models import RateLimit
from queuety_celery import chord, workflow, workflow_result

from ..support import paced
from ..support.celery_tasks import same, scale
from ..support.controlled import act, act_async, most_at_once
from ..support.invariants import check_invariants
from ..support.ledger import wait_until
from ..support.paced import assert_never_above, start_times
from ..support.recovery import PATIENCE, failed_attempts

pytestmark = [
    pytest.mark.on_databases("postgres", "mariadb"),
    pytest.mark.skipif(sys.platform != "linux", reason="the relay needs epoll"),
]


@pytest.fixture
def start_workers(rig):
    """start_workers(seconds, *pools) starts a worker of each, with that much added to each of its round trips."""
    database = connection.settings_dict
    port = database["PORT"] or {"postgresql": 5432, "mysql": 3306}[connection.vendor]
    with relayed(f"{database['HOST']}:{port}") as relay:
        far = {"default": {**database, "HOST": "127.0.0.1", "PORT": relay.ports[0]}}

        def start(seconds, *pools):
            slots = {"prefork": 4, "threads": 12}
            workers = [rig.worker(pool=pool, slots=slots[pool], wait=False, DATABASES=far) for pool in pools]
            wait_until(lambda: all(" ready." in worker.log for worker in workers), PATIENCE, "the workers")
            relay.set_delay(seconds)

        yield start


def dispatch(items, handler=act, **options):
    return workflow("far").for_each("items", handler, **options).dispatch({"items": items})


def finish(*runs):
    for run_id in runs:
        workflow_result(run_id, PATIENCE)


def check_paced(expected):
    """Takes the rate and the number of starts of each group of runs."""
    for runs, (per_second, starts) in expected.items():
        finish(*runs)
        assert len(start_times(*runs)) == starts
        assert_never_above(start_times(*runs), per_second)
        assert not any(map(failed_attempts, runs))


def test_rate_limits_hold_and_their_runs_finish(start_workers):
    start_workers(0.03, "prefork", "threads")
    shared, chunked = {"rate_limit": "3/s", "rate_key": "api"}, {"rate_limit": "5/s", "chunk_size": 3}
    handlers = [paced.First, paced.Second, paced.Third]
    check_paced(
        {
            (dispatch([{}] * 3, rate_limit="1/s"),): (1, 3),
            (dispatch([{}] * 30, rate_limit="100/s"),): (100, 30),
            (dispatch([{}] * 9, paced.act_on_chunk, **chunked),): (5, 3),
            (dispatch([{}] * 5, act_async, rate_limit="5/s", per_slot=5),): (5, 5),
            (dispatch([{"write": 1}] * 5, rate_limit="5/s", atomic=True),): (5, 5),
            (workflow("far").parallel(handlers).dispatch(),): (2, 3),
            (dispatch([{}] * 3, **shared), dispatch([{}] * 3, **shared)): (3, 6),
        }
    )
    check_invariants()


def test_caps_timeouts_and_retry_after_hold_and_their_runs_finish(start_workers, ledger):
    start_workers(0.03, "prefork", "threads")
    capped = dispatch([{"sleep": 0.3}] * 5, max_concurrency=2)
    sharing = [dispatch([{"sleep": 0.3}] * 2, max_concurrency=1, concurrency_key="k") for _ in "ab"]
    timed = dispatch([{"hang": 1}], act_async, timeout=1, backoff=[0], rate_limit="5/s")
    deferred = dispatch([{"defer": [1, 3]}, {}], rate_limit="5/s", max_concurrency=1, max_attempts=1)
    finish(capped, *sharing, timed, deferred)

    assert most_at_once(ledger, run=capped) <= 2
    turns = [entry.event for entry in ledger.entries() if entry.run in sharing and entry.event != "end"]
    assert turns == ["start", "finally"] * 4
    assert failed_attempts(timed) == [(0, 1, "AttemptTimeout")]
    (deferral,) = ledger.entries("defer")
    assert [time >= deferral.time + 2.99 for time in start_times(deferred)[1:]] == [True, True]
    check_invariants(ledger)


def test_no_start_is_handed_back_because_of_the_distance_alone(start_workers):
    """Everything that takes a round trip must come before the booking, even in a process that has nothing cached."""
    start_workers(0.1, "threads")
    check_paced(
        {
            (dispatch([{}] * 2, rate_limit="5/s", atomic=True),): (5, 2),
            (dispatch([{}] * 2, act_async, rate_limit="5/s", per_slot=2),): (5, 2),
            # Each chunk is more than a process keeps of a step's items.
            (dispatch(["x" * 500_000] * 20, paced.act_on_chunk, rate_limit="5/s", chunk_size=10),): (5, 2),
        }
    )


def test_an_atomic_step_connects_before_its_start_is_booked(start_workers):
    """A start that is later than its booking crowds the next. Opening the transaction may take one round trip."""
    start_workers(0.1, "threads")
    finish(run_id := dispatch([{}], rate_limit="5/s", atomic=True))
    (start,) = start_times(run_id)
    assert start < RateLimit.objects.get().last_start.timestamp() + 0.1 + paced.PREEMPTION


def test_of_copies_of_a_message_that_arrive_together_one_runs(start_workers, rig, ledger):
    runs = [chord([same.s(number).set(queue=rig.queue("aside"))])(scale.si(1)).run_id for number in range(3)]
    wait_until(lambda: rig.queue_length("aside") == 3)
    rig.settings["CELERY_IMPORTS"] = [same.__module__]
    start_workers(0.1, "prefork")
    copy = "local m = redis.call('RPOP', KEYS[1]) redis.call('LPUSH', KEYS[2], m, m, m, m)"
    keys = [f"{rig.namespace}:{rig.queue(name)}" for name in ("aside", "default")]
    for run_id in runs:  # after the first, every process has its connection
        with rig.app.connection_for_write() as broker:
            broker.default_channel.client.execute_command("EVAL", copy, 2, *keys)
        finish(run_id)
    assert [entry.value for entry in ledger.entries("same")] == [0, 1, 2]
