"""A project's own Celery task, and a backlog of it."""

import contextlib
import threading
import time

from celery import shared_task

# The arguments that make a worker know the task.
PLAIN_TASKS = ("--include", __name__)


@shared_task(name="tests.nap", ignore_result=True)
def take_a_nap(seconds):
    time.sleep(seconds)


@contextlib.contextmanager
def never_empty(rig, nap):
    """Keep a backlog of other tasks in the queue, and give the lengths that it was seen to have."""
    done, lengths = threading.Event(), []

    def top_up():
        lengths.append(rig.queue_length())
        for _ in range(30 - lengths[-1]):
            rig.app.send_task("tests.nap", (nap,))

    def keep_topped_up():
        while not done.wait(0.1):
            top_up()

    top_up()
    lengths.clear()
    feeder = threading.Thread(target=keep_topped_up)
    feeder.start()
    try:
        yield lengths
    finally:
        done.set()
        feeder.join()
