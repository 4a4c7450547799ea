"""A site's everyday work, for processes of a released version and of this one to run side by side.

It is copied into the release's checkout, so it may use only what both versions have.
"""

import itertools
from pathlib import Path

from django.apps import apps
from django.db.models import F

import queuety_celery
from queuety_celery import current, paged, workflow, workflow_result

from ..support.ledger import Ledger, wait_until

CHECKOUT = str(Path(queuety_celery.__file__).resolve().parents[1])
ITEMS = list(range(6))
PLANNED_FAILURE = "the first attempt always fails"
RELEASE_HELD, STOP = "release-held", "stop"


def _call(item):
    Ledger().note("start", **current().context, item=item, checkout=CHECKOUT)
    return item


def plain(state, item, index):
    return _call(item)


def held(state, item, index):
    if index == 0:
        Ledger().note("holding")
        wait_until(lambda: Ledger().is_open(RELEASE_HELD), 200)
    return _call(item)


def credit(state, item, index):
    apps.get_model("backfill", "Account").objects.filter(pk=item + 1).update(points=F("points") + 1)
    return _call(item)


def retried(state, item, index):
    _call(item)
    if index == 0 and current().attempt == 1:
        raise ValueError(PLANNED_FAILURE)
    return item


def chunked(state, items):
    return [_call(item) for item in items]


def read_page(state, cursor):
    start = cursor or 0
    return state["items"][start : start + 2], start + 2 if start + 2 < len(state["items"]) else None


def in_child(state):
    return {"done": _call(state["item"])}


def collect(state, for_each):
    outputs = [result["output"] for result in for_each["results"]]
    return {"outputs": [output["done"] if isinstance(output, dict) else output for output in outputs]}


def _fan_out(kind, handler, over="items", **options):
    return workflow(kind).for_each(over, handler, reducer=collect, **options)


HELD = _fan_out("held", held, max_concurrency=1, max_batch=1)
MIX = {
    "plain": _fan_out("plain", plain),
    "atomic": _fan_out("atomic", credit, atomic=True),
    "retried": _fan_out("retried", retried, backoff=[0]),
    "chunked": _fan_out("chunked", chunked, chunk_size=2),
    "paged": _fan_out("paged", plain, paged(read_page)),
    "children": _fan_out("children", workflow("child").then(in_child)),
}


def _dispatch(kind, flow, turn):
    run_id = flow.dispatch({"items": ITEMS}, context={"kind": kind, "turn": turn}, tags={"turn": turn})
    Ledger().append({"event": "dispatched", "run": run_id, "kind": kind, "turn": turn, "checkout": CHECKOUT})
    return run_id


def keep_dispatching():
    """A run of each kind in every turn. It stays a turn ahead, so the workers are never idle and never swamped."""
    ledger, previous = Ledger(), []
    _dispatch("held", HELD, 0)
    for turn in itertools.count():
        if ledger.is_open(STOP):
            return
        latest = [_dispatch(kind, flow, turn) for kind, flow in MIX.items()]
        for run_id in previous:
            assert workflow_result(run_id, timeout=120)["outputs"] == ITEMS
        previous = latest
