"""When a prefork pool process has to end: at Celery's limits for each child, or because the worker is shut down.

A signal that ends it interrupts the project's code, and lets a slot finish its own work first. billiard raises
SystemExit wherever the process happens to be, which in our own code could lose an outcome or a lease.
"""

import math
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, TypeVar

import billiard
from billiard.compat import mem_rss
from billiard.pool import EX_RECYCLE

from ... import threads
from .pool_file import LostTask, pool_file

F = TypeVar("F", bound=Callable[..., Any])
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGQUIT", "SIGHUP") if hasattr(signal, name)]
_interruptible: set[CodeType] = set()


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


def interruptible(function: F) -> F:
    """Mark a function that calls the project's code, and whose caller turns any exception into an outcome."""
    _interruptible.add(function.__code__)
    return function


@contextmanager
def exit_deferred() -> Iterator[None]:
    """Outside `interruptible` functions, a signal only makes `threads.is_exiting()` true until the block ends."""
    found = {number: signal.getsignal(number) for number in _SIGNALS if threads.in_main_thread()}
    originals = {number: handler for number, handler in found.items() if callable(handler)}
    deferring_in: int | None = os.getpid()  # a process that a handler forks inherits `handle`

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            originals[number](number, frame)
        except SystemExit:
            in_projects_code = any(caller.f_code in _interruptible for caller, _ in walk_stack(frame))
            if in_projects_code or not (deferring_in == os.getpid() and threads.is_exiting()):
                raise

    try:
        for number in originals:
            signal.signal(number, handle)
        yield
    finally:
        deferring_in = None
        for number, original in originals.items():
            if signal.getsignal(number) is handle:  # else billiard or a handler has replaced it
                signal.signal(number, original)
        if threads.is_exiting():  # in place of any error too, which Celery would catch and go on from
            raise SystemExit(1)
