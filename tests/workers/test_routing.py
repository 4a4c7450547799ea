"""Branch tasks go where `apply_async` would send them, and everything that looks for them looks there."""

import pytest
from celery import signals

from queuety_celery import workflow_status
from queuety_celery.transport import messages
from queuety_celery.transport.broker import Broker, TaskMessage

from ..support.ledger import wait_until
from ..support.recovery import ENDLESS_LEASE, check_unharmed, dispatch_unannounced, fan_out

ROUTER = ["tests.support.routers.by_task_and_arguments"]


def routed_by(make_rig, how):
    """A rig whose branch tasks go to its queue "flows"."""
    rig = make_rig(QUEUETY=ENDLESS_LEASE)
    if how == "router":
        rig.settings["CELERY_TASK_ROUTES"] = ROUTER
    else:
        rig.settings["CELERY_TASK_ANNOTATIONS"] = {"queuety.branch": {"queue": rig.queue("flows"), "priority": 3}}
    return rig


def take(rig, queue):
    with rig.app.connection_for_read() as broker:
        channel = broker.default_channel
        return channel.message_to_python(wait_until(lambda: channel.basic_get(rig.queue(queue), no_ack=True)))


@pytest.mark.parametrize("how", ["router", "annotation"])
def test_the_message_the_status_the_depth_and_the_probe_agree_on_the_queue(make_rig, how):
    rig = routed_by(make_rig, how)
    assert workflow_status(fan_out([0])).unclaimed_queue == rig.queue("flows")
    wait_until(lambda: rig.queue_length("flows"))
    with Broker(rig.app) as broker:
        assert broker.depth(":") == 1
        broker.send_tasks([messages.probe(":", 0)])
        assert broker.depth(":") == 2
    assert rig.queue_length() == 0
    message = take(rig, "flows")
    assert message.headers["routed"] if how == "router" else message.properties["priority"] == 3


@pytest.mark.parametrize("how", ["router", "annotation"])
def test_a_worker_announces_and_runs_work_on_that_queue(make_rig, ledger, how):
    rig = routed_by(make_rig, how)
    run_id = dispatch_unannounced(list(range(20)))
    rig.worker("-Q", rig.queue("flows"))
    check_unharmed(run_id, ledger, 20)


def test_a_steps_own_queue_comes_before_the_projects_routes(make_rig):
    rig = routed_by(make_rig, "annotation")
    assert workflow_status(fan_out([0], queue=rig.queue("own"))).unclaimed_queue == rig.queue("own")
    assert take(rig, "own").headers["task"] == "queuety.branch"


def test_a_router_that_raises_is_named_in_the_log_and_the_status_still_works(make_rig, caplog):
    make_rig(CELERY_TASK_ROUTES=["tests.support.routers.broken"])
    status = workflow_status(fan_out([0]))
    assert status.status == "running" and "queuety.branch" in status.notice
    wait_until(lambda: "could not route queuety.branch (KeyError: 'tenant')" in caplog.text)


def test_messages_sent_together_keep_their_order_arguments_and_tracing_headers(rig_on_each_broker):
    rig = rig_on_each_broker

    def trace(headers, **_):
        headers["traceparent"] = headers["id"]

    signals.before_task_publish.connect(trace)
    try:
        with Broker(rig.app) as broker:
            broker.send_tasks([TaskMessage("some.task", (n,), {"step": n}, ":", "a group") for n in range(3)])
    finally:
        signals.before_task_publish.disconnect(trace)
    messages = [take(rig, "default") for _ in range(3)]
    assert [message.payload[:2] for message in messages] == [[[n], {"step": n}] for n in range(3)]
    assert {(message.headers["task"], message.headers["group"]) for message in messages} == {("some.task", "a group")}
    assert len({message.headers["traceparent"] for message in messages}) == 3


def test_the_sqlalchemy_transport_carries_a_run_and_its_queue_can_be_measured(make_rig, ledger, tmp_path):
    pytest.importorskip("sqlalchemy")
    rig = make_rig(f"sqla+sqlite:///{tmp_path}/broker.sqlite3", QUEUETY=ENDLESS_LEASE)
    announced, unannounced = fan_out([0, 1]), dispatch_unannounced([0])
    wait_until(lambda: rig.queue_length() == 1)
    worker = rig.worker()
    check_unharmed(announced, ledger, 2)
    check_unharmed(unannounced, ledger, 1)
    assert "Could not" not in worker.log
