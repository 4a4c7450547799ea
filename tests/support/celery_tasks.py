"""A project's own Celery tasks. They note their calls in the ledger, whether or not they are branches."""

import os
import signal
import time
from contextlib import nullcontext

from celery import Task, current_task, shared_task, signals
from celery.exceptions import Ignore, SoftTimeLimitExceeded

from queuety_celery import END, workflow

from .ledger import Ledger, wait_until

# The arguments that make a worker know these tasks.
CELERY_TASKS = ("--include", __name__)


def note(event, **facts):
    request = current_task.request
    Ledger().append({"event": event, "id": request.id, "retries": request.retries, "time": time.time(), **facts})


class WithHooks(Task):
    def before_start(self, task_id, args, kwargs):
        note("before_start")

    def on_success(self, retval, task_id, args, kwargs):
        note("on_success", value=retval)

    def on_retry(self, exc, task_id, args, kwargs, einfo):
        note("on_retry", error=type(exc).__name__)

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        note("on_failure", error=type(exc).__name__)

    def after_return(self, status, retval, task_id, args, kwargs, einfo):
        note("after_return", status=status)


def _note_signal(signal, sender, **_):
    if sender.name == "tests.hooked":
        note(signal.name)


for _signal in (
    signals.task_prerun,
    signals.task_postrun,
    signals.task_success,
    signals.task_retry,
    signals.task_failure,
):
    _signal.connect(_note_signal)


@shared_task(
    name="tests.hooked",
    base=WithHooks,
    bind=True,
    autoretry_for=(ConnectionError,),
    default_retry_delay=0.3,
    max_retries=4,
)
def hooked(task, item):
    if item == "broken" and not Ledger().is_open("fixed"):
        raise ValueError("broken")
    if item == "down" or (item == "flaky" and not task.request.retries):
        raise ConnectionError("no answer")
    return item


@shared_task(name="tests.echo")
def echo(*args, **kwargs):
    note("echo", args=args, kwargs=kwargs)
    return [list(args), kwargs]


@shared_task(name="tests.echo_late", acks_late=True)
def echo_late(*args, **kwargs):
    note("echo_late", args=args, kwargs=kwargs)
    return [list(args), kwargs]


@shared_task(name="tests.retrying", bind=True, max_retries=2)
def retrying(task, *args, times=1):
    note("retrying", args=args, times=times)
    if task.request.retries < times:
        raise task.retry(countdown=0, exc=KeyError("again"))
    return task.request.retries


@shared_task(name="tests.failing")
def failing(*args):
    note("failing", args=args)
    if not Ledger().is_open("fixed"):
        raise ValueError("it has failed")
    return "mended"


@shared_task(name="tests.errback")
def errback(request, error, traceback, label=None):
    Ledger().append({"event": "errback", "label": label, "error": type(error).__name__, "message": str(error)})


@shared_task(name="tests.errback_by_id")
def errback_by_id(task_id):
    note("errback_by_id")


@shared_task(name="tests.scale")
def scale(number, by=2):
    return number * by


@shared_task(name="tests.same")
def same(value):
    note("same", value=value)
    return value


@shared_task(name="tests.where", bind=True)
def where(task, item=None):
    note("where", item=item)
    return task.request.hostname.partition("@")[0]


@shared_task(name="tests.paced", rate_limit="10/s", acks_late=True)
def paced(item):
    note("paced")


@shared_task(name="tests.slow", soft_time_limit=0.3, time_limit=2)
def slow(item):
    try:
        time.sleep(60)
    except SoftTimeLimitExceeded:
        note("soft", item=item)
        if item == "stubborn":
            time.sleep(60)
        return "cleaned up"


def _die_once(item):
    note("start", item=item)
    if item == "fatal" and len(Ledger().entries("start", item=item)) == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return item


@shared_task(name="tests.dies")
def dies(item):
    return _die_once(item)


@shared_task(name="tests.dies_late", acks_late=True)
def dies_late(item):
    return _die_once(item)


@shared_task(name="tests.gated")
def gated(item):
    note("gated", item=item)
    if item != "quick":
        wait_until(lambda: Ledger().is_open("go"))
    return item


@shared_task(name="tests.unusual", bind=True)
def unusual(task, how):
    if task.request.retries:
        return "retried"
    if how == "replace":
        return task.replace(echo.s())
    if how == "other arguments":
        raise task.retry(args=["other"], countdown=0)
    if how == "queue":
        raise task.retry(queue=task.app.conf.task_default_queue, countdown=0)
    if how == "ignore":
        raise Ignore
    task.retry(countdown=0, throw=False)
    return "not retried"


def double(state, number, index):
    if number == "broken" and not Ledger().is_open("fixed"):
        raise ValueError("broken")
    return number * 2


def add_up(state, for_each):
    return {"total": sum(len(str(one["output"])) for one in for_each["results"]), "_next_step": state.get("jump")}


def finish(state):
    return {"finished": True}


doubling = workflow("doubling", max_attempts=1).for_each("numbers", double, reducer=add_up).then(finish).register()
tolerant = workflow("tolerant", max_attempts=1).for_each("numbers", double, mode="all_settled").register()
approved = workflow("approved").wait_for_signal("approval").register()
ENDS_EARLY = {"jump": END}


def die_before_continuing(attempt):
    """Middleware that kills the whole worker once, just as a run is about to continue its canvas."""
    if attempt.step == "continue_canvas" and attempt.attempt == 1:
        Ledger().note("killed")
        os.killpg(0, signal.SIGKILL)
    return nullcontext()
