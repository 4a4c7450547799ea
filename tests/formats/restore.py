"""Putting a release's tables and rows into the test database, and its code into a folder."""

import json
import shutil
import subprocess
import time
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import connection, transaction
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

APP = "django_queuety"
CHECKOUT = Path(__file__).resolve().parents[2]
# Long enough ago that the leases have ended, and not so long that any backoff, delay or deadline has.
_AGE_SECONDS = 300
# A smaller number is a duration, or a mark such as 0 for "at once".
_EARLIEST_TIME = 10**9


@dataclass(frozen=True)
class Release:
    commit: str
    migration: str  # its last
    file: str

    @cached_property
    def fixture(self):
        return json.loads(Path(__file__).with_name(self.file).read_text())

    def rows_of(self, table):
        columns, *rows = self.fixture["tables"][table]
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def check_out(self, folder):
        """Its code, with today's copy of this package for the handlers."""
        archive = subprocess.run(["git", "archive", self.commit], cwd=CHECKOUT, capture_output=True)
        if archive.returncode:
            pytest.skip("it needs the repository's history")
        folder.mkdir()
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        shutil.copytree(Path(__file__).parent, folder / "tests" / "formats", dirs_exist_ok=True)
        return folder.resolve()

    @contextmanager
    def tables(self, made_under=nullcontext):
        """Its tables, empty. Later tests get the latest ones back."""
        try:
            with made_under():
                _recreate_tables(self.migration)
            yield
        finally:
            _recreate_tables()

    @contextmanager
    def upgraded(self):
        """Its rows, migrated. It gives the seconds added to each stored time."""
        with self.tables():
            shift = self._load_rows()
            call_command("migrate", APP, verbosity=0)
            yield shift

    def _load_rows(self):
        """As if the dump were minutes old."""
        shift = round(time.time() - _AGE_SECONDS - self.fixture["dumped_at"])
        released = MigrationLoader(connection).project_state((APP, self.migration)).apps
        models = list(released.get_app_config(APP).get_models())
        with transaction.atomic(), connection.cursor() as cursor:
            for model in models:
                table = model._meta.db_table
                columns = self.fixture["tables"][table][0]
                names, marks = ", ".join(map(connection.ops.quote_name, columns)), ", ".join(["%s"] * len(columns))
                rows = [[_shifted(*cell, shift) for cell in row.items()] for row in self.rows_of(table)]
                cursor.executemany(f"INSERT INTO {table} ({names}) VALUES ({marks})", rows)
            for statement in connection.ops.sequence_reset_sql(no_style(), models):
                cursor.execute(statement)
        return shift


RELEASE_0_1_0 = Release("e1a273a", "0001_initial", "release_0_1_0.json")
RELEASE_0_2_0 = Release("0cb3d39", "0006_admin_search", "release_0_2_0.json")


def _recreate_tables(*migration):
    """Empty tables as of that migration, or the latest. They are dropped, as a migration may have no way back."""
    tables = [table for table in connection.introspection.table_names() if table.startswith("queuety_")]
    with connection.constraint_checks_disabled(), connection.cursor() as cursor:
        for table in tables:
            cursor.execute(connection.SchemaEditorClass.sql_delete_table % {"table": connection.ops.quote_name(table)})
    MigrationRecorder(connection).migration_qs.filter(app=APP).delete()
    call_command("migrate", APP, *migration, verbosity=0)


def _shifted(column, value, seconds):
    if value and column == "report_due":
        return value + seconds * 10**6
    if value and column in ("messages", "source", "checkpoints"):
        return json.dumps(_later(json.loads(value), seconds), separators=(",", ":"))
    return _later(value, seconds)


def _later(value, seconds):
    if isinstance(value, list):
        return [_later(part, seconds) for part in value]
    if isinstance(value, dict):
        return {key: _later(part, seconds) for key, part in value.items()}
    return value + seconds if isinstance(value, float) and value > _EARLIEST_TIME else value
