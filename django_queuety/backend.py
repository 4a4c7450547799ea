"""Django's side of `queuety_celery.backend.Backend`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from functools import cached_property

from django.conf import settings
from django.db import connections
from django.utils import timezone

from queuety_celery import threads
from queuety_celery.errors import PermanentError
from queuety_celery.records import Event, EventKind
from queuety_celery.settings import Settings

from . import signals
from .connections import close_thread, connection_tidier, contain_errors
from .managers import database_alias
from .models import WorkflowRun
from .store.stores import Pool, PrivateStore, SharedStore, write_transaction

_SIGNALS = {
    EventKind.COMPLETED: signals.workflow_completed,
    EventKind.FAILED: signals.workflow_failed,
    EventKind.CANCELLED: signals.workflow_cancelled,
    EventKind.BRANCH_FAILED: signals.branch_failed,
}


class DjangoBackend:
    def __init__(self) -> None:
        self._pool = Pool()
        self.shared_store = SharedStore()
        self.atomic_store = SharedStore(commits_at_once=True)
        self.slot_store = PrivateStore(self._pool, bounded=True)
        self.background_store = PrivateStore(self._pool, bounded=False)

    @cached_property
    def settings(self) -> Settings:
        return Settings.parse(getattr(settings, "QUEUETY", {}))

    def setting_changed(self, setting: str, **_: object) -> None:
        if setting == "QUEUETY":
            vars(self).pop("settings", None)

    def close_idle(self, seconds: float) -> None:
        self._pool.close_idle(seconds)

    def close_thread(self) -> None:
        close_thread()

    def connection_tidier(self) -> Callable[[float, bool], None]:
        return connection_tidier()

    def atomic(self) -> AbstractContextManager[object]:
        connection = connections[database_alias()]
        if connection.vendor == "sqlite" and threads.is_green():
            # A greenlet that waits for SQLite's write lock blocks the thread, and so the greenlet that holds the lock.
            raise PermanentError(
                "A gevent worker cannot run atomic=True handlers on SQLite. Use queue= to send them to another pool."
            )
        return write_transaction(connection)

    def contain_errors(self) -> AbstractContextManager[object]:
        return contain_errors(database_alias())

    def as_datetime(self, seconds: float) -> datetime:
        moment = datetime.fromtimestamp(seconds, UTC)
        return moment if settings.USE_TZ else timezone.make_naive(moment, timezone.get_default_timezone())

    def notify(self, event: Event) -> None:
        where = {"step": event.step, "index": event.index} if event.kind is EventKind.BRANCH_FAILED else {}
        _SIGNALS[event.kind].send_robust(WorkflowRun, run_id=event.run_id, name=event.name, error=event.error, **where)
