"""What the Django app needs of a database, with the answers that hold for most."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from django import db

from queuety_celery.errors import SetupError
from queuety_celery.store.session import DuplicateKey, Frequent, Session

T = TypeVar("T")

READ_COMMITTED = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
# A statement with more text than this is sent by itself, so that large values do not pile up.
LARGE_STATEMENT_BYTES = 128 * 1024
PLAIN_STATEMENTS = r"select|with|values|insert|update|delete|replace|show|savepoint|release|rollback\s+to"
# The drivers would wait for minutes, during which a heartbeat could not renew its leases on a server that is back.
_CONNECT_SECONDS = 5


def text_bytes(params: Sequence[Any]) -> int:
    return sum([len(param) for param in params if type(param) is str])


class Database(Session):
    """An instance is a session on one of Django's connections. The class methods need only the connection."""

    concurrent_writers: ClassVar[int] = 6  # the connections that the slots of one process share
    blocks_thread_on_lock: ClassVar[bool] = False  # even under gevent
    returns_id: ClassVar[bool] = False  # only if asked to, and not as `lastrowid`
    composite_keys_per_query: ClassVar[int] = 2000
    # The kinds of statement that leave nothing in a session, unless they name something that the query lists.
    plain_statements: ClassVar[str | None] = None
    risky_names_query: ClassVar[str | None] = None

    def __init__(self, connection: Any, cursor: Any, schema: str | None = None) -> None:
        super().__init__(cursor)
        self.connection = connection
        self.skip_locked = " SKIP LOCKED" if connection.features.has_select_for_update_skip_locked else ""
        self._schema = schema

    # Transactions

    def make_private(self, idle_seconds: int) -> None:
        """Set up a connection that only we use. A silent transaction is to be ended after that long."""

    def begin(self, idle_seconds: int) -> None:
        """At READ COMMITTED."""
        raise NotImplementedError

    def limit_idle_time(self, seconds: int) -> None:
        """For the transaction that is open."""

    def in_transaction(self, work: Callable[[], T], idle_seconds: int) -> T:
        self.begin(idle_seconds)
        result = work()
        self.write("COMMIT")
        self.flush()
        return result

    def in_short_transaction(self, work: Callable[[], T], idle_seconds: int, *, autocommit: bool) -> T:
        """For work that reads nothing before its last statement, or with `autocommit` needs no transaction at all."""
        return self.in_transaction(work, idle_seconds)

    def roll_back(self) -> bool:
        """Abandon the transaction, if there is one, and say whether the connection still works."""
        try:
            self._roll_back()
        except Exception:
            return False
        return True

    def _roll_back(self) -> None:
        self._cursor.execute("ROLLBACK")

    def has_snapshot(self) -> bool:
        """Whether the open transaction may not see what others have committed since it began."""
        return False

    @classmethod
    def prepare_to_write(cls, connection: Any) -> None:
        """At the start of one of Django's atomic blocks."""

    @classmethod
    def locks_show_latest_rows(cls, connection: Any) -> bool:
        """Whether a plain query is sure to see the latest version of the rows that its transaction has locked."""
        return True

    def insert_for_id(self, sql: str, params: Sequence[Any]) -> int:
        try:
            with self.connection.wrap_database_errors:
                if self.returns_id:
                    return int(self.column(Frequent(f"{sql} RETURNING id"), params)[0])
                return int(self.execute(sql, params).lastrowid)
        except db.IntegrityError as error:
            raise DuplicateKey from error

    # Errors

    @classmethod
    def error_kind(cls, error: db.Error) -> str | None:
        """One of "no table", "no column", "conflict", "read only" and "lost", if it is any."""
        return None

    # Connections

    @classmethod
    def private_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        """The OPTIONS of our own connections, given the project's."""
        return {"connect_timeout": _CONNECT_SECONDS} | options

    @classmethod
    def is_open_and_idle(cls, driver: Any) -> bool:
        """As far as the driver knows, without a round trip. It may raise instead of saying no."""
        driver.rollback()
        return True

    @classmethod
    def hang_up(cls, driver: Any) -> None:
        """End the session, which Django's `close()` might only hand to a pool. That must still be called."""
        with contextlib.suppress(Exception):
            getattr(driver, "invalidate", driver.close)()  # the first is for SQLAlchemy's proxies

    @classmethod
    def reset_statement(cls, connection: Any) -> str | None:
        """What leaves the session as it was when it opened, if anything does."""
        return None

    @classmethod
    def lacking_options(cls, connection: Any) -> list[str]:
        """What the project must put in OPTIONS for several processes to share the database."""
        return []

    @classmethod
    def concatenation(cls, parts: Sequence[str]) -> str:
        return " || ".join(parts)

    @classmethod
    def replica_lag(cls, connection: Any) -> float:
        raise SetupError(f"replica_lag() works only on PostgreSQL, and the database {connection.alias!r} is not that.")
