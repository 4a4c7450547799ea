"""`rows` with routers, views and time zones."""

from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from django.db import connection
from django.db.models import F

from django_queuety.sources import rows
from queuety_celery import workflow, workflow_branches

from ..keyed.models import ByMoment, Note, NoteCount, Numbered
from ..support.big_inputs import counts
from ..support.runs import run

pytestmark = pytest.mark.django_db(databases=["default", "second"])


class Replica:
    def db_for_read(self, model, **hints):
        return "second" if model is Numbered else None


class Elsewhere:
    def db_for_write(self, model, **hints):
        return "second" if model is Numbered else None


def numbered(state):
    return Numbered.objects.using(state.get("using"))


def describe(state, instance, index):
    return [instance.pk, instance.changes]


def outputs(ended):
    return [branch.output for branch in workflow_branches(ended.id)]


@pytest.fixture
def _lagging_second():
    Numbered.objects.using("default").bulk_create([Numbered(id=1, changes=5), Numbered(id=2)])
    Numbered.objects.using("second").create(id=1, changes=4)


@pytest.mark.parametrize("atomic", [False, True])
def test_keys_and_instances_come_from_where_the_model_is_written(settings, _lagging_second, atomic):
    settings.DATABASE_ROUTERS = [Replica()]
    assert outputs(run(workflow("w").for_each(rows(numbered), describe, atomic=atomic))) == [[1, 5], [2, 0]]


@pytest.mark.parametrize(("routers", "state"), [([], {"using": "second"}), ([Elsewhere()], {})])
def test_another_database_can_be_read_but_not_with_atomic(settings, _lagging_second, routers, state):
    settings.DATABASE_ROUTERS = routers
    assert outputs(run(workflow("w").for_each(rows(numbered), describe), state)) == [[1, 4]]
    ended = run(workflow("w").for_each(rows(numbered), describe, atomic=True), state)
    assert counts(ended) == ("failed", 0, 0, 0, 0)
    assert "is on the database 'second', but atomic=True covers only 'default'" in ended.error


def note_counts(state):
    return NoteCount.objects.all()


def notes_of(state, instance, index):
    return instance.notes


@pytest.mark.on_databases("postgres")
@pytest.mark.parametrize("kind", ["VIEW", "MATERIALIZED VIEW"])
def test_atomic_works_over_a_view_that_cannot_be_locked(kind):
    Note.objects.bulk_create([Note(about=about) for about in [Numbered.objects.create(id=1)] * 2])
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE {kind} keyed_notecount AS SELECT about_id, COUNT(*) notes FROM keyed_note GROUP BY 1")
    assert outputs(run(workflow("w").for_each(rows(note_counts), notes_of, atomic=True))) == [2]


def moments(state):
    return ByMoment.objects.all()


def count_calls(state, instances):
    for instance in instances:
        ByMoment.objects.filter(pk=instance.pk).update(changes=F("changes") + 1)


def every_ten_minutes(month):
    """Berlin's clocks go back at 01:00 UTC on 25 October 2026."""
    start = datetime(2026, month, 24, 22, tzinfo=UTC)
    ByMoment.objects.bulk_create(ByMoment(pk=start + timedelta(minutes=10 * step)) for step in range(37))


def calls_by_row():
    return list(ByMoment.objects.values_list("changes", flat=True))


counting = workflow("w").for_each(rows(moments), count_calls, chunk_size=40)


@pytest.mark.on_databases("postgres")
@pytest.mark.parametrize(("zone", "month"), [("UTC", 10), ("Europe/Berlin", 9), ("Europe/Berlin", 10)])
def test_without_use_tz_a_key_in_a_repeated_hour_is_refused(settings, zone, month):
    every_ten_minutes(month)
    settings.USE_TZ, settings.TIME_ZONE = False, zone
    ended = run(counting)
    is_refused = (zone, month) == ("Europe/Berlin", 10)
    assert (ended.status, calls_by_row()) == (("failed", [0] * 37) if is_refused else ("completed", [1] * 37))
    assert ("an hour that a clock change repeated" in (ended.error or "")) == is_refused


@pytest.mark.on_databases("postgres")
def test_both_passes_of_a_repeated_hour_are_taken_from_a_database_with_a_time_zone_of_its_own(settings):
    every_ten_minutes(10)
    with mock.patch.dict(connection.settings_dict, TIME_ZONE="Europe/Berlin"):
        settings.TIME_ZONE = "Europe/Berlin"  # which has Django read the connection's zone again
        assert counts(run(counting)) == ("completed", 37, 37, 0, 0)
    assert calls_by_row() == [1] * 37
