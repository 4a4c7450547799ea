"""Keeping what one attempt does to Django's database connections away from the next."""

import contextlib
import inspect
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Self, TypeVar

from django import db
from django.conf import settings
from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from .managers import database_alias

logger = logging.getLogger("queuety")
T = TypeVar("T")

# Celery would have replaced a connection between tasks this far apart, and a server may have closed it.
_PING_AFTER_SECONDS = 1
# Statements whose effect may outlast their transaction. A false match only costs a new connection.
_CHANGES_SESSION = re.compile(
    r"""
    (?: ^ | ; | \*/ | -- .* \n ) \s* (?:
        SET \s+ (?! LOCAL \b | CONSTRAINTS \b | TRANSACTION \b | STATEMENT \b )
        | (?: RESET | USE | LISTEN | PREPARE | DECLARE | LOCK \s+ TABLES | PRAGMA | ATTACH | DO | CALL ) \b
        | CREATE \s+ (?: GLOBAL \s+ | LOCAL \s+ )? TEMP
    )
    | set_config \s* \( (?! [^()]* , \s* true \s* \) )
    | pg_ (?: try_ )? advisory_lock | get_lock \s* \( | @ \w+ \s* := | INTO \s+ (?: @ | TEMP )
    """,
    re.IGNORECASE | re.VERBOSE,
)
# A function of the project's own may change it too. These words before a bracket are known not to be one.
_CALLS_UNKNOWN_FUNCTION = re.compile(
    r"""
    \b (?! (?: count | sum | min | max | avg | coalesce | nullif | greatest | least | cast | extract | round | abs
        | lower | upper | length | concat | now | date_\w+ | (?: json | jsonb | array | string | pg ) _\w+ | unnest
        | nextval | currval | last_insert_id | connection_id | current_setting | set_config | version
        | select | exists | in | any | all | and | or | not | on | as | over | values | array | using | where ) \( )
    \w+ "? \(
    """,
    re.IGNORECASE | re.VERBOSE,
)
_IS_RAW_QUERY = re.compile(r"""\s*(?:SELECT|WITH)\b(?!.* FROM ["`]\w+["`](?!\())""", re.IGNORECASE | re.DOTALL)
_ORM_STATEMENTS = tuple(start + quote for start in ("SELECT ", "INSERT INTO ", "UPDATE ") for quote in '"`')
_BEGINS = re.compile(r"\s*(?:BEGIN|START\s+TRANSACTION|XA\s)", re.IGNORECASE)
_CONNECT = inspect.unwrap(BaseDatabaseWrapper.connect).__code__


def _may_change_session(sql: str, connection: BaseDatabaseWrapper) -> bool:
    if connection.vendor == "mysql" and _BEGINS.match(sql):  # the other drivers can tell without a round trip
        return True
    if sql.startswith(_ORM_STATEMENTS) and ";" not in sql and "set_config" not in sql:  # they can be long
        return False
    if sql.startswith("SET search_path") and hasattr(connection, "set_tenant"):  # django-tenants sets it for each query
        return False
    if connection.vendor != "sqlite" and _IS_RAW_QUERY.match(sql) and _CALLS_UNKNOWN_FUNCTION.search(sql):
        return True
    return _CHANGES_SESSION.search(sql) is not None


def _is_connecting() -> bool:
    """What is set while a connection opens belongs to all its users."""
    frame: FrameType | None = inspect.currentframe()
    while frame and frame.f_code is not _CONNECT:
        frame = frame.f_back
    return frame is not None


class WorkerConnections:
    """Watches one slot's connections, and closes any that an attempt has broken or changed, as Celery does all."""

    savepoint = None

    def __enter__(self) -> Self:
        # A transaction that is already open belongs to the project's own hooks around the task.
        self._own = [connection for connection in connections.all() if not connection.in_atomic_block]
        self._changed: set[BaseDatabaseWrapper] = set()
        self._checked_at = time.monotonic()
        for connection in self._own:
            connection.execute_wrappers.insert(0, self._watch)
        return self

    def __exit__(self, *_: object) -> None:
        for connection in self._own:
            with contextlib.suppress(ValueError):
                connection.execute_wrappers.remove(self._watch)

    def _watch(self, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: dict[str, Any]) -> Any:
        connection = context["connection"]
        if (
            _may_change_session(sql if isinstance(sql, str) else repr(sql).replace("'", ";"), connection)
            and not _is_connecting()
        ):
            self._changed.add(connection)
        return execute(sql, params, many, context)

    def after_attempt(self, was_stopped: bool) -> None:
        now = time.monotonic()
        has_idled, self._checked_at = now > self._checked_at + _PING_AFTER_SECONDS, now
        for connection in self._own:
            if connection.connection is not None and (was_stopped or not self._is_sound(connection, has_idled)):
                _discard(connection)
                self._changed.discard(connection)

    def _is_sound(self, connection: BaseDatabaseWrapper, has_idled: bool) -> bool:
        if connection.in_atomic_block or connection.autocommit != connection.settings_dict["AUTOCOMMIT"]:
            logger.warning(
                "A handler left a transaction open on the database %r. It was rolled back.", connection.alias
            )
            return False
        if connection in self._changed or not _is_open_and_idle(connection):
            return False
        if connection.errors_occurred or has_idled:
            connection.errors_occurred = False
            return connection.is_usable()
        return True


def _is_open_and_idle(connection: BaseDatabaseWrapper) -> bool:
    """As far as the driver knows, without a round trip."""
    driver = connection.connection
    try:
        if connection.vendor == "postgresql":
            return not driver.closed and driver.info.transaction_status == 0
        if connection.vendor == "mysql":
            return bool(driver.open)
        driver.rollback()
    except Exception:
        return False
    return True


class CallersConnections(contextlib.nullcontext["CallersConnections"]):
    """In eager mode and `drain()` the connections are the caller's. Only its transaction needs protecting."""

    def __init__(self) -> None:
        super().__init__(self)

    @staticmethod
    def savepoint() -> AbstractContextManager[object]:
        return _contain_errors(database_alias())

    def after_attempt(self, was_stopped: bool) -> None:
        pass


def as_current_tenant(function: Callable[[], T]) -> Callable[[], T]:
    """django-tenants keeps the schema on the connection, and an async handler's queries use another thread's."""
    public = getattr(settings, "PUBLIC_SCHEMA_NAME", "public")
    own: Any = connections.all(initialized_only=True)
    chosen = {
        connection.alias: (connection.tenant, connection.include_public_schema)
        for connection in own
        if hasattr(connection, "set_tenant") and connection.schema_name != public
    }

    def call() -> T:
        with contextlib.ExitStack() as stack:
            for alias, tenant in chosen.items():
                connection: Any = connections[alias]
                stack.callback(connection.set_tenant, connection.tenant, connection.include_public_schema)
                connection.set_tenant(*tenant)
            return function()

    return call if chosen else function


def _discard(connection: BaseDatabaseWrapper) -> None:
    # Inside an atomic block, or after a close within one, Django would refuse to reconnect.
    connection.in_atomic_block = connection.needs_rollback = connection.closed_in_transaction = False
    with contextlib.suppress(db.Error):
        connection.close()


def close_thread() -> None:
    for connection in connections.all(initialized_only=True):
        if connection.connection is not None:
            _discard(connection)


@contextlib.contextmanager
def _contain_errors(alias: str) -> Iterator[None]:
    """Roll back to here after a database error. Other errors keep the handler's writes, as on a worker."""
    if not connections[alias].in_atomic_block:
        yield
        return
    raised = None
    with transaction.atomic(using=alias):
        try:
            yield
        except db.Error:
            raise
        except BaseException as error:
            raised = error
    if raised is not None:
        raise raised
