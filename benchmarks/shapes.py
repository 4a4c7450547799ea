"""Fan-outs of awkward shapes: many slots, slow items among quick ones, races, retries and neighbours."""

import time
from functools import partial, reduce
from pathlib import Path

from queuety_celery import ForEachMode, RunStatus, retry_workflow, workflow, workflow_status

from . import work
from .contenders import TIMEOUT, Chord, Queuety
from .peers import naps
from .stage import check, median_of, print_heading, print_row, seconds, shown, stage


def wait_for_end(run_id: int, expected: RunStatus = RunStatus.COMPLETED):
    """Unlike workflow_result, this reads none of the state."""
    started = time.monotonic()
    while not (status := workflow_status(run_id)).status.finished:
        time.sleep(min(0.002 + (time.monotonic() - started) / 100, 0.1))
        check(time.monotonic() - started < TIMEOUT, True)
    check(status.status, expected)
    return status


def _next_step_after_winner(big: int) -> float:
    flow = workflow("race").for_each("items", work.stamp, mode=ForEachMode.FIRST_SUCCESS).then(work.clock)
    state = wait_for_end(flow.dispatch({"items": range(big)})).state
    check(state["items_results"]["succeeded"], 1)
    return state["clock"][0] - state["items_results"]["winner"]["output"]


def _worst_wait_of_another_task(big: int) -> float:
    run_id = workflow("busy").for_each("items", work.noop).dispatch({"items": range(big)})
    waits = []
    while not workflow_status(run_id).status.finished:
        sent = time.time()
        waits.append(work.clock_task.delay().get(timeout=TIMEOUT) - sent)
        time.sleep(0.03)
    check(wait_for_end(run_id).progress.succeeded, big)
    return max(waits)


def _twenty_steps_after(items: int) -> float:
    flow = reduce(lambda flow, _: flow.then(work.clock), range(21), workflow("tail").for_each("items", work.noop))
    clock = wait_for_end(flow.dispatch({"items": range(items)})).state["clock"]
    check(len(clock), 21)
    return clock[-1] - clock[0]


def _retry_of_ten(directory: Path, big: int) -> float:
    repaired = directory / f"repaired-{time.time()}"
    # Only the tenth failure fails the step, so all the other items have run by then.
    flow = workflow("retry").for_each("items", work.fail_some, mode=ForEachMode.ALL_SETTLED, max_failures=9)
    run_id = flow.dispatch({"items": range(big), "first_failure": big - 10, "repaired": str(repaired)})
    wait_for_end(run_id, RunStatus.FAILED)
    time.sleep(0.3)
    check(workflow_status(run_id).progress.failed, 10)
    repaired.touch()
    duration = seconds(lambda: (retry_workflow(run_id), wait_for_end(run_id)))
    check(workflow_status(run_id).progress.succeeded, big)
    return duration


def _beside_a_chord(title: str, lengths: list[float], ideal: float) -> None:
    cells = []
    for contender in (Queuety(), Chord()):
        naps(contender, [0.01] * 64)
        duration = median_of(3, partial(seconds, partial(naps, contender, lengths)))
        cells.append(f"{shown(duration)} ({ideal / duration:.0%} of ideal)")
    print_row(title, cells[0], f"Redis chord: {cells[1]}")


def measure(small: bool) -> None:
    big, slow = (5000, 160) if small else (100_000, 1600)
    print_heading("Awkward shapes (medians of three)", "job", "queuety-celery", "for comparison")
    with stage(workers=2, slots=16, pool="threads"):
        _beside_a_chord(f"{slow:,} items of 100 ms on 32 thread slots over two workers", [0.1] * slow, slow * 0.1 / 32)
    with stage(slots=4):
        _beside_a_chord("1,000 quick items and four adjacent 2 s ones, four slots", [0] * 500 + [2] * 4 + [0] * 500, 2)
    with stage() as rig:
        _twenty_steps_after(10)
        to_next_step = median_of(3, partial(_next_step_after_winner, big))
        print_row(f"FIRST_SUCCESS over {big:,}: winner to next step", shown(to_next_step), "")
        longest_wait = median_of(3, partial(_worst_wait_of_another_task, big))
        print_row(f"another task's longest wait during {big:,}", shown(longest_wait), "")
        after_big, after_one = (median_of(3, partial(_twenty_steps_after, items)) for items in (big, 1))
        print_row(f"20 small steps after {big:,} items", shown(after_big), f"after one item: {shown(after_one)}")
        retry = median_of(3, partial(_retry_of_ten, rig.directory, big))
        print_row(f"retry of 10 failures among {big:,}", shown(retry), "")
