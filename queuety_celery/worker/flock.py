"""Running an async handler's branches side by side, on one event loop in one slot."""

import asyncio
import time
from typing import NamedTuple

from asgiref.sync import async_to_sync, sync_to_async
from celery.exceptions import SoftTimeLimitExceeded

from .. import threads
from ..backend import get_backend
from ..definition.steps import Call
from ..errors import Interrupted
from ..records import Held, Outcome, Report
from . import failures, interrupts
from .hand import Hand
from .job import Job
from .keeper import notice_cancellation
from .line import Line

_LOOK_SECONDS = 0.04
_ASK_AGAIN_SECONDS = 0.5
# A slot that stops taking work stands part idle until its slowest branch ends, so its slice grows with that.
_LONGEST_SLICE = 60


class _Flight(NamedTuple):
    hand: Hand
    held: Held
    started: float


class Flock:
    def __init__(self, line: Line, job: Job, hand: Hand) -> None:
        self._line = line
        self._job = job
        self._latest = hand
        self._grant = hand.grant
        self._flights: dict[asyncio.Task[Outcome | None], _Flight] = {}
        self._cancelled: set[asyncio.Task[Outcome | None]] = set()
        self._out_of_time = False

    def run(self) -> Hand | None:
        """Run this claim and later ones of the same step; give the first claim of another."""
        if threads.is_green():
            outcomes = tuple(
                self._job.failed(failures.async_on_gevent(), self._latest, held) for held in self._grant.held
            )
            return self._line.report([Report(self._grant.token, outcomes)])
        with interrupts.soft_time_limit_calls(self._run_out_of_time):
            # async_to_sync brings the handlers' ORM calls back to this thread, whose connections Celery looks after.
            return async_to_sync(self._fly)(self._items(self._latest))

    def _run_out_of_time(self) -> None:
        self._out_of_time = self._line.closed = True

    def _items(self, hand: Hand) -> list[str]:
        return [self._job.item_text(held.branch) for held in hand.grant.held]

    async def _fly(self, items: list[str]) -> Hand | None:
        # A task of its own, because an exchange may queue behind a handler's slow ORM call.
        canceller = asyncio.create_task(self._cancel_unwanted())
        self._launch(self._latest, items)
        ask_at = time.monotonic() + self._seconds_until_more(was_served=True)
        while True:
            pause = min(ask_at - time.monotonic(), _ASK_AGAIN_SECONDS) if self._can_take_more() else _ASK_AGAIN_SECONDS
            done, _ = await asyncio.wait(self._flights, timeout=max(pause, 0), return_when=asyncio.FIRST_COMPLETED)
            self._stretch_slice()
            reports = self._land(done)
            if not (reports or (self._can_take_more() and time.monotonic() >= ask_at)):
                continue
            hand, items = await sync_to_async(self._exchange)(reports, len(self._flights))
            if hand and items:
                self._launch(hand, items)
            elif not self._flights:
                canceller.cancel()
                return hand
            ask_at = time.monotonic() + self._seconds_until_more(was_served=hand is not None)

    def _can_take_more(self) -> bool:
        return len(self._flights) < self._grant.call.options.per_slot and self._line.wants_more

    def _seconds_until_more(self, *, was_served: bool) -> float:
        grant = self._latest.grant
        if not (grant.visit.untaken or grant.visit.queued):
            return _ASK_AGAIN_SECONDS
        if grant.booking and grant.booking.interval:
            return max(grant.booking.seconds_until_more(), _LOOK_SECONDS)
        return 0 if was_served else _ASK_AGAIN_SECONDS

    def _exchange(self, reports: list[Report], flying: int) -> tuple[Hand | None, list[str]]:
        line, station = self._line, self._line.station

        def room(call: Call) -> int:
            return min(station.pace.size(call), call.options.per_slot - flying) if flying else station.pace.size(call)

        line.closed |= self._job.fatal is not None
        if not station.inline:
            get_backend().connection_tidier()(0, False)
        hand = line.report(reports, only_visit=self._grant.visit.number if flying else None, size=room)
        if hand and not station.still_wants(hand):
            hand = line.exchange([hand.final_report()], ask=None)
        if flying and hand is None and station.keeper is None:  # nobody else will notice a decided race
            notice_cancellation(station.engine.store, {flight.hand for flight in self._flights.values()})
        return hand, self._items(hand) if hand and self._job.serves(hand.grant) else []

    def _launch(self, hand: Hand, items: list[str]) -> None:
        self._latest = hand
        for position, held in enumerate(hand.grant.held):
            task = asyncio.create_task(self._attempt(hand, position, held, items[position]))
            self._flights[task] = _Flight(hand, held, time.monotonic())

    async def _attempt(self, hand: Hand, position: int, held: Held, item_text: str) -> Outcome | None:
        if hand.grant.booking:
            await asyncio.sleep(hand.seconds_to_start(position))
            if hand.grant.booking.is_missed(position):
                return None
        return await self._job.attempt_async(hand, held, item_text)

    def _stretch_slice(self) -> None:
        if self._grant.call.options.per_slot > 1:
            longest = time.monotonic() - next(iter(self._flights.values())).started
            self._line.stretch(longest, _LONGEST_SLICE)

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

    async def _cancel_unwanted(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            for task, flight in self._flights.items():
                # Only once, so that a `finally` block may await.
                if (flight.hand.lost or self._out_of_time) and task not in self._cancelled:
                    flight.hand.cancelled_by = Interrupted if flight.hand.lost else SoftTimeLimitExceeded
                    self._cancelled.add(task)
                    task.cancel()
