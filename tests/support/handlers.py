"""Handlers that do what their item or state tells them, and write it in the ledger.

A script is a dict; any other item is simply returned.

    wait: a gate's name     block until the test opens it
    sleep: seconds
    kill: n                 SIGKILL its own process, in the first n attempts
    freeze: n               SIGSTOP its whole worker, in the first n attempts
    fail: n                 raise ValueError in the first n attempts
    broken_until: a gate    raise ValueError while the gate is shut
    permanent: details      raise PermanentError
    output: a value         return it, and not the index
"""

import os
import signal
import time

from queuety_celery import PermanentError, current

from .ledger import Ledger, wait_until

ALWAYS = 10**6


def follow(script):
    ledger, attempt = Ledger(), current().attempt
    ledger.note("start")
    if "wait" in script:
        wait_until(lambda: ledger.is_open(script["wait"]), 200, f"gate {script['wait']}")
    if "sleep" in script:
        time.sleep(script["sleep"])
    if attempt <= script.get("kill", 0):
        os.kill(os.getpid(), signal.SIGKILL)
    if attempt <= script.get("freeze", 0):
        os.killpg(0, signal.SIGSTOP)  # the rig gives each worker a process group of its own
    if attempt <= script.get("fail", 0) or ("broken_until" in script and not ledger.is_open(script["broken_until"])):
        ledger.note("raise")
        raise ValueError(f"boom {current().index}")
    if "permanent" in script:
        ledger.note("raise")
        raise PermanentError("declined", details=script["permanent"])
    ledger.note("end", cancelled=current().cancelled)


def scripted(state, item, index):
    if not isinstance(item, dict):
        follow({})
        return item
    follow(item)
    return item.get("output", index)


def step(state):
    """Follows state["scripts"][its step's name], and by default returns {its name: True}."""
    script = state.get("scripts", {}).get(current().step, {})
    follow(script)
    return script.get("output", {current().step: True})


def summarise(state, for_each):
    follow(state.get("scripts", {}).get("reducer", {}))
    return {"outputs": [result["output"] for result in for_each["results"]]}


def echo(state, item, index):
    return item
