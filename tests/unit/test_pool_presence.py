from types import SimpleNamespace

import pytest
from kombu.asynchronous.timer import Timer

from queuety_celery.transport.broker import celery_app
from queuety_celery.worker.pool import presence


def test_a_worker_looks_at_its_waiting_tasks_again_after_one_arrived_during_a_look(monkeypatch):
    """With a transport that has no event loop, the timer is a thread beside the consumer's."""

    def arriving():
        raise RuntimeError("Set changed size during iteration")
        yield

    monkeypatch.setattr(presence, "waiting_tickets", arriving())
    worker = SimpleNamespace(consumer=None, app=celery_app(), timer=Timer())
    with pytest.raises(RuntimeError):
        presence.share_queues(worker)
    assert len(worker.timer) == 1
