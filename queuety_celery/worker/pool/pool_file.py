"""The file through which a worker's processes elect a sweeper, and hear of its queues and of lost and waiting tasks.

The main process learns first that a pool process is dead or is about to be killed. It must not wait for the database,
whose lock that process may hold, and a thread is unsafe in a process that forks. So it writes the task down here.
"""

import atexit
import contextlib
import json
import os
import struct
import tempfile
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ... import threads

_PATH_VARIABLE = "QUEUETY_POOL_FILE"

# Three numbers and a pair, each with one writer, then a ring of tasks, and then the queues and the runs.
_NUMBER = struct.Struct("q")
_WRITTEN, _HANDLED, _LAST_SWEEP, _WAITING = (position * _NUMBER.size for position in range(4))
_PAIR = struct.Struct("qd")
_RING = _WAITING + _PAIR.size
_RECORD = struct.Struct("qb120p")
_RING_SIZE = 1024
_QUEUES = _RING + _RING_SIZE * _RECORD.size
_QUEUES_BYTES = 1024 * 1024


class LostTask(NamedTuple):
    task_id: str  # of a branch task, or the ticket of a task that is a branch
    pid: int  # 0 if it had not started
    loss: int = 0  # with a ticket, a `TaskLoss`


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.unlink(path)


class PoolFile:
    """One process's handle on the file. Without one, as on Windows, all processes sweep and leases run out."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._writing = threads.new_lock()

    def create(self, *, inherited: bool) -> None:
        """Call in the main process, before the pool starts. Processes that are spawned inherit no open files."""
        if not hasattr(os, "lockf"):
            return
        self._descriptor, path = tempfile.mkstemp(prefix="queuety-pool-")
        os.ftruncate(self._descriptor, _RING)
        if inherited:
            os.unlink(path)
        else:
            os.environ[_PATH_VARIABLE] = path
            atexit.register(_remove, path, os.getpid())

    def attach(self) -> None:
        """Call in each pool process."""
        if self._descriptor is None and (path := os.environ.get(_PATH_VARIABLE)):
            with contextlib.suppress(OSError):
                self._descriptor = os.open(path, os.O_RDWR)

    def is_sweeper(self) -> bool:
        """Whether this process holds the file's lock. The first to ask gets it, and keeps it until it ends."""
        if self._descriptor is not None:
            try:
                os.lockf(self._descriptor, os.F_TLOCK, 0)
            except OSError:
                return False
        return True

    @property
    def last_sweep_ms(self) -> int:
        """When a process last swept on its way out."""
        return self._number(_LAST_SWEEP)

    @last_sweep_ms.setter
    def last_sweep_ms(self, value: int) -> None:
        self._write(_LAST_SWEEP, _NUMBER.pack(value))

    def note_waiting(self, only_run: int, seen_at: float) -> None:
        with contextlib.suppress(OSError):
            self._write(_WAITING, _PAIR.pack(only_run, seen_at))

    def waiting(self) -> tuple[int, float]:
        only_run, seen_at = _PAIR.unpack(self._read(_WAITING, _PAIR.size))
        return only_run, seen_at

    def note_work(self, queues: Collection[str], run_ids: Collection[int]) -> None:
        with contextlib.suppress(OSError):
            self._write(_QUEUES, json.dumps([sorted(queues), sorted(run_ids)]).encode() + b"\n")

    def work(self) -> tuple[list[str] | None, list[int]]:
        """The queues that the worker consumes, if its main process has said, and the runs whose tasks wait in it."""
        with contextlib.suppress(ValueError):
            queues, run_ids = json.loads(self._read(_QUEUES, _QUEUES_BYTES).partition(b"\n")[0])
            return queues, run_ids
        return None, []

    def add_lost_task(self, task: LostTask) -> None:
        # On a full disk the task's leases run out instead.
        with self._writing, contextlib.suppress(OSError):
            count = self._number(_WRITTEN)
            self._write(self._offset(count), _RECORD.pack(task.pid, task.loss, task.task_id.encode()))
            self._write(_WRITTEN, _NUMBER.pack(count + 1))

    def lost_tasks(self) -> Iterator[LostTask]:
        """For the sweeper: those that it has yet to handle. One comes again if the loop's body raises on it."""
        for number, task in self._tasks_from(self._number(_HANDLED)):
            yield task
            self._write(_HANDLED, _NUMBER.pack(number + 1))

    def is_lost(self, task: LostTask) -> bool:
        """Whether the main process has given up on the task, be that handled or not."""
        return any(task == lost for _, lost in self._tasks_from(0))

    def _tasks_from(self, first: int) -> Iterator[tuple[int, LostTask]]:
        written = self._number(_WRITTEN)
        for number in range(max(first, written - _RING_SIZE), written):
            pid, loss, task_id = _RECORD.unpack(self._read(self._offset(number), _RECORD.size))
            yield number, LostTask(task_id.decode(errors="replace"), pid, loss)

    @staticmethod
    def _offset(number: int) -> int:
        return _RING + number % _RING_SIZE * _RECORD.size

    def _number(self, offset: int) -> int:
        return int(_NUMBER.unpack(self._read(offset, _NUMBER.size))[0])

    def _read(self, offset: int, size: int) -> bytes:
        """No file reads as one in which nothing has been written."""
        return bytes(size) if self._descriptor is None else os.pread(self._descriptor, size, offset)

    def _write(self, offset: int, data: bytes) -> None:
        if self._descriptor is not None:
            os.pwrite(self._descriptor, data, offset)


pool_file = PoolFile()
