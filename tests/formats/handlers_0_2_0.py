"""The handlers and tasks that release_0_2_0.json names: do not move or rename them.

Whatever fails, hangs or kills here does so only until the ledger's gate UPGRADED is open. The workflows are in
the generator, since a later version must finish their runs even if it would refuse to build them.
"""

import time
from datetime import date

from celery import shared_task
from django.apps import apps

from queuety_celery import PermanentError, current, pause_workflow

from ..support.ledger import Ledger, wait_until
from .workflows import HOUR, UPGRADED, branch

# The arguments that make a worker know the tasks.
TASKS = ("--include", __name__)
LOCKED = "locked"


def _start(call, **facts):
    """True before the upgrade."""
    ledger = Ledger()
    ledger.note("start", case=current().context["case"], call=call, **facts)
    return not ledger.is_open(UPGRADED)


def _start_chunk(items):
    """Each item is noted as a call of its own. True before the upgrade."""
    attempt = current()
    noted = zip(attempt.indexes, attempt.keys, strict=True)
    return all([_start(f"each[{index}]", key=key, chunk=len(items)) for index, key in noted])  # noqa: C419


def _hang():
    time.sleep(HOUR)


def held_branch(state, item, index):
    output = branch(state, item, index)
    ledger = Ledger()
    if not ledger.is_open(UPGRADED):
        if item == "hangs":
            _hang()
        if item == "gated":
            wait_until(lambda: ledger.is_open(LOCKED))
    return output


PAGES = [["a", "b"], ["c", "d"], ["e", "f"], ["g"]]


def read_page(state, cursor):
    page = cursor["day"].day if cursor else 0  # a cursor that JSON alone would not give back
    if _start(f"read[{page}]") and page == 2:
        if state["read"] == "hangs":
            _hang()
        raise ValueError("the listing is down")
    return PAGES[page], {"day": date(2024, 1, page + 1)} if page + 1 < len(PAGES) else None


def estimate(state):
    return 8


def accounts(state):
    return apps.get_model("backfill", "Account").objects.filter(pk__range=state["between"])


def credit(state, account, index):
    if _start(f"account {account.pk}") and account.pk == state["hangs_at"]:
        _hang()
    account.points += 1
    account.save()


def credit_chunk(state, chunk):
    for account, key in zip(chunk, current().keys, strict=True):
        is_before = _start(f"account {account.pk}", key=key, chunk=len(chunk))
        account.points += 1
        account.save()
    if is_before and account.pk == state["hangs_at"]:
        _hang()


def split(state, items):
    if _start_chunk(items) and "broken" in items:
        if len(items) == state.get("hangs_at"):
            _hang()
        if len(items) == state.get("pauses_at"):
            pause_workflow(current().run_id)
        raise ValueError("one of these is bad")
    return [
        PermanentError("declined") if item == "refused" else f"{index}:{item}"
        for index, item in zip(current().indexes, items, strict=True)
    ]


def _start_task(task, case, call, **facts):
    """A task may be run as any other message is, so this asks nothing of `current()`. True before the upgrade."""
    ledger = Ledger()
    ledger.append({"event": "start", "case": case, "call": call, "key": task.request.id, **facts})
    return not ledger.is_open(UPGRADED)


def _convert(task, item, case):
    if _start_task(task, case, item, retries=task.request.retries):
        if item == "hangs":
            _hang()
        if item == "broken":
            raise ValueError("it is broken")
        if item == "busy":
            raise task.retry(countdown=HOUR)
    return item.upper()


@shared_task(name="formats.convert", bind=True)
def convert(task, item, case):
    return _convert(task, item, case)


@shared_task(name="formats.convert_late", bind=True, acks_late=True)
def convert_late(task, item, case):
    return _convert(task, item, case)


@shared_task(name="formats.receive", bind=True)
def receive(task, value, case, call):
    _start_task(task, case, call, value=value)
    return value


@shared_task(name="formats.errback")
def errback(request, error, traceback, case):
    Ledger().append({"event": "start", "case": case, "call": "errback", "key": f"errback of {request.id}"})
