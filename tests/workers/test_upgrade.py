"""Processes of a released version that are left running through `migrate`."""

import re
from collections import Counter
from contextlib import contextmanager

import pytest
from django.core.management import call_command
from django.db import OperationalError, connection
from django.db.models import F

from django_queuety.models import Branch, Consumer, FailedAttempt, StepRun, WorkflowRun
from queuety_celery import chord, workflow, workflow_result
from testproject.backfill.models import Account

from ..formats.restore import APP, CHECKOUT, RELEASE_0_1_0, RELEASE_0_2_0
from ..formats.traffic import ITEMS, MIX, PLANNED_FAILURE, RELEASE_HELD, STOP
from ..support import celery_tasks as tasks
from ..support.celery_tasks import CELERY_TASKS
from ..support.invariants import check_invariants
from ..support.ledger import wait_until
from ..support.recovery import LEASE, PATIENCE, SHORT_LEASE, check_at_rest, outputs, wait_for_end

DISPATCH = """
from queuety_celery import workflow
from tests.support import handlers

items = [{{"wait": "go"}} if index in (5, 6) else index for index in range(30)]
workflow("upgraded").for_each("items", handlers.scripted, max_batch=1, backoff=[0], atomic={atomic}).dispatch(
    {{"items": items}}
)
"""


@pytest.fixture
def released(transactional_db, tmp_path):
    """A folder with the code of 0.1.0. The database has its tables."""
    folder = RELEASE_0_1_0.check_out(tmp_path / "released")
    with RELEASE_0_1_0.tables():
        yield folder


def migrate():
    try:
        call_command("migrate", APP, verbosity=0)
    except OperationalError as error:  # PostgreSQL may choose to roll it back, rather than a query of the old worker
        assert "deadlock" in str(error)
        return False
    return True


def counts():
    return list(StepRun.objects.values_list("succeeded", "failed")), Branch.objects.filter(status="succeeded").count()


@pytest.mark.on_databases("postgres", "mariadb")
@pytest.mark.parametrize("atomic", [False, True], ids=["plain", "atomic"])
def test_an_old_worker_counts_nothing_after_the_migration_and_a_new_one_finishes_its_run(
    released, make_rig, ledger, atomic
):
    """The changelog advises against leaving a worker of 0.1.0 running."""
    rig = make_rig(QUEUETY=SHORT_LEASE)
    rig.checkout = released
    old = rig.worker(QUEUETY={"LEASE_SECONDS": LEASE})
    dispatch = rig.start("django", "shell", "-c", DISPATCH.format(atomic=atomic))
    assert dispatch.popen.wait(PATIENCE) == 0, dispatch.log
    ledger.wait_for("start", 7)
    wait_until(migrate)
    assert counts() == ([(5, 0)], 5)

    ledger.open_gate("go")
    ledger.wait_for("end", 7)
    # Its slots give up on PostgreSQL. On MariaDB they take the error for an outage, and keep trying.
    wait_until(lambda: len(re.findall("raised unexpected|Waiting for the database", old.log)) >= 2)
    assert counts() == ([(5, 0)], 5)

    rig.checkout = CHECKOUT
    rig.worker()
    assert outputs(WorkflowRun.objects.get().pk) == list(range(30))
    assert counts() == ([(30, 0)], 30)
    assert ledger.starts() == dict.fromkeys(range(30), 1) | {5: 2, 6: 2}
    check_invariants()


@contextmanager
def legacy_character_set():
    """On MariaDB, new tables take latin1, so a migration that converts them has real work to do."""
    if connection.vendor != "mysql":
        yield
        return
    with connection.cursor() as cursor:
        cursor.execute("SELECT @@collation_database")
        (collation,) = cursor.fetchone()
        cursor.execute("ALTER DATABASE CHARACTER SET latin1")
    try:
        yield
    finally:
        with connection.cursor() as cursor:
            cursor.execute(f"ALTER DATABASE COLLATE {collation}")


@pytest.fixture
def format_2_rig(make_rig, tmp_path):
    """A rig that starts processes of 0.2.0, on its tables."""
    rig = make_rig(QUEUETY={"SWEEP_SECONDS": 0.2})
    rig.checkout = RELEASE_0_2_0.check_out(tmp_path / "released")
    with RELEASE_0_2_0.tables(made_under=legacy_character_set):
        yield rig
        for process in rig.processes:  # or their locks could hold up the dropping of the tables
            process.kill()


def complaints(process, *, is_busy=False):
    """Each record of a warning or worse, and each traceback that was printed outside a record."""
    records = re.split(r"^(?=\[\d{4}-)", process.log, flags=re.MULTILINE)
    if is_busy:
        records.pop()  # it may be half written
    alarming = re.compile(r"(WARNING|ERROR|CRITICAL)/|Traceback")
    return [record for record in records if alarming.search(record) and PLANNED_FAILURE not in record]


@pytest.mark.on_databases("postgres", "mariadb")
def test_processes_of_0_2_0_work_on_through_the_migration_and_beside_a_new_worker(format_2_rig, ledger):
    rig, old_code = format_2_rig, format_2_rig.checkout

    def wait_for_every_kind(*checkouts):
        """Until each version has run a branch of each kind, in runs that are yet to be dispatched."""
        turn = max((entry.turn for entry in ledger.entries("dispatched")), default=-1)
        wanted = {(kind, str(checkout)) for kind in MIX for checkout in checkouts}

        def have_run():
            for process in rig.processes:
                assert (complaints(process, is_busy=True), process.popen.poll()) == ([], None)
            return wanted <= {(entry.kind, entry.checkout) for entry in ledger.entries("start") if entry.turn > turn}

        wait_until(have_run, PATIENCE, "branches of every kind")

    Account.objects.bulk_create(Account(pk=item + 1) for item in ITEMS)
    site = rig.start("django", "shell", "-c", "from tests.formats.traffic import keep_dispatching; keep_dispatching()")
    rig.worker(slots=3)
    ledger.wait_for("holding")  # this lease lasts through the migration
    wait_for_every_kind(old_code)

    call_command("migrate", APP, verbosity=0)
    wait_for_every_kind(old_code)
    rig.checkout = CHECKOUT
    rig.worker()
    ledger.open_gate(RELEASE_HELD)
    wait_for_every_kind(old_code, CHECKOUT)

    ledger.open_gate(STOP)
    assert site.popen.wait(PATIENCE) == 0, site.log
    runs = ledger.entries("dispatched")
    assert {run.checkout for run in runs} == {str(old_code)}
    assert [workflow_result(run.run, PATIENCE)["outputs"] for run in runs] == [ITEMS] * len(runs)
    check_at_rest(None)

    retried = [run for run in runs if run.kind == "retried"]
    expected = Counter((run.kind, run.turn, item, 1) for run in runs for item in ITEMS)
    expected.update(("retried", run.turn, ITEMS[0], 2) for run in retried)
    assert Counter((call.kind, call.turn, call.item, call.attempt) for call in ledger.entries("start")) == expected
    failures = sorted(FailedAttempt.objects.values_list("run_id", "error_message"))
    assert failures == [(run.run, PLANNED_FAILURE) for run in retried]
    atomic_runs = sum(run.kind == "atomic" for run in runs)
    assert list(Account.objects.values_list("points", flat=True)) == [atomic_runs] * len(ITEMS)
    assert [complaints(process) for process in rig.processes] == [[], [], []]


def test_no_task_is_lost_or_repeated_on_a_queue_that_a_worker_of_0_2_0_still_consumes(format_2_rig, ledger):
    rig = format_2_rig
    call_command("migrate", APP, verbosity=0)
    old = rig.worker(*CELERY_TASKS)
    wait_until(Consumer.objects.exists)
    rig.checkout = CHECKOUT
    rig.worker(*CELERY_TASKS)
    members = chord(tasks.echo.s(number) for number in range(8))(tasks.same.s()).run_id
    handlers = workflow("w").for_each("items", tasks.echo).dispatch({"items": range(8, 16)})
    assert [wait_for_end(run_id).status for run_id in (members, handlers)] == ["completed"] * 2
    assert sorted(entry.args for entry in ledger.entries("echo")) == [[number] for number in range(16)]
    assert len(ledger.entries("same")) == 1 and "ERROR" not in old.log


def test_no_task_is_repeated_by_a_worker_of_0_2_0_that_comes_back_from_a_crash(format_2_rig, ledger):
    rig = format_2_rig
    call_command("migrate", APP, verbosity=0)
    crashed = rig.worker(*CELERY_TASKS)
    wait_until(Consumer.objects.exists)
    crashed.kill()
    Consumer.objects.update(expires_at=F("expires_at") - 60)
    run_id = chord(tasks.echo.s(number) for number in range(8))(tasks.same.s()).run_id
    old = rig.worker(*CELERY_TASKS)
    wait_until(lambda: "succeeded" in old.log)
    rig.checkout = CHECKOUT
    rig.worker(*CELERY_TASKS)
    assert wait_for_end(run_id).status == "completed"
    assert sorted(entry.args for entry in ledger.entries("echo")) == [[number] for number in range(8)]
