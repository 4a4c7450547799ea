"""The test site. TEST_DATABASE chooses sqlite, postgres or mariadb; each run has databases of its own."""

import os
import tempfile

from testproject.environment import database_settings, service_url, why_unavailable
from testproject.settings import *  # noqa: F403

TEST_DATABASE = os.environ.get("TEST_DATABASE", "sqlite")
DATABASE_PROBLEM = None
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]


def _database(alias):
    name = f"queuety_test_{os.getpid()}_{alias}"
    if TEST_DATABASE == "sqlite" or DATABASE_PROBLEM:
        name = os.path.join(tempfile.gettempdir(), f"{name}.sqlite3")  # a file, so that workers can share it
        return {**database_settings(f"sqlite:///{name}"), "TEST": {"NAME": name}}
    legacy = {"CHARSET": "latin1"} if (TEST_DATABASE, alias) == ("mariadb", "second") else {}
    return {**database_settings(service_url(TEST_DATABASE)), "TEST": {"NAME": name, **legacy}}


if "EXTRA_SETTINGS" not in os.environ:  # else this is a worker that a test has started, and configured
    DATABASE_PROBLEM = None if TEST_DATABASE == "sqlite" else why_unavailable(TEST_DATABASE)
    DATABASES = {alias: _database(alias) for alias in ("default", "second")}
