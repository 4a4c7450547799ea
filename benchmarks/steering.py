"""Steering and watching a run: how soon a change holds, how well a shared cap is used, and what a look costs."""

import argparse
import logging
import os
import random
import signal
import statistics
import time
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch
from uuid import uuid4

import queuety_celery as queuety
from queuety_celery import workflow, workflow_result, workflow_status
from queuety_celery.backend import get_backend

from . import steering_work, work
from .admin import copy_rows, make_numbers
from .database import execute, scratch_database
from .stage import PATIENCE, check, median_of, print_heading, print_row, seconds, shown, stage

ITEM = 0.1


class Event(NamedTuple):
    time: float
    change: int  # 1 at a start and -1 at an end
    pid: int
    run_id: int


class Trace:
    """Owns the file in which the handlers of some runs write."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / uuid4().hex
        self._path.touch()

    def dispatch(self, items: list[float], **options) -> int:
        flow = workflow("steered").for_each("items", steering_work.traced, **options)
        return flow.dispatch({"items": items, "log": str(self._path)})

    def events(self) -> list[Event]:
        lines = map(str.split, self._path.read_text().split("\n")[:-1])
        return sorted(Event(float(at), *map(int, rest)) for at, *rest in lines)


def levels(events: list[Event]) -> list[tuple[Event, int]]:
    """How many ran just after each event."""
    return list(zip(events, accumulate(event.change for event in events), strict=True))


def measure_changes(repeats: int) -> None:
    def cap_reached(cap):
        return lambda events, since: next(one.time for one, level in levels(events) if level >= cap)

    def cap_kept(cap):
        return lambda events, since: max(one.time for one, level in levels(events) if level > cap)

    def starts(events, since):
        return [one.time for one in events if one.change > 0 and one.time > since]

    def rate_reached(events, since):
        times = starts(events, since)
        return next(last for first, last in zip(times, times[9:], strict=False) if last - first < 0.25)

    def rate_kept(events, since):
        return max([since, *(later for earlier, later in pairwise(starts(events, since)) if later - earlier < 0.15)])

    def moved(events, since):
        on_old = [one.time for one in events if one.change > 0 and one.pid != other.pid]
        return max([*on_old, next(one.time for one in events if one.pid == other.pid)])

    title = f"From `update_workflow` until it holds, 100 ms items on 16 threads, {repeats} times"
    print_heading(title, "change", "median", "worst")
    with stage(pool="threads", slots=16) as rig:
        other = rig.worker("-Q", rig.queue("other"), pool="threads", slots=16, log="WARNING")
        cases = {
            "cap from 2 to 16": ({"max_concurrency": 2}, {"max_concurrency": 16}, cap_reached(16)),
            "cap from none to 2": ({}, {"max_concurrency": 2}, cap_kept(2)),
            "rate from 1/h to 50/s": ({"rate_limit": "1/h"}, {"rate_limit": "50/s"}, rate_reached),
            "rate from none to 5/s": ({}, {"rate_limit": "5/s"}, rate_kept),
            "to another queue": ({}, {"queue": rig.queue("other")}, moved),
            "from a dead queue": ({"queue": rig.queue("dead")}, {"queue": rig.queue("other")}, moved),
        }
        for label, (before, after, held_at) in cases.items():
            times = []
            for _ in range(repeats):
                trace = Trace(rig.directory)
                run_id = trace.dispatch([ITEM] * 10_000, **before)
                time.sleep(random.uniform(1, 1.5))
                since = time.time()
                queuety.update_workflow(run_id, **after)
                time.sleep(2.5)
                times.append(held_at(trace.events(), since) - since)
                queuety.cancel_workflow(run_id)
                time.sleep(2 * ITEM)
            print_row(label, shown(statistics.median(times)), shown(max(times)))


def measure_shared_cap(work_seconds: int) -> None:
    title = "A shared `concurrency_key`: 20 runs of 100 ms items on three workers of six processes"
    print_heading(title, "cap", "processes killed", "most at once", "places used", "a run of 3 items that comes later")
    with stage(workers=3, slots=6) as rig:
        for run_id in [Trace(rig.directory).dispatch([ITEM] * 40) for _ in range(2)]:
            workflow_result(run_id, PATIENCE)
        for cap in (4, 12):
            trace, limits = Trace(rig.directory), {"max_concurrency": cap, "concurrency_key": uuid4().hex}
            count = int(work_seconds * cap / ITEM / 20)
            runs = [trace.dispatch([ITEM] * count, max_attempts=9, **limits) for _ in range(20)]
            began, kills, small, small_began = time.time(), [], None, 0.0
            while not all(workflow_status(run_id).status.finished for run_id in runs):
                time.sleep(work_seconds / 8)
                if len(kills) < 5 and (running := _running_processes(trace.events(), kills)):
                    os.kill(pid := random.choice(running), signal.SIGKILL)  # a pool process of our own workers
                    kills.append((time.time(), pid))
                if small is None and time.time() > began + work_seconds / 5:
                    small, small_began = trace.dispatch([ITEM] * 3, **limits), time.time()
            for run_id in (*runs, small):
                workflow_result(run_id, PATIENCE)
            events = _with_ends_of_killed(trace.events(), kills)
            busy = sum(level * (later.time - one.time) for (one, level), (later, _) in pairwise(levels(events)))
            used = busy / cap / (events[-1].time - events[0].time)
            waited = workflow_status(small).finished_at.timestamp() - small_began
            print_row(cap, len(kills), max(level for _, level in levels(events)), f"{used:.1%}", shown(waited))


def _running_processes(events: list[Event], kills: list[tuple[float, int]]) -> list[int]:
    last = {event.pid: event for event in events}
    return [pid for pid, event in last.items() if event.change > 0 and pid not in [pid for _, pid in kills]]


def _with_ends_of_killed(events: list[Event], kills: list[tuple[float, int]]) -> list[Event]:
    last = {event.pid: event for event in events}
    return sorted([*events, *(last[pid]._replace(time=at, change=-1) for at, pid in kills if last[pid].change > 0)])


def measure_eta(work_seconds: int) -> None:
    print_heading("`eta` from a fifth of the run to four fifths", "items", "error at a fifth", "worst error")
    with stage(pool="threads", slots=8):
        cases = {
            "100 ms, 8 slots": ([ITEM] * int(work_seconds * 8 / ITEM), {}),
            "2 s, 8 slots": ([2] * (work_seconds * 4), {}),
            "20 to 180 ms, a cap of 3": (
                [random.uniform(0.02, 0.18) for _ in range(int(work_seconds * 3 / ITEM))],
                {"max_concurrency": 3},
            ),
            "no-op, 50/s": ([0] * work_seconds * 50, {"rate_limit": "50/s"}),
            "no-op": ([0] * work_seconds * 20_000, {}),
        }
        for label, (items, options) in cases.items():
            run_id = workflow("steady").for_each("items", work.nap, **options).dispatch({"items": items})
            forecasts = []
            while not (status := workflow_status(run_id)).status.finished:
                if 0.2 <= status.progress.done / len(items) < 0.8:
                    forecasts.append((time.time(), status.progress.eta.total_seconds()))
                time.sleep(0.1)
            errors = [abs(eta / (status.finished_at.timestamp() - at) - 1) for at, eta in forecasts]
            print_row(label, f"{errors[0]:.1%}", f"{max(errors):.1%}")


def failing_run(count: int, **options) -> int:
    """A run whose branches have all failed, but for two that are yet to start. The rows are copies of a real one."""
    from django_queuety.models import Branch, StepRun
    from django_queuety.testing import drain

    flow = workflow("failing").for_each(queuety.paged(work.numbers), work.refuse_multiples, chunk_size=1, **options)
    run_id = flow.dispatch({"count": 3, "of": 1})
    drain(until=lambda: workflow_status(run_id).progress.failed)
    copy_rows(Branch, f'run_id = {run_id} AND "index" = 0', 3, count + 2, index="n")
    StepRun.objects.filter(run_id=run_id).update(total=count + 2, failed=count)
    return run_id


def measure_looks(items: int, runs: int, failures: int) -> None:
    from django_queuety.models import StepRun, Tag, WorkflowRun
    from django_queuety.store.stores import SharedStore

    make_numbers(max(runs, failures + 2))
    print_heading("Looking and skipping", "what", "measured")

    def timed(call) -> str:
        return shown(median_of(9, lambda: seconds(call)))

    for count in (10, items):
        print_row(f"`workflow_status` of a run of {count:,} items, half done", _status_half_way(count, timed))

    run_id, lengths, write = failing_run(failures, mode="all_settled"), [], SharedStore.write

    def timed_write(*arguments):
        began = time.perf_counter()
        result = write(*arguments)
        lengths.append(time.perf_counter() - began)
        return result

    with patch.object(SharedStore, "write", timed_write):
        took = seconds(lambda: check(queuety.skip_branches(run_id, error_type="PermanentError"), failures))
    print_row(f"skipping {failures:,} failures by type", f"{shown(took)}; longest transaction {shown(max(lengths))}")

    first = work.summing.dispatch({"items": [1]}, tags={"order": 0, "tenant": 0})
    names = " ".join(f"WHEN {number} THEN 'workflow_{number}'" for number in range(20))
    copy_rows(
        *(WorkflowRun, f"id = {first}", 1, runs),
        id=f"{first} + n",
        name=f"CASE n % 20 {names} END",
        status="CASE WHEN n % 1000 = 0 THEN 'running' WHEN n % 10 = 1 THEN 'failed' ELSE 'completed' END",
        tags="CAST(json_build_object('order', CAST(n AS TEXT), 'tenant', CAST(n % 3 AS TEXT)) AS TEXT)",
    )
    copy_rows(StepRun, f"run_id = {first}", 1, runs, run_id=f"{first} + n")
    value = "CAST(CASE t.name WHEN 'order' THEN n ELSE n % 3 END AS TEXT)"
    copy_rows(Tag, f"run_id = {first}", 1, runs, run_id=f"{first} + n", value=value)
    for table in ("queuety_run", "queuety_step", "queuety_tag"):  # as the server would have done by itself
        execute(f"VACUUM ANALYZE {table}")

    def find(count: int, **tags) -> None:
        check(len(list(islice(queuety.find_workflows(tags=tags), 20))), count)

    print_row(f"`find_workflows` among {runs:,} runs, by a tag that one has", timed(lambda: find(1, order=1234)))
    print_row("the same with a tag that a third have", timed(lambda: find(1, tenant=1234 % 3, order=1234)))
    print_row("the first 20 with a tag that a third have", timed(lambda: find(20, tenant=1)))
    print_row(f"`workflow_stats` with {runs:,} runs, {runs // 1000:,} of them running", timed(queuety.workflow_stats))


def _status_half_way(count: int, timed) -> str:
    """A run that waits behind a busy worker, which takes the most queries to tell."""
    from django_queuety.testing import drain

    options = {"chunk_size": min(count // 10, 10_000), "keep_results": False}
    flow = workflow("large").for_each(
        queuety.paged(work.numbers, total=steering_work.count), work.noop_chunk, **options
    )
    run_id = flow.dispatch({"count": count})
    drain(until=lambda: workflow_status(run_id).progress.done >= count // 2)
    get_backend().shared_store.write_unlocked(lambda db: db.note_worker("bench", ["celery"], 3600))
    time.sleep(1)
    status = workflow_status(run_id)
    check((status.blocked.reason, status.progress.eta is not None), ("queued", True))
    return timed(lambda: workflow_status(run_id))


def main() -> None:
    parts = ("changes", "shared-cap", "eta", "looks")
    parser = argparse.ArgumentParser(description="Needs PostgreSQL and Redis.")
    parser.add_argument("part", nargs="?", choices=parts, help="by default, all")
    parser.add_argument("--small", action="store_true", help="a quick check, not a measurement")
    arguments = parser.parse_args()
    small = arguments.small
    with scratch_database():
        logging.getLogger("queuety").setLevel(logging.CRITICAL)
        if arguments.part in (None, "changes"):
            measure_changes(1 if small else 3)
        if arguments.part in (None, "shared-cap"):
            measure_shared_cap(8 if small else 30)
        if arguments.part in (None, "eta"):
            measure_eta(10 if small else 20)
        if arguments.part in (None, "looks"):
            measure_looks(*((100_000, 10_000, 5000) if small else (10_000_000, 1_000_000, 100_000)))


if __name__ == "__main__":
    main()
