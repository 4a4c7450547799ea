"""A chord's members through the loss of a process, a worker or the broker's contents, and under a run's controls."""

import re
import time
from collections import Counter

import pytest
from celery.exceptions import ChordError, WorkerLostError

from queuety_celery import (
    cancel_workflow,
    chord,
    group,
    pause_workflow,
    resume_workflow,
    retry_workflow,
    skip_branches,
    workflow_status,
)
from testproject.environment import service_url

from ..support import celery_tasks as tasks
from ..support import message_tasks
from ..support.ledger import wait_until
from ..support.message_tasks import MESSAGE_TASKS, identity
from ..support.recovery import (
    ENDLESS_LEASE,
    PATIENCE,
    SHORT_LEASE,
    check_at_rest,
    got,
    let_workers_catch_up,
    wait_for_end,
)

REDIS = {"CELERY_RESULT_BACKEND": service_url("redis")}


def kill_in_a_member(make_rig, ledger, task, what):
    rig = make_rig(**REDIS, QUEUETY=SHORT_LEASE if what == "worker" else ENDLESS_LEASE)
    worker = rig.worker(*MESSAGE_TASKS)
    result = chord([task.s(what).on_error(tasks.errback.s())])(identity.s())
    if what == "worker":
        worker.popen.wait(PATIENCE)
        rig.worker(*MESSAGE_TASKS)
    return result


@pytest.mark.every_database
@pytest.mark.parametrize("what", ["process", "worker"])
def test_a_killed_member_without_acks_late_fails_and_waits_for_a_retry(make_rig, ledger, what):
    result = kill_in_a_member(make_rig, ledger, message_tasks.kills, what)
    with pytest.raises((ChordError, WorkerLostError)):
        got(result)
    assert "WorkerLost" in wait_for_end(result.run_id).error
    assert [entry.error for entry in ledger.wait_for("errback")] == ["WorkerLostError"]
    assert (len(ledger.entries("killing")), result.parent[0].state) == (1, "FAILURE")
    retry_workflow(result.run_id)
    assert wait_for_end(result.run_id).status == "completed"
    check_at_rest(None)


@pytest.mark.parametrize("what", ["process", "worker"])
@pytest.mark.parametrize(
    "task", [message_tasks.kills_late, message_tasks.kills_and_is_requeued], ids=["late", "requeued"]
)
def test_a_killed_member_with_acks_late_starts_once_more(make_rig, ledger, task, what):
    assert got(kill_in_a_member(make_rig, ledger, task, what)) == ["survived"]
    let_workers_catch_up()
    assert (len(ledger.entries("killing")), ledger.entries("errback")) == (2, [])


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.parametrize("task", [tasks.echo, tasks.echo_late], ids=["early", "late"])
def test_messages_that_the_broker_has_lost_are_sent_again(make_rig, ledger, broker, task):
    rig = make_rig(broker, **REDIS, QUEUETY=SHORT_LEASE)
    rig.worker(*MESSAGE_TASKS)
    # The second task of each chain waits on a queue that has no worker yet.
    result = chord(identity.s(n) | task.s().set(queue=rig.queue("other")) for n in range(5))(identity.s())
    wait_until(lambda: rig.queue_length("other") == 5)
    with rig.app.connection_for_write() as connection:
        connection.default_channel.queue_purge(rig.queue("other"))
    assert wait_until(lambda: workflow_status(result.run_id).blocked).reason == "no_worker"
    rig.worker(*MESSAGE_TASKS, "-Q", rig.queue("other"))
    assert got(result) == [[[n], {}] for n in range(5)]
    assert len(ledger.entries(task.__name__)) == 5


def test_a_second_delivery_is_turned_away(make_rig, ledger):
    rig = make_rig(**REDIS)
    result = chord([tasks.hooked.s("once")])(identity.s())
    wait_until(rig.queue_length)
    with rig.app.connection_for_write() as connection:
        client = connection.default_channel.client
        key = f"{rig.namespace}:{rig.queue()}"
        client.execute_command("EVAL", "redis.call('LPUSH', KEYS[1], redis.call('LINDEX', KEYS[1], 0))", 1, key)
    assert rig.queue_length() == 2
    rig.worker(*MESSAGE_TASKS)
    assert got(result) == ["once"]
    assert set(Counter(entry.event for entry in ledger.entries()).values()) == {1}
    assert result.parent[0].state == "SUCCESS"


def test_messages_that_wait_in_a_busy_worker_are_not_sent_again(make_rig, ledger):
    rig = make_rig(**REDIS, QUEUETY={"LEASE_SECONDS": 12})
    worker = rig.worker(*MESSAGE_TASKS, slots=1)
    result = chord(tasks.gated.s(n) for n in range(3))(identity.s())
    started = ledger.wait_for("gated")[0].time
    wait_until(lambda: time.time() > started + 6)  # twice the time after which they would be suspected
    ledger.open_gate("go")
    assert got(result) == [0, 1, 2]
    assert len(re.findall(r"tests.gated\S+ received", worker.log)) == 3


@pytest.mark.every_database
def test_a_pause_a_skip_and_a_cancel_reach_messages_that_are_in_the_queue(make_rig, ledger):
    rig = make_rig(**REDIS)
    paused, skipped, cancelled = (
        chord(tasks.echo.s(name, n) for n in range(3))(identity.s()) for name in ("paused", "skipped", "cancelled")
    )
    pause_workflow(paused.run_id)
    assert skip_branches(skipped.run_id, [1]) == 1
    cancel_workflow(cancelled.run_id)
    rig.worker(*MESSAGE_TASKS)
    assert [args for args, _ in got(skipped)] == [["skipped", 0], ["skipped", 2]]
    assert wait_for_end(cancelled.run_id).status == "cancelled"
    assert (cancelled.state, len(ledger.entries("echo"))) == ("FAILURE", 2)
    resume_workflow(paused.run_id)
    assert len(got(paused)) == 3 and len(ledger.entries("echo")) == 5
    check_at_rest(None)


def test_a_cancel_reaches_a_nested_chord(make_rig, ledger):
    make_rig(**REDIS).worker(*MESSAGE_TASKS)
    run_id = chord([chord([tasks.gated.s(1)], tasks.echo.s())])(tasks.echo.s()).run_id
    ledger.wait_for("gated")
    cancel_workflow(run_id)
    ledger.open_gate("go")
    assert wait_for_end(run_id).status == "cancelled"
    check_at_rest(None)
    assert not ledger.entries("echo")


def test_a_cap_holds_for_members_and_is_shared_between_runs(make_rig, ledger):
    make_rig(**REDIS).worker(*MESSAGE_TASKS, pool="threads", slots=8)
    limits = {"max_concurrency": 3, "concurrency_key": "supplier"}
    results = [group((tasks.gated.s(n) for n in range(6)), **limits).delay() for _ in range(2)]
    ledger.wait_for("gated", 3)
    let_workers_catch_up()
    assert len(ledger.entries("gated")) == 3
    ledger.open_gate("go")
    assert list(map(got, results)) == [list(range(6))] * 2
    check_at_rest(None)


def test_a_rate_limit_holds_for_members_that_have_waited_for_a_worker(make_rig, ledger):
    rig = make_rig(**REDIS)
    result = chord((tasks.same.s(n) for n in range(12)), rate_limit="10/s")(identity.s())
    rig.worker(*MESSAGE_TASKS, pool="threads", slots=8)
    assert got(result) == list(range(12))
    times = sorted(entry.time for entry in ledger.entries("same"))
    assert times[-1] - times[0] >= 1
