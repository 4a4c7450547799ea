"""Brokers that are down, forgetful or repetitive, publishers that die, and queues that hide a lost message."""

import time
from unittest import mock

import pytest
from celery.result import AsyncResult

from django_queuety.models import Branch, StepRun, WorkflowRun
from queuety_celery import api, workflow, workflow_status
from queuety_celery.transport.broker import Broker
from queuety_celery.transport.publisher import publisher
from testproject.environment import service_url, why_unavailable

from ..support import handlers
from ..support.faults import SABOTAGED, Fault, Switches
from ..support.ledger import wait_until
from ..support.plain_tasks import PLAIN_TASKS, never_empty
from ..support.recovery import (
    ENDLESS_LEASE,
    PATIENCE,
    check_at_rest,
    check_unharmed,
    dispatch_unannounced,
    fan_out,
    outputs,
)
from ..support.servers import Redis, Relay, private

each_broker = pytest.mark.parametrize("broker", ["redis", "rabbitmq"])


@pytest.fixture
def own_redis():
    with private(Redis) as server:
        yield server


@pytest.fixture
def relay(broker):
    if problem := why_unavailable(broker):
        pytest.skip(problem)
    with Relay(service_url(broker)) as relay:
        yield relay


@pytest.fixture
def stoppable(request, broker):
    """Redis really stops and forgets. RabbitMQ, which is slow to start, only goes out of reach."""
    return request.getfixturevalue("own_redis" if broker == "redis" else "relay")


def publisher_is_done():
    return not publisher._jobs


@each_broker
def test_a_run_dispatched_while_the_broker_is_down_starts_when_it_is_back(stoppable, make_rig, ledger, caplog):
    rig = make_rig(stoppable.url, QUEUETY=ENDLESS_LEASE)
    stoppable.stop()
    run_id = fan_out(range(30))
    wait_until(lambda: "Could not publish" in caplog.text)
    stoppable.start()
    assert rig.queue_length() == 0
    rig.worker()
    check_unharmed(run_id, ledger, 30)
    check_unharmed(fan_out(range(3)), ledger, 3)
    check_at_rest(ledger)


@each_broker
def test_dispatch_does_not_wait_for_a_broker_that_never_answers(relay, make_rig, ledger):
    rig = make_rig(relay.url, QUEUETY=ENDLESS_LEASE, CELERY_BROKER_CONNECTION_TIMEOUT=3600)
    relay.fall_silent()
    # With timeouts of an hour, a dispatch that waited for the broker would never return.
    with mock.patch("queuety_celery.transport.broker._SOCKET_SECONDS", 3600):
        runs = [fan_out(range(3)) for _ in range(5)]
        wait_until(lambda: relay.turned_away)
    relay.start()
    rig.worker()
    for run_id in runs:
        check_unharmed(run_id, ledger, 3)
    check_at_rest(ledger)


@each_broker
def test_a_sweep_gives_up_on_a_broker_that_never_answers(relay, make_rig, caplog):
    make_rig(relay.url, QUEUETY=ENDLESS_LEASE)
    dispatch_unannounced([0])
    relay.fall_silent()
    wait_until(lambda: api.sweep() and "Could not check a queue" in caplog.text)
    relay.start()
    assert api.sweep().resent == 1


@each_broker
def test_a_run_outlives_a_restart_of_the_broker(stoppable, make_rig, ledger):
    rig = make_rig(stoppable.url, QUEUETY=ENDLESS_LEASE)
    worker = rig.worker()
    # The sleep outlasts a slice, so that the rest needs new messages.
    run_id = fan_out([{"wait": "go", "sleep": 1}] * 2 + [{}] * 200)
    ledger.wait_for("start", 2)
    stoppable.stop()
    ledger.open_gate("go")
    wait_until(lambda: "Could not publish" in worker.log)
    assert not workflow_status(run_id).status.finished
    stoppable.start()
    # Celery 5.7.0 exits if Redis goes while it has messages prefetched, with any tasks. A process manager restarts it.
    wait_until(lambda: workflow_status(run_id).status.finished or worker.popen.poll() is not None, PATIENCE)
    if worker.popen.poll() is not None:
        assert "restore_unacked" in worker.log
        rig.worker()
    check_unharmed(run_id, ledger, 202)
    check_at_rest(ledger)


@each_broker
def test_a_run_outlives_the_emptying_of_its_queue(make_rig, ledger, broker):
    rig = make_rig(broker, QUEUETY=ENDLESS_LEASE)
    rig.worker(slots=1)
    flow = workflow("two queues").then(handlers.step)
    flow = flow.for_each("items", handlers.scripted, queue=rig.queue("later"))
    run_id = flow.dispatch({"items": range(50)})
    for _ in range(2):  # the message, and then its replacement
        wait_until(lambda: rig.queue_length("later"))
        with rig.app.connection_for_write() as connection:
            assert connection.default_channel.queue_purge(rig.queue("later"))
    rig.worker("-Q", rig.queue("later"))
    check_unharmed(run_id, ledger, 50)
    check_at_rest(ledger)


def test_a_run_outlives_redis_being_flushed_again_and_again(own_redis, make_rig, ledger):
    make_rig(own_redis.url, QUEUETY=ENDLESS_LEASE).worker("--prefetch-multiplier=1")
    run_id = fan_out([{"sleep": 0.02}] * 200)
    for started in range(20, 200, 20):
        ledger.wait_for("start", started)
        own_redis.empty()
    check_unharmed(run_id, ledger, 200)
    check_at_rest(ledger)


@each_broker
def test_every_message_may_be_delivered_twice(make_rig, ledger, broker):
    switches = Switches(ledger.directory)
    switches.turn_on(Fault.DOUBLE_MESSAGES)
    make_rig(broker, QUEUETY=ENDLESS_LEASE).worker(*SABOTAGED, slots=3)
    # The workers send all the messages, so that the first is doubled too.
    runs = {dispatch_unannounced([{"sleep": 0.01}] * total): total for total in (1, 10, 200)}
    for run_id, total in runs.items():
        check_unharmed(run_id, ledger, total)
    assert switches.strikes(Fault.DOUBLE_MESSAGES) >= 5
    check_at_rest(ledger)


def test_a_process_that_dies_between_its_commit_and_its_publish_has_started_its_run(make_rig, ledger):
    rig, switches = make_rig(QUEUETY=ENDLESS_LEASE), Switches(ledger.directory)
    switches.turn_on(Fault.DIE_BEFORE_PUBLISHING)
    script = "import tests.support.sabotage, time; from tests.support.recovery import fan_out; fan_out(range(9))"
    assert rig.start("testproject.manage", "shell", "-c", f"{script}; time.sleep(99)").popen.wait() == -9
    assert rig.queue_length() == 0
    rig.worker()
    check_unharmed(WorkflowRun.objects.get().id, ledger, 9)
    check_at_rest(ledger)


@pytest.mark.parametrize("fault", [Fault.DIE_BEFORE_PUBLISHING, Fault.DIE_WITHIN_GROUP])
def test_a_fan_out_reaches_all_slots_though_the_slot_that_was_publishing_its_group_died(make_rig, ledger, fault):
    switches = Switches(ledger.directory)
    make_rig(QUEUETY=ENDLESS_LEASE).worker(*SABOTAGED, slots=4)
    switches.turn_on(fault)
    run_id = fan_out([{"wait": "go"}] * 4)
    wait_until(lambda: switches.strikes(fault) and len(ledger.starts()) == 4)
    ledger.open_gate("go")
    assert outputs(run_id) == [0, 1, 2, 3]
    check_at_rest(ledger)


def test_runs_finish_while_the_result_backend_is_down_and_are_reported_later(own_redis, make_rig, ledger):
    rig = make_rig(QUEUETY=ENDLESS_LEASE, CELERY_RESULT_BACKEND=own_redis.url)
    own_redis.stop()
    rig.worker()
    run_id = fan_out([{"kill": 1}, {}, {}])
    assert outputs(run_id) == [0, 1, 2]
    check_unharmed(fan_out(range(50)), ledger, 50)
    own_redis.start()
    wait_until(lambda: AsyncResult(workflow_status(run_id).task_id, app=rig.app).state == "SUCCESS", PATIENCE)
    check_at_rest(ledger)


def test_a_thousand_runs_on_an_unconsumed_queue_cost_no_attempts_and_few_messages(make_rig, ledger):
    rig = make_rig(QUEUETY={"LEASE_SECONDS": 1, "SWEEP_SECONDS": 0.1})
    for _ in range(2):
        rig.worker(slots=1, wait=False)
    runs = [fan_out([0], queue=rig.queue("nobody"), max_attempts=1) for _ in range(1000)]
    wait_until(lambda: publisher_is_done() and rig.queue_length("nobody") >= 1002)
    time.sleep(5)
    probes = rig.queue_length("nobody") - 1000
    assert probes <= 10, "each probe waits twice as long as the last, where one for each sweep would make 100"
    assert not Branch.objects.exists() and not StepRun.objects.exclude(next_range=1, resends=0).exists()
    assert rig.queue("nobody") in workflow_status(runs[0]).notice

    rig.worker("-Q", rig.queue("nobody"), QUEUETY=ENDLESS_LEASE)
    for sweeper in rig.processes[:2]:
        sweeper.kill()
    wait_until(lambda: not WorkflowRun.objects.filter(status="running").exists(), 2 * PATIENCE)
    assert WorkflowRun.objects.filter(status="completed").count() == 1000
    check_at_rest(ledger)


@each_broker
def test_a_lost_message_is_replaced_on_a_queue_that_never_empties(make_rig, ledger, broker):
    rig = make_rig(broker, QUEUETY=ENDLESS_LEASE)
    worker = rig.worker(*PLAIN_TASKS, slots=1)
    with never_empty(rig, nap=0.1) as lengths:
        run_id = dispatch_unannounced([0])
        check_unharmed(run_id, ledger, 1)
    assert min(lengths) > 0 and "queuety.probe" in worker.log
    check_at_rest(ledger)


def test_sweeps_by_hand_probe_a_queue_too(make_rig):
    rig = make_rig(QUEUETY=ENDLESS_LEASE)
    rig.app.send_task("tests.nap", (0,))
    dispatch_unannounced([0])
    with mock.patch.object(Broker, "send_tasks") as send:
        wait_until(lambda: api.sweep() and send.called, 30)
    assert [message.name for message in send.call_args.args[0]] == ["queuety.probe"]
    assert rig.queue_length() == 1


@each_broker
def test_a_busy_workers_prefetch_does_not_strand_a_fan_out(make_rig, ledger, broker):
    rig = make_rig(broker, QUEUETY=ENDLESS_LEASE)
    busy = rig.worker("--prefetch-multiplier=16", slots=1)
    blocker = fan_out([{"wait": "released"}])
    ledger.wait_for("start")
    run_id = fan_out([{"wait": "go"}] * 3)
    wait_until(lambda: busy.log.count("] received") > 1)
    rig.worker(slots=3)
    ledger.wait_for("start", 3, run=run_id)
    ledger.open_gate("go")
    check_unharmed(run_id, ledger, 3)
    ledger.open_gate("released")
    check_unharmed(blocker, ledger, 1)
    check_at_rest(ledger)


def test_lost_messages_are_replaced_after_the_publisher_has_dropped_its_look_at_their_queue(make_rig, ledger):
    rig = make_rig(QUEUETY=ENDLESS_LEASE)
    run_id = dispatch_unannounced([0, 1])
    rig.worker("--include", "tests.support.overflowing_publisher", pool="threads")
    check_unharmed(run_id, ledger, 2)
    assert ledger.is_open("overflowed")
