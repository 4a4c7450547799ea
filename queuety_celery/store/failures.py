"""The queries that say what has failed, what became of it, and which runs need a person."""

from .overview import Overview


class FailureQueries(Overview):
    pass
