"""The work of the part `holds`: calls of a mock service, as handlers and as a Celery task."""

import time

from celery import shared_task

from testproject import web


def _call(url, data):
    if (status := web.request("POST", url, data).status) != 200:
        raise ConnectionError(f"The service answered {status}.")


def call(state, item, index):
    _call(state["url"], item)
    return item


def call_for_chunk(state, items):
    _call(state["url"], items[0])
    return items


@shared_task(autoretry_for=[ConnectionError], retry_backoff=True)
def call_task(url, item):
    _call(url, item)
    return item


def its_value(state, item):
    return item


def from_its_time(state):
    return "It is time to stop." if time.time() >= state["stop_at"] else None
