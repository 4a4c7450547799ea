"""A user's typed workflow under strict mypy. Each line marked `# wrong` must be flagged, and no other."""

import re
import subprocess
import sys

from ..support.docs import CHECKOUT

PROGRAM = """
from collections.abc import Mapping
from typing import Any

from queuety_celery import ChunkHandler, ForEachMode, RunStatus, Source, StepOptions, current, paged
from queuety_celery import workflow, workflow_status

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


def test_mypy_accepts_a_right_workflow_and_flags_each_mistake(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "--follow-imports=silent"]
    checked = subprocess.run(
        [*command, f"--cache-dir={tmp_path}", tmp_path / "program.py"], cwd=CHECKOUT, capture_output=True, text=True
    )
    flagged = {int(line) for line in re.findall(r"program\.py:(\d+): error", checked.stdout)}
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, checked.stdout + checked.stderr
