"""What slots work with: a worker process's engine and threads, or their inline stand-ins."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from celery.exceptions import SoftTimeLimitExceeded

from ..engine.core import Engine
from ..errors import DatabaseUnavailable
from ..records import RunStatus, Standing, StepStatus
from ..store import Reader
from ..values.cache import Cache
from .failure_log import FailureLog
from .hand import START_WINDOW, Hand
from .keeper import Keeper, Watchdog
from .pace import Pace

logger = logging.getLogger("queuety")
T = TypeVar("T")


@dataclass(kw_only=True)
class Station:
    engine: Engine
    atomic_engine: Engine  # on the connection that handlers use
    watchdog: Watchdog
    keeper: Keeper | None
    pace: Pace
    holder: str
    failure_log: FailureLog
    cache: Cache = field(default_factory=Cache)
    on_error: Callable[[BaseException], None] = lambda error: None

    @property
    def inline(self) -> bool:
        return self.engine.inline

    def take(self, hand: Hand) -> None:
        if self.keeper:
            self.keeper.keep(hand)
        call = hand.grant.call
        can_stall = len(hand.grant.held) > 1 and not self.inline
        if not call.handler.is_async and (can_stall or call.options.timeout or call.options.interrupt):
            self.watchdog.watch(hand)

    def release(self, hand: Hand) -> None:
        self.watchdog.release(hand)
        if self.keeper:
            self.keeper.release(hand)

    def still_wants(self, hand: Hand) -> bool:
        """Look again if getting ready, with a first import or a signal's receiver, has used up the time to start in."""
        if time.monotonic() < hand.start_by - START_WINDOW / 2:
            return True
        token = hand.grant.token
        standing = self.read(lambda reader: reader.standings([token])).get(token)
        hand.start_by = time.monotonic() + START_WINDOW
        return standing == Standing(StepStatus.OPEN, RunStatus.RUNNING)

    def patiently(self, work: Callable[[], T]) -> T:
        """Outlast a database outage: what has been done must be recorded, at no cost in attempts."""
        pause = 0.0
        while True:
            try:
                return work()
            except (DatabaseUnavailable, SoftTimeLimitExceeded) as error:
                if self.inline:
                    raise
                if pause == 0.04:
                    logger.warning("Waiting for the database: %s", error)
            time.sleep(pause)
            pause = min(pause * 2 or 0.02, 0.4)

    def read(self, work: Callable[[Reader], T]) -> T:
        return self.patiently(lambda: self.engine.store.read(work))
