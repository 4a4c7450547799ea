"""SQLite, which has one write lock for the whole database in place of locks on rows."""

import contextlib
from typing import Any

from django import db

from .base import PLAIN_STATEMENTS, Database

_DEFAULT_TIMEOUT = 5
# It has only its messages.
_ERRORS = {
    "no table": ("no such table",),
    "no column": ("no such column", " has no column named "),
    "conflict": ("is locked",),
    "lost": ("unable to open",),
}


class SQLite(Database):
    now = "((julianday('now') - 2440587.5) * 86400.0)"
    greatest = "MAX"
    concurrent_writers = 1  # more would only take turns by sleeping
    blocks_thread_on_lock = True
    composite_keys_per_query = 900  # it limits the depth of the ORs into which they are turned
    plain_statements = f"{PLAIN_STATEMENTS}|begin|commit"  # its triggers can only change tables

    def begin(self, idle_seconds: int) -> None:
        self.write("BEGIN IMMEDIATE")

    def _roll_back(self) -> None:
        self.connection.connection.rollback()

    @classmethod
    def prepare_to_write(cls, connection: Any) -> None:
        """A transaction that reads first can fail at once when it comes to write, whatever the timeout."""
        with contextlib.closing(connection.create_cursor()) as cursor:
            cursor.execute("UPDATE queuety_named_lock SET id = id WHERE 0")

    @classmethod
    def error_kind(cls, error: db.Error) -> str | None:
        return next((kind for kind, parts in _ERRORS.items() if any(part in str(error) for part in parts)), None)

    @classmethod
    def private_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        return options

    @classmethod
    def hang_up(cls, driver: Any) -> None:
        """It has no pools, and closing a database in memory would destroy it."""

    @classmethod
    def lacking_options(cls, connection: Any) -> list[str]:
        options = connection.settings_dict["OPTIONS"]
        has = {
            '"transaction_mode": "IMMEDIATE"': str(options.get("transaction_mode")).upper()
            in ("IMMEDIATE", "EXCLUSIVE"),
            '"init_command": "PRAGMA journal_mode=WAL"': "wal" in options.get("init_command", "").lower(),
            '"timeout": 20': options.get("timeout", _DEFAULT_TIMEOUT) >= _DEFAULT_TIMEOUT,
        }
        return [] if connection.is_in_memory_db() else [option for option, is_there in has.items() if not is_there]
