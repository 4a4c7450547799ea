"""Handlers for the fan-out controls. They follow the scripts of `handlers`, note "finally" as they leave, and add:

write: points       first create an Account with that many
defer: [n, seconds] raise RetryAfter in the first n starts
query: seconds      sleep inside PostgreSQL
hang: n             wait for the gate "release" in the first n attempts
deaf: True          ...and swallow whatever tries to stop it
"""

import asyncio
import functools
import time
from itertools import accumulate

from celery import shared_task
from django.db import connection

from queuety_celery import RetryAfter, current
from testproject.backfill.models import Account

from . import handlers
from .ledger import Ledger, wait_until

POOLS = ["prefork", "solo", "threads", "gevent"]
ASYNC_POOLS = ["prefork", "solo", "threads"]


def _defer_if_asked(script):
    times, seconds = script.get("defer", (0, 0))
    if times and len(Ledger().entries("defer", run=current().run_id, key=current().key)) < times:
        Ledger().note("defer")
        raise RetryAfter(seconds)


def _must_hang(script):
    return current().attempt <= script.get("hang", 0) and not Ledger().is_open("release")


def act(state, script, index):
    try:
        if "write" in script:
            Account.objects.create(points=script["write"])
        handlers.follow(script)
        _defer_if_asked(script)
        if "query" in script:
            connection.cursor().execute("SELECT pg_sleep(%s)", [script["query"]])
        while _must_hang(script):
            try:
                time.sleep(0.01)
            except BaseException:
                if not script.get("deaf"):
                    raise
        return script.get("output", index)
    finally:
        Ledger().note("finally", cancelled=current().cancelled)


async def act_async(state, script, index):
    ledger = Ledger()
    ledger.note("start")
    try:
        if "write" in script:
            await Account.objects.acreate(points=script["write"])
        while ("wait" in script and not ledger.is_open(script["wait"])) or _must_hang(script):
            await asyncio.sleep(0.02)
        await asyncio.sleep(script.get("sleep", 0))
        _defer_if_asked(script)
        if current().attempt <= script.get("fail", 0):
            raise ValueError(f"boom {index}")
        return script.get("output", index)
    finally:
        await asyncio.sleep(0)  # a cancelled handler may still await
        ledger.note("finally", cancelled=current().cancelled)


def _passes_on(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


@_passes_on
async def act_decorated(state, script, index):
    return await act_async(state, script, index)


def stamp(state, item, index):
    return time.time()


async def stamp_async(state, item, index):
    return time.time()


class Member:
    """A handler for `parallel`, which follows state["scripts"][its class's name]."""

    options = {}

    def config(self):
        return self.options

    def handle(self, state):
        name = type(self).__name__
        act(state, state.get("scripts", {}).get(name, {}), None)
        return {name: True}


class Plain(Member):
    pass


class Other(Member):
    pass


class Hourly(Member):
    options = {"rate_limit": "1/h", "rate_key": "hourly"}


class Capped(Member):
    options = {"max_concurrency": 1}


class Timed(Member):
    options = {"timeout": 1, "backoff": [0], "max_attempts": 5}


class Atomic(Member):
    options = {"atomic": True, "backoff": [0]}


class Awaited:
    async def handle(self, state):
        return {"Awaited": await act_async(state, {}, True)}


@shared_task(name="tests.open_gate")
def open_gate(name, busy_seconds=0):
    """An ordinary Celery task."""
    until = time.monotonic() + busy_seconds
    while time.monotonic() < until:
        pass
    Ledger().open_gate(name)


def start_workers(rig, pool, slots, **settings):
    """`slots` slots of this pool, in as few workers as it allows."""
    count, each = (slots, 1) if pool == "solo" else (1, slots)
    started = [rig.worker("--include", __name__, pool=pool, slots=each, wait=False, **settings) for _ in range(count)]
    wait_until(lambda: all(" ready." in worker.log for worker in started), 120, "the workers")
    return started


def most_at_once(ledger, from_index=0, **wanted):
    changes = {"start": 1, "finally": -1}
    entries = [entry for entry in ledger.entries(**wanted) if (entry.index or 0) >= from_index]
    return max(accumulate(changes.get(entry.event, 0) for entry in entries))


def points():
    return sorted(Account.objects.values_list("points", flat=True))
