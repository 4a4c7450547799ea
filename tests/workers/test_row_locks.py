"""`rows` beside a site that uses the same table, on real workers."""

import pytest
from django.db import OperationalError, connection, transaction
from django.db.models import Count, Exists, F, OuterRef

from django_queuety.sources import rows
from queuety_celery import workflow, workflow_result

from ..keyed.models import ByRelation, Inheriting, Note, Numbered
from ..support import handlers
from ..support.ledger import wait_until
from ..support.recovery import PATIENCE

pytestmark = pytest.mark.on_databases("postgres", "mariadb")

# Each gives rows whose `changes` are those of this model.
QUERYSETS = {
    "plain": (Numbered, lambda: Numbered.objects.all()),
    "grouped": (Numbered, lambda: Numbered.objects.annotate(Count("notes"))),
    "joined": (ByRelation, lambda: ByRelation.objects.select_related("owner")),
    "inherited": (Numbered, lambda: Inheriting.objects.all()),
}
WITHOUT_A_NOTE = {
    "join": lambda: Numbered.objects.filter(notes=None),
    "exists": lambda: Numbered.objects.filter(~Exists(Note.objects.filter(about=OuterRef("pk")))),
    "in": lambda: Numbered.objects.exclude(pk__in=Note.objects.values("about")),
    "raw": lambda: Numbered.objects.extra(where=["id NOT IN (SELECT about_id FROM keyed_note)"]),
}


def chosen(state):
    return QUERYSETS[state["queryset"]][1]()


def add_one(state, instance, index):
    handlers.follow(state)
    instance.changes += 1
    instance.save()


def start(queryset, **script):
    return workflow("w").for_each(rows(chosen), add_one, atomic=True).dispatch({"queryset": queryset, **script})


@pytest.fixture
def _one_row(rig):
    ByRelation.objects.create(owner=Inheriting.objects.create(id=1))


def can_write_at_once(write):
    try:
        with transaction.atomic(), connection.cursor() as cursor:
            is_postgres = connection.vendor == "postgresql"
            cursor.execute("SET LOCAL lock_timeout = 200" if is_postgres else "SET innodb_lock_wait_timeout = 0")
            write()
    except OperationalError:
        return False
    finally:
        connection.close()
    return True


def test_a_row_is_locked_from_its_read_to_its_commit_and_no_more_than_need_be(rig, ledger, _one_row):
    rig.worker(slots=1)
    for name, (model, _) in QUERYSETS.items():
        run_id = start(name, wait=name)
        ledger.wait_for("start", run=run_id)
        assert not can_write_at_once(lambda: model.objects.update(changes=F("changes") + 10)), name  # noqa: B023
        if model is ByRelation:
            assert can_write_at_once(lambda: Numbered.objects.update(changes=F("changes")))
        if connection.vendor == "postgresql":
            assert can_write_at_once(lambda: Note.objects.create(about_id=1)), name
        ledger.open_gate(name)
        workflow_result(run_id, PATIENCE)
    assert (Numbered.objects.get().changes, ByRelation.objects.get().changes) == (3, 1)


def someone_waits_for_a_lock():
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute("SELECT 1 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))")
        else:
            cursor.execute(
                "SELECT 1 FROM information_schema.processlist "
                "WHERE db = DATABASE() AND id <> CONNECTION_ID() AND info LIKE '%keyed\\_%' AND time_ms > 200"
            )
        return cursor.fetchone()


def test_a_save_keeps_what_the_site_has_just_changed(rig, ledger, _one_row):
    rig.worker(slots=1)
    for name, (model, _) in QUERYSETS.items():
        model.objects.update(changes=0)
        flow = workflow("w").then(handlers.step).for_each(rows(chosen), add_one, atomic=True)
        run_id = flow.dispatch({"queryset": name, "scripts": {"step": {"wait": name}}})
        with transaction.atomic():
            model.objects.update(changes=10)
            ledger.open_gate(name)
            wait_until(someone_waits_for_a_lock)
        workflow_result(run_id, PATIENCE)
        assert model.objects.get().changes == 11, name


def without_a_note(state):
    return WITHOUT_A_NOTE[state["queryset"]]()


def add_a_note(state, instance, index):
    instance.notes.create()


def test_a_row_that_another_table_took_out_of_the_queryset_during_the_wait_is_skipped(rig, ledger, _one_row):
    rig.worker(slots=1)
    notes = {}
    for name in WITHOUT_A_NOTE:
        Note.objects.all().delete()
        flow = workflow("w").then(handlers.step).for_each(rows(without_a_note), add_a_note, atomic=True)
        run_id = flow.dispatch({"queryset": name, "scripts": {"step": {"wait": name}}})
        with transaction.atomic():
            Numbered.objects.select_for_update().get().notes.create()
            ledger.open_gate(name)
            wait_until(someone_waits_for_a_lock)
        workflow_result(run_id, PATIENCE)
        notes[name] = Note.objects.count()
    assert notes == dict.fromkeys(WITHOUT_A_NOTE, 1)
