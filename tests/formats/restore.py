"""Putting the release's tables and rows into the test database."""

import json
import time
from pathlib import Path

from django.core.management import call_command
from django.core.management.color import no_style
from django.db import connection, transaction
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

APP = "django_queuety"
RELEASED_COMMIT = "e1a273a"
RELEASED_MIGRATION = "0001_initial"
RELEASE = json.loads(Path(__file__).with_name("release_0_1_0.json").read_text())
# Long enough ago that the leases have ended, and not so long that any backoff, delay or deadline has.
_AGE_SECONDS = 300


def rows_of(table):
    columns, *rows = RELEASE["tables"][table]
    return [dict(zip(columns, row, strict=True)) for row in rows]


def recreate_tables(*migration):
    """Empty tables as of that migration, or the latest. They are dropped, as a migration may have no way back."""
    tables = [table for table in connection.introspection.table_names() if table.startswith("queuety_")]
    with connection.constraint_checks_disabled(), connection.cursor() as cursor:
        for table in tables:
            cursor.execute(connection.SchemaEditorClass.sql_delete_table % {"table": connection.ops.quote_name(table)})
    MigrationRecorder(connection).migration_qs.filter(app=APP).delete()
    call_command("migrate", APP, *migration, verbosity=0)


def load_rows():
    """Fill the released tables as if the dump were minutes old, and give the seconds added to each stored time."""
    shift = round(time.time() - _AGE_SECONDS - RELEASE["dumped_at"])
    released = MigrationLoader(connection).project_state((APP, RELEASED_MIGRATION)).apps
    models = list(released.get_app_config(APP).get_models())
    with transaction.atomic(), connection.cursor() as cursor:
        for model in models:
            table = model._meta.db_table
            columns = RELEASE["tables"][table][0]
            names, marks = ", ".join(map(connection.ops.quote_name, columns)), ", ".join(["%s"] * len(columns))
            rows = [[_shifted(column, value, shift) for column, value in row.items()] for row in rows_of(table)]
            cursor.executemany(f"INSERT INTO {table} ({names}) VALUES ({marks})", rows)
        for statement in connection.ops.sequence_reset_sql(no_style(), models):
            cursor.execute(statement)
    return shift


def _shifted(column, value, seconds):
    if not value:  # a time of 0 means "at once"
        return value
    if column == "report_due":
        return value + seconds * 10**6
    if column == "messages":
        messages = [[task_id, route, ends and ends + seconds] for task_id, route, ends in json.loads(value)]
        return json.dumps(messages, separators=(",", ":"))
    return value + seconds if isinstance(value, float) else value  # the only float columns are times
