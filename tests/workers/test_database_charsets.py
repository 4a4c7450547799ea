"""MariaDB databases whose default character set or collation is not the server's."""

from contextlib import closing
from unittest import mock

import pytest
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_queuety.models import ErrorText, Tag, WorkflowRun
from queuety_celery import PermanentError, workflow
from queuety_celery.backend import get_backend

from ..support.recovery import ENDLESS_LEASE, check_unharmed, fan_out, wait_for_end

pytestmark = pytest.mark.on_databases("mariadb")

APP = "django_queuety"
BEFORE, CONVERSION = "0007_handoffs", "0008_utf8mb4"
LEGACY = ["latin1_swedish_ci", "utf8mb3_general_ci"]
TEXT = "Łódź 😀"


def rows(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return list(cursor.fetchall())


def ours(columns, catalog):
    where = "table_schema = DATABASE() AND table_name LIKE 'queuety%'"
    return sorted(rows(f"SELECT table_name, {columns} FROM information_schema.{catalog} WHERE {where}"))


def migrate(*target):
    call_command("migrate", APP, *target, verbosity=0)


@pytest.fixture
def _database(transactional_db, collation):
    """An empty default database, for this process and its workers."""
    name = f"{connection.settings_dict['NAME']}_legacy"
    rows(f"CREATE DATABASE {name} COLLATE {collation}")
    connection.close()
    try:
        with mock.patch.dict(connection.settings_dict, NAME=name), closing(connection):
            yield
    finally:
        get_backend().close_idle(0)
        rows(f"DROP DATABASE {name}")


@pytest.mark.usefixtures("_database")
@pytest.mark.parametrize("collation", [*LEGACY, "utf8mb4_unicode_ci"])
def test_every_text_column_takes_any_character_and_can_be_compared_with_any_other():
    migrate()
    columns = [column for column in ours("column_name, collation_name", "columns") if column[-1]]
    assert len(columns) > 50
    expected = {table: collation for table, _, collation in columns}["queuety_run"]
    assert expected.startswith("utf8mb4_")
    assert [column for column in columns if column[-1] != expected] == []
    # A column that is added later takes its table's.
    assert [table for table in ours("table_collation", "tables") if table[-1] != expected] == []


@pytest.mark.usefixtures("_database")
@pytest.mark.parametrize("collation", [*LEGACY, "latin1_bin", "utf8mb4_general_ci", "utf8mb4_bin"])
def test_the_conversion_keeps_types_and_text_and_passes_over_tables_that_are_right(collation):
    migrate(BEFORE)
    Tag.objects.create(run_id=1, name="city", value="Málaga")
    shape = "column_name, column_type, is_nullable, column_default"
    before = ours(shape, "columns")
    right = {table for table, found in ours("table_collation", "tables") if found.startswith("utf8mb4")}
    with CaptureQueriesContext(connection) as queries:
        migrate(CONVERSION)
    altered = {query["sql"].split()[2] for query in queries if query["sql"].startswith("ALTER")}
    assert altered == {table for table, *_ in before} - right
    assert ours(shape, "columns") == before
    assert Tag.objects.get().value == "Málaga"
    assert Tag.objects.filter(value="MÁLAGA").exists() != collation.endswith("_bin")


def refuse(state):
    raise PermanentError(TEXT)


@pytest.mark.usefixtures("_database")
@pytest.mark.parametrize("collation", LEGACY)
def test_an_error_and_a_tag_may_hold_any_character(make_rig):
    migrate()
    make_rig(QUEUETY=ENDLESS_LEASE).worker()
    ended = wait_for_end(workflow("refused").then(refuse).dispatch(tags={"city": TEXT}))
    assert ended.status == "failed" and TEXT in ended.error
    assert TEXT.lower() in ErrorText.objects.get().text.lower()
    assert WorkflowRun.objects.get(tag_rows__value=TEXT).pk == ended.id


@pytest.mark.usefixtures("_database")
@pytest.mark.parametrize("collation", LEGACY[:1])
def test_a_worker_keeps_working_through_the_conversion(make_rig, ledger):
    migrate()
    for table in ("range", "tag", "error_text", "consumer", "named_lock"):
        rows(f"ALTER TABLE queuety_{table} CONVERT TO CHARACTER SET latin1")
    make_rig(QUEUETY=ENDLESS_LEASE).worker()
    run_id = fan_out([{"sleep": 0.01}] * 299 + [{"wait": "converted"}], atomic=True, max_batch=2)
    ledger.wait_for("start", 5)
    migrate(BEFORE, "--fake")
    migrate(CONVERSION)
    ledger.open_gate("converted")
    check_unharmed(run_id, ledger, 300)
    assert [table for table, found in ours("table_collation", "tables") if found.startswith("latin1")] == []
