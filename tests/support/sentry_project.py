"""A project that uses Sentry. A worker that imports this sets it up as a settings file would, with only a DSN."""

import asyncio
import logging
import os
import signal

import sentry_sdk
from celery import shared_task
from django.conf import settings
from sentry_sdk.integrations.logging import LoggingIntegration

from queuety_celery import PermanentError, current

from .ledger import Ledger, wait_until

if dsn := getattr(settings, "SENTRY_DSN", None):
    log_events = [LoggingIntegration(event_level=logging.ERROR)] if getattr(settings, "SENTRY_LOG_EVENTS", 0) else []
    sentry_sdk.init(dsn, integrations=log_events)


def _introduce(index):
    if index % 2 == 0:
        sentry_sdk.set_user({"id": f"user-{index}"})
    sentry_sdk.set_tag(f"item-{index}", "yes")
    sentry_sdk.add_breadcrumb(category="item", message=str(index))


def _act(action, index):
    if action == "fail" or (action == "fail once" and current().attempt == 1):
        message = f"boom {index}"
        raise ValueError(message)
    if action == "decline":
        raise PermanentError("declined")
    if action == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "hang":
        wait_until(lambda: Ledger().is_open("end"), 200)
    return {"output": "-".join(["private", "output"]), "bad": object() if action == "unstorable" else None}


# These let go of the state and the item, so that an event can have them only from frames that are not theirs.
def handle(state, item, index):
    state, item = None, item["action"]  # noqa: F841
    _introduce(index)
    return _act(item, index)


async def handle_async(state, item, index):
    state, item = None, item["action"]  # noqa: F841
    _introduce(index)
    await asyncio.sleep(0.01)
    return _act(item, index)


def only_raises(state, item, index):
    raise ValueError


async def only_raises_async(state, item, index):
    raise ValueError


def only_raises_for_a_chunk(state, items):
    raise ValueError


def only_raises_in_a_reducer(state, for_each):
    raise ValueError


@shared_task(name="tests.only_raises")
def only_raises_as_a_task(item):
    raise ValueError


def passes_them_on(*arguments):
    context = current().context  # noqa: F841
    try:
        only_raises(*arguments)
    except ValueError as error:
        raise KeyError from error


def mark(state):
    """Events are sent in order, so this one shows that all before it have arrived."""
    sentry_sdk.capture_message("mark")
