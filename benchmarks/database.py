"""A database of its own for a benchmark."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import django
from django.apps import apps
from django.db import connection

from testproject.environment import service_url, why_unavailable

_END_OTHER_SESSIONS = (
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
    "WHERE datname = %s AND usename = current_user AND pid <> pg_backend_pid()"
)


@contextmanager
def scratch_database(kind: str = "postgres") -> Iterator[None]:
    """Sets Django up on a new, migrated postgres, mariadb or sqlite database, and drops it afterwards."""
    if problem := kind != "sqlite" and why_unavailable(kind):
        raise SystemExit(problem)
    with tempfile.TemporaryDirectory() as directory:
        name = f"{directory}/bench.sqlite3" if kind == "sqlite" else f"queuety_bench_{os.getpid()}"
        os.environ["DATABASE_URL"] = f"sqlite:///{name}" if kind == "sqlite" else service_url(kind)
        django.setup()
        original = connection.settings_dict["NAME"]
        connection.settings_dict["TEST"]["NAME"] = name
        connection.creation.create_test_db(verbosity=0, autoclobber=True)
        try:
            yield
        finally:
            if kind == "postgres":  # which will not drop a database that the engine's idle connections still use
                with connection.cursor() as cursor:
                    cursor.execute(_END_OTHER_SESSIONS, [name])
            connection.creation.destroy_test_db(original, verbosity=0)


def execute(sql: str) -> None:
    with connection.cursor() as cursor:
        cursor.execute(sql.replace('"', "`") if connection.vendor == "mysql" else sql)


def our_tables() -> list[str]:
    return [model._meta.db_table for model in apps.get_app_config("django_queuety").get_models()]


def empty_our_tables() -> None:
    """On PostgreSQL, while no worker runs. No dead rows are left either."""
    execute(f"TRUNCATE {', '.join(our_tables())}")
