"""A worker of release 0.1.0 that is left running through `migrate`, against the changelog's advice."""

import re
import subprocess
from pathlib import Path

import pytest
from django.core.management import call_command
from django.db import OperationalError

from django_queuety.models import Branch, StepRun, WorkflowRun

from ..formats.restore import APP, RELEASED_COMMIT, RELEASED_MIGRATION, recreate_tables
from ..support.invariants import check_invariants
from ..support.ledger import wait_until
from ..support.recovery import LEASE, PATIENCE, SHORT_LEASE, outputs

CHECKOUT = Path(__file__).parents[2]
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
    """A folder with the release's code. The database has the release's tables."""
    archive = subprocess.run(["git", "archive", RELEASED_COMMIT], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.skip("it needs the repository's history")
    (folder := tmp_path / "released").mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    recreate_tables(RELEASED_MIGRATION)
    yield folder
    recreate_tables()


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
