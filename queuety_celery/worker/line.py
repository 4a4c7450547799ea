"""A slot's line to the engine: it reports, asks for more while its slice lasts, and tracks what it holds."""

import random
import secrets
import time
from collections.abc import Callable, Sequence

from .. import threads
from ..definition.steps import Call
from ..engine.claim import Ask, Grant
from ..engine.core import Engine, Exchange
from ..records import MissingHandler, Report
from .hand import Hand
from .pool_process import child_limits
from .station import Station

# After this long a slot goes back to Celery, so that other tasks and a shutdown get their turn.
SLICE_SECONDS = 0.25
_CLAIMS_PER_SLICE = 8


class Line:
    def __init__(self, station: Station, run_id: int, route: str | None, task_id: str, time_limit: float) -> None:
        self.station = station
        self.started = time.monotonic()
        self._slice_seconds = time_limit if station.inline else SLICE_SECONDS
        # Slots that began together would otherwise end together, and queue for the run's lock and for messages.
        self._share = random.uniform(0.5, 1)
        self.time_limit = time_limit
        self.closed = False
        self._run_id = run_id
        self._route = route
        self._task_id = task_id
        self._token = secrets.token_hex(16)
        self._hands: set[Hand] = set()

    @property
    def wants_more(self) -> bool:
        if self.closed or threads.is_exiting() or child_limits.reached():
            return False
        return time.monotonic() < self.started + min(self._slice_seconds * self._share, self.time_limit / 2)

    def stretch(self, claim_seconds: float, longest: float) -> None:
        """Let a slice hold a few claims that take this long, since ending one leaves the slot idle for a moment."""
        self._slice_seconds = max(self._slice_seconds, min(claim_seconds * _CLAIMS_PER_SLICE, longest))

    def open(self) -> Hand | None:
        return self.exchange([], ask=self._ask(None), message_id=self._task_id)

    def report(
        self,
        reports: Sequence[Report],
        *,
        only_visit: int | None = None,
        size: Callable[[Call], int] | None = None,
        missing: MissingHandler | None = None,
    ) -> Hand | None:
        ask = self._ask(only_visit) if self.wants_more else None
        return self.exchange(reports, ask=ask, size=size, missing=missing)

    def exchange(
        self,
        reports: Sequence[Report],
        *,
        ask: Ask | None,
        size: Callable[[Call], int] | None = None,
        message_id: str | None = None,
        missing: MissingHandler | None = None,
    ) -> Hand | None:
        station = self.station
        exchange = station.patiently(
            lambda: station.engine.exchange(
                self._run_id, reports, ask, size or station.pace.size, message_id=message_id, missing=missing
            )
        )
        return self.settle(reports, exchange.grant)

    def report_within(self, engine: Engine, report: Report) -> Exchange:
        """Report in the caller's own transaction. Once that has committed, call `settle`."""
        ask = self._ask(None) if self.wants_more else None
        return engine.exchange(self._run_id, [report], ask, self.station.pace.size)

    def unknown_claim(self) -> Report:
        """Gives back whatever a commit that seemed to fail may have claimed."""
        token, self._token = self._token, secrets.token_hex(16)
        return Report(token)

    def settle(self, reports: Sequence[Report], grant: Grant | None) -> Hand | None:
        ended = {report.token for report in reports if not report.places}
        for hand in [hand for hand in self._hands if hand.grant.token in ended]:
            self._hands.remove(hand)
            self.station.release(hand)
        if grant is None:
            return None
        self._token = secrets.token_hex(16)
        hand = Hand(grant)
        self._hands.add(hand)
        self.station.take(hand)
        return hand

    def hang_up(self) -> None:
        """Stop renewing whatever is still held, so that the sweeper recovers it."""
        for hand in self._hands:
            self.station.release(hand)

    def _ask(self, only_visit: int | None) -> Ask:
        return Ask(
            token=self._token,
            task_id=self._task_id,
            holder=self.station.holder,
            route=self._route,
            only_visit=only_visit,
        )
