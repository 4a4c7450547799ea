"""Tasks and workflows that meet in Celery's canvases."""

from datetime import timedelta

from celery import Task, current_task, shared_task, signals

from queuety_celery import chord, workflow

from . import celery_tasks
from .ledger import Ledger

CANVAS_TASKS = ("--include", __name__)


@shared_task(name="tests.rounds", bind=True)
def rounds(task, counts, left):
    (count,) = counts
    if left:
        return task.replace(chord([celery_tasks.same.s(count + 1)], rounds.s(left - 1)))
    return count


class SentAtTheGate(Task):
    def apply_async(self, *args, **options):
        Ledger().append({"event": "sending"})
        celery_tasks.wait_until(lambda: Ledger().is_open("go"))
        return super().apply_async(*args, **options)


@shared_task(name="tests.sent_at_the_gate", base=SentAtTheGate)
def sent_at_the_gate(value):
    return value


def charge(state):
    Ledger().note("charge")
    if Ledger().is_open("hold"):
        celery_tasks.wait_until(lambda: Ledger().is_open("go"))
    return {"grace": timedelta(days=1)} if state.get("with_grace") else {}


def refund(state):
    Ledger().note("refund")


@signals.after_task_publish.connect
def _lose_the_brokers_reply(sender, **_):
    """Once, when a run sends the task that starts the next."""
    if sender == "queuety.run" and current_task and Ledger().is_open("lose a reply") and not Ledger().is_open("lost"):
        Ledger().open_gate("lost")
        raise SystemExit


order = workflow("order").then(charge).compensate_with(refund).compensate_on_failure().register()
