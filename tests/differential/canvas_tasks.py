"""The tasks of the random canvases, which write down all that they are given, and a project's hooks around them."""

from contextvars import ContextVar

from celery import Task, shared_task, signals, states

from queuety_celery import UsageError, current

from ..support.ledger import Ledger, wait_until
from .canvas_shapes import ODD_VALUES, build

# It is passed on from task to task, as projects do with a tenant or a request's id.
tenant = ContextVar("canvas_tenant", default=None)
_OF_THE_REQUEST = ("id", "root_id", "parent_id", "group", "group_index", "headers", "stamps", "timelimit", "retries")


class Scripted(Exception):
    pass


@signals.before_task_publish.connect
def _name_the_tenant(headers, **_):
    if tenant.get():
        headers["tenant"] = tenant.get()


@signals.task_received.connect
def _note_delay(request, **_):
    if request.eta:
        Ledger().append({"event": "delayed", "message": f"{request.id} {request.request_dict['eta']}"})


@signals.task_prerun.connect
def _enter_the_tenant(task, **_):
    tenant.set(task.request.get("tenant"))


@signals.task_postrun.connect
def _leave_the_tenant(task, kwargs, state, **_):
    tenant.set(None)
    if state == states.RETRY:
        Ledger().open_gate(f"{kwargs['canvas']} {kwargs['label']} {task.request.retries + 1}")
    if task.name != meet.name:
        Ledger().append({"event": "ended", "message": f"{task.request.id} {task.request.eta}"})


def _note(event, canvas, label, **facts):
    Ledger().append({"event": event, "canvas": canvas, "label": label, "tenant": tenant.get(), **facts})


def plain(value):
    """The labels in a result, as nested lists."""
    return [plain(part) for part in value if not isinstance(part, dict)] if isinstance(value, list | tuple) else value


def _is_branch():
    try:
        return bool(current())
    except UsageError:
        return False


def _note_call(canvas, label, args, kwargs, request):
    seen = {name: request.get(name) for name in _OF_THE_REQUEST}
    seen |= {"expires": bool(request.expires), "chord": bool(request.chord)}
    _note("call", canvas, label, args=plain(args), exactly=repr((args, kwargs)), is_branch=_is_branch(), **seen)


class Signing(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        headers = {"is_signed": tenant.get() == kwargs["canvas"], **(options.pop("headers", None) or {})}
        return super().apply_async(args, kwargs, headers=headers, **options)


@shared_task(name="tests.canvas.step", base=Signing, bind=True)
def step(task, *args, canvas, label, library, script, **kwargs):
    # Celery sends a retry before it stores RETRY, which on some backends could then overwrite the retry's SUCCESS.
    wait_until(lambda: not task.request.retries or Ledger().is_open(f"{canvas} {label} {task.request.retries}"))
    _note_call(canvas, label, args, kwargs, task.request)
    if task.request.retries < script.get("retries", 0):
        raise task.retry(countdown=0.05 * task.request.retries)
    if "replacement" in script:
        return task.replace(build(script["replacement"], library, canvas))
    if "fails" in script and not Ledger().is_open("mended"):
        raise Scripted(label)
    return label, *args, *([{"odd": ODD_VALUES[script["odd"]]}] if "odd" in script else [])


@shared_task(name="tests.canvas.item")
def item(canvas, label):
    _note_call(canvas, label, (), {}, item.app.current_worker_task.request)
    return label


@shared_task(name="tests.canvas.errback")
def errback(request, error, traceback, *, canvas, label):
    _note("errback", canvas, label, error=type(error).__name__)


@shared_task(name="tests.canvas.errback_by_id")
def errback_by_id(task_id, **names):
    _note("errback", names["canvas"], names["label"], error="")


@shared_task(name="tests.canvas.meet", ignore_result=True)
def meet(meeting):
    """Once one of these is in each slot, whatever was sent before them has ended."""
    Ledger().append({"event": "met", "meeting": meeting})
    wait_until(lambda: Ledger().is_open(meeting), 300)
