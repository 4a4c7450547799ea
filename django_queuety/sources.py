"""`rows`: a source over a queryset, read by primary key."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from django.db import DatabaseError, NotSupportedError, ProgrammingError, connections, transaction
from django.db.models import F, Func, Lookup, Manager, QuerySet
from django.db.models.expressions import Col, RawSQL

from queuety_celery.batching import in_batches
from queuety_celery.definition.handlers import Source, plain_function
from queuety_celery.errors import InvalidOutput
from queuety_celery.values import codec

from .csv_source import csv_rows
from .databases import database_of
from .managers import database_alias

__all__ = ["csv_rows", "rows"]

_KEYS_PER_PAGE = 10_000
_KEYS_PER_QUERY = 30_000  # databases limit a query's parameters
# After a SELECT it belongs to a subquery, which our conditions on the key do not reach.
_RAW_WINDOW = re.compile(r"(?:(?!\bSELECT\b).)*\)\s*OVER\b", re.IGNORECASE | re.DOTALL)


def rows(fn: Callable[[Any], "QuerySet[Any] | Manager[Any]"]) -> Source:
    """A source over the queryset that `fn(state)` returns. Each row's key is stored, and handlers get its instance."""
    return Source(read=plain_function(fn), of_rows=True)


def _has_window(query: Any) -> bool:
    expressions = query.annotations.values()
    raw = [part.sql for expression in expressions for part in expression.flatten() if isinstance(part, RawSQL)]
    raw += [sql for sql, _ in query.extra.values()]
    return any(part.contains_over_clause for part in (query.where, *expressions)) or any(map(_RAW_WINDOW.match, raw))


def _reads_only_its_row(query: Any) -> bool:
    if len(query.alias_map) > 1 or query.select_related or query.annotations or query.extra or query.distinct:
        return False
    return all(
        isinstance(condition, Lookup) and isinstance(condition.lhs, Col) and condition.rhs_is_direct_value()
        for condition in query.where.leaves()
    )


def _obstacle(queryset: "QuerySet[Any]", atomic: bool) -> str | None:
    query = queryset.query
    if query.is_sliced:
        return "is sliced. Use filter() to choose its rows"
    if query.combinator:
        return f"is made with {query.combinator}(), and so cannot be filtered by key. Use filter() with Q objects"
    if query.distinct_fields:
        return "has distinct() with fields, and so cannot be ordered by key. Put it in a subquery: filter(pk__in=...)"
    if query.values_select or getattr(query, "selected", None):
        return "gives values, not model instances. Leave out values() and values_list(); only() loads fewer fields"
    if _has_window(query):
        return (
            "has a window function, which would see only the rows that are read together. Use Exists() or Subquery(), "
            "or have an earlier step list the keys"
        )
    if query.select_for_update_skip_locked:
        return "has skip_locked=True, which would drop a locked row for good. Leave it out, so that the call waits"
    if atomic and queryset.db != database_alias():
        return (
            f"is on the database {queryset.db!r}, but atomic=True covers only {database_alias()!r}, which has the "
            "workflow tables. Leave out atomic and make the handler safe to repeat, or move those tables"
        )
    return None


def _as_key(stored: Any) -> Any:
    """A composite key is stored as a list."""
    if isinstance(stored, list):
        return tuple(map(_as_key, stored))
    # In their own zone, the two passes of a repeated hour are equal.
    return stored.astimezone(UTC) if isinstance(stored, datetime) and stored.tzinfo else stored


def _comparable(key: Any) -> Any:
    """What a key is once it has been stored and read back. A member of an Enum, say, is then its value."""
    return key if type(key) in (int, str, UUID) else _as_key(codec.decode(codec.encode(key, "key", sys.maxsize)))


class QuerysetRows:
    """Reads the keys and the instances of one queryset. `queuety_celery.backend.Rows` describes it."""

    def __init__(self, returned: object, function_name: str, *, atomic: bool) -> None:
        queryset: Any = returned.all() if isinstance(returned, Manager) else returned
        if not isinstance(queryset, QuerySet):
            raise InvalidOutput(f"{function_name} must return a queryset for rows(), not a {type(returned).__name__}.")
        # A queryset that locks is routed as a write.
        self._queryset = queryset = queryset.using(queryset.select_for_update().db)
        self._name = function_name
        if obstacle := _obstacle(queryset, atomic):
            raise self._refusal(obstacle)
        queryset.query.standard_ordering = True  # order_by() does not undo reverse()
        self._connection: Any = connections[queryset.db]
        self._database = database_of(self._connection)
        self._key_fields = queryset.model._meta.pk_fields
        # By column, or a key that is a relation would take the ordering of the other model.
        self._columns = [field.attname for field in self._key_fields]
        can_lock = self._connection.features.has_select_for_update
        self._must_lock = atomic and can_lock and not queryset.query.select_for_update

    def _refusal(self, obstacle: str) -> InvalidOutput:
        return InvalidOutput(f"The queryset that {self._name} returned for rows() {obstacle}.")

    def _whole_table(self) -> "QuerySet[Any]":
        return QuerySet(self._queryset.model, using=self._queryset.db)

    def read_keys(self, cursor: Any) -> tuple[list[Any], Any, int | None]:
        keys = self._queryset.order_by(*self._columns).values_list("pk", flat=True)
        keys.query.select_for_update = False  # that is for the handler's transaction
        if cursor is None:
            self._refuse_ambiguous_times(keys)
            # The table's highest key takes one look at the index, however few rows match.
            if (highest := self._whole_table().order_by(*self._columns).values_list("pk", flat=True).last()) is None:
                return [], None, 0
        else:
            highest, keys = _as_key(cursor["up_to"]), keys.filter(pk__gt=_as_key(cursor["after"]))
        keys = keys.filter(pk__lte=highest)
        found = list(keys[:_KEYS_PER_PAGE])
        page = list(dict(zip(map(_comparable, found), found, strict=True)).values())  # a join may repeat a row
        if len(found) < _KEYS_PER_PAGE:
            return page, None, None if cursor and cursor["counted"] else len(page)
        # Counting may take long, so it waits for the second page, by when branches are running.
        remaining = self._count(keys) if cursor and not cursor["counted"] else None
        return page, {"after": page[-1], "up_to": highest, "counted": cursor is not None}, remaining

    def _refuse_ambiguous_times(self, keys: "QuerySet[Any, Any]") -> None:
        """Without USE_TZ, Django names a moment by its local time, which in a repeated hour means another row."""
        connection = self._connection
        for field in self._key_fields if connection.timezone is None else ():
            if field.db_type(connection) == "timestamp with time zone":
                through_local_time = Func(F(field.attname), template="%(expressions)s::timestamp::timestamptz")
                if keys.exclude(**{field.attname: through_local_time}).exists():
                    raise self._refusal(
                        f"has a row whose key, {field.name}, is in an hour that a clock change repeated. With "
                        "USE_TZ=False, Django can neither read nor save it by that key. Set USE_TZ=True or "
                        'TIME_ZONE="UTC" for the workers, or exclude that hour'
                    )

    @staticmethod
    def _count(keys: "QuerySet[Any, Any]") -> int | None:
        # An estimate is not worth failing for, as it would under a statement timeout.
        with contextlib.suppress(DatabaseError), transaction.atomic(using=keys.db):
            return (keys.distinct() if len(keys.query.alias_map) > 1 else keys).count()
        return None

    def load(self, keys: Sequence[Any]) -> list[Any]:
        queryset = self._locked(keys) if self._must_lock else self._queryset
        by_key = {_comparable(instance.pk): instance for instance in self._among(queryset, keys)}
        return [by_key.get(_comparable(key)) for key in keys]

    def exist(self, keys: Sequence[Any]) -> list[bool]:
        found = set(map(_comparable, self._among(self._whole_table().values_list("pk", flat=True), keys)))
        return [_comparable(key) in found for key in keys]

    def _locked(self, keys: Sequence[Any]) -> "QuerySet[Any]":
        """A queryset that gives these rows locked against changes, but not against new rows that refer to them."""
        queryset, features = self._queryset, self._connection.features
        meta = queryset.model._meta.concrete_model._meta
        # An inherited model also has columns in its parents' tables, which "self" would leave unlocked.
        own_table = ("self",) if features.has_select_for_update_of and not meta.parents else ()
        weakest: dict[str, Any] = {"no_key": features.has_select_for_no_key_update, "of": own_table}
        is_simple = meta.managed and not meta.parents and _reads_only_its_row(queryset.query)
        if is_simple or not self._database.locks_show_latest_rows(self._connection):
            return queryset.select_for_update(**weakest)
        # A locking query cannot group rows, and after a wait its joins and subqueries would see what was there before.
        locking = self._whole_table().select_for_update(**weakest)
        with contextlib.nullcontext() if meta.managed else self._unless_read_only():
            list(self._among(locking if meta.parents else locking.values_list("pk"), keys))
        return queryset

    @contextlib.contextmanager
    def _unless_read_only(self) -> Iterator[None]:
        """A view that cannot be locked cannot be saved to either."""
        with contextlib.suppress(NotSupportedError, ProgrammingError), transaction.atomic(using=self._queryset.db):
            yield

    def _among(self, queryset: "QuerySet[Any, Any]", keys: Sequence[Any]) -> Iterator[Any]:
        """In the order of keys, so that transactions which lock their rows cannot deadlock."""
        if len(keys) == 1:
            yield from queryset.order_by().filter(pk=_as_key(keys[0]))
            return
        ordered, first = queryset.order_by(*self._columns), keys[0]
        if type(first) is int and list(keys) == list(range(first, first + len(keys))):
            yield from ordered.filter(pk__gte=first, pk__lte=keys[-1])  # much quicker to build and plan than IN
        else:
            size = _KEYS_PER_QUERY if len(self._columns) == 1 else self._database.composite_keys_per_query
            for batch in in_batches(map(_as_key, keys), size):
                yield from ordered.filter(pk__in=batch)
