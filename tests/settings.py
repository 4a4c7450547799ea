"""The test site. TEST_DATABASE chooses sqlite, postgres or mariadb; each run has databases of its own.

TEST_DRIVER=psycopg2 or pymysql makes Django use that driver, here and in the workers that tests start.
"""

import os
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec

from testproject.environment import database_settings, service_url, why_unavailable
from testproject.settings import *  # noqa: F403

TEST_DATABASE = os.environ.get("TEST_DATABASE", "sqlite")
DATABASE_PROBLEM = None
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
INSTALLED_APPS = list(dict.fromkeys([*INSTALLED_APPS, "tests.keyed"]))  # noqa: F405


def _use_driver(name):
    if name == "pymysql":
        import_module("pymysql").install_as_MySQLdb()
    elif name == "psycopg2":
        # Django takes psycopg 3 if it can import it. It looks only once, and the tests' own helpers need it later.
        psycopg = import_module("psycopg")
        sys.modules["psycopg"] = None
        try:
            backend = import_module("django.db.backends.postgresql.base")
        finally:
            sys.modules["psycopg"] = psycopg
        assert backend.Database.__name__ == name, "Django chose its driver before the settings were read"
    elif name:
        raise ValueError(f"TEST_DRIVER is psycopg2 or pymysql, not {name!r}.")


def _database(alias):
    name = f"queuety_test_{os.getpid()}_{alias}"
    if TEST_DATABASE == "sqlite" or DATABASE_PROBLEM:
        name = os.path.join(tempfile.gettempdir(), f"{name}.sqlite3")  # a file, so that workers can share it
        return {**database_settings(f"sqlite:///{name}"), "TEST": {"NAME": name}}
    legacy = {"CHARSET": "latin1"} if (TEST_DATABASE, alias) == ("mariadb", "second") else {}
    return {**database_settings(service_url(TEST_DATABASE)), "TEST": {"NAME": name, **legacy}}


# mysqlclient needs a compiler and headers, which not every machine has.
if TEST_DATABASE == "mariadb" and "MySQLdb" not in sys.modules and not find_spec("MySQLdb"):
    os.environ.setdefault("TEST_DRIVER", "pymysql")
_use_driver(os.environ.get("TEST_DRIVER"))
if "EXTRA_SETTINGS" not in os.environ:  # else this is a worker that a test has started, and configured
    DATABASE_PROBLEM = None if TEST_DATABASE == "sqlite" else why_unavailable(TEST_DATABASE)
    DATABASES = {alias: _database(alias) for alias in ("default", "second")}
