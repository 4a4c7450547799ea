"""Ending a process that a handler has forked, when it leaves the handler."""

import os
import sys
import traceback
from contextlib import suppress

from ..failures.exception_reading import Description, is_a, original


class ForkBarrier:
    """Only the process that made this context manager gets past its end. It can be shared and used again.

    A forked child has copies of its parent's lease and connections. If it went on, it would report its parent's
    branch, end its transaction and run the rest of its batch. So put this directly around the handler, inside any
    middleware. The child exits with the status that a script would.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if os.getpid() == self._pid:
            return
        status = 1
        try:
            status = 0 if error is None else _report(original(error))
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
        finally:
            os._exit(status)  # exit handlers would close the connections that the parent still uses


def _report(error: BaseException) -> int:
    """Print what Python would at the end of a script, and give the exit status."""
    if is_a(error, SystemExit):
        code = getattr(error, "code", None)
        if code is None or isinstance(code, int):
            return (code or 0) & 0xFF
        text = f"{code}\n"
    else:
        text = "".join(traceback.format_exception(*Description(error).exc_info()))
    os.write(2, text.encode(errors="backslashreplace"))
    return 1
