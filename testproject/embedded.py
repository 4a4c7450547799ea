"""The whole site in one process: a temporary SQLite database, an in-memory broker and a real Celery worker."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import django
from celery.contrib.testing.worker import start_worker
from django.core.management import call_command

from .celery import app


@contextmanager
def embedded_site() -> Iterator[None]:
    """Sets Django up, so import models and workflows only inside it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        os.environ |= {
            "DATABASE_URL": f"sqlite:///{directory}/demo.sqlite3",
            "MEDIA_ROOT": directory,
            "BROKER_URL": "memory://",
            "RESULT_BACKEND": "django-db",
        }
        django.setup()
        call_command("migrate", verbosity=0)
        # The demos fail branches on purpose, and show the errors themselves.
        logging.getLogger("queuety").setLevel(logging.CRITICAL)
        with start_worker(app, pool="threads", concurrency=8, perform_ping_check=False, shutdown_timeout=30):
            yield
