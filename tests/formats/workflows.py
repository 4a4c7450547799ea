"""The workflows of the runs in release_0_1_0.json, which names these handlers by import path: do not move them.

Whatever fails, hangs or kills here does so only until the ledger's gate UPGRADED is open.
"""

import asyncio
import os
import signal
import time
from datetime import UTC, date, datetime, timedelta
from datetime import time as time_of_day
from decimal import Decimal
from uuid import UUID

from queuety_celery import END, ForEachMode, PermanentError, RetryAfter, current, workflow

from ..support.ledger import Ledger

UPGRADED = "upgraded"
MENDED = "mended"
HOUR = 3600


def _start(state):
    """Note the call under a name that is the same for every attempt at one piece of work. True before the upgrade."""
    attempt, ledger = current(), Ledger()
    call = attempt.step if attempt.index is None else f"{attempt.step}[{attempt.index}]"
    if within := state.get("item") or state.get("page"):
        call = f"{within}/{call}"
    ledger.note("start", case=attempt.context["case"], call=call)
    return not ledger.is_open(UPGRADED)


def step(state):
    name = current().step
    if _start(state) and (name in state.get("broken", []) or (name, state.get("item")) == ("ship", "broken")):
        raise ValueError(f"{name} is down")
    return {name: "done"}


def branch(state, item, index):
    if _start(state):
        is_mended = Ledger().is_open(MENDED)
        if item == "broken" or (item == "hangs_on_retry" and current().attempt == 1):
            raise ValueError(f"item {index} is down ☃")
        if item == "declined" or (item in ("mended", "busy") and not is_mended):
            raise PermanentError("declined", details={"owed": Decimal("9.50")})
        if item == "busy":
            raise RetryAfter(HOUR)
        if item == "hangs_on_retry":
            time.sleep(HOUR)
        if item == "kills":
            os.kill(os.getpid(), signal.SIGKILL)
    return f"{index}:{item}"


class AsyncBranch:
    async def handle_item(self, state, item, index):
        if _start(state) and item == "hangs":
            await asyncio.sleep(HOUR)
        return f"{index}:{item}"


def collect(state, for_each):
    """Notes no call, because a linked run rightly calls it again under a new key."""
    return {"outputs": [*state.get("outputs", []), *(result["output"] for result in for_each["results"])]}


def collect_and_loop(state, for_each):
    return {**collect(state, for_each), "_next_step": "next_page"}


def next_page(state):
    page = state.get("page", 0) + 1
    return {"page": page, "items": state["pages"][page - 1]} if page <= len(state["pages"]) else {"_next_step": END}


def copy_values(state):
    _start(state)
    return {"copied": state["values"]}


def left(state):
    _start(state)
    return {"left": "done", "last": "left"}


def right(state):
    _start(state)
    return {"right": "done", "last": "right"}


def middle(state):
    if _start(state):
        raise ValueError("middle is down")
    return {"middle": "done", "last": "middle"}


def release(state):
    _start(state)
    return {"released": state["reserve"]}


def refund(state):
    if _start(state):
        raise ValueError("refund is down")
    return {"refunded": state["charge"]}


def unpack(state):
    _start(state)
    return {"unpacked": state["pack"]}


def alert(state):
    _start(state)
    return {"alerted": current().error}


VALUES = {
    "plain": [None, True, -7, 2**70, 1.5, 1e20, float("inf"), "nul \0 snow ☃ face \U0001f600 quote ' \\ %s"],
    "bytes": b"\x00\xff",
    "times": [datetime(2024, 2, 29, 1, 2, 3, 4, UTC), datetime(2024, 2, 29), date(2024, 2, 29), time_of_day(1, 2, 3)],
    "span": timedelta(days=-1, microseconds=5),
    "decimal": Decimal("1.10"),
    "uuid": UUID(int=5),
    "int_keys": {2: "two", 1: "one"},
    "long_text": "0123456789" * 30,
}
# Three pages of a stored list.
LARGE = ["declined" if index == 3 else index for index in range(2100)]
BATCH = ["kills" if index == 12 else index for index in range(24)]

ONE_BY_ONE = {"max_concurrency": 1, "max_batch": 1}
TOLERANT = {"mode": ForEachMode.ALL_SETTLED}


def _fan_out(name, handler=branch, **options):
    return workflow(name).for_each("items", handler, reducer=collect, name="each", **options)


def _order(**refund_options):
    return (
        workflow("order")
        .then(step, name="reserve")
        .compensate_with(release)
        .then(step, name="charge")
        .compensate_with(refund, **refund_options)
        .then(step, name="pack")
        .compensate_with(unpack)
        .then(step, name="ship", max_attempts=1)
        .compensate_on_failure()
        .on_failure(alert)
    )


_approval = workflow("approval").then(step, name="ask").wait_for_signal("approved").then(step, name="publish")
_parcel = workflow("parcel").then(step, name="reserve").compensate_with(release).wait_for_signal("go")
_shipment = workflow("shipment").then(step, name="label").then(step, name="ship", max_attempts=1)

# The workflow and start state of each case. Its name is also its context's "case".
CASES = {
    "completed": (
        workflow("values").then(copy_values).for_each("items", branch, reducer=collect, name="each"),
        {"values": VALUES, "items": ["a", "b"]},
    ),
    "race": (_fan_out("race", mode=ForEachMode.FIRST_SUCCESS, **ONE_BY_ONE), {"items": ["declined", "b", "c"]}),
    "failed": (_fan_out("failed", max_attempts=2, backoff=[0], **ONE_BY_ONE), {"items": ["a", "broken", "c"]}),
    "tolerated": (_fan_out("tolerated", max_attempts=1, **TOLERANT), {"items": ["a", "broken", "c", "declined"]}),
    "linked": (_fan_out("linked", **TOLERANT, **ONE_BY_ONE), {"items": ["a", "mended", "c", "busy"]}),
    "paused": (_fan_out("paused", backoff=[HOUR]), {"items": ["a", "broken", "c"]}),
    "backoff": (_fan_out("backoff", backoff=[HOUR]), {"items": ["a", "broken", "c"]}),
    "loop": (
        workflow("loop")
        .then(next_page)
        .for_each("items", branch, reducer=collect_and_loop, name="each", backoff=[HOUR]),
        {"pages": [["a", "b"], ["c", "broken"], ["e"]]},
    ),
    "delay": (workflow("delay").then(step, name="before").delay(hours=5).then(step, name="after"), {}),
    "signal": (_approval, {}),
    "early_signal": (workflow("early").delay(hours=5).wait_for_signal("approved").then(step, name="publish"), {}),
    "signal_timeout": (
        workflow("timeout")
        .wait_for_signal("approved", timeout=timedelta(days=1), on_timeout="escalate")
        .then(step, name="publish")
        .then(step, name="escalate"),
        {},
    ),
    "deadline": (_approval.must_complete_within(days=1), {}),
    "cancelled": (_approval, {}),
    "children": (_fan_out("children", _parcel, max_concurrency=3), {"items": ["a", "b", "c", "d", "e"]}),
    "pausing_children": (_fan_out("pausing_children", _parcel), {"items": ["a", "b"]}),
    "cancelling_children": (_fan_out("cancelling_children", _parcel), {"items": ["a", "b"]}),
    "failed_child": (workflow("failed_child").then(_shipment), {"broken": ["ship"]}),
    "tolerated_child": (_fan_out("tolerated_child", _shipment, **TOLERANT), {"items": ["a", "broken"]}),
    "half_compensated": (_order(backoff=[HOUR]), {"broken": ["ship"]}),
    "failed_compensation": (_order(max_attempts=1), {"broken": ["ship"]}),
    "parallel": (workflow("parallel").parallel([left, middle, right], name="all", backoff=[HOUR]), {}),
    "rate_limited": (_fan_out("rate_limited", rate_limit="1/h", rate_key="provider"), {"items": ["a", "b", "c"]}),
    "large": (_fan_out("large", max_concurrency=1, max_batch=50), {"items": LARGE}),
    "killed_retry": (_fan_out("killed_retry", backoff=[0], **ONE_BY_ONE), {"items": ["a", "hangs_on_retry", "c"]}),
    "killed_async": (_fan_out("killed_async", AsyncBranch, per_slot=3), {"items": ["a", "hangs", "hangs"]}),
    "killed_batch": (_fan_out("killed_batch", max_concurrency=1, max_batch=8), {"items": BATCH}),
    "never_picked_up": (_fan_out("never_picked_up"), {"items": ["a", "b"]}),
}
IDEMPOTENCY_KEYS = {"completed": "order-17 ☃", "large": 17, "never_picked_up": UUID(int=17)}


def dispatch(case, **changes):
    flow, state = CASES[case]
    return flow.dispatch(state | changes, idempotency_key=IDEMPOTENCY_KEYS.get(case), context={"case": case})
