"""Running an async handler's branches side by side, on one event loop in one slot."""

import asyncio
import time
from typing import NamedTuple

from asgiref.sync import async_to_sync, sync_to_async

from .. import native
from ..errors import PermanentError
from ..host import get_host
from ..records import Held, Outcome, Report
from ..steps import Call
from .hand import Hand
from .job import Job
from .line import Line

_LOOK_SECONDS = 0.04
_ASK_AGAIN_SECONDS = 0.5
# A slot that stops taking work stands part idle until its slowest branch ends, so its slice grows with that.
_SLICE_PER_ATTEMPT = 5
_LONGEST_SLICE = 60


class _Flight(NamedTuple):
    hand: Hand
    held: Held
    started: float


class Flock:
    def __init__(self, line: Line, job: Job, hand: Hand) -> None:
        self._line = line
        self._job = job
        self._first = hand
        self._grant = hand.grant
        self._flights: dict[asyncio.Task[Outcome | None], _Flight] = {}
        self._cancelled: set[asyncio.Task[Outcome | None]] = set()

    def run(self) -> Hand | None:
        """Run this claim and later ones of the same step; give the first claim of another."""
        if native.is_green():
            refusal = PermanentError("A gevent worker cannot run async handlers. Use queue= to send them elsewhere.")
            outcomes = tuple(self._job.failed(refusal, held) for held in self._grant.held)
            return self._line.report([Report(self._grant.token, outcomes)])
        # async_to_sync brings the handlers' ORM calls back to this thread, whose connections Celery looks after.
        return async_to_sync(self._fly)(self._items(self._first))

    def _items(self, hand: Hand) -> list[str]:
        return [self._job.item_text(held.branch) for held in hand.grant.held]

    async def _fly(self, items: list[str]) -> Hand | None:
        self._launch(self._first, items)
        ask_at = 0.0
        while True:
            done, _ = await asyncio.wait(self._flights, timeout=_LOOK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            self._stretch_slice()
            reports = self._land(done)
            self._cancel_losers()
            has_room = len(self._flights) < self._grant.call.options.per_slot
            if not (reports or (has_room and self._line.wants_more and time.monotonic() >= ask_at)):
                continue
            hand, items = await sync_to_async(self._exchange)(reports, len(self._flights))
            if hand and items:
                self._launch(hand, items)
            elif not self._flights:
                return hand
            ask_at = 0 if hand or self._grant.booking else time.monotonic() + _ASK_AGAIN_SECONDS

    def _exchange(self, reports: list[Report], flying: int) -> tuple[Hand | None, list[str]]:
        line, station = self._line, self._line.station

        def room(call: Call) -> int:
            return min(station.pace.size(call), call.options.per_slot - flying) if flying else station.pace.size(call)

        line.closed |= self._job.fatal is not None
        if not station.inline:
            get_host().connection_tidier()(0, False)
        hand = line.report(reports, only_visit=self._grant.visit.number if flying else None, size=room)
        return hand, self._items(hand) if hand and self._job.serves(hand.grant) else []

    def _launch(self, hand: Hand, items: list[str]) -> None:
        for position, held in enumerate(hand.grant.held):
            task = asyncio.create_task(self._attempt(hand, position, held, items[position]))
            self._flights[task] = _Flight(hand, held, time.monotonic())

    async def _attempt(self, hand: Hand, position: int, held: Held, item_text: str) -> Outcome | None:
        if booking := hand.grant.booking:
            due = booking.first + position * booking.interval
            await asyncio.sleep(due - time.monotonic())
            if booking.interval and time.monotonic() > due + self._line.lateness:
                self._line.lateness *= 2 if position == 0 else 1
                return None
        return await self._job.attempt_async(hand, held, item_text)

    def _stretch_slice(self) -> None:
        longest = time.monotonic() - min(flight.started for flight in self._flights.values())
        if self._grant.call.options.per_slot > 1:
            stretched = min(longest * _SLICE_PER_ATTEMPT, _LONGEST_SLICE)
            self._line.slice_seconds = max(self._line.slice_seconds, stretched)

    def _land(self, done: set[asyncio.Task[Outcome | None]]) -> list[Report]:
        outcomes: dict[Hand, list[Outcome]] = {}
        for task in [task for task in self._flights if task in done]:
            own = outcomes.setdefault(self._flights.pop(task).hand, [])
            self._cancelled.discard(task)
            if not task.cancelled() and (outcome := task.result()):
                own.append(outcome)
        reports = []
        for hand, own in outcomes.items():
            keep = frozenset(flight.held.branch for flight in self._flights.values() if flight.hand is hand)
            reports.append(Report(hand.grant.token, tuple(own), keep, places=len(keep)))
        return reports

    def _cancel_losers(self) -> None:
        for task, flight in self._flights.items():
            # Only once, so that a `finally` block may await.
            if flight.hand.lost and task not in self._cancelled:
                self._cancelled.add(task)
                task.cancel()
