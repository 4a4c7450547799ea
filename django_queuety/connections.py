"""Keeping one attempt's database trouble away from the next."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from django import db
from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

logger = logging.getLogger("queuety")

# A quicker attempt cannot have idled its connection out, and a ping would slow it down.
_PING_AFTER_SECONDS = 0.002


def connection_tidier() -> Callable[[float, bool], None]:
    # A transaction that is already open belongs to the project's own hooks around the task.
    own = [connection for connection in connections.all() if not connection.in_atomic_block]

    def tidy(seconds: float, was_stopped: bool) -> None:
        for connection in own:
            if connection.connection is not None and (was_stopped or not _is_sound(connection, seconds)):
                _discard(connection)

    return tidy


def _is_sound(connection: BaseDatabaseWrapper, seconds: float) -> bool:
    if connection.in_atomic_block or connection.autocommit != connection.settings_dict["AUTOCOMMIT"]:
        logger.warning("A handler left a transaction open on the database %r. It was rolled back.", connection.alias)
        return False
    try:
        connection.connection.rollback()  # ends a raw BEGIN, and fails if the connection is closed
    except Exception:
        return False
    if connection.errors_occurred or seconds > _PING_AFTER_SECONDS:
        connection.errors_occurred = False
        return connection.is_usable()
    return True


def _discard(connection: BaseDatabaseWrapper) -> None:
    # Inside an atomic block, or after a close within one, Django would refuse to reconnect.
    connection.in_atomic_block = connection.needs_rollback = connection.closed_in_transaction = False
    with contextlib.suppress(db.Error):
        connection.close()


def close_thread() -> None:
    for connection in connections.all(initialized_only=True):
        if connection.connection is not None:
            _discard(connection)


@contextlib.contextmanager
def contain_errors(alias: str) -> Iterator[None]:
    """Roll back to here after a database error. Other errors keep the handler's writes, as on a worker."""
    if not connections[alias].in_atomic_block:
        yield
        return
    raised = None
    with transaction.atomic(using=alias):
        try:
            yield
        except db.Error:
            raise
        except BaseException as error:
            raised = error
    if raised is not None:
        raise raised
