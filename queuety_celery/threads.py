"""Operating-system threads and locks, also in a process that gevent has patched.

A greenlet cannot renew a lease while a handler keeps the event loop busy; a real thread can.
"""

import _thread
import logging
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import billiard.common

logger = logging.getLogger("queuety")


def is_green() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def is_eventlet() -> bool:
    """Whether eventlet has patched this process. Its threads are then greenlets, ours too."""
    patcher = sys.modules.get("eventlet.patcher")
    return patcher is not None and bool(patcher.is_monkey_patched("thread"))


def in_main_thread() -> bool:
    """The only one in which Python runs signal handlers."""
    return threading.current_thread() is threading.main_thread() and not is_green()


def is_exiting() -> bool:
    """Whether this pool process has been told to end, as at a hard time limit. It may be killed at any moment."""
    # Only recent versions of billiard have a public name for this.
    return bool(billiard.common._should_have_exited[0])  # type: ignore[attr-defined]


def _original(name: str) -> Any:
    return sys.modules["gevent.monkey"].get_original("_thread", name) if is_green() else getattr(_thread, name)


def new_lock() -> _thread.LockType:
    """A lock that blocks the whole thread: never hold it across I/O."""
    lock: _thread.LockType = _original("allocate_lock")()
    return lock


def native_id() -> int:
    """Of the operating system's thread, which greenlets share."""
    return int(_original("get_ident")())


class AutoResetEvent:
    """Wakes one waiter, or lets the next wait return at once."""

    def __init__(self) -> None:
        self._unset = new_lock()
        self._unset.acquire()

    def set(self) -> None:
        with suppress(RuntimeError):
            self._unset.release()

    def wait(self, seconds: float | None) -> bool:
        return self._unset.acquire(timeout=-1 if seconds is None else max(seconds, 0))


class Loop:
    """A daemon thread that calls `tick`, sleeps for as long as it returns (None: until woken), and repeats."""

    def __init__(self, name: str, tick: Callable[[], float | None]) -> None:
        self._name = name
        self._tick = tick
        self._signal = AutoResetEvent()
        self._started = new_lock()
        self._stopped = False

    def start(self) -> None:
        """Start the thread, unless that has been done."""
        if self._started.acquire(blocking=False):
            _original("start_new_thread")(self._run, ())

    def wake(self) -> None:
        self._signal.set()
        self.start()

    def stop(self) -> None:
        self._stopped = True
        self._signal.set()

    def _run(self) -> None:
        self._signal.wait(0)  # the first tick answers the wake that started it
        while not self._stopped:
            try:
                pause = self._tick()
            except Exception:
                logger.exception("The %s thread met an error and will carry on.", self._name)
                pause = 1
            self._signal.wait(pause)
