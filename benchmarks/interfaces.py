"""Each feature through each interface that has it, at two sizes. A command is timed from when Django has started."""

import io
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from celery import current_app
from django.contrib.auth.models import User
from django.core.files import File
from django.core.files.storage import default_storage
from django.core.management import call_command
from django.db.models import Max, Sum
from django.test import Client, override_settings
from django.urls import reverse

from django_queuety.exports import failures_csv
from django_queuety.models import WorkflowRun
from queuety_celery import RunStatus, Workflow, retry_failed, workflow_status
from testproject.backfill.models import Account

from . import interfaces_work as flows
from .stage import REDIS_BACKEND, check, median_of, print_heading, print_row, seconds, shown, stage, wait_for

_REPEATS = 5


class Feature(NamedTuple):
    title: str
    flow: Workflow
    count: int  # the smaller of its two sizes
    care: dict[str, object] = {}  # `dry_run` and `pause_after`


FEATURES = (
    Feature("a source of no-op items", flows.no_ops, 5000),
    Feature("the same with `hold_while`", flows.held, 5000),
    Feature("the same with `cost_limit`", flows.costed, 100),
    Feature("a Celery task for each item", flows.tasks, 50),
    Feature("`rows`, one atomic `save()` each", flows.each_row, 100),
    Feature("`rows` in atomic chunks", flows.row_chunks, 5000),
    Feature("the same as a dry run", flows.row_chunks, 5000, {"dry_run": True}),
    Feature("the same as a trial of 100", flows.row_chunks, 5000, {"pause_after": 100}),
    Feature("`csv_rows` in atomic chunks", flows.csv_import, 5000),
)


def _latest_id() -> int:
    return WorkflowRun.objects.aggregate(latest=Max("id", default=0))["latest"]


def _wait_for_rest(run_id: int) -> None:
    """Waits as `workflow_result` does, less and less often, but reads no state and also ends at a pause."""
    started = time.monotonic()
    while workflow_status(run_id).status in (RunStatus.RUNNING, RunStatus.WAITING):
        time.sleep(min(0.002 + (time.monotonic() - started) / 50, 0.1))


def _saved(parameters: dict) -> dict:
    if "file" not in parameters:
        return parameters
    with parameters["file"].open("rb") as file:
        return {"file": default_storage.save("upload.csv", File(file))}


class Python:
    title = "Python"

    def start(self, feature: Feature, parameters: dict) -> None:
        _wait_for_rest(feature.flow.dispatch(_saved(parameters), **feature.care))

    def show(self, run_id: int) -> None:
        workflow_status(run_id).as_dict()

    def failures(self, run_id: int) -> int:
        return b"".join(failures_csv([run_id])).count(b"broken on purpose")

    def retry_failed(self, run_id: int) -> None:
        _wait_for_rest(retry_failed(run_id))


class Admin:
    title = "admin"

    def __init__(self) -> None:
        self._client = Client(headers={"host": "localhost"})
        self._client.force_login(User.objects.create_superuser("operator"))

    @staticmethod
    def _url(view: str, *arguments: int) -> str:
        return reverse(f"admin:django_queuety_workflowrun_{view}", args=arguments)

    def _press(self, address: str, fields: dict) -> None:
        check(self._client.post(address, fields).status_code, 302)
        _wait_for_rest(_latest_id())

    def start(self, feature: Feature, parameters: dict) -> None:
        fields = {name: value.open("rb") if name == "file" else value for name, value in parameters.items()}
        fields |= {f"queuety-{name}": value for name, value in {"press": uuid4().hex, **feature.care}.items()}
        self._press(f"{self._url('start')}?workflow={feature.flow.name}", fields)

    def show(self, run_id: int) -> None:
        check(self._client.get(self._url("change", run_id)).status_code, 200)

    def failures(self, run_id: int) -> int:
        return b"".join(self._client.get(self._url("download_failures", run_id, 1))).count(b"broken on purpose")

    def retry_failed(self, run_id: int) -> None:
        self._press(self._url("retry_failed", run_id), {"step": workflow_status(run_id).progress.step})


class Command:
    title = "command"

    @staticmethod
    def _call(*arguments: object) -> str:
        call_command("queuety", *map(str, arguments), stdout=(printed := io.StringIO()), stderr=io.StringIO())
        return printed.getvalue()

    def start(self, feature: Feature, parameters: dict) -> None:
        options = [f"--param={name}={value}" for name, value in parameters.items()]
        options += [f"--{name.replace('_', '-')}={value}".removesuffix("=True") for name, value in feature.care.items()]
        self._call("start", feature.flow.name, *options, "--wait")

    def show(self, run_id: int) -> None:
        self._call("status", run_id)

    def failures(self, run_id: int) -> int:
        return len(json.loads(self._call("status", run_id, "--failures", "--json"))["failures"])

    def retry_failed(self, run_id: int) -> None:
        self._call("retry-failed", run_id, "--wait")


class Beat:
    """From the message that beat sends. It starts neither trials nor dry runs."""

    title = "beat"

    def start(self, feature: Feature, parameters: dict) -> None:
        before = _latest_id()
        current_app.send_task("queuety.start", [feature.flow.name, _saved(parameters)], {"overlap": "skip"})
        wait_for(lambda: _latest_id() > before, 0.002)
        _wait_for_rest(_latest_id())


def _all_points() -> int:
    return Account.objects.aggregate(points=Sum("points"))["points"]


def _time_start(directory: Path, feature: Feature, interface, count: int) -> float:
    parameters: dict = {"count": count}
    if feature.flow is flows.csv_import:
        parameters = {"file": directory / "points.csv"}
        parameters["file"].write_text("name,points\n" + "".join(f"Zoë {row},{row}\n" for row in range(count)))
    before = _all_points()
    duration = seconds(partial(interface.start, feature, parameters))
    expected = feature.care.get("pause_after", count)
    check(workflow_status(_latest_id()).progress.succeeded, expected)
    writes = feature.flow in (flows.each_row, flows.row_chunks) and not feature.care.get("dry_run")
    check(_all_points() - before, expected * writes)
    return duration


def _failed_run(directory: Path, count: int) -> int:
    repaired = directory / uuid4().hex
    _wait_for_rest(run_id := flows.failing.dispatch({"count": count, "repaired": str(repaired)}))
    check(workflow_status(run_id).progress.failed, count)
    repaired.touch()
    return run_id


def _time_retry(directory: Path, interface, count: int) -> float:
    duration = seconds(partial(interface.retry_failed, _failed_run(directory, count)))
    check(workflow_status(_latest_id()).progress.succeeded, count)
    return duration


def _print_times(title: str, sizes: tuple[int, int], interfaces: list, timed: Callable[[object, int], float]) -> None:
    cells = [
        ", ".join(shown(median_of(_REPEATS, partial(timed, interface, count))) for count in sizes)
        for interface in interfaces
    ]
    print_row(title, "{:,} and {:,}".format(*sizes), *cells, *[""] * (4 - len(cells)))


def _measure_in(directory: Path, fewer: int) -> None:
    *attended, beat = Python(), Admin(), Command(), Beat()
    print_heading("Each interface (medians of five)", "job", "items", *(each.title for each in (*attended, beat)))
    Account.objects.bulk_create(Account() for _ in range(10 * max(feature.count for feature in FEATURES)))
    for feature in FEATURES:
        count = max(feature.count // fewer, feature.care.get("pause_after", 1))
        interfaces = attended if feature.care else [*attended, beat]
        _print_times(feature.title, (count, 10 * count), interfaces, partial(_time_start, directory, feature))

    sizes = (1000 // fewer, 10_000 // fewer)
    failed = {count: _failed_run(directory, count) for count in sizes}
    looks = {
        "the status of a run whose items all failed": lambda interface, count: interface.show(failed[count]),
        "all its failures": lambda interface, count: check(interface.failures(failed[count]), count),
    }
    for title, look in looks.items():
        _print_times(title, sizes, attended, lambda *given, look=look: seconds(partial(look, *given)))
    _print_times("running them again", sizes, attended, partial(_time_retry, directory))


def measure(small: bool) -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        override_settings(MEDIA_ROOT=directory),
        stage(REDIS_BACKEND | {"MEDIA_ROOT": directory, "CELERY_IMPORTS": [flows.__name__]}),
    ):
        _measure_in(Path(directory), 50 if small else 1)
