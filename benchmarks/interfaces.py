"""The same run through each way in: beat's task, the command line and `drain()`."""

import io
import json
from functools import partial

from django.core.management import call_command
from django.db import transaction

from django_queuety.models import WorkflowRun
from django_queuety.testing import drain
from queuety_celery import workflow_result

from . import work
from .contenders import TIMEOUT
from .stage import check, median_of, print_heading, print_row, seconds, shown, stage


def _command(*arguments: object) -> dict:
    printed = io.StringIO()
    call_command("queuety", *map(str, arguments), "--json", stdout=printed, stderr=io.StringIO())
    return json.loads(printed.getvalue())


def _latest_id() -> int:
    return WorkflowRun.objects.order_by("-id").values_list("id", flat=True).first() or 0


def _check_sum(run_id: int, items: int) -> None:
    check(workflow_result(run_id, TIMEOUT)["sum"], sum(range(items)))


def _from_python(items: int) -> None:
    _check_sum(work.summing.dispatch({"items": range(items)}), items)


def _from_beats_message(app, items: int) -> None:
    before = _latest_id()
    app.send_task("queuety.start", [work.summing.name, {"items": list(range(items))}], {"overlap": "skip"})
    while (run_id := _latest_id()) == before:
        pass
    _check_sum(run_id, items)


def _from_the_command(items: int) -> None:
    state = json.dumps({"items": list(range(items))})
    _check_sum(_command("start", work.summing.name, "--state", state, "--wait")["id"], items)


def _source_from_the_command(items: int) -> None:
    _check_sum(_command("start", "bench_source", "--state", json.dumps({"count": items}), "--wait")["id"], items)


def _chunks_from_the_command(items: int) -> None:
    printed = _command("start", "bench_chunks", "--state", json.dumps({"count": items}), "--wait")
    check((printed["status"], printed["progress"]["succeeded"]), ("completed", items))


def _drained(items: int) -> None:
    with transaction.atomic():
        run_id = work.summing.dispatch({"items": range(items)})
        drain()
        _check_sum(run_id, items)
        transaction.set_rollback(True)


def _status(items: int) -> float:
    run_id = work.summing.dispatch({"items": range(items)})
    _check_sum(run_id, items)
    return seconds(lambda: check(_command("status", run_id)["progress"]["done"], items))


def _prune(items: int) -> float:
    _command("prune", "--older-than", 0)
    _from_python(items)
    return seconds(lambda: check(_command("prune", "--older-than", 0)["runs"], 1))


def measure(small: bool) -> None:
    sizes = (10, 100) if small else (10, 10_000, 100_000)
    title = "Each way in (medians of three; commands without Django's start-up)"
    print_heading(title, "", *(f"{items:,} items" for items in sizes))
    with stage() as rig:
        _from_python(100)
        jobs = {
            "`dispatch` to the result": _from_python,
            "beat's `queuety.start` message to the result": partial(_from_beats_message, rig.app),
            "`queuety start --wait`": _from_the_command,
            "`drain()`": _drained,
        }
        if work.HAS_SOURCES:
            jobs["`queuety start --wait`, a source"] = _source_from_the_command
            jobs["the same in chunks of 1,000, `keep_results=False`"] = _chunks_from_the_command
        for label, job in jobs.items():
            print_row(label, *(shown(median_of(3, partial(seconds, partial(job, items)))) for items in sizes))
        for label, timed in {"`queuety status`": _status, "`queuety prune`": _prune}.items():
            print_row(label, *(shown(median_of(3, partial(timed, items))) for items in sizes))
