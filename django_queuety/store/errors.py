"""Telling apart what a database error means: wait for it, try again at once, give up, or run `migrate`."""

from collections.abc import Iterator
from contextlib import contextmanager

from django import db
from django.db.backends.base.base import BaseDatabaseWrapper

from queuety_celery.errors import DatabaseUnavailable, QueuetyError, SetupError, StatementFailed

from ..databases import database_of


class Conflict(DatabaseUnavailable):
    """A deadlock or the like: the transaction is gone, and trying again at once should work."""


class ReadOnly(DatabaseUnavailable):
    """The connection is to a standby. It would stay there, so only a new one can reach the primary."""


def summary(error: Exception) -> str:
    # Only the first line: the rest may quote the statement, and so the state.
    return str(error).partition("\n")[0]


def translation(error: db.Error, connection: BaseDatabaseWrapper) -> QueuetyError | None:
    kind = database_of(connection).error_kind(error)
    if kind in ("no table", "no column"):
        which = "" if connection.alias == db.DEFAULT_DB_ALIAS else f" --database {connection.alias}"
        problem = "do not exist" if kind == "no table" else "are not those of this version"
        return SetupError(f"The workflow tables {problem}. Run `manage.py migrate{which}`.")
    if kind or isinstance(error, db.InterfaceError):
        return {"conflict": Conflict, "read only": ReadOnly}.get(kind or "", DatabaseUnavailable)(summary(error))
    return StatementFailed(summary(error)) if isinstance(error, db.OperationalError) else None


@contextmanager
def translated_errors(connection: BaseDatabaseWrapper) -> Iterator[None]:
    try:
        with connection.wrap_database_errors:
            yield
    except db.Error as error:
        if translated := translation(error, connection):
            raise translated from error
        raise
