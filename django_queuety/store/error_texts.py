"""A released migration imports `searchable` from here."""

from queuety_celery.store.branch_writes import searchable

__all__ = ["searchable"]
