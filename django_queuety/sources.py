"""`rows`: a source over a queryset, read by primary key."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any
from uuid import UUID

from django.db import DatabaseError, connections, transaction
from django.db.models import Manager, QuerySet

from queuety_celery.backend import KeyPage
from queuety_celery.definition.sources import Source, plain_function
from queuety_celery.errors import InvalidOutput
from queuety_celery.values import codec

__all__ = ["rows"]

_KEYS_PER_PAGE = 10_000


def rows(fn: Callable[[Any], "QuerySet[Any] | Manager[Any]"]) -> Source:
    """A source over the queryset that `fn(state)` returns. Each row's key is stored, and handlers get its instance."""
    return Source(read=plain_function(fn), of_rows=True)


def _obstacle(queryset: "QuerySet[Any]") -> str | None:
    query = queryset.query
    if query.is_sliced:
        return "is sliced. Use filter() to choose its rows"
    if query.combinator:
        return f"is made with {query.combinator}(), and so cannot be filtered by key. Use filter() with Q objects"
    if query.distinct_fields:
        return "has distinct() with fields, and so cannot be ordered by key. Put it in a subquery: filter(pk__in=...)"
    if query.values_select or getattr(query, "selected", None):
        return "gives values, not model instances. Leave out values() and values_list(); only() loads fewer fields"
    return None


def _as_key(stored: Any) -> Any:
    """A composite key is stored as a list."""
    return tuple(stored) if isinstance(stored, list) else stored


def _as_stored(key: Any) -> Any:
    """What a key is once it has been stored and read back. A member of an Enum, say, is then its value."""
    return key if type(key) in (int, str, UUID) else _as_key(codec.decode(codec.encode(key, "key", sys.maxsize)))


class QuerysetRows:
    """Reads the keys and the instances of one queryset. `queuety_celery.backend.Rows` describes it."""

    def __init__(self, returned: object, name: str) -> None:
        queryset: Any = returned.all() if isinstance(returned, Manager) else returned
        if not isinstance(queryset, QuerySet):
            raise InvalidOutput(f"{name} must return a queryset for rows(), not a {type(returned).__name__}.")
        if obstacle := _obstacle(queryset):
            raise InvalidOutput(f"The queryset that {name} returned for rows() {obstacle}.")
        self._queryset = queryset = queryset.all()
        queryset.query.standard_ordering = True  # order_by() does not undo reverse()
        # By column, or a key that is a relation would take the ordering of the other model.
        self._columns = [field.attname for field in queryset.model._meta.pk_fields]

    def read_keys(self, cursor: Any) -> KeyPage:
        keys = self._queryset.order_by(*self._columns).values_list("pk", flat=True)
        keys.query.select_for_update = False  # that is for the handler's transaction
        if cursor is None:
            # The table's highest key takes one look at the index, however few rows match.
            table = keys.model._base_manager.using(keys.db).order_by(*self._columns)
            if (highest := table.values_list("pk", flat=True).last()) is None:
                return KeyPage([], None, 0)
        else:
            highest, keys = _as_key(cursor["up_to"]), keys.filter(pk__gt=_as_key(cursor["after"]))
        keys = keys.filter(pk__lte=highest)
        found = list(keys[:_KEYS_PER_PAGE])
        page = list(dict.fromkeys(found))  # a join may repeat a row
        if len(found) < _KEYS_PER_PAGE:
            return KeyPage(page, None, None if cursor and cursor["counted"] else len(page))
        # Counting may take long, so it waits for the second page, by when branches are running.
        remaining = self._count(keys) if cursor and not cursor["counted"] else None
        return KeyPage(page, {"after": page[-1], "up_to": highest, "counted": cursor is not None}, remaining)

    @staticmethod
    def _count(keys: "QuerySet[Any, Any]") -> int | None:
        # An estimate is not worth failing for, as it would under a statement timeout.
        with contextlib.suppress(DatabaseError), transaction.atomic(using=keys.db):
            return (keys.distinct() if len(keys.query.alias_map) > 1 else keys).count()
        return None

    def load(self, keys: Sequence[Any]) -> list[Any]:
        first, last = keys[0], keys[-1]
        # In the order of keys, so that transactions which lock their rows cannot deadlock.
        ordered = self._queryset.order_by(*self._columns)
        if type(first) is int and list(keys) == list(range(first, first + len(keys))):
            parts = [ordered.filter(pk__gte=first, pk__lte=last)]  # much quicker to build and plan than IN
        else:
            keys, size = list(map(_as_key, keys)), self._keys_per_query()
            parts = [ordered.filter(pk__in=keys[start : start + size]) for start in range(0, len(keys), size)]
        by_key = {_as_stored(instance.pk): instance for part in parts for instance in part}
        return list(map(by_key.get, keys))

    def _keys_per_query(self) -> int:
        """Databases limit a query's parameters, and the depth of the ORs into which they turn composite keys."""
        if len(self._columns) == 1:
            return 30_000
        return 900 if connections[self._queryset.db].vendor == "sqlite" else 2000
