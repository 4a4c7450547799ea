"""What the plugin needs of the framework around it. The Django app installs its `Backend` when it loads."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from operator import attrgetter
from typing import Any, Protocol, TypeVar

from .errors import SetupError
from .records.runs import Notification, NotificationKind
from .records.values import Refs
from .settings import Settings
from .store import Store
from .store.session import Session
from .values.packing import Packer

T = TypeVar("T")
_STATEMENT_MARGIN = 128 * 1024  # for the rest of the statement that carries a value


class ConnectionCare(Protocol):
    """Keeps what one attempt does to the handlers' database connections away from the next."""

    @property
    def savepoint(self) -> Callable[[], AbstractContextManager[object]] | None:
        """What to put around each attempt, if a database error could break a transaction outside it."""

    def after_attempt(self, was_stopped: bool) -> None: ...


class Rows(Protocol):
    """The rows of a `rows` source, as its function has just described them."""

    def read_keys(self, cursor: Any) -> tuple[list[Any], Any, int | None]:
        """A page of keys, the next cursor or None, and the rows from this page on if they have just been counted."""

    def load(self, keys: Sequence[Any]) -> list[Any]:
        """The instance for each key, or None if it is no longer among the rows."""

    def exist(self, keys: Sequence[Any]) -> list[bool]:
        """Whether each key is still in the table, be it among the rows or not."""


class Backend(Protocol):
    """The framework that stores runs and owns the handlers' connections."""

    shared_store: Store  # uses the calling thread's own connection, and so joins its transaction
    inline_store: Store  # like `shared_store`, but it does not wait for that transaction to commit
    slot_store: Store  # uses a few connections of its own, which no handler can harm and Celery does not close
    background_store: Store  # like `slot_store`, but never queues behind the slots

    @property
    def settings(self) -> Settings: ...

    def close_idle(self, seconds: float) -> None:
        """Close the stores' own connections that have been unused for this long."""

    def close_thread(self) -> None:
        """Close the connections that users' code has opened in this thread."""

    def care_for_worker_connections(self) -> AbstractContextManager[ConnectionCare]: ...
    def care_for_callers_connections(self) -> AbstractContextManager[ConnectionCare]: ...
    def as_current_tenant(self, function: Callable[[], T]) -> Callable[[], T]:
        """For another thread to call with its connections in the schemas that this context has chosen."""

    def atomic(self, on_commit: Callable[[], None]) -> AbstractContextManager[object]:
        """A transaction on the handlers' connection. `on_commit` is called before the handler's own callbacks."""

    def refusing_rollback(self) -> AbstractContextManager[object]:
        """Goes around an attempt in that transaction, and raises `PermanentError` if it can no longer commit."""

    def rows(self, returned: object, function_name: str, *, atomic: bool) -> Rows:
        """With `atomic`, rows are locked as they are loaded."""

    def handlers_session(self, schema: str | None) -> AbstractContextManager[Session]:
        """For the last statements of that transaction. The handler may have changed its search path."""

    def act_as_if_committed(self) -> bool:
        """Carry out the effects of the calls that were made in this thread's transaction; False if there are none."""

    def as_datetime(self, seconds: float) -> datetime:
        """In the form that the project's own queries take."""

    def local_time(self, seconds: float) -> datetime:
        """In the time zone in which the project shows times to people."""

    def has_receivers(self, kind: NotificationKind) -> bool: ...
    def notify(self, *notifications: Notification) -> None: ...


_backend: Backend | None = None


def install(backend: Backend) -> None:
    global _backend
    _backend = backend


def get_backend() -> Backend:
    if _backend is None:
        raise SetupError('Add "django_queuety" to INSTALLED_APPS, and let Django start before using workflows.')
    return _backend


def packer_for(store: Store, state: Refs | None = None) -> Packer:
    limit, name = store.read(attrgetter("statement_limit"))
    return Packer(get_backend().settings.max_value_bytes, limit - _STATEMENT_MARGIN, name, state=state or {})
