"""Django's side of `queuety_celery.backend.Backend`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from django.conf import settings
from django.db import OperationalError, connections
from django.db.transaction import TransactionManagementError
from django.utils import timezone

from queuety_celery import threads
from queuety_celery.errors import PermanentError
from queuety_celery.records.runs import Notification, NotificationKind
from queuety_celery.settings import Settings
from queuety_celery.store import Store

from . import signals
from .connections import CallersConnections, WorkerConnections, as_current_tenant, close_thread
from .databases import database_of
from .managers import database_alias
from .models import WorkflowRun
from .sources import QuerysetRows
from .store.pool import Pool
from .store.stores import AfterCommit, PrivateStore, SharedStore, handlers_session, write_transaction

_SIGNALS = {
    NotificationKind.COMPLETED: signals.workflow_completed,
    NotificationKind.FAILED: signals.workflow_failed,
    NotificationKind.CANCELLED: signals.workflow_cancelled,
    NotificationKind.LATE: signals.workflow_late,
    NotificationKind.BRANCH_FAILED: signals.branch_failed,
}


class DjangoBackend:
    """Owns the process's stores and its pool of connections."""

    care_for_worker_connections = WorkerConnections
    care_for_callers_connections = CallersConnections
    close_thread = staticmethod(close_thread)
    as_current_tenant = staticmethod(as_current_tenant)
    rows = QuerysetRows
    handlers_session = staticmethod(handlers_session)

    def __init__(self) -> None:
        pool = Pool()
        self.shared_store: Store = SharedStore(is_inline=False)
        self.inline_store: Store = SharedStore(is_inline=True)
        self.slot_store: Store = PrivateStore(pool, bounded=True)
        self.background_store: Store = PrivateStore(pool, bounded=False)
        self.close_idle = pool.close_idle

    @cached_property
    def settings(self) -> Settings:
        return Settings.parse(getattr(settings, "QUEUETY", {}))

    def setting_changed(self, setting: str, **_: object) -> None:
        if setting == "QUEUETY":
            vars(self).pop("settings", None)

    def atomic(self, on_commit: Callable[[], None]) -> AbstractContextManager[object]:
        connection = connections[database_alias()]
        if database_of(connection).blocks_thread_on_lock and threads.is_green():
            # A greenlet that waits for SQLite's write lock blocks the thread, and so the greenlet that holds the lock.
            raise PermanentError(
                "A gevent worker cannot run atomic=True handlers on SQLite. Use queue= to send them to another pool."
            )
        return write_transaction(connection, on_commit)

    @contextmanager
    def refusing_rollback(self) -> Iterator[None]:
        connection: Any = connections[database_alias()]
        earlier_error, refused_query = connection.rollback_exc, None
        try:
            yield
        except TransactionManagementError as error:
            refused_query = error
        # After a deadlock or the like, which the handler has caught, another attempt may work.
        may_pass = connection.rollback_exc is not earlier_error and isinstance(
            connection.rollback_exc, OperationalError
        )
        if connection.needs_rollback and not may_pass:
            raise PermanentError(
                "The handler called transaction.set_rollback(True), or caught a database error without a savepoint. "
                "With atomic=True its success is recorded in that transaction, so it cannot count. "
                "Put the writes that may be undone in a transaction.atomic() block of their own."
            ) from refused_query
        if refused_query:
            raise refused_query

    def act_as_if_committed(self) -> bool:
        # They stay in the list, spent, because captureOnCommitCallbacks remembers positions in it.
        waiting = [entry[1] for entry in connections[database_alias()].run_on_commit]
        ours = [callback for callback in waiting if isinstance(callback, AfterCommit) and not callback.spent]
        for callback in ours:
            callback()
        return bool(ours)

    def as_datetime(self, seconds: float) -> datetime:
        moment = datetime.fromtimestamp(seconds, UTC)
        return moment if settings.USE_TZ else timezone.make_naive(moment, timezone.get_default_timezone())

    def local_time(self, seconds: float) -> datetime:
        return datetime.fromtimestamp(seconds, timezone.get_current_timezone())

    def has_receivers(self, kind: NotificationKind) -> bool:
        return _SIGNALS[kind].has_listeners(WorkflowRun)

    def notify(self, *notifications: Notification) -> None:
        for kind, run_id, name, error, step, _, index in notifications:
            where = {"step": step, "index": index} if kind is NotificationKind.BRANCH_FAILED else {}
            _SIGNALS[kind].send_robust(WorkflowRun, run_id=run_id, name=name, error=error, **where)
