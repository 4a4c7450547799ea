"""Included in a worker, this makes it ignore revocations, as one that was offline for them would."""

from celery.worker.control import Panel

from queuety_celery.transport.broker import REVOKE_COMMAND
from queuety_celery.worker.pool import request  # noqa: F401 (registers the command that is replaced here)

Panel.data[REVOKE_COMMAND] = lambda state, **_: None
