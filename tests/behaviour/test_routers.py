"""A project's own queries on our models, when its routers send writes and reads to different databases."""

import pytest
from django.apps import apps
from django.contrib.auth.models import Group
from django.db import connections
from django.test.utils import CaptureQueriesContext

from django_queuety.models import Branch, FailedAttempt, StepRun, WorkflowRun
from django_queuety.pruning import delete_runs

from ..support.admin import fan_out, listed, text, url

pytestmark = pytest.mark.django_db(databases=["default", "second"])


class WritesOnly:
    def db_for_write(self, model, **hints):
        return "second" if model._meta.app_label in ("django_queuety", "django_celery_results") else None


class WithReplica(WritesOnly):
    def db_for_read(self, model, **hints):
        return "default"


class RunsOnly:
    def db_for_write(self, model, **hints):
        return "second" if model is WorkflowRun else None


@pytest.fixture(params=[WritesOnly, WithReplica, RunsOnly])
def run_id(request, settings, ledger):
    settings.DATABASE_ROUTERS = [request.param()]
    return fan_out([1, {"permanent": None}], mode="all_settled")


def test_every_model_is_read_where_runs_are_written(run_id):
    assert [model.objects.count() for model in (WorkflowRun, StepRun, Branch, FailedAttempt)] == [1, 3, 4, 1]
    for model in apps.get_app_config("django_queuety").get_models():
        assert model._default_manager.all().db == model._base_manager.all().db == "second", model


def test_so_are_relations_deferred_fields_and_raw_queries(run_id):
    with CaptureQueriesContext(connections["default"]) as on_default:
        run = WorkflowRun.objects.only("pk").get()
        assert run.name == "flow"
        run.refresh_from_db()
        assert [step.name for step in run.steps.order_by("number")] == ["plan", "work", "publish"]
        assert FailedAttempt.objects.get().run == run
        assert len(WorkflowRun.objects.prefetch_related("branches").get().branches.all()) == 4
        assert {step.run.name for step in StepRun.objects.prefetch_related("run")} == {"flow"}
        assert list(WorkflowRun.objects.raw("SELECT id FROM queuety_run")) == [run]
    assert on_default.captured_queries == []


def test_using_still_chooses_the_database(run_id):
    assert WorkflowRun.objects.using("default").count() == WorkflowRun.objects.db_manager("default").count() == 0


def test_our_models_can_be_a_subquery_of_a_query_on_the_replica(run_id):
    assert not Group.objects.filter(pk__in=WorkflowRun.objects.values("pk")).exists()


def test_the_admin_and_pruning_find_the_run(run_id, admin_client):
    assert listed(admin_client) == [run_id]
    assert "declined" in text(admin_client, url("change", run_id))
    assert delete_runs([run_id]).deleted == [run_id]
    assert not Branch.objects.using("second").exists()
