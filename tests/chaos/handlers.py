"""The handlers of the chaos run. Each notes its start and end in the ledger, and follows a script like the tests'."""

import asyncio
import time

from django.db import connection

from queuety_celery import Pending, PermanentError, RetryAfter, current

from ..support.handlers import follow
from ..support.ledger import Ledger

WRITES_TABLE = "chaos_write"


def plan(state):
    follow({})
    return {"items": list(range(state["count"])), "passes": state.get("passes", 0) + 1}


def square(state, item, index):
    follow({"sleep": state["pace"]})
    return item * item


def add_up(state, for_each):
    follow({})
    total = state.get("total", 0) + sum(result["output"] for result in for_each["results"])
    return {"total": total} | ({"_next_step": "plan"} if state["passes"] < state["wanted_passes"] else {})


def left(state):
    follow({"sleep": 0.05})
    return {"left": state["total"] - 1}


def right(state):
    follow({"fail": 1})
    return {"right": state["total"] + 1}


def submit(state, item, index):
    Ledger().note("submit", token=current().token)
    follow(item)
    return Pending(timeout=1 if item["is_late"] and current().attempt == 1 else 600)


def timed(state, item, index):
    """Says when its successful attempt ran. If it is told to, it first asks to come back later."""
    began = time.time()
    if item.get("defer") and not (ledger := Ledger()).is_open(gate := f"deferred-{current().key}"):
        ledger.note("start")
        ledger.note("defer")
        ledger.open_gate(gate)
        raise RetryAfter(0.2)
    follow(item)
    return [began, time.time()]


def hangs_at_first(state, item, index):
    follow({"sleep": 60 if current().attempt <= item else 0})
    return index


def charge(state, item, index):
    """Declines its card until the gate opens."""
    if item and not (ledger := Ledger()).is_open(state["gate"]):
        ledger.note("start")
        raise PermanentError("declined")
    follow({"sleep": 0.01})
    return current().key


def write_row(state, item, index):
    with connection.cursor() as cursor:
        cursor.execute(f"INSERT INTO {WRITES_TABLE} VALUES (%s, %s)", [current().run_id, index])
    follow(item)
    return index


async def fetch(state, item, index):
    ledger = Ledger()
    ledger.note("start")
    await asyncio.sleep(item["sleep"])
    if current().attempt <= item["fail"]:
        raise ValueError("not this time")
    ledger.note("end")
    return index


def reserve(state):
    follow({"sleep": 0.03})
    return {"reserved": state["index"]}


def ship(state):
    charge(state, state["item"], state["index"])
    return {"shipped": state["reserved"]}


def release(state):
    """Undoes the branches that the aggregate so far lists."""
    follow({})
    Ledger().note("released", indexes=[result["index"] for result in state["items_results"]["results"]])


def undo_first(state):
    follow({"fail": 1})


def hook(state):
    follow({})
    Ledger().note("hook", error=current().error)
