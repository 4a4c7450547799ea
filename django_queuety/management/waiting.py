"""`--wait`: following a run to its end, with a progress bar."""

import math
import shutil
import time

from django.core.management.base import CommandError, OutputWrapper

from queuety_celery import BlockReason, DatabaseUnavailable, RunStatus, UsageError, WorkflowStatus, workflow_status
from queuety_celery.backend import get_backend

from .display import printable, progress_line

TIMED_OUT = 3
_INTERRUPTED = 130
_SHORTEST_POLL, _LONGEST_POLL = 0.005, 0.1
# A worker may be just starting.
_EXPLAIN_AFTER_SECONDS = 3
_LOG_EVERY_SECONDS = 2


class _Display:
    """One line that is redrawn on a terminal; elsewhere, a new line now and then."""

    def __init__(self, stream: OutputWrapper) -> None:
        self._stream = stream
        self._drawn = ""
        self._shown = self._said = ""
        self._shown_at = -math.inf

    def show(self, line: str, *, last: bool) -> None:
        if self._stream.isatty():
            self._draw(printable(line)[: shutil.get_terminal_size().columns - 1])
        elif line != self._shown and (last or time.monotonic() >= self._shown_at + _LOG_EVERY_SECONDS):
            self._shown, self._shown_at = line, time.monotonic()
            self._write(f"{printable(line)}\n")

    def say_once(self, message: str) -> None:
        if message != self._said:
            self._said = message
            self.end_line()
            self._write(f"{printable(message)}\n")

    def end_line(self) -> None:
        if self._drawn:
            self._write("\n")
        self._drawn = ""

    def _draw(self, line: str) -> None:
        if line != self._drawn:
            self._write(f"\r{line.ljust(len(self._drawn))}")
            self._drawn = line

    def _write(self, text: str) -> None:
        self._stream.write(text, style_func=str, ending="")  # not in the colour of errors
        self._stream.flush()


def wait_for(run_id: int, stream: OutputWrapper, deadline: float, *, or_pause: bool) -> WorkflowStatus:
    display = _Display(stream)
    try:
        return _follow(run_id, display, deadline, or_pause)
    except KeyboardInterrupt:
        raise CommandError(f"Stopped waiting. Run {run_id} keeps running.", returncode=_INTERRUPTED) from None
    finally:
        display.end_line()


def _follow(run_id: int, display: _Display, deadline: float, or_pause: bool) -> WorkflowStatus:
    backend = get_backend()
    previous: BlockReason | None = None
    started, changed_at = time.monotonic(), 0.0
    while True:
        try:
            run = workflow_status(run_id)
        except DatabaseUnavailable as error:
            if backend.shared_store.in_transaction():
                raise
            display.say_once(f"Waiting for the database: {error}")
            backend.close_thread()
        else:
            is_over = run.status.finished or (or_pause and run.status is RunStatus.PAUSED)
            display.show(progress_line(run), last=is_over)
            if is_over:
                return run
            if backend.shared_store.in_transaction():
                raise UsageError(f"Run {run_id} has not finished, and --wait inside a transaction could last for ever.")
            if (reason := run.blocked.reason if run.blocked else None) != previous:
                previous, changed_at = reason, time.monotonic()
            if run.blocked and time.monotonic() >= min(changed_at + _EXPLAIN_AFTER_SECONDS, deadline):
                display.say_once(run.blocked.message)
        if time.monotonic() >= deadline:
            raise CommandError(
                f"Run {run_id} did not finish within the timeout. It keeps running.", returncode=TIMED_OUT
            )
        # So that the end of a short run is seen at most a twentieth late.
        time.sleep(min(max((time.monotonic() - started) / 20, _SHORTEST_POLL), _LONGEST_POLL))
