"""Noticing that a handler may have changed its database session, and undoing that by the database's own means."""

import contextlib
import inspect
import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from django import db
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from queuety_celery.store.session import Session

from .databases import database_of
from .session_effects import Mentions, is_plain
from .store.pool import pooling_classes

logger = logging.getLogger("queuety")

# Ours end with their transaction, and django-tenants sets its search path again whenever it has to.
_TRUSTED_SENDERS = (Session.__module__, "django_tenants.postgresql_backend.base")
# The methods of a cursor whose SQL Django's execute wrappers do not see.
_UNSEEN = frozenset({"callproc", "copy", "copy_expert", "copy_from", "copy_to", "executescript", "stream"})
# An attempt that sends more different words than this can afford a reset better than the memory for them.
_MOST_WORDS = 50_000


class SessionWatch:
    """Follows what is sent on one of Django's connections, until `stop()`."""

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.connection: Any = connection
        self._database = database_of(connection)
        self._forget()
        self._tenant = self._current_tenant()
        self._checked: tuple[object, str | None] = None, None  # a driver's connection, and what resets it
        self._hooks: dict[str, Callable[..., Any]] = {
            "connect": self._connect,
            "close": self._close,
            "make_cursor": self._make_cursor,
            "make_debug_cursor": self._make_cursor,
        }
        self._hidden = {name: value for name, value in vars(connection).items() if name in self._hooks}
        for name, hook in self._hooks.items():
            setattr(connection, name, partial(hook, getattr(connection, name)))
        connection.execute_wrappers.insert(0, self._execute)

    def stop(self) -> None:
        for name in self._hooks:
            vars(self.connection).pop(name, None)
        vars(self.connection).update(self._hidden)
        with contextlib.suppress(ValueError):
            self.connection.execute_wrappers.remove(self._execute)

    def _forget(self) -> None:
        self.is_changed, self._mentions = False, Mentions()

    def _connect(self, connect: Callable[[], None]) -> None:
        connect()
        self._forget()  # what is set while a connection opens belongs to all its users

    def _close(self, close: Callable[[], None]) -> None:
        """A pool would lend the session to the next attempt as it is."""
        if self.connection.connection is None or not (self.connection.in_atomic_block or self._may_have_changed()):
            close()
        else:
            self._database.hang_up(self.connection.connection)
            with contextlib.suppress(db.Error):  # MariaDB's drivers refuse to be closed twice
                close()

    def _make_cursor(self, make: Callable[[Any], Any], driver_cursor: Any) -> Any:
        cursor = make(driver_cursor)
        cursor.__class__, cursor.queuety_watch = _watched(cursor.__class__), self
        return cursor

    def _execute(self, execute: Callable[..., Any], sql: Any, *others: Any) -> Any:
        if isinstance(sql, str) and len(self._mentions) < _MOST_WORDS and is_plain(sql, self._database):
            self._mentions.add(sql)
        elif not _is_from_trusted_sender():
            self.is_changed = True
        return execute(sql, *others)

    def _may_have_changed(self) -> bool:
        try:
            with self.connection.wrap_database_errors:
                return self.is_changed or not self._mentions.are_harmless(self.connection)
        except db.Error as error:
            logger.debug("The catalog of the database %r could not be read: %s", self.connection.alias, error)
            return True

    def restore(self) -> bool:
        """Leave the session as it was when it opened. False if that takes a new connection."""
        try:
            if self._may_have_changed():
                if not (statement := self._reset_statement()):
                    return False
                self._reset(statement)
        except Exception:  # the project's receivers may raise anything
            return False
        self._forget()
        return True

    def _reset_statement(self) -> str | None:
        connection, driver = self.connection, self.connection.connection
        if self._checked[0] is not driver and _opens_as_django_does(type(connection)):
            self._checked = driver, self._database.reset_statement(connection)
        return self._checked[1]

    def _reset(self, statement: str) -> None:
        connection = self.connection
        with connection.create_cursor() as cursor:
            cursor.execute(statement)
        if self._tenant:
            connection.set_tenant(*self._tenant)  # so that it sends its search path again
        if connection.settings_dict["OPTIONS"].get("pool"):
            connection._configure_connection(connection.connection)
        connection.init_connection_state()
        connection_created.send(sender=type(connection), connection=connection)

    def _current_tenant(self) -> tuple[object, bool] | None:
        connection = self.connection
        return (connection.tenant, connection.include_public_schema) if hasattr(connection, "set_tenant") else None

    def restore_tenant(self) -> None:
        """django-tenants keeps its part of the session in Python, where it outlasts even a new connection."""
        if self._tenant and self._current_tenant() != self._tenant:
            self.connection.set_tenant(*self._tenant)


@cache
def _watched(wrapper: Any) -> Any:
    class Watched(wrapper):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            if name in _UNSEEN:
                self.queuety_watch.is_changed = True
            return super().__getattribute__(name)

    return Watched


def _opens_as_django_does(backend: type) -> bool:
    """What a backend sets in any other way could not be set again."""
    pooling = pooling_classes(backend)
    others = [cls for cls in backend.__mro__ if not cls.__module__.startswith("django.") and cls not in pooling]
    return all(vars(cls).keys().isdisjoint({"connect", "get_new_connection"}) for cls in others)


def _is_from_trusted_sender() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") not in _TRUSTED_SENDERS:
        frame = frame.f_back
    return frame is not None
