"""Hooks into a Celery worker: start the sweeper, notice a dead pool process, and revoke messages."""

import logging
import os
import tempfile
import time
from typing import IO, Any

from celery import bootsteps, signals
from celery.concurrency.prefork import TaskPool as PreforkPool
from celery.worker import state as worker_state
from celery.worker.control import control_command
from celery.worker.request import Request

from .. import threads
from ..backend import get_backend
from ..transport.broker import REVOKE_COMMAND, celery_app
from .process import holder_name, this_process

logger = logging.getLogger("queuety")

_LAST_SWEEP_SECONDS = 2


class _Election:
    """Chooses one process of a prefork pool to sweep: whichever holds a lock on a file that they all inherit."""

    def __init__(self) -> None:
        self.parent: int | None = None
        self.ballot: IO[bytes] | None = None

    def is_won(self) -> bool:
        if self.ballot is None:  # spawned, not forked: all sweep, which is safe
            return True
        try:
            os.lockf(self.ballot.fileno(), os.F_TLOCK, 0)
        except OSError:
            return False
        return True


_election = _Election()


class Sweeping(bootsteps.StartStopStep):
    requires = ("celery.worker.components:Pool",)

    def create(self, parent: Any) -> None:
        _election.parent = os.getpid()
        if isinstance(parent.pool, PreforkPool) and hasattr(os, "lockf"):
            _election.ballot = tempfile.TemporaryFile()  # noqa: SIM115 (open for the worker's life)

    def start(self, parent: Any) -> None:
        if not isinstance(parent.pool, PreforkPool):
            this_process(parent.app).start_sweeping(lambda: True)
        elif getattr(parent, "autoscaler", None) and not parent.autoscaler.min_concurrency:
            # A thread in the forking parent is unsafe, so with no process nothing would see a timer come due.
            logger.info("Autoscale will keep one process, to sweep for workflows.")
            parent.autoscaler.update(min=1)

    def stop(self, parent: Any) -> None:
        if not isinstance(parent.pool, PreforkPool):
            this_process(parent.app).stop_sweeping()

    terminate = stop


@signals.worker_init.connect
def _add_bootstep(sender: Any, **_: Any) -> None:
    _election.parent = os.getpid()
    sender.app.steps["worker"].add(Sweeping)


@signals.worker_process_init.connect
def _start_in_pool_process(**_: Any) -> None:
    if os.getpid() != _election.parent:  # the solo pool sends this signal too
        this_process(celery_app()).start_sweeping(_election.is_won)


@signals.worker_process_shutdown.connect
def _sweep_before_leaving(**_: Any) -> None:
    """With `max_tasks_per_child` and quick tasks, no process may live long enough to finish a sweep otherwise."""
    if _election.ballot is None or threads.is_exiting() or not _election.is_won():
        return
    # The file's time is that of the last such sweep, so that most processes can leave at once.
    ballot = _election.ballot.fileno()
    if abs(time.time() - os.fstat(ballot).st_mtime) >= get_backend().settings.sweep_seconds:
        this_process(celery_app()).sweep_now(_LAST_SWEEP_SECONDS)
        os.utime(ballot)


@control_command(name=REVOKE_COMMAND, visible=False)
def _revoke(state: Any, task_ids: list[str], **_: Any) -> None:
    worker_state.revoked.update(task_ids)


class BranchRequest(Request):
    """Runs in the worker's main process, which learns of a child's death long before a lease ends."""

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> None:
        self._give_up_claims()
        super().on_failure(exc_info, *args, **kwargs)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self._give_up_claims()
        super().on_timeout(soft, timeout)

    def _give_up_claims(self) -> None:
        backend = get_backend()
        holder = holder_name(int(self.worker_pid or os.getpid()))
        try:
            backend.background_store.read(lambda reader: reader.mark_lost(self.id, holder))
        except Exception as error:
            logger.warning("Could not record a lost task (%s). Its lease will run out instead.", error)
        finally:
            backend.close_idle(0)  # this process forks
