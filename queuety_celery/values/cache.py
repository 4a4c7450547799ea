"""What a worker process remembers of stored values. They are immutable, so nothing is ever out of date."""

import threading
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

from cachetools import TTLCache

from .. import threads
from .frozen import SharedValue

_CAPACITY = 96 * 1024 * 1024
_ENTRY_BYTES = 500
_LIFETIME = 60
# A slot that waits for another's read may hold the connection that the read needs, so it gives up and reads too.
_LONGEST_WAIT = 5


class Cache:
    """Owns loaded values up to a number of bytes, and drops the least recently used. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threads.new_lock()
        # No entry counts for more than a third, so that a huge one is not read again by every task.
        self._entries: TTLCache[Hashable, SharedValue] = TTLCache(
            _CAPACITY, ttl=_LIFETIME, getsizeof=lambda shared: min(shared.size + _ENTRY_BYTES, _CAPACITY // 3)
        )
        self._loading = WeakValueDictionary[Hashable, threading.Lock]()

    def get(self, key: Hashable, load: Callable[[], Any]) -> SharedValue:
        """Admits one thread at a time for each key, so that slots which start together do not all read one value."""
        with self._lock:
            # Under gevent this is a greenlet's lock, which may be held across I/O.
            loading = self._loading.setdefault(key, threading.Lock())
        acquired = loading.acquire(timeout=_LONGEST_WAIT)
        try:
            with self._lock:
                shared = self._entries.get(key)
            if shared is None:
                shared = SharedValue(load())
                with self._lock:
                    self._entries[key] = shared
            return shared
        finally:
            if acquired:
                loading.release()

    def expire(self) -> None:
        with self._lock:
            self._entries.expire()
