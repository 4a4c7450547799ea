"""What the generators share. It is copied into each release's checkout, so it may use only what they all have."""

import json
import os
import re
import socket
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import django
from django.apps import apps
from django.db import connection
from django.test.utils import setup_databases, teardown_databases

import queuety_celery as queuety
from testproject.environment import service_url
from testproject.rig import Rig

from ..support.ledger import DIRECTORY_VARIABLE, Ledger

CHECKOUT = Path(__file__).resolve().parents[2]


def rows_of(model, **filters):
    return apps.get_model("django_queuety", model).objects.filter(**filters)


def raw_rows(model):
    """The names of the table's columns, and then its rows."""
    columns = [field.column for field in model._meta.concrete_fields]
    quoted = ", ".join(map(connection.ops.quote_name, columns))
    key = ", ".join(connection.ops.quote_name(field.column) for field in model._meta.pk_fields)
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {quoted} FROM {model._meta.db_table} ORDER BY {key}")
        return [columns, *cursor.fetchall()]


def dump(ids, view_of, ledger):
    models = apps.get_app_config("django_queuety").get_models()
    return {
        "dumped_at": time.time(),
        "ids": ids,
        "tables": {model._meta.db_table: raw_rows(model) for model in models},
        "views": [view_of(run.pk) for run in rows_of("WorkflowRun").order_by("pk")],
        "calls": [{"case": entry.case, "call": entry.call, "key": entry.key} for entry in ledger.entries("start")],
    }


def as_text(value):
    """JSON with one row to a line."""
    if isinstance(value, dict):
        return "{\n" + ",\n".join(f"{json.dumps(key)}: {as_text(part)}" for key, part in value.items()) + "\n}"
    if isinstance(value, list):
        return "[\n" + ",\n".join(json.dumps(row, separators=(",", ":")) for row in value) + "\n]"
    return json.dumps(value)


def without_this_machine(text):
    for path, stand_in in [(sysconfig.get_path("purelib"), "/site-packages"), (CHECKOUT, "/app")]:
        text = text.replace(f"{path}/", f"{stand_in}/")
    text = text.replace(f'"{socket.gethostname()}:', '"old-worker:')
    assert set(re.findall(r'File \\+"/([^/]+)', text)) <= {"app", "site-packages"}
    return text


def record(make, database, **settings):
    """Print the fixture that `make(rig, ledger)` returns. It gets a new database, on "sqlite" or "postgres"."""
    assert Path(queuety.__file__).resolve().is_relative_to(CHECKOUT), "Another copy of the package was imported."
    with tempfile.TemporaryDirectory() as directory:
        name = f"{directory}/release.sqlite3" if database == "sqlite" else f"queuety_release_{os.getpid()}"
        os.environ["DJANGO_SETTINGS_MODULE"] = "testproject.settings"
        os.environ["DATABASE_URL"] = f"sqlite:///{name}" if database == "sqlite" else service_url(database)
        os.environ[DIRECTORY_VARIABLE] = directory
        django.setup()
        connection.settings_dict["TEST"]["NAME"] = name
        databases = setup_databases(verbosity=0, interactive=False, serialized_aliases=())
        try:
            with Rig(service_url("redis"), Path(directory), **settings) as rig:
                fixture = make(rig, Ledger())
        finally:
            teardown_databases(databases, verbosity=0)
    sys.stdout.write(without_this_machine(as_text(fixture)) + "\n")
