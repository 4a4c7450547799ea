"""A database of its own for a benchmark."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import django
from django.db import connection

from ..environment import service_url, why_unavailable


@contextmanager
def scratch_database(kind: str = "postgres") -> Iterator[None]:
    """Sets Django up on a new, migrated postgres, mariadb or sqlite database, and drops it afterwards."""
    if problem := kind != "sqlite" and why_unavailable(kind):
        raise SystemExit(problem)
    with tempfile.TemporaryDirectory() as directory:
        name = f"{directory}/bench.sqlite3" if kind == "sqlite" else f"queuety_bench_{os.getpid()}"
        os.environ["DATABASE_URL"] = f"sqlite:///{name}" if kind == "sqlite" else service_url(kind)
        django.setup()
        from queuety_celery.backend import get_backend

        original = connection.settings_dict["NAME"]
        connection.settings_dict["TEST"]["NAME"] = name
        connection.creation.create_test_db(verbosity=0, autoclobber=True)
        try:
            yield
        finally:
            get_backend().close_idle(0)
            connection.creation.destroy_test_db(original, verbosity=0)
