"""Telling which SQL is sure to leave nothing in a database session.

A statement must be of a kind that cannot, and must name nothing that runs code which could. The catalog lists those
names. Literals are read as if they were SQL, so a mistake costs a reset and never skips one.
"""

import re
import time
from collections.abc import Set
from typing import NamedTuple

from django.db.backends.base.base import BaseDatabaseWrapper

_CATALOG_SECONDS = 5
_WORD = re.compile(r"[\w$]+")
_WRITES = frozenset({"insert", "update", "delete", "replace", "merge"})
_EVERYWHERE = "select|with|values|insert|update|delete|replace|show|savepoint|release|rollback\\s+to"
_PLAIN_KINDS = {
    # MariaDB's SET LOCAL lasts for the session, and its drivers cannot tell of an open transaction.
    "mysql": _EVERYWHERE,
    "postgresql": rf"{_EVERYWHERE}|merge|begin|commit|lock|notify|set\s+(?:local|constraints|transaction)(?=\s)",
    "sqlite": f"{_EVERYWHERE}|begin|commit",
}
_IS_PLAIN = {
    # MariaDB runs what is in a comment that starts with an exclamation mark.
    vendor: re.compile(rf"(?:[\s(]|--(?=\s)[^\r\n]*+\r?\n|/\*(?!m?!)[^*]*+\*/)*+(?:(?:{kinds})\b|\Z)")
    for vendor, kinds in _PLAIN_KINDS.items()
}
_SELECTS_INTO = re.compile(r'into(?:\s*@|\s+(?:(?:global|local)\s+)?"?(?:pg_)?temp(?:orary)?\b|\s*(?:/\*|--|#))')
_LOCAL_SET_CONFIG = re.compile(r"set_config\s*\((?=[^()]*,\s*true\s*\))")

# Each gives names, and whether only writing to them runs the code. PostgreSQL's own objects have ids below 16384.
_POSTGRESQL = """
SET LOCAL jit = off; -- the planner expects millions of rows, and would spend seconds compiling
WITH RECURSIVE packaged AS (
    SELECT objid FROM pg_depend WHERE deptype IN ('e', 'i') AND objid >= 16384
), trees (owner, tree, on_write) AS (
    SELECT ev_class, concat(ev_qual, ev_action), ev_type <> '1' FROM pg_rewrite WHERE oid >= 16384
    UNION ALL SELECT polrelid, concat(polqual, polwithcheck), false FROM pg_policy
    UNION ALL SELECT adrelid, adbin::text, true FROM pg_attrdef
    UNION ALL SELECT conrelid, conbin::text, conrelid <> 0 FROM pg_constraint WHERE contype = 'c' AND oid >= 16384
    UNION ALL SELECT indrelid, concat(indexprs, indpred), true FROM pg_index
    UNION ALL SELECT tgrelid, tgqual::text, true FROM pg_trigger WHERE NOT tgisinternal
    UNION ALL SELECT 0, typdefaultbin::text, false FROM pg_type WHERE typdefaultbin IS NOT NULL
), uses (owner, used, on_write) AS (
    SELECT owner, (regexp_matches(tree, ':(?:\\w*funcid|\\w*fnoid|relid) (\\d+)', 'g'))[1]::oid, on_write FROM trees
    UNION ALL SELECT tgrelid, tgfoid, true FROM pg_trigger WHERE NOT tgisinternal
    UNION ALL SELECT inhparent, inhrelid, false FROM pg_inherits
    UNION ALL SELECT confrelid, conrelid, true FROM pg_constraint
        WHERE confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd')
    -- Operators, casts and domains are used without being named. Their owner, 0, stands for every statement.
    UNION ALL SELECT 0, oprcode::oid, false FROM pg_operator WHERE oid >= 16384 AND oid NOT IN (TABLE packaged)
    UNION ALL SELECT 0, castfunc, false FROM pg_cast WHERE oid >= 16384 AND oid NOT IN (TABLE packaged)
), risky (id, on_write) AS (
    -- Only PostgreSQL and its extensions are taken at their word that a function is not volatile.
    SELECT oid, false FROM pg_proc
    WHERE provolatile = 'v' AND NOT 'internal'::regtype = ANY(proargtypes) AND proname !~ (
            '^(random|clock_timestamp|gen_random_uuid|uuid_generate_v.|uuidv.|nextval|currval|lastval'
            '|pg_(sleep|notify|lock_status|(try_)?advisory_xact_lock(_shared)?))$')
        OR oid >= 16384 AND oid NOT IN (TABLE packaged)
    UNION SELECT owner, uses.on_write OR risky.on_write FROM uses JOIN risky ON used = id
)
SELECT coalesce(proname, relname, ''), on_write FROM risky
LEFT JOIN pg_proc ON pg_proc.oid = id LEFT JOIN pg_class ON pg_class.oid = id
UNION SELECT 'pg_settings', true
"""
_MYSQL = """
WITH views AS (SELECT table_name, view_definition FROM information_schema.views WHERE table_schema = DATABASE())
SELECT routine_name, false FROM information_schema.routines WHERE routine_schema = DATABASE()
UNION SELECT event_object_table, true FROM information_schema.triggers WHERE event_object_schema = DATABASE()
-- A definition quotes the name of a stored function, and is empty for a user who may not see it.
UNION SELECT table_name, NOT (view_definition REGEXP '^$|`[(]|get_lock' OR EXISTS (
    SELECT 1 FROM views other WHERE INSTR(views.view_definition, CONCAT('`', other.table_name, '`')))) FROM views
-- What other databases hold is not looked at.
UNION SELECT schema_name, false FROM information_schema.schemata
    WHERE schema_name NOT IN (DATABASE(), 'information_schema')
UNION SELECT 'get_lock', false
"""
_catalogs: dict[tuple[str, ...], tuple[float, "RiskyNames"]] = {}


class RiskyNames(NamedTuple):
    """The functions that may change a session, and the tables and views that may call one."""

    on_read: Set[str]
    on_write: Set[str]


def _risky_names(connection: BaseDatabaseWrapper) -> RiskyNames:
    key = tuple(str(connection.settings_dict[name]) for name in ("HOST", "PORT", "NAME", "USER"))
    if key not in _catalogs or _catalogs[key][0] < time.monotonic():
        began = time.monotonic()
        cursor = connection.create_cursor()  # not Django's wrapper, which would show it among the project's queries
        cursor.execute(_POSTGRESQL if connection.vendor == "postgresql" else _MYSQL)
        if cursor.description is None:  # psycopg 3 starts at the first statement's result
            cursor.nextset()
        # Of a name with several words, one is enough to notice it by.
        found = [(max(_WORD.findall(name.lower()), key=len, default=""), only) for name, only in cursor.fetchall()]
        cursor.close()
        names = RiskyNames({name for name, only in found if not only}, {name for name, _ in found})
        # A catalog with thousands of schemas must not take more than a hundredth of the time.
        _catalogs[key] = began + max(_CATALOG_SECONDS, 100 * (time.monotonic() - began)), names
    return _catalogs[key][1]


def is_plain(sql: str, vendor: str) -> bool:
    """Whether only what it names could change the session."""
    sql, kinds = sql.lower(), _IS_PLAIN.get(vendor)
    if kinds is None or (vendor == "mysql" and ":=" in sql) or _SELECTS_INTO.search(sql):
        return False
    return all(map(kinds.match, sql.split(";")))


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
        if connection.vendor == "sqlite" or not self:  # its triggers can only change tables
            return True
        risky = _risky_names(connection)
        return self._read.isdisjoint(risky.on_read) and self._written.isdisjoint(risky.on_write)
