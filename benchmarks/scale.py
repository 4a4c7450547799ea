"""Time and memory at ten times the size, and what an idle worker costs. Linux only."""

import os
import time

from django.db import connection

from queuety_celery import workflow

from . import work
from .shapes import wait_for_end
from .stage import check, print_heading, print_row, shown, stage
from .usage import cpu_seconds, peak_megabytes, reset_own_peak, worker_pids


def _growth(size: int) -> None:
    print_heading("Ten times the size", "items", "reducer", "time", "per item", "largest worker process", "dispatcher")
    for items in (size, 10 * size):  # the small runs first, or they would be charged with what a large one left behind
        for reducer in (None, work.add_up):
            with stage() as rig:
                reset_own_peak()
                flow = workflow("scale").for_each("items", work.noop, reducer=reducer)
                started = time.perf_counter()
                status = wait_for_end(flow.dispatch({"items": range(items)}))
                duration = time.perf_counter() - started
                check(status.progress.succeeded, items)
                if reducer:
                    check(status.state["sum"], sum(range(items)))
                peaks = max(map(peak_megabytes, worker_pids(rig))), peak_megabytes(os.getpid())
                per_item = f"{duration / items * 1e6:.1f} µs"
                print_row(
                    f"{items:,}", "yes" if reducer else "no", shown(duration), per_item, *(f"{p} MB" for p in peaks)
                )


def _transactions() -> int:
    with connection.cursor() as cursor:
        cursor.execute("SELECT xact_commit FROM pg_stat_database WHERE datname = current_database()")
        return cursor.fetchone()[0]


def _idle_cost(period: float) -> None:
    connection.close()  # or the server would add its earlier queries to the statistics during the period
    with stage() as rig:
        time.sleep(3)
        pids = worker_pids(rig)
        cpu, transactions = cpu_seconds(pids), _transactions()
        time.sleep(period)
        share = (cpu_seconds(pids) - cpu) / period
        queries = (_transactions() - transactions) / period
    print_row("an idle worker, Celery's own work included", f"{share:.1%} of a core, {queries:.1f} queries a second")


def measure(small: bool) -> None:
    _growth(1000 if small else 100_000)
    print_heading("Overheads", "what", "measured")
    _idle_cost(2 if small else 30)
