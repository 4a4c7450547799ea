"""What a worker process remembers of stored values. They are immutable, so nothing is ever out of date."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from cachetools import TTLCache

from .. import threads

T = TypeVar("T")
_MEGABYTE = 1024 * 1024
_ENTRY_BYTES = 500
_LIFETIME = 60
# A slot that waits for another's read may hold the connection that the read needs, so it gives up and reads too.
_LONGEST_WAIT = 5


class RecentlyUsed:
    """Owns entries up to a number of bytes, and drops the least recently used. Any thread may call it."""

    def __init__(self, capacity: int) -> None:
        self._lock = threads.new_lock()
        # No entry counts for more than a third, so that a huge one is not read again by every task.
        self._entries: TTLCache[Hashable, tuple[Any, int]] = TTLCache(
            capacity, ttl=_LIFETIME, getsizeof=lambda entry: min(entry[1] + _ENTRY_BYTES, capacity // 3)
        )
        self._loading = WeakValueDictionary[Hashable, threading.Lock]()

    def find(self, key: Hashable) -> Any:
        with self._lock:
            return self._entries.get(key, (None, 0))[0]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        with self._lock:
            self._entries[key] = value, size

    def get(self, key: Hashable, load: Callable[[], tuple[T, int]]) -> T:
        """The entry for `key`. If there is none, `load` gives it and its size."""
        value: T | None = self.find(key)
        if value is None:
            with self.loading(key):
                if (value := self.find(key)) is None:
                    value, size = load()
                    self.put(key, value, size)
        return value

    @contextmanager
    def loading(self, key: Hashable) -> Iterator[None]:
        """Admits one thread at a time for each key, so that slots which start together do not all read one value."""
        with self._lock:
            # Under gevent this is a greenlet's lock, which may be held across I/O.
            lock = self._loading.setdefault(key, threading.Lock())
        acquired = lock.acquire(timeout=_LONGEST_WAIT)
        try:
            yield
        finally:
            if acquired:
                lock.release()

    def expire(self) -> None:
        with self._lock:
            self._entries.expire()


class Cache:
    """Owns one process's loaded values and, apart so that a long fan-out cannot push those out, its item pages."""

    def __init__(self) -> None:
        self.values = RecentlyUsed(96 * _MEGABYTE)
        self.item_pages = RecentlyUsed(4 * _MEGABYTE)

    def expire(self) -> None:
        self.values.expire()
        self.item_pages.expire()
