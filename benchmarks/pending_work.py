"""The handler of the part `pending`. It is apart from `work`, which older revisions must be able to import."""

from queuety_celery import Pending


def submit(state, item, index):
    return Pending(timeout=3600)
