"""Finding work that is due, lost or unannounced. Any number of sweepers may run at once."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..backend import get_backend
from ..errors import DatabaseUnavailable, RunNotFound
from ..store import Transaction
from ..transport.broker import Broker
from ..values.refs import digest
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


def _book_probe(tx: Transaction, route: str, now: float) -> bool:
    """Whether a probe is due. Each waits as long again as the route's oldest run had when the last one went.

    The time of the last is in the database, so that all sweepers share it and a short-lived one knows it.
    """
    oldest = [tx.run(run_id) for run_id in tx.stale_runs(route, now, 1)]
    if not (oldest and oldest[0] and (since := oldest[0].stale_at)):
        return False
    budget = tx.lock_budget(digest("probe", route))
    last = max(budget.next_start, since)
    if now < last + min(max(last - since, _FIRST_PROBE_SECONDS), _LAST_PROBE_SECONDS):
        return False
    budget.next_start = now
    return True


class Sweeper:
    def __init__(self, engine: Engine, broker: Broker) -> None:
        self._engine = engine
        self._store = engine.store
        self._broker = broker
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
            grace = max(get_backend().settings.renewal_seconds, 1)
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
        for route in self._store.read(lambda reader: reader.stale_routes()):
            cutoff = self._store.read(lambda reader: reader.now())
            try:
                is_empty = self._broker.depth(route) == 0
                if not is_empty and self._store.write(partial(_book_probe, route=route, now=cutoff)):
                    self._broker.probe(route, cutoff)
            except DatabaseUnavailable:
                raise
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
