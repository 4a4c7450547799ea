"""What the plugin needs of the framework around it. The Django app installs its `Backend` when it loads."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Protocol

from .errors import SetupError
from .records import Event, Refs
from .settings import Settings
from .store import Store
from .values.packing import Packer


class Backend(Protocol):
    @property
    def settings(self) -> Settings: ...

    @property
    def shared_store(self) -> Store:
        """Uses the calling thread's own connection, and so joins its transaction."""

    @property
    def atomic_store(self) -> Store:
        """Like `shared_store`, for the last statements of an `atomic=True` handler's transaction."""

    @property
    def slot_store(self) -> Store:
        """Uses a few connections of its own, which no handler can harm and Celery does not close."""

    @property
    def background_store(self) -> Store:
        """Like `slot_store`, but never queues behind the slots."""

    def close_idle(self, seconds: float) -> None:
        """Close the stores' own connections that have been unused for this long."""

    def close_thread(self) -> None:
        """Close the connections that users' code has opened in this thread."""

    def connection_tidier(self) -> Callable[[float, bool], None]:
        """A function to call after each attempt in this thread, with its duration and whether it was stopped."""

    def atomic(self) -> AbstractContextManager[object]:
        """A transaction on the shared store's connection."""

    def contain_errors(self) -> AbstractContextManager[object]:
        """Keeps a handler's database error from breaking a transaction around it, such as a test's."""

    def as_datetime(self, seconds: float) -> datetime:
        """In the form that the project's own queries take."""

    def notify(self, event: Event) -> None: ...


_backend: Backend | None = None


def install(backend: Backend) -> None:
    global _backend
    _backend = backend


def get_backend() -> Backend:
    if _backend is None:
        raise SetupError('Add "django_queuety" to INSTALLED_APPS, and let Django start before using workflows.')
    return _backend


def packer_for(store: Store, state: Refs | None = None) -> Packer:
    return Packer(get_backend().settings.max_value_bytes, *store.text_limit(), state=state or {})
