import contextlib
import sys
from unittest import mock

import pytest
from celery import Celery
from django.apps import apps
from django.core import checks
from django.db import connections

from django_queuety.sources import rows
from queuety_celery import paged, workflow
from queuety_celery.definition import registry

from ..support.handlers import echo


def first(state):
    pass


class Second:
    def handle(self, state):
        pass


@contextlib.contextmanager
def middleware(attempt):
    yield


def problems():
    found = checks.run_checks(tags=["queuety"])
    assert all(message.hint for message in found)
    return [(message.id.removeprefix("queuety."), f"{message.msg} {message.hint}") for message in found]


def only_problem(code):
    ((found, text),) = problems()
    assert found == code
    return text


@pytest.fixture(autouse=True)
def _empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_definitions", {})


@pytest.fixture
def use_app(monkeypatch):
    monkeypatch.delenv("CELERY_BROKER_URL", raising=False)

    def use(**configuration):
        app = Celery("shop", set_as_current=False, fixups=[])
        app.conf.update(configuration)
        monkeypatch.setattr("django_queuety.checks.celery_app", lambda: app)

    return use


def test_a_sound_project_has_no_problems(settings):
    settings.QUEUETY = {"LEASE_SECONDS": 5, "MIDDLEWARE": [f"{__name__}.middleware"]}
    for _ in range(2):  # as when a module is imported again
        workflow("sound").then(first).then(Second).register()
    assert problems() == []


def test_every_bad_setting_is_listed(settings):
    settings.QUEUETY = {"LEASE_SECOND": 5, "MAX_ITEMS": "many", "SWEEP_SECONDS": 1, "MIDDLEWARE": "one.path"}
    codes, (unknown, bad, not_a_list) = zip(*problems(), strict=True)
    assert set(codes) == {"E001"}
    assert "Did you mean 'LEASE_SECONDS'?" in unknown
    assert "'MAX_ITEMS'] must be a whole number" in bad
    assert "a list of dotted paths" in not_a_list
    settings.QUEUETY = ["LEASE_SECONDS"]
    assert "must be a dict" in only_problem("E001")


@pytest.mark.parametrize(
    ("path", "says"),
    [
        ("nowhere.middleware", "cannot be imported (ModuleNotFoundError"),
        (f"{__name__}.missing", "cannot be imported (AttributeError"),
        ("not a path", "cannot be imported (ValueError"),
        (__name__, "is a module, not a function or class"),
    ],
)
def test_unusable_middleware(settings, path, says):
    settings.QUEUETY = {"MIDDLEWARE": [path]}
    assert f"{path!r}, which {says}" in only_problem("E002")


def test_two_workflows_of_one_name():
    workflow("twice").then(first).register()
    workflow("twice").then(Second).register()
    assert "2 different workflows are registered as 'twice'. Their steps are: first; Second." in only_problem("E003")


def test_a_handler_of_a_child_that_is_gone(monkeypatch):
    workflow("outer").then(workflow("inner").then(Second).on_failure(first)).register()
    monkeypatch.delattr(sys.modules[__name__], "first")
    assert f"'outer' uses the handler {__name__}.first, which cannot be imported" in only_problem("E004")


def read_page(state, cursor):
    return [], None


@pytest.mark.parametrize(
    ("source", "gone"),
    [(paged(read_page), "read_page"), (paged(read_page, total=first), "first"), (rows(first), "first")],
)
def test_a_function_of_a_source_that_is_gone(monkeypatch, source, gone):
    workflow("sourced").for_each(source, echo).register()
    monkeypatch.delattr(sys.modules[__name__], gone)
    assert f"'sourced' uses the handler {__name__}.{gone}, which cannot be imported" in only_problem("E004")


def test_a_handler_whose_name_the_workflow_has_taken(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "first", workflow("first").then(first).then(first).register())
    assert "is a Workflow, not a function or class" in only_problem("E004")


def test_a_handler_class_that_has_lost_its_method(monkeypatch):
    workflow("changed").then(Second).register()
    monkeypatch.delattr(Second, "handle")
    assert "has no method handle" in only_problem("E004")


def test_no_celery_app(monkeypatch):
    monkeypatch.setattr("celery._state.default_app", None)
    monkeypatch.setattr("celery._state._tls.current_app", None)
    assert "No Celery app is loaded" in only_problem("W001")


def test_a_celery_app_needs_a_broker_unless_it_is_eager(use_app):
    use_app()
    assert "'shop' has no broker URL" in only_problem("W001")
    use_app(task_always_eager=True)
    assert problems() == []


def test_a_beat_entry_for_an_unknown_workflow(use_app):
    workflow("nightly").then(first).register()
    schedule = {
        "by position": {"task": "queuety.start", "args": ["nightly", {}]},
        "by keyword": {"task": "queuety.start", "kwargs": {"name": "nightly"}},
        "another task": {"task": "shop.tasks.clean", "args": ["all"]},
        "misspelt": {"task": "queuety.start", "args": ["nihgtly"]},
    }
    use_app(broker_url="memory://", beat_schedule=schedule)
    text = only_problem("W002")
    assert "'misspelt'" in text and "The registered ones are: nightly." in text


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({}, '{"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL"}'),
        ({"init_command": "pragma journal_mode = wal;"}, '{"transaction_mode": "IMMEDIATE"}'),
        ({"transaction_mode": "immediate", "init_command": "PRAGMA journal_mode=WAL", "timeout": 0}, '{"timeout": 20}'),
    ],
)
def test_sqlite_settings_that_will_lock(monkeypatch, options, fix):
    monkeypatch.setitem(connections["default"].settings_dict, "OPTIONS", options)
    assert only_problem("W003").endswith(f'DATABASES["default"]["OPTIONS"]: {fix}')
    monkeypatch.setitem(connections["default"].settings_dict, "NAME", ":memory:")
    assert problems() == []


@pytest.fixture
def with_tenants(settings):
    settings.TENANT_APPS = ["testproject.backfill"]
    # Installed for real, it would insist on PostgreSQL.
    is_installed = apps.is_installed
    with mock.patch.object(apps, "is_installed", lambda name: name == "django_tenants" or is_installed(name)):
        yield settings


@pytest.mark.parametrize("entry", ["django_queuety", "django_queuety.apps.QueuetyConfig"])
def test_the_app_may_not_be_a_tenant_app(with_tenants, entry):
    assert problems() == []
    with_tenants.TENANT_APPS = ["testproject.backfill", entry]
    text = only_problem("E005")
    assert "is in TENANT_APPS" in text and "only in SHARED_APPS" in text


def test_nor_an_app_of_one_type_of_tenant(with_tenants):
    with_tenants.HAS_MULTI_TYPE_TENANTS, with_tenants.PUBLIC_SCHEMA_NAME = True, "common"
    with_tenants.TENANT_TYPES = {"common": {"APPS": ["django_queuety"]}, "shop": {"APPS": []}}
    assert problems() == []
    with_tenants.TENANT_TYPES["shop"]["APPS"].append("django_queuety")
    assert "is in TENANT_TYPES['shop']['APPS']" in only_problem("E005")


def test_a_setting_of_that_name_means_nothing_without_django_tenants(settings):
    settings.TENANT_APPS = ["django_queuety"]
    assert problems() == []


def test_a_rate_limit_for_all_tasks_is_said_not_to_pace_plain_handlers(use_app):
    use_app(broker_url="memory://", task_annotations={"*": {"rate_limit": "10/s"}})
    assert "10/s for all tasks will not pace plain handlers" in only_problem("W004")
    use_app(broker_url="memory://", task_annotations={"shop.charge": {"rate_limit": "10/s"}})
    assert problems() == []
