"""The one event loop of a process, on which all its async handlers run, so that they can share clients."""

import asyncio
import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from functools import cache, partial
from typing import Any, Generic, TypeVar

from asgiref.sync import AsyncToSync, SyncToAsync

from ... import threads
from ...backend import get_backend
from ..pool.pool_process import interruptible

T = TypeVar("T")
_starting = threading.Lock()

# asyncio has no public way to make a thread forget its running loop. These two are its hooks for event loops.
running_loop = asyncio._get_running_loop
set_running_loop = asyncio._set_running_loop


@contextlib.contextmanager
def no_running_loop() -> Iterator[None]:
    """Hide this thread's running loop, if it has one. Django refuses to make queries where it sees one."""
    hidden = running_loop()
    set_running_loop(None)
    try:
        yield
    finally:
        set_running_loop(hidden)


@cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        asyncio.set_event_loop(loop)
        while not loop.is_closed():
            # A handler may stop the loop, or raise SystemExit in a task of its own.
            with contextlib.suppress(BaseException):
                loop.run_forever()

    threading.Thread(target=run, name="queuety event loop", daemon=True).start()
    return loop


@interruptible
def _call_interruptibly(call: Callable[[], T], was_exiting: bool) -> T:
    """A call that waited while a shutdown interrupted another is interrupted too. One made to clean up is not."""
    if threads.is_exiting() and not was_exiting:
        raise SystemExit(1)
    return call()


class RunningCoroutine(Generic[T]):
    """One coroutine on the loop. It must not raise: a future would take a falsy exception for none."""

    result: T | None = None
    task: "asyncio.Task[T] | None" = None


class LoopBridge:
    """Starts coroutines on the process's loop for one slot, and runs their `sync_to_async` calls in the slot's thread.

    That is the thread whose database connections Celery looks after, and which is in a test's transaction.
    """

    def __init__(self) -> None:
        with _starting:
            self._loop = _loop_of(os.getpid())
        # Not a SimpleQueue, whose timed get() waits for ever if a signal arrives just as its time runs out.
        self._inbox: queue.Queue[RunningCoroutine[Any] | Callable[[], None]] = queue.Queue()
        self._closing = threading.Lock()
        self._closed = False

    def start(self, coroutine: Coroutine[Any, Any, T]) -> RunningCoroutine[T]:
        running = RunningCoroutine[T]()

        def create() -> None:
            AsyncToSync.executors.current = self  # a context variable, which the task inherits
            running.task = self._loop.create_task(coroutine)
            running.task.add_done_callback(finish)

        def finish(task: "asyncio.Task[T]") -> None:
            running.result = None if task.cancelled() else task.result()
            self._inbox.put(running)

        self._loop.call_soon_threadsafe(create, context=contextvars.copy_context())
        return running

    def cancel(self, running: RunningCoroutine[Any]) -> None:
        self._loop.call_soon_threadsafe(lambda: running.task and running.task.cancel())

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        self._loop.call_soon_threadsafe(self._loop.call_later, seconds, callback)

    def wait(self, seconds: float) -> list[RunningCoroutine[Any]]:
        """Those that have ended. It returns early once there is one, or it has run a call."""
        try:
            arrivals = [self._inbox.get(timeout=max(seconds, 0))]
        except queue.Empty:
            return []
        arrivals += [self._inbox.get_nowait() for _ in range(self._inbox.qsize())]
        for arrival in arrivals:
            if not isinstance(arrival, RunningCoroutine):
                arrival()
        return [arrival for arrival in arrivals if isinstance(arrival, RunningCoroutine)]

    def submit(self, function: Callable[..., T], /, *arguments: Any) -> Future[T]:
        """What asgiref calls, on the loop, as it would an executor."""
        call = get_backend().as_current_tenant(partial(function, *arguments))
        future, was_exiting = Future[T](), threads.is_exiting()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(_call_interruptibly(call, was_exiting))
                except BaseException as error:
                    future.set_exception(error)

        with self._closing:
            if self._closed:  # a task that a handler started has outlived its slot
                SyncToAsync.single_thread_executor.submit(run)
            else:
                self._inbox.put(run)
        return future

    def close(self) -> None:
        with self._closing:
            self._closed = True
        while not self._inbox.empty():
            self.wait(0)
