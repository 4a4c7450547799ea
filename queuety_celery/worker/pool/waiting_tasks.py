"""Whether anything else is waiting for this worker's slots. The main process knows, and tells the pool's processes."""

import time
from contextlib import suppress
from typing import Any

from celery.concurrency.solo import TaskPool as SoloPool
from celery.worker import state

from ...definition.celery_tasks import BRANCH_TASK
from .pool_file import pool_file

_LOOK_SECONDS = 0.1
# The main process of a worker that is shutting down stops looking.
_TRUSTED_SECONDS = 0.3
_NOTHING, _OTHERS = 0, -1


class WaitingTasks:
    """Owns the main process's timer that looks at the prefetched messages, for as long as a branch task is there."""

    def __init__(self) -> None:
        self.worker: Any = None
        self.main_pid: int | None = None  # both are unknown to a process that was spawned
        self._is_watching = False

    def watch(self) -> None:
        # A solo worker receives nothing during a task, so it cannot know what waits in the broker.
        if not self._is_watching and self.worker is not None and not isinstance(self.worker.pool, SoloPool):
            self._is_watching = True
            # Not call_repeatedly, which a gevent worker cannot cancel.
            self.worker.timer.call_after(_LOOK_SECONDS, self._look)

    def _look(self) -> None:
        self._is_watching = False
        with suppress(RuntimeError):  # a thread of the pool has changed a set
            reserved, active = set(state.reserved_requests), set(state.active_requests)
            pool_file.note_waiting(self._only_run_waiting(reserved - active, active), time.monotonic())
            if not any(request.name == BRANCH_TASK for request in reserved):
                return
        self.watch()

    def _only_run_waiting(self, waiting: set[Any], active: set[Any]) -> int:
        consumer = self.worker.consumer
        unacknowledged = len(waiting) + sum(not request.acknowledged for request in active)
        # While the worker has room for more messages, the broker has none for it.
        has_room = unacknowledged < consumer.pool.num_processes * consumer.prefetch_multiplier
        is_leaving = state.should_stop is not None or state.should_terminate is not None
        if is_leaving or not has_room or consumer.app.conf.get("worker_disable_prefetch"):
            return _OTHERS
        runs = {request.args[0] if request.name == BRANCH_TASK else _OTHERS for request in waiting}
        return _OTHERS if len(runs) > 1 else next(iter(runs), _NOTHING)


waiting_tasks = WaitingTasks()


def _known_to_wait() -> int:
    only_run, seen_at = pool_file.waiting()
    return only_run if 0 <= time.monotonic() - seen_at < _TRUSTED_SECONDS else _OTHERS


def others_may_wait(run_id: int) -> bool:
    """False only if it is known that no task waits for this worker but the run's own wake-ups."""
    return _known_to_wait() not in (_NOTHING, run_id)


def nothing_waits() -> bool:
    return _known_to_wait() == _NOTHING
