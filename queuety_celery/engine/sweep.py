"""Finding work that is due, lost or unannounced. Any number of sweepers may run at once."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ..errors import DatabaseUnavailable, RunNotFound
from ..host import get_host
from ..publish import Broker
from .announce import resend
from .core import Engine
from .count import reap
from .turn import Turn

logger = logging.getLogger("queuety")

_CHUNK = 500
_FIRST_PROBE_SECONDS = 2
_LAST_PROBE_SECONDS = 600


@dataclass(slots=True)
class Swept:
    reaped: int = 0  # claims of lost workers
    due: int = 0  # runs with a timer or a letter
    resent: int = 0  # runs whose messages were replaced
    more: bool = False


class _Probe(NamedTuple):
    next_at: float
    interval: float


class Sweeper:
    def __init__(self, engine: Engine, broker: Broker) -> None:
        self._engine = engine
        self._store = engine.store
        self._broker = broker
        self._probes: dict[str, _Probe] = {}
        self._broker_is_down = False

    def sweep(self) -> Swept:
        swept = Swept()
        self.sweep_database(swept)
        self.sweep_queues(swept)
        return swept

    def sweep_database(self, swept: Swept) -> None:
        expired = self._store.read(lambda reader: reader.expired_claims(_CHUNK))
        # After an outage the sweeper can reach the database before the keepers do, so they get time to renew.
        if unmarked := [claim.token for claim in expired if not claim.overdue]:
            grace = max(get_host().settings.renewal_seconds, 1)
            self._store.read(lambda reader: reader.mark_overdue(unmarked, grace))
        for claim in expired:
            if claim.overdue:
                swept.reaped += self._try(claim.run_id, partial(reap, token=claim.token))
        due = self._store.read(lambda reader: reader.due_runs(_CHUNK))
        tended = sum(self._try(run_id, lambda turn: True) for run_id in due)
        swept.due += tended
        swept.more |= tended >= _CHUNK // 2

    def sweep_queues(self, swept: Swept) -> None:
        """A lost message and a queued one look alike, so resend only on evidence.

        If the queue is empty, ours was lost or is in a busy worker's prefetch. If it is not, a probe joins it:
        whatever was sent before the probe and has not started when it does is not coming.
        """
        routes = self._store.read(lambda reader: reader.stale_routes())
        self._probes = {route: probe for route, probe in self._probes.items() if route in routes}
        for route in routes:
            cutoff = self._store.read(lambda reader: reader.now())
            try:
                is_empty = not self._broker.depth(route)
                if not is_empty:
                    self._probe(route, cutoff)
            except Exception as error:
                if not self._broker_is_down:
                    logger.warning("Could not check a queue (%r). Waiting runs will be announced later.", error)
                self._broker_is_down = True
                continue
            self._broker_is_down = False
            if is_empty:
                self.resend(route, cutoff, swept)

    def resend(self, route: str, cutoff: float, swept: Swept) -> None:
        stale = self._store.read(lambda reader: reader.stale_runs(route, cutoff, _CHUNK))
        resent = sum(self._try(run_id, partial(resend, route=route, cutoff=cutoff)) for run_id in stale)
        swept.resent += resent
        if resent and len(stale) == _CHUNK:
            self._broker.probe(route, cutoff)

    def _probe(self, route: str, cutoff: float) -> None:
        now = time.monotonic()
        probe = self._probes.setdefault(route, _Probe(now + _FIRST_PROBE_SECONDS, _FIRST_PROBE_SECONDS))
        if probe.next_at <= now:
            interval = min(probe.interval * 2, _LAST_PROBE_SECONDS)
            self._probes[route] = _Probe(now + interval, interval)
            self._broker.probe(route, cutoff)

    def _try(self, run_id: int, action: Callable[[Turn], bool]) -> bool:
        """One run that is locked or broken must not keep the others waiting."""
        try:
            return self._engine.turn(run_id, action, wait=False)
        except RunNotFound:
            return False
        except DatabaseUnavailable:
            raise
        except Exception:
            logger.exception("Could not sweep run %s.", run_id)
            return False
