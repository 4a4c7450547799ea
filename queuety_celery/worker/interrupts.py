"""Stopping a synchronous handler by raising an exception in it, and nowhere else.

The signal carries no target. Its handler raises only while an attempt is armed, and only that attempt's own
exception, once; so a late signal is harmless, and the sender simply repeats it until it lands.
"""

import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from .. import native
from ..errors import Stopped

T = TypeVar("T")
# Ignored by default, and used by neither Celery nor, unlike SIGALRM, applications.
_SIGNAL = getattr(signal, "SIGURG", None)


@dataclass(slots=True)
class Guard:
    """An attempt that may have to be stopped."""

    deadline: float
    can_raise: bool
    stop: Stopped | None = None
    raised: bool = False


_armed: Guard | None = None


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread() and not native.is_green()


def _raise_if_armed(signal_number: int, frame: object) -> None:
    global _armed
    guard = _armed
    if guard is not None and guard.stop is not None and not guard.raised:
        _armed, guard.raised = None, True
        raise guard.stop


def prepare() -> bool:
    """Whether handlers in this thread can be stopped. Python runs signal handlers only in the main one."""
    if _SIGNAL is None or not _in_main_thread():
        return False
    signal.signal(_SIGNAL, _raise_if_armed)
    return True


def send(guard: Guard) -> None:
    main = threading.main_thread().ident
    if guard is _armed and not guard.raised and _SIGNAL and main:
        signal.pthread_kill(main, _SIGNAL)


def armed(guard: Guard, function: Callable[..., T], *arguments: Any) -> T:
    global _armed
    if not guard.can_raise:
        return function(*arguments)
    try:
        _armed = guard
        return function(*arguments)
    finally:
        _armed = None


def shielded(function: Callable[..., T], *arguments: Any) -> T:
    """Run our own code on a handler's behalf, out of reach of its interrupt."""
    global _armed
    if _armed is None or not _in_main_thread():
        return function(*arguments)
    guard, _armed = _armed, None
    try:
        return function(*arguments)
    finally:
        _armed = guard
