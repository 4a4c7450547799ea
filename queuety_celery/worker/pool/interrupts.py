"""Stopping a synchronous handler by raising an exception in it, and nowhere else.

The signal carries no target. Its handler raises only while an attempt is armed, and only that attempt's own
exception, once; so a late signal is harmless, and the sender simply repeats it until it lands.
"""

import signal
import sys
from _thread import LockType
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType, TracebackType
from typing import Any, TypeVar

from billiard.pool import SIG_SOFT_TIMEOUT, soft_timeout_sighandler

from ... import threads
from ...errors import Stopped

T = TypeVar("T")
# Ignored by default, and used by neither Celery nor, unlike SIGALRM, applications.
_SIGNAL = getattr(signal, "SIGURG", None)
# A handler may call into these, and they hold locks and caches that outlive it.
_SHIELDED = (
    "queuety_celery.api.",
    "queuety_celery.values.",
    "queuety_celery.worker.attempt.event_loop.",
    "queuety_celery.store.",
    "django_queuety.databases.",
    "django_queuety.store.",
    f"{__name__}.",
    "logging.",
)


@dataclass(slots=True)
class Guard:
    """An attempt that may have to be stopped."""

    deadline: float
    can_raise: bool
    thread: int
    stop: Stopped | None = None
    raised: bool = False
    # Taken by whichever of the slot and the watchdog records the attempt's failure.
    reporting: LockType = field(default_factory=threads.new_lock)


_armed: Guard | None = None


def _is_handlers_own(frame: FrameType | None) -> bool:
    while frame and frame.f_code is not armed.__code__:
        if f"{frame.f_globals.get('__name__')}.".startswith(_SHIELDED) or frame.f_code.co_name == "_run_on_loop":
            return False
        frame = frame.f_back
    return frame is not None


def _raise_if_armed(signal_number: int, frame: FrameType | None) -> None:
    global _armed
    guard = _armed
    if guard is None or (stop := guard.stop) is None:
        return
    if _is_handlers_own(frame):
        guard.raised, _armed = True, None
        raise stop
    # The sender gets Python's GIL mostly when this thread waits, so every signal may find it in the same query.
    if sys.getprofile() is None:
        sys.setprofile(_raise_at_next_call)


def _raise_at_next_call(frame: FrameType, event: str, _: object) -> None:
    if _armed is None or _armed.stop is None:
        sys.setprofile(None)
    elif event == "call" and frame.f_code.co_name not in ("__del__", "__exit__"):
        _raise_if_armed(0, frame)  # Python removes a profile function that raises


def prepare() -> bool:
    """Whether handlers in this thread can be stopped."""
    if _SIGNAL is None or not threads.in_main_thread():
        return False
    signal.signal(_SIGNAL, _raise_if_armed)
    return True


def send(guard: Guard) -> None:
    if guard is _armed and _SIGNAL:
        signal.pthread_kill(guard.thread, _SIGNAL)


def armed(guard: Guard, function: Callable[..., T], *arguments: Any) -> T:
    global _armed
    if not guard.can_raise:
        return function(*arguments)
    try:
        _armed = guard
        return function(*arguments)
    finally:
        _armed = None


def whereabouts(guard: Guard) -> TracebackType | None:
    """Where a handler that has not stopped is now. A greenlet's place is not known."""
    frame, traceback = sys._current_frames().get(guard.thread), None
    while frame and frame.f_code is not armed.__code__:
        traceback = TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno or 0)
        frame = frame.f_back
    return traceback if frame else None


@contextmanager
def soft_time_limit_calls(callback: Callable[[], None]) -> Iterator[None]:
    """Have Celery's soft time limit call `callback`, for a slot whose handlers are in another thread."""
    if not (
        SIG_SOFT_TIMEOUT and threads.in_main_thread() and signal.getsignal(SIG_SOFT_TIMEOUT) is soft_timeout_sighandler
    ):
        yield
        return
    signal.signal(SIG_SOFT_TIMEOUT, lambda *_: callback())
    try:
        yield
    finally:
        signal.signal(SIG_SOFT_TIMEOUT, soft_timeout_sighandler)
