"""What a slot needs from its surroundings: a worker's process, or the caller's own thread."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

from ..backend import ConnectionCare, get_backend
from ..engine.engine import Engine
from ..engine.transaction import Effects
from ..records.ranges import Report
from ..store import Reader
from ..transport.messages import WakeUp
from ..values.cache import Cache
from .batch_sizing import BatchSizer
from .failures.failure_log import FailureLog
from .lease import Lease
from .threads.watchdog import Watchdog

T = TypeVar("T")


class WorkerContext:
    """Owns what the slots of one process share. As it stands it suits a single thread, which is `inline.Inline`.

    `process.WorkerProcess` adds the background threads.
    """

    holder = "inline"  # names the process in its leases
    pool_size = 1  # the slots of its worker
    missing_handler_patience: float = 0  # seconds for which a handler may be missing before its step fails
    loads_in_any_thread = False  # False if only the slot's own thread can see the stored values
    stores_results = True  # whether a task that is a branch writes to the result backend

    def __init__(self, engine: Engine, batch_sizer: BatchSizer) -> None:
        self.engine = engine
        self.batch_sizer = batch_sizer
        self.leases: set[Lease] = set()
        self.cache = Cache()
        self.tracers: dict[object, Any] = {}  # by Celery task
        self.failure_log = FailureLog()
        self.watchdog = Watchdog()
        self.schema = cache(lambda: self.read(lambda reader: reader.schema()))

    def read(self, work: Callable[[Reader], T]) -> T:
        return self.patiently(lambda: self.engine.store.read(work))

    def patiently(self, work: Callable[[], T]) -> T:
        """Call `work`, which uses the database. A worker calls it again if that is out of reach."""
        return work()

    def hold(self, lease: Lease) -> None:
        """Keep the lease alive, and its `cannot_count` and `cancelled` up to date, until it is released."""
        self.leases.add(lease)

    def release(self, lease: Lease) -> None:
        self.leases.discard(lease)

    def report_interim(self, lease: Lease, report: Callable[[], Report]) -> None:
        """Let other slots, if any, have what is not running of a lease. The watchdog calls it, so it must not block."""

    def process_soon(self, run_id: int, step_number: int | None, *, resend: bool = False) -> None:
        """Take over a decision for which a slot could not get the run's lock, or else leave it to the workers."""

    def send(self, wake_up: WakeUp) -> None:
        self.engine.deliver(Effects(wake_ups=[wake_up]))

    def on_engine_error(self, run_id: int, error: Exception) -> None:
        self.engine.put_off(run_id, error)

    def on_handler_error(self, error: BaseException) -> None:
        """Lets `drain()` see a failed assertion."""

    def connection_care(self) -> AbstractContextManager[ConnectionCare]:
        """Looks after the handlers' database connections for as long as a slot works."""
        return get_backend().care_for_callers_connections()
