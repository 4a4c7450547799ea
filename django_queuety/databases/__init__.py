"""What differs between the databases: a class for each, with its SQL, its errors and the care of its connections."""

from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from queuety_celery.errors import SetupError

from .base import Database
from .mysql import MySQL
from .postgresql import PostgreSQL
from .sqlite import SQLite

__all__ = ["Database", "MySQL", "PostgreSQL", "SQLite", "database_of", "open_session"]

_BY_VENDOR: dict[str, type[Database]] = {"postgresql": PostgreSQL, "mysql": MySQL, "sqlite": SQLite}


def database_of(connection: BaseDatabaseWrapper) -> type[Database]:
    """A project's handlers may also use databases that cannot hold our tables."""
    return _BY_VENDOR.get(connection.vendor, Database)


def open_session(connection: BaseDatabaseWrapper, cursor: Any, schema: str | None = None) -> Database:
    if (database := database_of(connection)) is Database:
        raise SetupError(f"django_queuety needs PostgreSQL, MariaDB, MySQL or SQLite, not {connection.display_name}.")
    return database(connection, cursor, schema)
