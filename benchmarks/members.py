"""Whether a chord's time and memory grow in step with its members, and how full it makes the queue."""

import os
import time

from queuety_celery import chord, workflow_status

from . import usage, work
from .contenders import celery_result
from .stage import check, print_heading, print_row, shown, stage


def _measure(count: int) -> None:
    with stage() as rig:
        usage.reset_own_peak()
        before, began, longest = usage.resident_megabytes(os.getpid()), time.perf_counter(), 0
        result = chord(work.noop_task.s(item) for item in range(count))(work.add_up_task.s())
        called = time.perf_counter()
        while not workflow_status(result.run_id).status.finished:
            longest = max(longest, rig.queue_length())
            time.sleep(0.2)
        times = called - began, time.perf_counter() - called
        check(celery_result(result)(), sum(range(count)))
        caller = usage.peak_megabytes(os.getpid()) - before
        worker = max(map(usage.peak_megabytes, usage.worker_pids(rig)))
        print_row(f"{count:,}", *map(shown, times), f"{longest:,}", f"{caller:,.0f} MB", f"{worker:,} MB")


def measure(small: bool) -> None:
    columns = (
        "members",
        "the call",
        "the run",
        "longest queue",
        "memory added to the caller",
        "largest worker process",
    )
    print_heading("A chord of no-op tasks", *columns)
    for count in (100,) if small else (10_000, 100_000):
        _measure(count)
