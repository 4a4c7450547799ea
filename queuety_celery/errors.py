"""Every exception that the package raises, or that a handler raises to steer it."""

import time
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

_LONGEST_DEFERRAL = 366 * 24 * 3600
_EARLIEST_UNIX_TIME = 1e9  # in 2001


class QueuetyError(Exception):
    """The base of every error in this package."""


class DefinitionError(QueuetyError):
    """A workflow is defined wrongly."""


class SetupError(QueuetyError):
    """The project's settings or database are not ready for workflows."""


class UsageError(QueuetyError, ValueError):
    """A function was given a wrong argument, or called where it cannot work."""


class UnknownWorkflow(QueuetyError, LookupError):
    """No workflow is registered under this name."""


class RunNotFound(QueuetyError, LookupError):
    """No run has this id."""

    def __init__(self, run_id: object) -> None:
        super().__init__(run_id)
        self.run_id = run_id

    def __str__(self) -> str:
        return f"There is no workflow run with id {self.run_id!r}."


class InvalidTransition(QueuetyError):
    """The run's status does not allow this."""


class WaitOver(InvalidTransition):
    """The wait that a signal's token belongs to has ended."""


class IdempotencyConflict(QueuetyError):
    """An idempotency key was used again with another state or context."""


class WorkflowFailed(QueuetyError):
    """The run whose result was asked for has failed."""

    def __init__(self, run_id: int, error: str) -> None:
        super().__init__(run_id, error)
        self.run_id = run_id
        self.error = error

    def __str__(self) -> str:
        return f"Run {self.run_id} failed. {self.error}"


class WorkflowCancelled(QueuetyError):
    """The run whose result was asked for was cancelled."""

    def __init__(self, run_id: int) -> None:
        super().__init__(run_id)
        self.run_id = run_id

    def __str__(self) -> str:
        return f"Run {self.run_id} was cancelled."


class ResultTimeout(QueuetyError, TimeoutError):
    """The run had not finished when `workflow_result` stopped waiting."""


class DatabaseUnavailable(QueuetyError):
    """The database could not do this now; the same call may work later."""


class StatementFailed(QueuetyError):
    """The database was reached and refused a statement, as at its `statement_timeout` or with a full disk."""


class UnreadableRun(QueuetyError):
    """What is stored of a run is damaged, or was written by a newer version."""

    def __init__(self, message: str, needs_newer_code: bool = False) -> None:
        super().__init__(message)
        self.needs_newer_code = needs_newer_code  # to be cancelled properly


class PermanentError(QueuetyError):
    """Raise from a handler to fail its branch without using the remaining attempts."""

    details: Any = None  # also for a subclass with an __init__ of its own

    def __init__(self, message: str, details: Any = None) -> None:
        super().__init__(message)
        object.__setattr__(self, "details", details)  # a subclass may be a frozen dataclass


class UnstorableValue(PermanentError, TypeError):
    """A state or an output holds a value that cannot be stored."""


class LimitExceeded(PermanentError):
    """A value is past one of the `QUEUETY` limits, or the database's own."""


class InvalidItem(PermanentError):
    """An item does not fit the class that its handler's annotation names."""


class InvalidOutput(PermanentError):
    """A step returned something that cannot be merged into the state."""


class ReadOnlyState(PermanentError, TypeError):
    """A handler tried to change its state in place."""


def _seconds_in(delay: float | str) -> float:
    try:
        seconds = float(delay)
    except ValueError:
        moment = parsedate_to_datetime(delay.decode("latin-1") if isinstance(delay, bytes) else str(delay))
        # HTTP dates are in GMT, though the oldest of their three forms does not say so.
        return max(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time(), 0)
    return max(seconds - time.time(), 0) if seconds >= _EARLIEST_UNIX_TIME else seconds


def _usable_seconds(delay: float | str | None) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if delay is not None and 0 <= (seconds := _seconds_in(delay)) <= _LONGEST_DEFERRAL:
            return seconds
    return None


class RetryAfter(QueuetyError):
    """Raise from a handler to run its branch again later, at no cost in attempts.

    It takes seconds, a Unix time, or the text of a Retry-After header. Without a usable time the wait is 1 s, and
    twice as long each time, up to a minute.
    """

    seconds: float | None = 0

    def __init__(self, seconds: float | str | None = None) -> None:
        delay = _usable_seconds(seconds)
        # A header may hold anything, but a wrong number is a mistake in the handler.
        if delay is None and not isinstance(seconds, str | bytes | None):
            raise UsageError(
                f"RetryAfter needs a number of seconds up to a year, a Unix time, a header or None, not {seconds!r}."
            )
        object.__setattr__(self, "seconds", delay)  # a subclass may be a frozen dataclass
        super().__init__(delay)

    def __str__(self) -> str:
        return "asked to run again " + ("later" if self.seconds is None else f"after {self.seconds:g} s")


class Stopped(BaseException):
    """Raised inside a running handler to stop it. `except Exception` does not swallow it."""


class AttemptTimeout(Stopped):
    """The attempt has passed its `timeout`."""


class Interrupted(Stopped):
    """The branch has lost its race, and its step has `interrupt=True`."""
