"""Which database holds the workflow tables, and querysets that read from it."""

from typing import TypeVar

from django.apps import apps
from django.db import models, router

M = TypeVar("M", bound=models.Model)


def database_alias() -> str:
    """Reads go here too: a replica could show a step that has already been closed."""
    return router.db_for_write(apps.get_model("django_queuety", "WorkflowRun"))


class PrimaryQuerySet(models.QuerySet[M]):
    """Reads and writes on `database_alias()`, unless `using()` names another database."""

    _db: str | None

    # Not a manager that calls using(): Django would refuse that as a subquery of a project's query on its replica.
    @property
    def db(self) -> str:
        return self._db or database_alias()


class PrimaryModel(models.Model):
    """The base of every workflow table. Related managers and foreign keys use its manager too."""

    objects = PrimaryQuerySet.as_manager()

    class Meta:
        abstract = True
        # A subclass takes this over even if it has a Meta of its own, and then it needs no migration.
        base_manager_name = "objects"
