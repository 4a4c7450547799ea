"""Rate limits: a slot books each start, on the database's clock, one interval after the last start on its key.

A booking is never far ahead, so there is nothing to release when a run stops. A step whose next start is further off
holds no slot and no booking: it sets a timer. Steps that share a key and a rate set theirs one after another.
"""

import math
import time
from typing import NamedTuple

from ...definition.options import Options
from ...records.refs import digest
from ...records.runs import RunEvent, RunEventKind, StepRun
from ...store import Reader, Store, Transaction, UnlockedWrites

# The longest that a slot waits for its first booked start, and the most time that one booking covers after that.
LOOKAHEAD = 0.06
_BOOKING_SECONDS = 0.025
# A step's timer goes off this much before its start, for the wake-up to reach a slot.
WAKE_EARLY = 0.045
# Starts are booked a little further apart than the limit asks. Half of that room is for starts that come late,
# which therefore cannot crowd a window; the other half is for what no clock here can see.
_HEADROOM = 1.05
_LATENESS = 0.025


class Booking(NamedTuple):
    """Evenly spaced starts, on this machine's monotonic clock."""

    first: float
    interval: float
    asked_at: float = 0  # when its statement was sent, after any wait for a connection

    def seconds_until(self, position: int) -> float:
        return self.first + position * self.interval - time.monotonic()

    def is_missed(self, position: int) -> bool:
        """Whether starting now could crowd the starts that others have booked."""
        return self.interval > 0 and -self.seconds_until(position) > _LATENESS * max(self.interval, 1)


def interval(options: Options, is_enforced: bool) -> float | None:
    """Seconds from one start to the next, or None if starts need no booking."""
    return options.start_interval * _HEADROOM if is_enforced and options.start_interval is not None else None


def starts_in_a_booking(interval: float | None) -> float:
    return int(_BOOKING_SECONDS / interval) + 1 if interval else math.inf


def starts_at_once(options: Options, interval: float | None) -> float:
    """The most calls that a slot may take together. One that has a cost is paid for just before it starts."""
    return 1 if options.cost else starts_in_a_booking(interval)


def _key(step: StepRun, options: Options) -> str:
    if options.rate_key:
        return digest("rate", options.rate_key)
    return digest(step.key, options.defined_rate or str(options.rate_limit))


def _queue_prefix(rate_key: str) -> str:
    return digest(rate_key)[:24]


def queue_name(options: Options) -> str | None:
    """Shared by the steps that take turns with this one."""
    return options.rate_key and _queue_prefix(options.rate_key) + digest(str(options.start_interval))[:16]


def next_start(reader: Reader, step: StepRun, options: Options, interval: float | None) -> float:
    if interval is None:
        return 0
    last_start, held = reader.rate_limit(_key(step, options))
    return float(max(last_start + interval, held))


def held_until(reader: Reader, step: StepRun, options: Options) -> float:
    return float(reader.rate_limit(_key(step, options))[1])


def book(store: Store, step: StepRun, options: Options, interval: float, count: int) -> Booking | None:
    """None if the first of these starts is too far off."""

    def ask(db: UnlockedWrites) -> tuple[float, float | None]:
        return time.monotonic(), db.book_starts(_key(step, options), interval, count, LOOKAHEAD)

    asked_at, wait = store.write_unlocked(ask, autocommit=True)
    return None if wait is None else Booking(time.monotonic() + wait, interval, asked_at)


def hold_back(store: Store, step: StepRun, options: Options, seconds: float) -> None:
    """Let nothing that shares this limit start for `seconds`."""
    store.write_unlocked(lambda db: db.hold_starts(_key(step, options), seconds))


def lift_hold(db: Transaction, step: StepRun, options: Options, ends_by: float) -> None:
    """A hold that lasts longer was asked for by another branch, and stays."""
    if db.lift_hold(_key(step, options), ends_by) and options.rate_key:
        db.tell_rate_queues(_queue_prefix(options.rate_key), RunEvent(RunEventKind.EARLIER_TURN, step.run_id, db.now()))
