"""Tasks that lean on what Celery gives a real message, and a publish hook that reads its caller's context."""

import enum
import os
import signal
from contextlib import contextmanager
from contextvars import ContextVar

from celery import Task, group, shared_task, signals
from celery_singleton import Singleton

from queuety_celery import RetryAfter, workflow

from . import celery_tasks
from .ledger import Ledger, wait_until

MESSAGE_TASKS = ("--include", __name__)
user = ContextVar("user", default=None)


@signals.before_task_publish.connect
def _name_the_user(sender, headers, **_):
    if sender == "tests.inspected" or user.get():
        headers["user"] = user.get()


@contextmanager
def as_user(name):
    before = user.set(name)
    try:
        yield
    finally:
        user.reset(before)


def as_the_runs_user(attempt):
    return as_user(attempt.context.get("user"))


class Labelling(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        headers = {"label": f"for {user.get()}", **(options.pop("headers", None) or {})}
        return super().apply_async(args, kwargs, headers=headers, **options)


@shared_task(name="tests.inspected", base=Labelling, bind=True)
def inspected(task, *args, place, fails=False, **kwargs):
    request = task.request
    names = ("id", "root_id", "parent_id", "group", "group_index", "headers", "timelimit", "is_eager", "stamps")
    seen = {name: request.get(name) for name in names} | {"message_group": request.properties.get("MessageGroupId")}
    Ledger().append({"event": "inspected", "place": place, "call": repr([args, kwargs]), "user": user.get(), **seen})
    if fails and not Ledger().is_open("fixed"):
        raise ValueError("it has failed")
    return args[0] if args else None


class Colour(enum.Enum):
    RED = 1


@shared_task(name="tests.identity")
def identity(value):
    return value


@shared_task(name="tests.shown")
def shown(value):
    return repr(value)


@shared_task(name="tests.calls_a_chord")
def calls_a_chord(module):
    make = __import__(module).chord
    make([inspected.s(place="first"), inspected.s(place="second")])(inspected.s(place="body"))


@shared_task(name="tests.spreads", bind=True)
def spreads(task, count):
    return task.replace(group(celery_tasks.scale.s(number) for number in range(count)))


@shared_task(name="tests.stops_its_chain", bind=True)
def stops_its_chain(task):
    task.request.chain = None
    return "stopped"


@shared_task(name="tests.sorts")
def sorts(values):
    values.sort()
    return values


@shared_task(name="tests.delegates")
def delegates():
    return identity.delay(1)


@shared_task(name="tests.fails_once", acks_late=True)
def fails_once(error):
    if not Ledger().is_open("fixed"):
        Ledger().open_gate("fixed")
        raise RetryAfter(0.2) if error == "RetryAfter" else ConnectionError
    return "mended"


class Careless(Task):
    def on_success(self, *_):
        raise RuntimeError("a hook has failed")


@shared_task(name="tests.progressing", base=Careless, bind=True)
def progressing(task):
    task.update_state(state="PROGRESS")
    return "done"


@shared_task(name="tests.single", base=Singleton)
def single(key):
    Ledger().append({"event": "single"})
    wait_until(lambda: Ledger().is_open("go"))
    return key


def _kill_once(what):
    celery_tasks.note("killing")
    if len(Ledger().entries("killing")) == 1:
        os.killpg(0, signal.SIGKILL) if what == "worker" else os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


@shared_task(name="tests.kills")
def kills(what):
    return _kill_once(what)


@shared_task(name="tests.kills_late", acks_late=True)
def kills_late(what):
    return _kill_once(what)


@shared_task(name="tests.kills_and_is_requeued", acks_late=True, reject_on_worker_lost=True)
def kills_and_is_requeued(what):
    return _kill_once(what)


nothing = workflow("nothing").then(celery_tasks.finish).register()
