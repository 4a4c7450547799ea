"""Prepared statements on PostgreSQL, which takes longer to plan the common ones than to run them."""

import itertools
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

# A plan that was made while a table was small must not last once it has grown, so all go when both have passed.
_PLAN_SECONDS = 2
_PLAN_USES = 500
# Any other parameter takes its type from where it stands, as a quoted literal does.
_TYPES = {bool: "bool", int: "int8", float: "float8"}


class Frequent(str):
    """SQL that runs for each item or step, and whose best plan is the same whatever its parameters."""


class PreparedStatements:
    """Owns the names that one session has prepared. They are made in SQL, so they cost no round trip."""

    def __init__(self, send_ahead: Callable[[str], None]) -> None:
        self._send_ahead = send_ahead
        self._calls: dict[tuple[Any, ...], str | None] = {}  # None after the first use
        self._numbers = itertools.count()
        self._made_at = time.monotonic()
        self._uses = 0
        self._is_in_doubt = False

    def forget(self) -> None:
        """After an error, which leaves it unknown how many of the statements that were sent have run."""
        self._is_in_doubt = True

    def calls(self, statements: Sequence[tuple[str, Sequence[Any]]]) -> list[str]:
        """What to send in place of each, with the same parameters."""
        self._uses += len(statements)
        if self._is_in_doubt:
            self._is_in_doubt = False
            self._calls.clear()
            self._send_ahead("DEALLOCATE ALL")
        elif self._uses > _PLAN_USES and (now := time.monotonic()) > self._made_at + _PLAN_SECONDS:
            self._made_at, self._uses = now, 0
            self._send_ahead("DISCARD PLANS")
        return [self._call(sql, params) if type(sql) is Frequent else sql for sql, params in statements]

    def _call(self, sql: str, params: Sequence[Any]) -> str:
        key = (sql, *map(type, params))
        if key not in self._calls:
            self._calls[key] = None
            return sql
        if (call := self._calls[key]) is None:
            name, positions = f"q{next(self._numbers)}", itertools.count(1)
            types = ", ".join(_TYPES.get(type(param), "unknown") for param in params)
            self._send_ahead(f"PREPARE {name}({types}) AS {re.sub('%s', lambda _: f'${next(positions)}', sql)}")
            call = self._calls[key] = f"EXECUTE {name}({', '.join(['%s'] * len(params))})"
        return call
