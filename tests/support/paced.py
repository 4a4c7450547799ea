"""Handlers that note when they start, and a check of those times against a rate."""

from .controlled import Member, act
from .ledger import Ledger

# On a busy machine a process can be put aside between its last look at the clock and the handler's first line.
PREEMPTION = 0.15


def assert_never_above(times, per_second):
    """In no stretch of time, short or long."""
    ahead = [number / per_second - (time - times[0]) for number, time in enumerate(times)]
    assert max(ahead[later] - min(ahead[:later]) for later in range(1, len(ahead))) < PREEMPTION


def start_times(*runs):
    return sorted(entry.time for entry in Ledger().entries("start") if entry.run in runs)


def act_on_chunk(state, items):
    act(state, {}, None)


class First(Member):
    options = {"rate_limit": "2/s"}


class Second(First):
    pass


class Third(First):
    pass
