"""System checks. docs/reference/django.md lists them."""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning, register
from django.db import connections

from queuety_celery.definition import registry
from queuety_celery.definition.celery_tasks import BRANCH_TASK
from queuety_celery.errors import SetupError, UnknownWorkflow
from queuety_celery.settings import Settings
from queuety_celery.tasks import START_TASK
from queuety_celery.transport.broker import celery_app

from .databases import database_of
from .managers import database_alias


@register("queuety")
def check_setup(**_: Any) -> list[CheckMessage]:
    return [*_settings(), *_workflows(), *_celery(), *_slot_rate(), *_schedule(), *_sqlite(), *_tenants()]


def _settings() -> Iterator[CheckMessage]:
    given = getattr(settings, "QUEUETY", {})
    # One key at a time, so that all the mistakes show at once.
    for part in [{key: value} for key, value in given.items()] if isinstance(given, Mapping) else [given]:
        try:
            yield from _middleware(Settings.parse(part).middleware)
        except SetupError as error:
            yield Error(str(error), hint="Correct it, or leave it out to use the default.", id="queuety.E001")


def _middleware(paths: tuple[str, ...]) -> Iterator[CheckMessage]:
    for path in paths:
        if problem := _why_unusable(path):
            yield Error(
                f"QUEUETY['MIDDLEWARE'] names {path!r}, which {problem}.",
                hint="Give the dotted path of a function or class that takes current() and returns a context manager.",
                id="queuety.E002",
            )


def _workflows() -> Iterator[CheckMessage]:
    for name, definitions in registry.registered().items():
        if len(definitions) > 1:
            steps = "; ".join(", ".join(definition.positions) for definition in definitions)
            yield Error(
                f"{len(definitions)} different workflows are registered as {name!r}. Their steps are: {steps}.",
                hint="Rename all but one. Until then, none of them can be started by name.",
                id="queuety.E003",
            )
        for handler in dict.fromkeys(handler for definition in definitions for handler in definition.handlers()):
            if not handler.is_task and (problem := _why_unusable(handler.path, handler.method)):
                yield Error(
                    f"Workflow {name!r} uses the handler {handler.dotted_path}, which {problem}.",
                    hint="Workers find a handler by that path. Keep it at module level, and give its name to nothing "
                    "else there, such as the workflow itself.",
                    id="queuety.E004",
                )


def _why_unusable(path: str, method: str | None = None) -> str | None:
    try:
        target = pkgutil.resolve_name(path)
    except Exception as error:
        return f"cannot be imported ({type(error).__name__}: {error})"
    if not callable(target):
        return f"is a {type(target).__name__}, not a function or class"
    if method and inspect.isclass(target) and not hasattr(target, method):
        return f"has no method {method}"
    return None


def _celery() -> Iterator[CheckMessage]:
    app: Any = celery_app()
    if app.main == "default" and not app.fixups:  # the stand-in that Celery makes when there is no app
        yield Warning(
            "No Celery app is loaded, so workflows would be sent to Celery's default broker and queue.",
            hint="Create the app in yourproject/celery.py, and import it in yourproject/__init__.py: "
            "from .celery import app as celery_app",
            id="queuety.W001",
        )
    elif not (app.conf.broker_write_url or app.conf.task_always_eager):
        yield Warning(
            f"The Celery app {app.main!r} has no broker URL, so workflows would be sent to RabbitMQ on localhost.",
            hint='Set CELERY_BROKER_URL, and call app.config_from_object("django.conf:settings", namespace="CELERY").',
            id="queuety.W001",
        )


def _slot_rate() -> Iterator[CheckMessage]:
    app: Any = celery_app()
    if (limit := app.tasks[BRANCH_TASK].rate_limit) and not app.conf.worker_disable_rate_limits:
        yield Warning(
            f"Celery's rate limit of {limit} for all tasks will not pace plain handlers, since one {BRANCH_TASK} task "
            "runs many of them. It only delays the start of those tasks.",
            hint='Give the steps rate_limit=. Then set the limit on your own tasks by name, and not with "*" or '
            "task_default_rate_limit.",
            id="queuety.W004",
        )


def _schedule() -> Iterator[CheckMessage]:
    for label, entry in (celery_app().conf.beat_schedule or {}).items():
        if isinstance(entry, Mapping) and entry.get("task") == START_TASK:
            try:
                registry.lookup(next(iter(entry.get("args") or ()), (entry.get("kwargs") or {}).get("name", "")))
            except UnknownWorkflow as error:
                yield Warning(f"The beat entry {label!r} cannot start its workflow.", str(error), id="queuety.W002")


def _sqlite() -> Iterator[CheckMessage]:
    connection: Any = connections[database_alias()]
    # In eager mode there is no second process to wait for.
    if not celery_app().conf.task_always_eager and (fixes := database_of(connection).lacking_options(connection)):
        yield Warning(
            'With these SQLite settings, the site and its workers will fail with "database is locked".',
            hint=f'Put this in DATABASES["{connection.alias}"]["OPTIONS"]: {{{", ".join(fixes)}}}',
            id="queuety.W003",
        )


def _tenants() -> Iterator[CheckMessage]:
    if not apps.is_installed("django_tenants"):
        return
    if getattr(settings, "HAS_MULTI_TYPE_TENANTS", False):
        public = getattr(settings, "PUBLIC_SCHEMA_NAME", "public")
        kinds = getattr(settings, "TENANT_TYPES", {})
        lists = {f"TENANT_TYPES[{name!r}]['APPS']": kind["APPS"] for name, kind in kinds.items() if name != public}
        shared = f"TENANT_TYPES[{public!r}]['APPS']"
    else:
        lists, shared = {"TENANT_APPS": getattr(settings, "TENANT_APPS", ())}, "SHARED_APPS"
    # django-tenants knows an app by either of these names.
    config = apps.get_app_config("django_queuety")
    names = {config.name, f"{type(config).__module__}.{type(config).__name__}"}
    for setting, listed in lists.items():
        if names.intersection(listed):
            yield Error(
                f"django_queuety is in {setting}, so tenants get workflow tables of their own, which no worker reads.",
                hint=f"List it only in {shared}, and drop any queuety_* tables from the tenants' schemas. "
                'Give a run its tenant with dispatch(context={"tenant": ...}) and a middleware.',
                id="queuety.E005",
            )
