"""A signal that ends a pool process interrupts the project's code, and lets a slot finish its own work first.

billiard raises SystemExit wherever the process happens to be, which in our own code could lose an outcome or a lease.
"""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, TypeVar

from ... import threads

F = TypeVar("F", bound=Callable[..., Any])
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGQUIT", "SIGHUP") if hasattr(signal, name)]
_interruptible: set[CodeType] = set()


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
