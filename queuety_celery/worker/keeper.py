"""The threads that look after a process's claims while its slots are busy in handlers."""

import contextlib
import logging
import time
from collections.abc import Callable, Collection

from .. import threads
from ..backend import get_backend
from ..errors import AttemptTimeout, DatabaseUnavailable, Interrupted
from ..records import Failed, Held, StepStatus
from ..store import Store
from . import failures, interrupts
from .failure_log import FailureLog
from .hand import Hand
from .interrupts import Guard

logger = logging.getLogger("queuety")

_WATCH_SECONDS = 0.01
_CHECK_SECONDS = 0.25
# How long a handler gets to unwind from its timeout before the failure is recorded without it.
_UNWIND_SECONDS = 0.1


class Watchdog:
    """Notices stalled batches and attempts to stop. It never waits for the database."""

    def __init__(self, flush: Callable[[Hand], None], failure_log: FailureLog) -> None:
        self._flush = flush
        self._failure_log = failure_log
        self._hands: set[Hand] = set()
        self._last_used = 0.0
        self._asleep = True
        self._loop = threads.Loop("watchdog", self._tick)

    def watch(self, hand: Hand) -> None:
        self._hands.add(hand)
        self._last_used = time.monotonic()
        if self._asleep:
            self._loop.wake()

    def release(self, hand: Hand) -> None:
        self._hands.discard(hand)

    def stop(self) -> None:
        self._loop.stop()

    def _tick(self) -> float | None:
        # Set before looking, so that a hand added meanwhile rings the bell.
        self._asleep = True
        now = time.monotonic()
        if not self._hands and now > self._last_used + 1:
            return None
        self._asleep = False
        for hand in self._hands.copy():
            if hand.running:
                self._inspect(hand, now)
        return _WATCH_SECONDS

    def _inspect(self, hand: Hand, now: float) -> None:
        grant = hand.grant
        with hand.mutex:
            held, guard = hand.running, hand.guard
            if held is None:
                return
            flush = len(grant.held) > 1 and not hand.stalled and now > hand.start_by
            if guard and guard.stop is None:
                if now > guard.deadline:
                    guard.stop = failures.timed_out(grant.call.options.timeout)
                elif hand.lost and grant.call.options.interrupt:
                    guard.stop = Interrupted("another branch has decided the step")
            hand.stalled |= flush
        if flush:
            self._flush(hand)
        if guard and guard.stop:
            interrupts.send(guard)
            if isinstance(guard.stop, AttemptTimeout) and now > guard.deadline + _UNWIND_SECONDS and not hand.timed_out:
                self._give_up(hand, held, guard)

    def _give_up(self, hand: Hand, held: Held, guard: Guard) -> None:
        """Record the timeout of a handler that is still running. It keeps its place until it returns."""
        error = failures.timed_out(hand.grant.call.options.timeout).with_traceback(interrupts.whereabouts(guard))
        outcome = failures.outcome_of(error, held.branch, held.deferrals)
        assert isinstance(outcome, Failed)
        with hand.mutex:
            if hand.guard is not guard or guard.ended or hand.timed_out:
                return
            hand.timed_out = hand.stalled = True
            hand.outcomes.append(outcome)
        self._flush(hand)
        self._failure_log.record(error, outcome.failure, hand.attempt_info(held))


class Keeper:
    """Renews leases and notices cancellation. It takes no run's lock, so a stuck run cannot cost a lease."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._hands: set[Hand] = set()
        self._asleep = True
        self._loop = threads.Loop("keeper", self._tick)

    def keep(self, hand: Hand) -> None:
        self._hands.add(hand)
        if self._asleep:
            self._loop.wake()

    def release(self, hand: Hand) -> None:
        self._hands.discard(hand)

    def _tick(self) -> float | None:
        self._asleep = True
        if not self._hands:
            return None
        self._asleep = False
        now = time.monotonic()
        renewal = get_backend().settings.renewal_seconds
        pause = min(_CHECK_SECONDS, renewal / 2)
        hands = {hand.grant.token: hand for hand in self._hands.copy() if now > hand.taken_at + pause}
        with contextlib.suppress(DatabaseUnavailable):
            if any(now > hand.renewed_at + renewal for hand in hands.values()):
                self._store.read(lambda reader: reader.renew(hands, get_backend().settings.lease_seconds))
                for hand in hands.values():
                    hand.renewed_at = now
            if hands:
                notice_cancellation(self._store, hands.values())
        return pause


def notice_cancellation(store: Store, hands: Collection[Hand]) -> None:
    standings = store.read(lambda reader: reader.standings([hand.grant.token for hand in hands]))
    for hand in hands:
        standing = standings.get(hand.grant.token)
        hand.lost = standing is None or standing.step is StepStatus.SUCCEEDED
        hand.cancelled = standing is None or standing.step in (StepStatus.SUCCEEDED, StepStatus.CANCELLED)
