"""When a prefork pool process has to end: at Celery's limits for each child, or because the worker is shut down."""

import math
import os
import sys
from typing import Any

import billiard
from billiard.compat import mem_rss
from billiard.pool import EX_RECYCLE

from ... import threads
from .pool_file import LostTask, pool_file


class ChildLimits:
    """Applies `--max-tasks-per-child` and `--max-memory-per-child` to attempts, of which one task makes many.

    Outside a prefork pool process there are no limits.
    """

    def __init__(self) -> None:
        self._tasks_left: float = math.inf  # before the current one
        self._max_kilobytes = 0
        self._attempts = 0  # in the current task

    def install(self) -> None:
        """Call in a pool process, before it takes its first task."""
        # billiard hands its loop to no hook, and a spawned process has no other way to the command line's limits.
        loop: Any = getattr(billiard.current_process(), "_target", None)
        if not (getattr(loop, "maxtasks", None) or getattr(loop, "max_memory_per_child", None)):
            return
        self._tasks_left = loop.maxtasks or math.inf
        self._max_kilobytes = loop.max_memory_per_child or 0
        receive, had_task = loop.wait_for_job, False

        def receive_or_exit() -> Any:
            # billiard's own count is out of reach. Here the last task's result has been sent, as when it exits itself.
            nonlocal had_task
            self._tasks_left -= max(self._attempts, had_task)
            self._attempts = 0
            if self._tasks_left <= 0:
                sys.exit(EX_RECYCLE)
            job = receive()
            had_task = job is not None
            return job

        loop.wait_for_job = receive_or_exit

    def count_attempt(self) -> None:
        self._attempts += 1

    def attempts_left(self) -> float:
        """The most that the slot should still take: infinite without a limit, and at least 1 when a task begins."""
        return max(self._tasks_left - self._attempts, 0)

    def reached(self) -> bool:
        """Whether the slot must start nothing more and return, so that its process is replaced."""
        if self._attempts >= self._tasks_left:
            return True
        # Every task gets one attempt, or a process that is too large from the start would never do anything.
        return bool(self._max_kilobytes and self._attempts and mem_rss() > self._max_kilobytes)


child_limits = ChildLimits()


def is_shutting_down(task_id: str) -> bool:
    """Whether this pool process got SIGTERM from outside, and not for the hard time limit of the task that it runs.

    The signal is the same, but for a time limit the main process notes the task as lost before it sends it.
    """
    return threads.is_exiting() and not pool_file.is_lost(LostTask(task_id, os.getpid()))
