"""The functions of the steering benchmark. Workers import this module."""

import os
import time

from queuety_celery import current


def traced(state, item, index):
    _note(state, 1)
    time.sleep(item)
    _note(state, -1)


def _note(state, change):
    with open(state["log"], "a") as log:
        log.write(f"{time.time()} {change} {os.getpid()} {current().run_id}\n")


def count(state):
    return state["count"]
