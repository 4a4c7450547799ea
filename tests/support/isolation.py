"""Projects whose transactions keep one snapshot."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from unittest import mock

from django.db import connection


@contextmanager
def isolation_level(name):
    """For this process, and for the workers that it starts."""
    level = name
    if connection.vendor == "postgresql":
        from django.db.backends.postgresql.psycopg_any import IsolationLevel  # each driver has its own numbers

        level = int(IsolationLevel[name.upper().replace(" ", "_")])
    connection.close()
    with mock.patch.dict(connection.settings_dict, OPTIONS={"isolation_level": level}), closing(connection):
        yield


def elsewhere(function, *arguments, **options):
    """Call it on another connection, outside this one's transaction."""

    def call():
        with closing(connection):
            return function(*arguments, **options)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()
