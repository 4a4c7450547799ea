"""The backfill and contacts apps of the test site, on real workers that are killed."""

import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from django.conf import settings as django_settings
from django.core.files.base import ContentFile
from django.db import transaction
from django.db.models import Count

from queuety_celery import workflow_branches, workflow_result
from testproject.backfill.models import Account
from testproject.backfill.workflows import grant_bonus
from testproject.contacts.models import Contact, Upload
from testproject.contacts.workflows import import_contacts

from ..support.invariants import check_invariants
from ..support.ledger import wait_until

pytestmark = pytest.mark.every_database


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


DEATHS = {
    "before_commit": kill_process,
    "after_commit": lambda: transaction.on_commit(kill_process),
    "whole_worker": lambda: os.killpg(os.getpgrp(), signal.SIGKILL),  # the rig gives each worker a group of its own
}


@contextmanager
def die_after_writing(attempt):
    """Middleware. Each file `<index>.<death>` ends one call that has written that item, and is then gone."""
    yield
    for order in sorted(Path(django_settings.DEATH_ORDERS).iterdir()):
        if int(order.stem) in attempt.indexes:
            with suppress(FileNotFoundError):
                order.unlink()
                DEATHS[order.suffix[1:]]()
            return


@pytest.fixture
def orders(tmp_path):
    (tmp_path / "orders").mkdir()
    return tmp_path / "orders"


@pytest.fixture
def deadly_rig(make_rig, orders, settings, tmp_path):
    settings.MEDIA_ROOT = str(tmp_path)
    queuety = {"LEASE_SECONDS": 5, "MIDDLEWARE": [f"{__name__}.die_after_writing"]}
    return make_rig(QUEUETY=queuety, DEATH_ORDERS=str(orders), MEDIA_ROOT=str(tmp_path))


def test_the_backfill_adds_exactly_one_to_twenty_thousand_rows_while_workers_are_killed(deadly_rig, orders):
    Account.objects.bulk_create(Account(points=Account.MAX_POINTS * (number == 777)) for number in range(20_001))
    full = Account.objects.get(points=Account.MAX_POINTS)
    # 777 shares its chunk with the full account, and 3001 dies again in the half that is left of 3000's.
    for order in ("777.after_commit", "3000.before_commit", "3001.before_commit", "9999.after_commit"):
        (orders / order).touch()
    (orders / "12000.whole_worker").touch()
    first = deadly_rig.worker()
    run_id = grant_bonus.dispatch()
    wait_until(lambda: first.popen.poll() is not None, 200, "the first worker to be killed")
    deadly_rig.worker(wait=False)
    aggregate = workflow_result(run_id, timeout=200)["add_points_results"]

    assert not list(orders.iterdir())
    assert dict(Account.objects.values_list("points").annotate(Count("pk"))) == {1: 20_000, Account.MAX_POINTS: 1}
    assert (aggregate["total"], aggregate["succeeded"]) == (20_001, 20_000)
    failed = [(branch.item, branch.error_message) for branch in workflow_branches(run_id, status="failed")]
    assert failed == [(full.pk, "The account is full.")]
    check_invariants()


def test_the_import_saves_each_good_row_once_while_workers_are_killed(deadly_rig, orders, admin_user):
    lines, too_long = range(2, 6002), range(50, 6002, 50)
    # Neighbouring chunks, which run side by side, share addresses in opposite orders.
    twins = {line: 1003 - line for line in range(502, 532)} | {5999: 3}
    twins = {line: other for line, other in twins.items() if line not in too_long and other not in too_long}
    records = [f"{'x' * 101 if line in too_long else line},{twins.get(line, line)}@example.com" for line in lines]
    file = ContentFile("\n".join(["name,email", *records]), "contacts.csv")
    upload = Upload.objects.create(owner=admin_user, file=file)
    for order in ("10.before_commit", "2500.after_commit", "4000.whole_worker"):
        (orders / order).touch()
    first = deadly_rig.worker()
    run_id = import_contacts.dispatch({"upload_id": upload.pk})
    wait_until(lambda: first.popen.poll() is not None, 200, "the first worker to be killed")
    deadly_rig.worker(wait=False)
    aggregate = workflow_result(run_id, timeout=200)["save_contacts_results"]

    assert not list(orders.iterdir())
    saved = dict(Contact.objects.values_list("line", "email"))
    wanted = {f"{twins.get(line, line)}@example.com" for line in lines if line not in too_long}
    assert sorted(saved.values()) == sorted(wanted)
    assert aggregate["succeeded"] == len(wanted)
    failed = {branch.item.line: branch.error_message for branch in workflow_branches(run_id, status="failed")}
    assert sorted([*saved, *failed]) == list(lines)
    assert [line for line, reason in failed.items() if "Another contact" not in reason] == list(too_long)
    check_invariants()
