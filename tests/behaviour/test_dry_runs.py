"""`dry_run`: a run that is recorded as usual, and whose handlers' writes are rolled back."""

import pytest
from django.contrib.auth.models import Permission
from django.db import transaction

from django_queuety.signals import branch_failed, workflow_completed
from django_queuety.testing import drain
from queuety_celery import (
    UsageError,
    current,
    resume_workflow,
    retry_failed,
    start_workflow,
    workflow,
    workflow_branches,
    workflow_status,
)
from testproject.backfill.models import Account
from testproject.backfill.workflows import grant_bonus

from ..support import handlers
from ..support.admin import text, url
from ..support.big_inputs import SETTLED, counts, items_of
from ..support.command import as_json, queuety
from ..support.controlled import points
from ..support.invariants import check_invariants
from ..support.ledger import Ledger
from ..support.runs import run

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]


def write(state, item, index):
    Account.objects.create(points=item)
    transaction.on_commit(lambda: Ledger().append({"event": "committed"}))
    if item == state.get("bad") and not Ledger().is_open("mended"):
        raise ValueError("bad")
    return [item, current().dry_run]


def write_once(state):
    return {"written": write(state, 0, 0)}


def count(state, for_each):
    return write_once(state)


def break_a_foreign_key(state):
    Permission.objects.create(name="x", codename="x", content_type_id=10**6)


class NotAtomic:
    def config(self):
        return {"atomic": False}

    def reduce(self, state, for_each):
        pass


CAREFUL = workflow("careful", atomic=True)
FAMILY = CAREFUL.then(workflow("child", atomic=True).then(write_once))
FAMILY = FAMILY.for_each("items", write, "out", reducer=count, **SETTLED).register()


@pytest.mark.django_db(transaction=True)
def test_nothing_is_written_or_told_and_all_is_recorded_also_in_children_and_linked_runs(ledger):
    def receiver(**facts):
        ledger.append({"event": "told"})

    for signal in (workflow_completed, branch_failed):
        signal.connect(receiver)
    ended = run(FAMILY, {"items": [1, 2, 3], "bad": 2}, dry_run=True)
    assert (counts(ended), ended.dry_run, ended.state["written"]) == (("completed", 3, 2, 1, 0), True, [0, True])
    assert [branch.output for branch in workflow_branches(ended.id, status="succeeded")] == [[1, True], [3, True]]
    ledger.open_gate("mended")
    linked = retry_failed(ended.id)
    drain()
    assert (workflow_status(linked).dry_run, workflow_status(linked).progress.succeeded) == (True, 1)
    assert (points(), ledger.entries()) == ([], [])
    check_invariants(strict=True)

    assert run(FAMILY, {"items": [1]}).state["written"] == [0, False]
    assert (points(), len(ledger.entries("committed")), len(ledger.entries("told"))) == ([0, 0, 1], 3, 2)


def test_a_backfill_in_chunks_can_be_a_dry_run_and_a_trial_at_once():
    Account.objects.bulk_create(Account(points=Account.MAX_POINTS * (number == 7)) for number in range(1200))
    tried = run(grant_bonus, {}, dry_run=True, pause_after=600)
    assert counts(tried) == ("paused", 1200, 599, 1, 0)
    resume_workflow(tried.id)
    drain()
    assert counts(workflow_status(tried.id)) == ("completed", 1200, 1199, 1, 0)
    assert items_of(tried.id, "failed") == [Account.objects.exclude(points=0).get().pk]
    check_invariants(strict=True)


def test_a_race_has_its_winner():
    ended = run(CAREFUL.for_each("items", write, mode="quorum", quorum=2), {"items": [1, 2, 3]}, dry_run=True)
    assert (ended.status, ended.progress.succeeded, points()) == ("completed", 2, [])


@pytest.mark.on_databases("postgres", "mariadb")
def test_a_foreign_key_that_the_commit_would_refuse_fails_it():
    assert "IntegrityError" in run(CAREFUL.then(break_a_foreign_key), {}, dry_run=True).error


def test_it_never_counts_for_overlap_or_a_key():
    def start(**options):
        return start_workflow("careful", {"items": [1]}, idempotency_key="once", overlap="skip", **options)

    first, real, again, later = start(dry_run=True), start(), start(), start(dry_run=True)
    assert real == again and len({first, real, later} - {None}) == 3


def test_it_is_marked_everywhere(admin_client):
    assert "Started dry run" in queuety("start", "careful", "--state", '{"items": [1]}', "--dry-run").out
    (listed,) = as_json("list")
    assert listed["dry_run"] and workflow_status(listed["id"]).as_dict()["dry_run"]
    assert queuety("status", listed["id"]).out.startswith("Dry run") and "(dry run)" in queuety("list").out
    assert "This is a dry run" in text(admin_client, url("change", listed["id"]))
    assert "dry run" in text(admin_client, url("changelist"))


@pytest.mark.parametrize(
    ("built", "named"),
    [
        (CAREFUL.then(write_once).then(handlers.step, atomic=False), "step 'step' of 'careful'"),
        (CAREFUL.for_each("items", write, reducer=NotAtomic), "the reducer of step 'write'"),
        (CAREFUL.then(write_once).compensate_with(handlers.step, atomic=False), "step 'step'"),
        (CAREFUL.then(write_once).on_failure(handlers.step, atomic=False), "step 'step'"),
        (CAREFUL.delay(1).then(workflow("child").then(write_once)), "step 'write_once' of 'child'"),
    ],
)
def test_it_is_refused_unless_every_handler_is_atomic(built, named):
    with pytest.raises(UsageError, match=named):
        built.dispatch({"items": [1]}, dry_run=True)
