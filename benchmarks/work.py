"""The work that is timed: the same as handlers and as Celery tasks. Workers include this module."""

import os
import time

from celery import shared_task
from django.apps import apps
from django.db.models import F

from queuety_celery import Pending, PermanentError, workflow


def noop(state, item, index):
    return item


def nap(state, item, index):
    if item:
        time.sleep(item)
    return index


def ten_kilobytes(state, item, index):
    return f"{item:<10000}"


def look_up(state, item, index):
    return item + len(state["table"][index % len(state["table"])]) - 1000


def fail_some(state, item, index):
    if item >= state["first_failure"] and not os.path.exists(state["repaired"]):
        time.sleep(0.002)
        raise PermanentError("broken on purpose")
    return item


def add_point(state, item, index):
    apps.get_model("backfill", "Account").objects.filter(pk=item).update(points=F("points") + 1)
    return item


def stamp(state, item, index):
    return time.time()


def add_up(state, for_each):
    return {"sum": sum(int(result["output"]) for result in for_each["results"])}


summing = workflow("bench_sum").for_each("items", noop, reducer=add_up)


def numbers(state, cursor):
    start = cursor or 0
    stop = min(start + 10_000, state["count"])
    return list(range(start, stop)), stop if stop < state["count"] else None


def noop_chunk(state, items):
    return items


def refuse_multiples(state, items):
    return [item if item % state["of"] else PermanentError("broken on purpose") for item in items]


def submit(state, item, index):
    return Pending(timeout=3600)


def always_fail(state, item, index):
    raise PermanentError("broken on purpose")


def increment(state):
    return {"count": state["count"] + 1}


def clock(state):
    return {"clock": [*state.get("clock", []), time.time()]}


@shared_task
def noop_task(item):
    return item


@shared_task
def nap_task(item, index):
    if item:
        time.sleep(item)
    return index


@shared_task
def add_up_task(results):
    return sum(results)


@shared_task
def add_up_chunks_task(chunks):
    return sum(map(sum, chunks))


@shared_task
def increment_task(count):
    return count + 1


@shared_task
def clock_task():
    return time.time()
