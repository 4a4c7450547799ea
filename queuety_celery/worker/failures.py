"""Turning what a handler raised into an outcome."""

import asyncio
from contextlib import suppress
from typing import cast

from .. import threads
from ..definition.options import MAX_DEFERRALS
from ..errors import AttemptTimeout, PermanentError, RetryAfter, Stopped
from ..records import Deferred, Failed, Failure
from ..values.packing import Packer
from .exceptions import Description, is_a, leaves, message_of, original


def timed_out(seconds: float | None) -> AttemptTimeout:
    return AttemptTimeout(f"timed out: the attempt passed its timeout of {seconds:g} s")


def async_on_gevent() -> PermanentError:
    # asyncio allows one running loop to a thread, and greenlets share theirs: Django would refuse them all the ORM.
    return PermanentError("A gevent worker cannot run async handlers. Use queue= to send them to another pool.")


def is_fatal(error: BaseException) -> bool:
    """Whether it must reach the pool once the attempt is on record, as KeyboardInterrupt must."""
    return threads.is_exiting() or not all(
        is_a(leaf, Exception | asyncio.CancelledError | Stopped) or type(leaf) is SystemExit for leaf in leaves(error)
    )


def outcome_of(error: BaseException, branch: int, deferrals: int, packer: Packer | None = None) -> Failed | Deferred:
    """A group, such as a TaskGroup raises, counts as `RetryAfter` or `PermanentError` if all its members do."""
    error = original(error)
    raised = leaves(error)
    delay = _delay_asked_by(raised)
    if delay is not None and deferrals < MAX_DEFERRALS:
        return Deferred(branch, delay)
    if is_a(error, PermanentError):
        raised = [error]
    permanent = all(is_a(one, PermanentError) for one in raised)
    described = Description(error)
    message = described.message
    if delay is not None:
        message += f", but the branch has already been put off {MAX_DEFERRALS} times"
    failure = Failure(
        described.type_name,
        message,
        traceback=described.template(),
        traceback_messages=described.messages(),
        details=_details(cast(PermanentError, raised[0]), packer) if permanent and packer else None,
        permanent=permanent,
    )
    return Failed(branch, failure)


def _delay_asked_by(raised: list[BaseException]) -> float | None:
    if all(is_a(one, RetryAfter) for one in raised):
        with suppress(Exception):  # a subclass may have skipped the check of its seconds
            return max(RetryAfter(cast(RetryAfter, one).seconds).seconds for one in raised)
    return None


def _details(error: PermanentError, packer: Packer) -> str | None:
    try:
        details = error.details
        return None if details is None else packer.text(details, "details")
    except Exception as problem:
        return packer.text(f"The details could not be stored: {message_of(problem)}", "details")
