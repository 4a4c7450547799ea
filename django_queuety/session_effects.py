"""Telling which SQL is sure to leave nothing in a database session.

A statement must be of a kind that cannot, and must name nothing that runs code which could. The catalog lists those
names. Literals are read as if they were SQL, so a mistake costs a reset and never skips one.
"""

import re
import time
from collections.abc import Set
from typing import NamedTuple

from django.db.backends.base.base import BaseDatabaseWrapper

from .databases import Database, database_of

_CATALOG_SECONDS = 5
_WORD = re.compile(r"[\w$]+")
_WRITES = frozenset({"insert", "update", "delete", "replace", "merge"})
# MariaDB runs what is in a comment that starts with an exclamation mark.
_STARTS_AS = r"(?:[\s(]|--(?=\s)[^\r\n]*+\r?\n|/\*(?!m?!)[^*]*+\*/)*+(?:(?:{})\b|\Z)"
_SELECTS_INTO = re.compile(r'into(?:\s*@|\s+(?:(?:global|local)\s+)?"?(?:pg_)?temp(?:orary)?\b|\s*(?:/\*|--|#))')
_LOCAL_SET_CONFIG = re.compile(r"set_config\s*\((?=[^()]*,\s*true\s*\))")
_catalogs: dict[tuple[str, ...], tuple[float, "RiskyNames"]] = {}


class RiskyNames(NamedTuple):
    """The functions that may change a session, and the tables and views that may call one."""

    on_read: Set[str]
    on_write: Set[str]


def _risky_names(connection: BaseDatabaseWrapper, query: str) -> RiskyNames:
    key = tuple(str(connection.settings_dict[name]) for name in ("HOST", "PORT", "NAME", "USER"))
    if key not in _catalogs or _catalogs[key][0] < time.monotonic():
        began = time.monotonic()
        cursor = connection.create_cursor()  # not Django's wrapper, which would show it among the project's queries
        cursor.execute(query)
        if cursor.description is None:  # psycopg 3 starts at the first statement's result
            cursor.nextset()
        # Of a name with several words, one is enough to notice it by.
        found = [(max(_WORD.findall(name.lower()), key=len, default=""), only) for name, only in cursor.fetchall()]
        cursor.close()
        names = RiskyNames({name for name, only in found if not only}, {name for name, _ in found})
        # A catalog with thousands of schemas must not take more than a hundredth of the time.
        _catalogs[key] = began + max(_CATALOG_SECONDS, 100 * (time.monotonic() - began)), names
    return _catalogs[key][1]


def is_plain(sql: str, database: type[Database]) -> bool:
    """Whether only what it names could change the session."""
    if database.plain_statements is None or _SELECTS_INTO.search(sql := sql.lower()):
        return False
    return all(map(re.compile(_STARTS_AS.format(database.plain_statements)).match, sql.split(";")))


class Mentions:
    """The words of some plain statements."""

    def __init__(self) -> None:
        self._read: set[str] = set()
        self._written: set[str] = set()

    def add(self, sql: str) -> None:
        words = {"", *_WORD.findall(_LOCAL_SET_CONFIG.sub("", sql.lower()))}  # "" is what has no name
        (self._read if words.isdisjoint(_WRITES) else self._written).update(words)

    def __len__(self) -> int:
        return len(self._read) + len(self._written)

    def are_harmless(self, connection: BaseDatabaseWrapper) -> bool:
        if not (self and (query := database_of(connection).risky_names_query)):
            return True
        risky = _risky_names(connection, query)
        return self._read.isdisjoint(risky.on_read) and self._written.isdisjoint(risky.on_write)
