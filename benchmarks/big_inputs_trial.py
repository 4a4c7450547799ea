"""One pass over a new table, by a workflow on new workers or by a hand-written loop, with its result checked."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from django.db import connection, transaction

from django_queuety.sources import rows
from queuety_celery import Workflow, WorkflowStatus, workflow, workflow_branches
from testproject.rig import Rig

from . import big_inputs_work
from .big_inputs_work import Member, members
from .database import empty_our_tables, execute, our_tables
from .shapes import wait_for_end
from .stage import REDIS_BACKEND, check, seconds, stage
from .usage import cpu_seconds, peak_megabytes, reset_own_peak, worker_pids

CHUNK = 1000


@dataclass(frozen=True, kw_only=True)
class Trial:
    count: int
    seconds: float
    first_call: float  # in seconds after dispatch began
    calls: int
    worker_cpu: float  # in seconds, of all its processes
    worker_peaks: list[int]  # in MB, the main process first
    caller_peak: int
    live_bytes: int

    @property
    def rate(self) -> float:
        return self.count / self.seconds

    @property
    def peak(self) -> int:
        return max(*self.worker_peaks, self.caller_peak)


def _fill(count: int) -> None:
    table = Member._meta.db_table
    execute(f"DROP TABLE IF EXISTS {table}")
    execute(
        f"CREATE TABLE {table} AS "
        f"SELECT id, 'Member ' || id AS name, 0 AS points FROM generate_series(1::bigint, {count}) id"
    )
    execute(f"ALTER TABLE {table} ADD PRIMARY KEY (id)")
    execute(f"VACUUM ANALYZE {table}")


def _live_bytes() -> int:
    """Of the rows in our tables as they are stored, without their indexes."""
    sums = (f"(SELECT coalesce(sum(pg_column_size(t.*)), 0) FROM {table} t)" for table in our_tables())
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {' + '.join(sums)}")
        return cursor.fetchone()[0]


def check_changed_once(count: int) -> None:
    check(Member.objects.filter(points=1).count(), count)


def by_hand(body: Callable, count: int, *, stop_after: int) -> float:
    """The rate of a serial keyset loop, which loads the same instances and has a transaction for each chunk."""

    def loop() -> None:
        last = 0
        while last < stop_after:
            with transaction.atomic():
                chunk = list(members(state).filter(pk__gt=last).order_by("pk")[:CHUNK])
                body(state, chunk)
            last = chunk[-1].pk

    _fill(count)
    with tempfile.NamedTemporaryFile() as calls:
        state = {"calls": calls.name}
        duration = seconds(loop)
    check_changed_once(stop_after)
    return stop_after / duration


def in_chunks(body: Callable, **options) -> Workflow:
    return workflow("big").for_each(rows(members), body, **{"chunk_size": CHUNK, "atomic": True, **options})


@contextmanager
def warm_workers(flow: Workflow) -> Iterator[Rig]:
    empty_our_tables()
    _fill(4 * CHUNK)
    with stage({**REDIS_BACKEND, "CELERY_IMPORTS": [big_inputs_work.__name__]}) as rig:
        wait_for_end(flow.dispatch({"calls": os.devnull, "bad": [], "down": False}))
        yield rig


def run(
    rig: Rig, flow: Workflow, count: int, wait: Callable[[int], WorkflowStatus] = wait_for_end, **state
) -> tuple[Trial, WorkflowStatus]:
    _fill(count)
    calls = Path(rig.directory, "calls")
    calls.write_text("")
    pids, bytes_before = worker_pids(rig), _live_bytes()
    cpu_before = cpu_seconds(pids)
    reset_own_peak()
    started = time.time()
    status = wait(flow.dispatch({"calls": str(calls), **state}))
    duration = time.time() - started
    check(worker_pids(rig), pids)  # a process that was replaced would take its peak with it
    call_times = list(map(float, calls.read_text().split()))
    trial = Trial(
        count=count,
        seconds=duration,
        first_call=min(call_times) - started,
        calls=len(call_times),
        worker_cpu=cpu_seconds(pids) - cpu_before,
        worker_peaks=list(map(peak_megabytes, pids)),
        caller_peak=peak_megabytes(os.getpid()),
        live_bytes=_live_bytes() - bytes_before,
    )
    return trial, status


def backfill(rig: Rig, flow: Workflow, count: int, bad: Sequence[int] = ()) -> Trial:
    """The keys in `bad` must fail and stay unchanged, and every other row must change once."""
    trial, status = run(rig, flow, count, bad=bad)
    check((status.progress.succeeded, status.progress.failed), (count - len(bad), len(bad)))
    check([branch.item for branch in workflow_branches(status.id, status="failed")], list(bad))
    check(Member.objects.filter(pk__in=bad, points=0).count(), len(bad))
    check_changed_once(count - len(bad))
    return trial
