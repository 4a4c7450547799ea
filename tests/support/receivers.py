"""Receivers of the Django signals, for workers. Import it only there."""

import json
import os
import signal as process_signals

from django.conf import settings

from django_queuety import signals
from django_queuety.models import WorkflowRun

from .ledger import Ledger

_NAMES = {getattr(signals, name): name for name in dir(signals) if name.startswith(("workflow_", "branch_"))}


def note(signal, sender, **facts):
    if getattr(settings, "DIE_ON_SIGNAL", False):
        os.killpg(0, process_signals.SIGKILL)  # the rig gives each worker a process group of its own
    # Read on the handlers' connection, so it shows only what the engine has committed.
    status = WorkflowRun.objects.get(pk=facts["run_id"]).status
    with (Ledger().directory / "signals.jsonl").open("a") as file:
        file.write(json.dumps({"signal": _NAMES[signal], "status": status, **facts}) + "\n")


for each in _NAMES:
    each.connect(note)
