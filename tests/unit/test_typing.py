"""A user's typed workflow under mypy and pyright. Each line marked `# wrong` must be flagged, and no other."""

import re
import shutil
import subprocess
import sys

import pytest

from ..support.docs import CHECKOUT

PROGRAM = """
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from celery import chain, shared_task

from queuety_celery import ChunkHandler, ForEachMode, RunStatus, Source, StepOptions, current, paged
from queuety_celery import chord, workflow, workflow_status

State = Mapping[str, Any]


class Plan:
    def handle(self, state: State) -> dict[str, list[str]]:
        return {"pages": []}

    def config(self) -> StepOptions:
        return {"max_attempts": 2}


class Index:
    def handle_item(self, state: State, url: str, index: int) -> str:
        return current().key


async def fetch(state: State, url: str, index: int) -> int:
    return 200


def summarise(state: State, for_each: State) -> dict[str, int]:
    return {"count": for_each["succeeded"]}


def publish(state: State) -> None: ...


def returns_a_list(state: State) -> list[int]:
    return []


def list_pages(state: State, cursor: str | None) -> tuple[list[str], str | None]:
    return [], None


async def list_more(state: State, cursor: int | None) -> tuple[range, None]:
    return range(3), None


def count_pages(state: State) -> int:
    return 0


def fetch_all(state: State, urls: list[str]) -> list[int | Exception]:
    return list(current().indexes)


class IndexAll(ChunkHandler):
    def handle_items(self, state: State, urls: list[str]) -> None: ...


class Site(TypedDict):
    pages: list[str]


@dataclass
class Page:
    url: str


def plan_site(state: Site) -> Site:
    return state


class Visit:
    def handle_item(self, state: Site, page: Page, index: int) -> Page:
        return page


def count_site(state: Site) -> int:
    return len(state["pages"])


@shared_task
def resize(photo: str, width: int = 800) -> str:
    return photo


typed = workflow("typed").then(plan_site, retry_on=(OSError, KeyError)).for_each("pages", Visit).then(resize)
typed.for_each(paged(list_pages, total=count_site), resize.s(width=100))
chain(typed.s({"pages": []}), chord([resize.s("a")], resize.s(), max_concurrency=2))
typed.then(plan_site, retry_on="OSError")  # wrong

source: Source = paged(list_pages, total=count_pages)
flow = (
    workflow("site", queue="q")
    .then(Plan)
    .for_each("pages", Index, mode=ForEachMode.QUORUM, quorum=2, reducer=summarise, backoff=[1, 2.5])
    .for_each("pages", fetch, "fetched", per_slot=10)
    .for_each("pages", workflow("child").then(publish), "children")
    .for_each(source, fetch_all, chunk_size=100, keep_results=False)
    .for_each(paged(list_more), IndexAll, chunk_size=100)
    .parallel([Plan, publish])
    .then(publish, backoff="linear")
)
run_id: int = flow.dispatch({"site": 1})
done: bool = workflow_status(run_id).status is RunStatus.COMPLETED

flow.then(publish, max_atempts=2)  # wrong
flow.then(publish, backoff="quadratic")  # wrong
flow.then(summarise)  # wrong
flow.then(returns_a_list)  # wrong
flow.then(Index)  # wrong
flow.for_each("pages", publish)  # wrong
flow.for_each("pages", Plan)  # wrong
flow.for_each("pages", Index, reducer=publish)  # wrong
flow.for_each(list_pages, Index)  # wrong
flow.for_each(source, fetch_all, chunk_size="100")  # wrong
flow.then(publish, chunk_size=100)  # wrong
paged(count_pages)  # wrong
paged(summarise)  # wrong
paged(list_pages, total=returns_a_list)  # wrong
"""


WRONG = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}


def check_with(command, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    checked = subprocess.run([*command, tmp_path / "program.py"], cwd=CHECKOUT, capture_output=True, text=True)
    flagged = {int(line) for line in re.findall(r"program\.py:(\d+):(?:\d+ -)? error", checked.stdout)}
    assert flagged == WRONG, checked.stdout + checked.stderr


def test_mypy_accepts_a_right_workflow_and_flags_each_mistake(tmp_path):
    options = ["--strict", "--config-file=", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    check_with([sys.executable, "-m", "mypy", *options], tmp_path)


@pytest.mark.skipif(not shutil.which("pyright"), reason="this test needs pyright on PATH")
def test_pyright_does_too(tmp_path):
    check_with(["pyright", "--pythonpath", sys.executable], tmp_path)
