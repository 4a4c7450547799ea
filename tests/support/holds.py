"""A service that goes down, a `hold_while` and a cost function, which a test works through the ledger's gates.

down_from: n        the service fails once it has had that many calls, until the gate "up" is open
down_for: n         ...or until it has failed that many
bad: [start, stop]  these items fail with an error that could be an outage's, and then for good
sleep: seconds      what a call that works takes
"""

import asyncio
import itertools
import time

from django_queuety.models import StepRun
from queuety_celery import PermanentError, current, workflow_branches, workflow_status

from .ledger import Ledger, wait_until
from .recovery import PATIENCE


class ServiceDown(ConnectionError):
    pass


def _serve(state, items):
    ledger = Ledger()
    if "down_from" in state and not ledger.is_open("up"):
        is_spent = "down_for" in state and len(ledger.entries("refused")) >= state["down_for"]
        if not is_spent and len(ledger.entries("served")) >= state["down_from"]:
            ledger.note("refused", items=items)
            raise ServiceDown("connection refused")
    if not set(items).isdisjoint(range(*state.get("bad", [0]))):
        raise (RuntimeError if current().attempt == 1 else PermanentError)("a bad item")
    ledger.note("served", items=items)


def call_for_chunk(state, items):
    _serve(state, items)
    time.sleep(state.get("sleep", 0))
    return items


def call(state, item, index):
    return call_for_chunk(state, [item])[0]


async def call_async(state, item, index):
    _serve(state, [item])
    await asyncio.sleep(state.get("sleep", 0))
    return item


def call_once(state):
    call(state, 0, 0)


def read_hundreds(state, cursor):
    first, count = cursor or 0, state["count"]
    return range(first, min(first + 100, count)), first + 100 if first + 100 < count else None


def read_from_the_service(state, cursor):
    _serve(state, [])
    return read_hundreds(state, cursor)


def unless_open(state):
    """It holds until the gate "open" is, and again from when the gate "shut" is until "reopened" is."""
    ledger = Ledger()
    is_held = not ledger.is_open("open") or (ledger.is_open("shut") and not ledger.is_open("reopened"))
    ledger.note("check", is_held=is_held)
    return "The <b>gate</b> is shut." if is_held else None


def its_value(state, item):
    return item


def spend(state, item, index):
    Ledger().append({"event": "spent", "run": current().run_id, "cost": item, "time": time.time()})
    return item


async def spend_async(state, item, index):
    return spend(state, item, index)


def spend_chunk(state, items):
    spend(state, sum(items), None)
    return items


def served(ledger, **wanted):
    return sorted(itertools.chain.from_iterable(entry.items for entry in ledger.entries("served", **wanted)))


def attempts_used(run_id):
    return {branch.attempts for branch in workflow_branches(run_id)}


def reason(run_id):
    blocked = workflow_status(run_id).blocked
    return blocked and blocked.cause


def wait_until_blocked(run_id, why):
    wait_until(lambda: reason(run_id) == why, PATIENCE, f"run {run_id} to be blocked by {why}")


def outage_seconds(run_id):
    return StepRun.objects.filter(run=run_id).latest("number").outage_seconds
