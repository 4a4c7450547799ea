"""Telling apart what a database error means: wait for it, try again at once, give up, or run `migrate`."""

from collections.abc import Iterator
from contextlib import contextmanager

from django import db
from django.db.backends.base.base import BaseDatabaseWrapper

from queuety_celery.errors import DatabaseUnavailable, QueuetyError, SetupError, StatementFailed

# PostgreSQL's codes are text and MySQL's are numbers. SQLite has only its messages.
_NO_TABLE = ("42P01", 1146)
_NO_COLUMN = ("42703", 1054)
_CONFLICT = ("40P01", "40001", "55P03", 1020, 1205, 1213)
_READ_ONLY = ("25006", 1290, 1792, 1836)
_LOST_POSTGRESQL = ("08", "57P", "53300", "25P03")
_LOST_MYSQL = {1040, 1044, 1045, 1047, 1049, 1053, 1203, 1226, 1927, 4031, *range(1152, 1162), *range(2000, 3000)}


class Conflict(DatabaseUnavailable):
    """A deadlock or the like: the transaction is gone, and trying again at once should work."""


class ReadOnly(DatabaseUnavailable):
    """The connection is to a standby. It would stay there, so only a new one can reach the primary."""


def _code(error: db.Error, vendor: str) -> object:
    if vendor == "postgresql":
        return getattr(error.__cause__, "sqlstate", None) or getattr(error.__cause__, "pgcode", None)
    return next(iter(error.args), "")


def summary(error: Exception) -> str:
    # Only the first line: the rest may quote the statement, and so the state.
    return str(error).partition("\n")[0]


def translation(error: db.Error, connection: BaseDatabaseWrapper) -> QueuetyError | None:
    code = _code(error, connection.vendor)
    text = str(code)
    migrate = "manage.py migrate" + (
        "" if connection.alias == db.DEFAULT_DB_ALIAS else f" --database {connection.alias}"
    )
    if code in _NO_TABLE or text.startswith("no such table"):
        return SetupError(f"The workflow tables do not exist. Run `{migrate}`.")
    if code in _NO_COLUMN or text.startswith("no such column") or " has no column named " in text:
        return SetupError(f"The workflow tables are not those of this version. Run `{migrate}`.")
    if code in _CONFLICT or text.endswith("is locked") or "table is locked" in text:
        return Conflict(summary(error))
    if code in _READ_ONLY:
        return ReadOnly(summary(error))
    is_lost = {
        "postgresql": text.startswith(_LOST_POSTGRESQL) or (code is None and isinstance(error, db.OperationalError)),
        "mysql": code in _LOST_MYSQL,
    }.get(connection.vendor, text.startswith("unable to open"))
    if is_lost or isinstance(error, db.InterfaceError):
        return DatabaseUnavailable(summary(error))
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
