"""Letting the slots of a threads or gevent worker that need the same statement at the same time share one."""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from .. import threads
from ..errors import DatabaseUnavailable

Request = TypeVar("Request")
Answer = TypeVar("Answer")


@dataclass(slots=True)
class _Group:
    requests: list[Any] = field(default_factory=list)
    done: threading.Event | None = None  # made when a second slot joins
    answers: Sequence[Any] | None = None


class _Queue:
    """While one group's transaction is under way, the slots that arrive form the next."""

    def __init__(self) -> None:
        self.gate = threading.Lock()
        self.forming: _Group | None = None


class GroupCommit:
    """Owns the groups that are forming in one process. The first slot of each makes the transaction for them all."""

    def __init__(self) -> None:
        self._lock = threads.new_lock()
        self._queues = WeakValueDictionary[Hashable, _Queue]()

    def join(
        self,
        key: Hashable,
        request: Request,
        perform: Callable[[Sequence[Request]], Sequence[Answer]],
        largest_group: float = math.inf,
    ) -> Answer:
        """`perform` gives an answer to each request, and must do the same for all slots with this `key`."""
        with self._lock:
            queue = self._queues.get(key) or self._queues.setdefault(key, _Queue())
            if queue.forming is None or len(queue.forming.requests) >= largest_group:
                queue.forming = _Group()
            group = queue.forming
            place = len(group.requests)
            group.requests.append(request)
            done = group.done = (group.done or threading.Event()) if place else None
        if done:
            done.wait()
        else:
            self._lead(queue, group, perform)
        if group.answers is None:  # each then tries again by itself, and so meets only its own errors
            raise DatabaseUnavailable("A transaction that several slots shared has failed.")
        answer: Answer = group.answers[place]
        return answer

    def _lead(self, queue: _Queue, group: _Group, perform: Callable[[Sequence[Any]], Sequence[Any]]) -> None:
        try:
            with queue.gate:
                self._close(queue, group)
                group.answers = perform(group.requests)
        except Exception:
            if len(group.requests) == 1:
                raise
        finally:
            self._close(queue, group)
            if group.done:
                group.done.set()

    def _close(self, queue: _Queue, group: _Group) -> None:
        with self._lock:
            if queue.forming is group:
                queue.forming = None
