"""The thread that talks to the broker, so that a dead broker cannot hang a web request, a slot or the sweeper."""

import atexit
import contextvars
import logging
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from celery import Celery

from .. import threads
from .broker import Broker, celery_app
from .messages import TaskMessage
from .task_messages import RecordedMessage

logger = logging.getLogger("queuety")

_CALLER_SECONDS = 0.25
# A first message also imports the transport and connects, which on a busy machine takes longer than a caller waits.
_EXIT_SECONDS = 2
_MAX_BACKLOG = 10_000


class _Job(NamedTuple):
    app: Celery
    context: contextvars.Context  # so that tracing sees the caller
    work: Callable[[Broker], object]
    done: threads.AutoResetEvent


class Publisher:
    """Owns this process's outbound thread for the broker, its connections, and the jobs that wait for it."""

    def __init__(self) -> None:
        self._reset()
        atexit.register(self.flush)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        # A forked child must neither use nor close its parent's sockets, so it keeps them alive.
        self._inherited = vars(self).copy()
        self._jobs: deque[_Job] = deque(maxlen=_MAX_BACKLOG)
        self._brokers: dict[Celery, Broker] = {}
        self._healthy = True
        self._complained = False
        self._loop = threads.Loop("publisher", self._do_jobs)

    def publish(self, messages: Sequence[TaskMessage], revoked_groups: Sequence[str] = (), *, wait: bool) -> None:
        def send(broker: Broker) -> None:
            if messages:
                broker.send_tasks(messages)
            if revoked_groups:
                broker.revoke(revoked_groups)

        if messages or revoked_groups:
            self._send(send, wait=wait)

    def publish_recorded(self, messages: Sequence[RecordedMessage], *, wait: bool) -> None:
        if messages:
            self._send(lambda broker: broker.send_recorded(messages), wait=wait)

    def _send(self, work: Callable[[Broker], object], *, wait: bool) -> None:
        """Waiting a moment lets a short-lived script get its messages out before it exits."""
        done = self.submit(work)
        if wait and self._healthy and not done.wait(_CALLER_SECONDS):
            self._healthy = False

    def submit(self, work: Callable[[Broker], object]) -> threads.AutoResetEvent:
        job = _Job(celery_app(), contextvars.copy_context(), work, threads.AutoResetEvent())
        self._jobs.append(job)
        self._loop.wake()
        return job.done

    def flush(self) -> None:
        """Wait a moment for the jobs so far, before the process ends."""
        if (self._brokers or self._jobs) and not self._complained:
            self.submit(lambda broker: None).wait(_EXIT_SECONDS)

    def _do_jobs(self) -> None:
        while self._jobs:
            job = self._jobs.popleft()
            broker = self._brokers.get(job.app) or self._brokers.setdefault(job.app, Broker(job.app))
            try:
                job.context.run(job.work, broker)
            except Exception as error:
                if not self._complained:
                    logger.warning("Could not publish to the broker (%r). Workers will find the work later.", error)
                self._healthy, self._complained = False, True
            else:
                self._healthy, self._complained = True, False
            job.done.set()


publisher = Publisher()
