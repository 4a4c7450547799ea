"""Turning what a handler raised into an outcome, and logging it."""

import logging
import traceback

from ..definition.options import MAX_DEFERRALS
from ..engine.claim import Grant
from ..errors import AttemptTimeout, PermanentError, RetryAfter
from ..records import Deferred, Failed, Failure, Held
from ..values.packing import Packer

logger = logging.getLogger("queuety")

_MAX_MESSAGE = 4_000
_MAX_TRACEBACK = 40_000


def timeout_of(grant: Grant) -> AttemptTimeout:
    return AttemptTimeout(f"timed out: the attempt passed its timeout of {grant.call.options.timeout:g} s")


def async_on_gevent() -> PermanentError:
    # asyncio allows one running loop to a thread, and greenlets share theirs: Django would refuse them all the ORM.
    return PermanentError("A gevent worker cannot run async handlers. Use queue= to send them to another pool.")


def outcome_of(error: BaseException, held: Held, packer: Packer | None = None) -> Failed | Deferred:
    if isinstance(error, RetryAfter) and held.deferrals < MAX_DEFERRALS:
        return Deferred(held.branch, error.seconds)
    permanent = isinstance(error, PermanentError)
    details = None
    if isinstance(error, PermanentError) and error.details is not None and packer:
        try:
            details = packer.text(error.details, "details")
        except Exception as problem:
            details = packer.text(f"The details could not be stored: {problem}", "details")
    described = traceback.TracebackException.from_exception(error)
    message = str(described)
    if isinstance(error, RetryAfter):
        message += f", but the branch has already been put off {MAX_DEFERRALS} times"
    failure = Failure(
        storable(type(error).__name__, 150),
        storable(message, _MAX_MESSAGE),
        storable("".join(described.format()), _MAX_TRACEBACK),
        details,
        permanent,
    )
    return Failed(held.branch, failure)


def storable(text: str, limit: int) -> str:
    """`text` without what a text column refuses, and cut in the middle if it is long."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} … {text[-limit // 2 :]}"
    return text.encode("utf-8", "backslashreplace").decode().replace("\0", "\\x00")


def log(error: BaseException, grant: Grant, held: Held) -> None:
    is_last = isinstance(error, PermanentError) or held.attempt >= grant.call.options.max_attempts
    logger.log(
        logging.ERROR if is_last else logging.WARNING,
        "Run %s (%s), step %s, branch %s: attempt %s of %s failed with %s.",
        grant.run.id,
        grant.run.name,
        grant.visit.name,
        held.branch,
        held.attempt,
        grant.call.options.max_attempts,
        type(error).__name__,
        exc_info=error,
    )
