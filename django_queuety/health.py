"""Measures of a database's health, for a `hold_while` function."""

from django.db import DEFAULT_DB_ALIAS, connections

from .databases import database_of


def replica_lag(using: str = DEFAULT_DB_ALIAS) -> float:
    """The worst lag in seconds among the replicas that are connected to a PostgreSQL primary, or 0 if none is."""
    connection = connections[using]
    return database_of(connection).replica_lag(connection)
