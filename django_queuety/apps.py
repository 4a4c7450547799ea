from importlib import import_module
from typing import Any

from django.apps import AppConfig
from django.core.signals import setting_changed
from django.db.models import QuerySet
from django.utils.functional import Promise
from django.utils.module_loading import autodiscover_modules

from queuety_celery.backend import install
from queuety_celery.values.plain import simplify


def _evaluate(lazy: Any) -> Any:
    """A lazy value pickles as the call that it puts off, and shows that call in no other public way."""
    _, (function, args, kwargs, *_) = lazy.__reduce__()
    return function(*args, **kwargs)


class QueuetyConfig(AppConfig):
    name = "django_queuety"
    verbose_name = "Workflows"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from .backend import DjangoBackend

        backend = DjangoBackend()
        install(backend)
        setting_changed.connect(backend.setting_changed)
        simplify.register(QuerySet, iter)
        # Not every lazy value is a text, and one that is not must not be stored as its repr.
        simplify.register(Promise, _evaluate)
        import_module("django_queuety.tasks")  # for projects that do not autodiscover tasks; it imports the others
        import_module("django_queuety.checks")
        autodiscover_modules("workflows")
