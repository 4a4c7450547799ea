"""Prepared statements on PostgreSQL, which takes longer to plan the common ones than to run them."""

import itertools
import re
import time
from collections.abc import Sequence
from typing import Any

from queuety_celery.store.session import Frequent, Statement

# A plan that was made while a table was small must not last once it has grown, so all go when both have passed.
_PLAN_SECONDS = 2
_PLAN_USES = 500
# Any other parameter takes its type from where it stands, as a quoted literal does.
_TYPES = {bool: "bool", int: "int8", float: "float8"}


class PreparedStatements:
    """Owns the names that one session has prepared. They are made in SQL, so they cost no round trip."""

    def __init__(self) -> None:
        self._calls: dict[tuple[Any, ...], str | None] = {}  # None after the first use
        self._numbers = itertools.count()
        self._made_at = time.monotonic()
        self._uses = 0
        self._is_in_doubt = False

    def forget(self) -> None:
        """After an error, which leaves it unknown how many of the statements that were sent have run."""
        self._is_in_doubt = True

    def calls(self, statements: Sequence[Statement]) -> list[str]:
        """What must be sent first, and then what to send in place of each, with the same parameters."""
        ahead: list[str] = []
        self._uses += len(statements)
        if self._is_in_doubt:
            self._is_in_doubt = False
            self._calls.clear()
            ahead.append("DEALLOCATE ALL")
        elif self._uses > _PLAN_USES and (now := time.monotonic()) > self._made_at + _PLAN_SECONDS:
            self._made_at, self._uses = now, 0
            ahead.append("DISCARD PLANS")
        calls = [self._call(sql, params, ahead) if type(sql) is Frequent else sql for sql, params in statements]
        return ahead + calls

    def _call(self, sql: str, params: Sequence[Any], ahead: list[str]) -> str:
        key = (sql, *map(type, params))
        if key not in self._calls:
            self._calls[key] = None
            return sql
        if (call := self._calls[key]) is None:
            name, positions = f"q{next(self._numbers)}", itertools.count(1)
            types = ", ".join(_TYPES.get(type(param), "unknown") for param in params)
            ahead.append(f"PREPARE {name}({types}) AS {re.sub('%s', lambda _: f'${next(positions)}', sql)}")
            call = self._calls[key] = f"EXECUTE {name}({', '.join(['%s'] * len(params))})"
        return call
