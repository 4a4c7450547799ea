"""What a slot needs from its surroundings: a worker's process, or the caller's own thread."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import TypeVar

from ..backend import ConnectionCare
from ..engine.engine import Engine
from ..records import Report
from ..store import Reader
from ..transport.messages import WakeUp
from ..values.cache import Cache
from .batch_sizing import BatchSizer
from .failures.failure_log import FailureLog
from .lease import Assignment, Lease
from .threads.watchdog import Watchdog

T = TypeVar("T")


class WorkerContext(ABC):
    """Owns what the slots of one process share. `process.WorkerProcess` and `inline.Inline` implement it."""

    holder: str  # names the process in its leases
    pool_size: int = 1  # the slots of its worker
    missing_handler_patience: float  # seconds for which a handler may be missing before its step fails
    loads_in_any_thread: bool  # False if only the slot's own thread can see the stored values

    def __init__(self, engine: Engine, batch_sizer: BatchSizer) -> None:
        self.engine = engine
        self.batch_sizer = batch_sizer
        self.cache = Cache()
        self.failure_log = FailureLog()
        self.watchdog = Watchdog()
        self.schema = cache(lambda: self.read(lambda reader: reader.schema()))

    def read(self, work: Callable[[Reader], T]) -> T:
        return self.patiently(lambda: self.engine.store.read(work))

    @abstractmethod
    def patiently(self, work: Callable[[], T]) -> T:
        """Call `work`, which uses the database, and again if that is out of reach."""

    @abstractmethod
    def assignment(self, generation: str | None, load: Callable[[], Assignment]) -> Assignment:
        """The step run that wake-ups of this generation are for."""

    @abstractmethod
    def hold(self, lease: Lease) -> None:
        """Keep the lease alive, and its `lost` and `cancelled` up to date, until it is released."""

    @abstractmethod
    def release(self, lease: Lease) -> None: ...

    @abstractmethod
    def report_interim(self, lease: Lease, report: Callable[[], Report]) -> None:
        """Have the part of a lease that is not running counted. It must not block, since the watchdog calls it."""

    @abstractmethod
    def process_soon(self, run_id: int, step_number: int | None, *, resend: bool = False) -> None:
        """Take over a decision for which a slot could not get the run's lock."""

    @abstractmethod
    def send(self, wake_up: WakeUp) -> None: ...

    @abstractmethod
    def on_engine_error(self, run_id: int, error: Exception) -> None:
        """Put the run off, or raise."""

    @abstractmethod
    def on_handler_error(self, error: BaseException) -> None: ...

    @abstractmethod
    def connection_care(self) -> AbstractContextManager[ConnectionCare]:
        """Looks after the handlers' database connections for as long as a slot works."""
