"""Letting the slots of a threads or gevent worker that finish together report and take in one transaction."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias
from weakref import WeakValueDictionary

from .. import threads
from ..errors import DatabaseUnavailable
from ..records import Holder, Range, Report
from ..store import Taken

Reported: TypeAlias = Sequence[tuple[Range, Report]]
Exchange: TypeAlias = Callable[[Reported, Sequence[Holder]], Taken]


@dataclass(slots=True)
class _Group:
    reported: list[tuple[Range, Report]] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    done: threading.Event | None = None  # made when a second slot joins
    taken: Taken | None = None


class _Queue:
    """While one of a step's transactions is under way, the slots that finish form the next."""

    def __init__(self) -> None:
        self.gate = threading.Lock()
        self.forming: _Group | None = None


class GroupCommit:
    """Owns the groups that are forming in one process. The first slot of each makes the exchange for them all."""

    def __init__(self) -> None:
        self._lock = threads.new_lock()
        self._queues = WeakValueDictionary[Hashable, _Queue]()

    def join(self, key: Hashable, reported: Reported, holder: Holder, exchange: Exchange) -> Taken:
        """Report, and take one range. Slots with the same `key` must have an `exchange` that does the same."""
        with self._lock:
            queue = self._queues.get(key) or self._queues.setdefault(key, _Queue())
            is_first = queue.forming is None
            group = queue.forming = queue.forming or _Group()
            group.reported += reported
            group.holders.append(holder)
            done = group.done = None if is_first else group.done or threading.Event()
        if done:
            done.wait()
        else:
            self._lead(queue, group, exchange)
        if group.taken is None:  # each then tries again by itself, and so meets only its own errors
            raise DatabaseUnavailable("A transaction that several slots shared has failed.")
        own = [one for one in group.taken.ranges if one.token == holder.token]
        return Taken(own, group.taken.wants_refill and own == group.taken.ranges[:1])

    def _lead(self, queue: _Queue, group: _Group, exchange: Exchange) -> None:
        try:
            with queue.gate:
                self._close(queue, group)
                group.taken = exchange(group.reported, group.holders)
        except Exception:
            if len(group.holders) == 1:
                raise
        finally:
            self._close(queue, group)
            if group.done:
                group.done.set()

    def _close(self, queue: _Queue, group: _Group) -> None:
        with self._lock:
            if queue.forming is group:
                queue.forming = None
