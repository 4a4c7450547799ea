"""Projects whose Celery is not on its defaults."""

import pytest

from queuety_celery import workflow, workflow_result, workflow_status
from queuety_celery.transport.broker import Broker

from ..support.handlers import scripted, step, summarise
from ..support.ledger import wait_until

fan_out = workflow("w").for_each("items", scripted, reducer=summarise)


@pytest.mark.parametrize(
    "settings",
    [
        {"CELERY_TASK_SERIALIZER": "pickle", "CELERY_ACCEPT_CONTENT": ["pickle"]},
        {"CELERY_TASK_ACKS_LATE": True, "CELERY_WORKER_PREFETCH_MULTIPLIER": 1, "CELERY_TASK_TRACK_STARTED": True},
    ],
    ids=["pickle", "acks_late"],
)
def test_a_fan_out_completes(make_rig, settings):
    make_rig(**settings).worker()
    assert workflow_result(fan_out.dispatch({"items": range(50)}), timeout=90)["outputs"] == list(range(50))


def test_the_default_priority_and_the_task_routes_apply(make_rig):
    rig = make_rig(CELERY_TASK_DEFAULT_PRIORITY=6)
    rig.app.conf.task_routes = {"queuety.branch": {"queue": rig.queue("flows")}}
    assert workflow_status(fan_out.dispatch({"items": [1]})).unclaimed_queue == rig.queue("flows")
    with rig.app.connection_for_read() as broker:
        message = wait_until(lambda: broker.default_channel.basic_get(rig.queue("flows"), no_ack=True))
    assert message.properties["priority"] == 6


def test_a_queue_that_celery_does_not_know_is_named_in_the_status(make_rig):
    make_rig(CELERY_TASK_CREATE_MISSING_QUEUES=False)
    assert "'typo'" in workflow_status(workflow("w").then(step, queue="typo").dispatch()).notice


def test_a_route_by_exchange_is_never_taken_for_an_empty_queue(make_rig):
    rig = make_rig(CELERY_TASK_ROUTES={"queuety.branch": {"exchange": "flows", "routing_key": "flows.run"}})
    with Broker(rig.app) as broker:
        assert broker.depth(":") is None
