"""What the worker's main process does with our messages: discard revoked ones, refuse eventlet, and note lost tasks."""

import logging
import os
from collections.abc import MutableMapping
from functools import cache
from typing import Any

from cachetools import FIFOCache
from celery.worker.control import control_command
from celery.worker.request import Request
from celery.worker.state import task_ready

from ... import threads
from ...transport.broker import REVOKE_COMMAND
from .pool_file import LostTask, pool_file
from .waiting_tasks import waiting_tasks

logger = logging.getLogger("queuety")

_MAX_REQUEUES = 3

# Celery's own set is bounded too, and our ids would push out those of the project's tasks.
_revoked_groups: MutableMapping[str, None] = FIFOCache(10_000)
_requeues: MutableMapping[str, int] = FIFOCache(1000)


@control_command(name=REVOKE_COMMAND, visible=False)
def _revoke(state: Any, group_ids: list[str], **_: Any) -> dict[str, int]:
    _revoked_groups.update(dict.fromkeys(group_ids))
    return {"revoked_groups": len(_revoked_groups)}


@cache
def _explain_refusal() -> None:
    logger.error(
        "This worker passes on workflow tasks without running them: under eventlet, a busy handler would keep its "
        "leases from being renewed, and its branches would run twice. Have a worker with the prefork, threads, solo "
        "or gevent pool consume their queue."
    )


class BranchRequest(Request):
    """One message of ours in the worker's main process. Nothing here may wait for the database."""

    def revoked(self) -> bool:
        """Celery asks this just before it gives the task to the pool."""
        if self.request_dict.get("group") in _revoked_groups:
            logger.info("Discarding revoked task: %s[%s]", self.name, self.id)
            self.send_event("task-revoked", terminated=False, signum=None, expired=False)
            self.acknowledge()
        elif threads.is_eventlet():
            self._pass_on()
        else:
            waiting_tasks.watch()
            return super().revoked()
        task_ready(self)
        return True

    def _pass_on(self) -> None:
        """Offer the message to other workers, but not for ever: their sweepers replace one that is gone."""
        _explain_refusal()
        _requeues[self.id] = count = _requeues.get(self.id, 0) + 1
        if count <= _MAX_REQUEUES:
            self.reject(requeue=True)
        else:
            self.acknowledge()

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> None:
        self._note_loss()
        super().on_failure(exc_info, *args, **kwargs)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self._note_loss()
        super().on_timeout(soft, timeout)

    def _note_loss(self) -> None:
        pool_file.add_lost_task(LostTask(self.id, int(self.worker_pid or os.getpid())))
