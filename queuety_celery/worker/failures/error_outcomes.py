"""Turning what a handler raised into an outcome."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar, cast

from ... import threads
from ...definition.options import MAX_DEFERRALS, class_name
from ...errors import AttemptTimeout, PermanentError, RetryAfter, Stopped
from ...records.branches import Attempt, Deferred, Failed, Failure, Outcome, Succeeded
from ...records.ranges import Report
from ...values.packing import Packer
from .exception_reading import Description, is_a, leaves, message_of, original, storable

T = TypeVar("T")
_FREE_SHUTDOWNS = 10
# A smaller one was probably refused for another reason, which may pass.
_LARGE_OUTPUT_BYTES = 100_000
_LONGEST_GUESSED_DELAY = 60
# These speak of the item or the code, and so are no sign of an outage.
_NO_OUTAGE = frozenset(
    {
        *map(class_name, (ValueError, TypeError, LookupError, AttributeError, NameError)),
        *map(class_name, (AssertionError, ArithmeticError)),
        *(f"django.db.utils.{name}" for name in ("IntegrityError", "DataError")),
        *(f"django.core.exceptions.{name}" for name in ("ValidationError", "ObjectDoesNotExist")),
    }
)


def timed_out(seconds: float | None) -> AttemptTimeout:
    return AttemptTimeout(f"timed out: the attempt passed its timeout of {seconds:g} s")


def is_fatal(error: BaseException) -> bool:
    """Whether it must reach the pool once the attempt is on record, as KeyboardInterrupt must."""
    return threads.is_exiting() or not all(
        is_a(leaf, Exception | asyncio.CancelledError | Stopped) or type(leaf) is SystemExit for leaf in leaves(error)
    )


def outcome_of(
    error: BaseException,
    branch: int,
    deferrals: int,
    packer: Packer | None = None,
    retry_on: Sequence[str] | None = None,
) -> Failed | Deferred:
    """A group, such as a TaskGroup raises, counts as `RetryAfter` or `PermanentError` if all its members do."""
    error = original(error)
    raised = leaves(error)
    delay = _delay_asked_by(raised, deferrals)
    if delay is not None and deferrals < MAX_DEFERRALS:
        return Deferred(branch, delay)
    if is_a(error, PermanentError):
        raised = [error]
    permanent = all(is_a(leaf, PermanentError) for leaf in raised)
    failure = described(error)
    if delay is not None:
        message = f"{failure.message}, but the branch has already been put off {MAX_DEFERRALS} times"
        failure = replace(failure, message=message)
    if permanent:
        details = _details(cast(PermanentError, raised[0]), packer) if packer else None
        failure = replace(failure, details=details, permanent=True)
    elif retry_on is not None and not (_is_among(error, retry_on) or all(_is_among(leaf, retry_on) for leaf in raised)):
        failure = replace(failure, permanent=True)
    may_be_outage = not failure.permanent and all(_may_be_outage(leaf, retry_on or ()) for leaf in raised)
    return Failed(branch, failure, may_be_outage=may_be_outage)


def _may_be_outage(error: BaseException, retry_on: Sequence[str]) -> bool:
    """The nearest of its classes that is named decides, so `retry_on=Exception` leaves a `KeyError` what it is."""
    names = (name for name in map(class_name, type(error).__mro__) if name in retry_on or name in _NO_OUTAGE)
    return (nearest := next(names, None)) is None or nearest in retry_on


def described(error: BaseException) -> Failure:
    found = Description(error)
    return Failure(found.type_name, found.message, traceback=found.template(), traceback_messages=found.messages())


def _is_among(error: BaseException, names: Sequence[str]) -> bool:
    return any(class_name(kind) in names for kind in type(error).__mro__)


def shutdown_outcome(attempt: Attempt, max_attempts: int) -> Failed | Deferred:
    """An attempt that a shutdown interrupts is free, unless it must not be repeated or seems to cause shutdowns."""
    if max_attempts > 1 and attempt.deferrals < _FREE_SHUTDOWNS:
        return Deferred(attempt.branch, 0)
    return Failed(attempt.branch, Failure("WorkerShutdown", "the worker was shut down while it ran this branch"))


def without_largest_outputs(finished: Sequence[tuple[T, Report]], error: Exception) -> list[tuple[T, Report]] | None:
    """The same reports, which the database has refused, with a failure in place of each output that may be to blame."""
    sizes = [_size(end) for _, report in finished for end in report.outcomes if isinstance(end, Succeeded)]
    if not sizes:
        return None

    def lighter(outcome: Outcome) -> Outcome:
        if not isinstance(outcome, Succeeded) or (size := _size(outcome)) < max(sizes) / 2:
            return outcome
        message = storable(f"the database refused to store the output, of {size:,} bytes: {error}", 1000)
        return Failed(outcome.branch, Failure(type(error).__name__, message, permanent=size > _LARGE_OUTPUT_BYTES))

    return [(key, replace(report, outcomes=tuple(map(lighter, report.outcomes)))) for key, report in finished]


def _size(success: Succeeded) -> int:
    return len(success.output) + sum(len(page.text) for page in success.pages)


def _delay_asked_by(raised: list[BaseException], deferrals: int) -> float | None:
    if all(is_a(leaf, RetryAfter) for leaf in raised):
        guess = min(2 ** min(deferrals, MAX_DEFERRALS), _LONGEST_GUESSED_DELAY)
        with suppress(Exception):  # a subclass may have skipped the check of its seconds
            asked = [RetryAfter(cast(RetryAfter, leaf).seconds).seconds for leaf in raised]
            return max(guess if seconds is None else seconds for seconds in asked)
    return None


def _details(error: PermanentError, packer: Packer) -> str | None:
    try:
        details = error.details
        return None if details is None else packer.text(details, "details")
    except Exception as problem:
        return packer.text(f"The details could not be stored: {message_of(problem)}", "details")
