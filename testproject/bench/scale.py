"""Time and memory at ten times the size, and what an idle worker costs. Linux only."""

import os
import re
import time
from pathlib import Path

from django.db import connection

from queuety_celery import workflow

from ..rig import Rig
from . import work
from .shapes import wait_for_end
from .stage import check, print_heading, print_row, shown, stage


def _worker_pids(rig: Rig) -> list[int]:
    parent = rig.processes[0].pid
    return [parent, *map(int, Path(f"/proc/{parent}/task/{parent}/children").read_text().split())]


def _peak_megabytes(pid: int) -> int:
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


def _cpu_seconds(pids: list[int]) -> float:
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return sum(int(own[11]) + int(own[12]) for own in fields) / os.sysconf("SC_CLK_TCK")


def _growth(size: int) -> None:
    print_heading("Ten times the size", "items", "reducer", "time", "per item", "largest worker process", "dispatcher")
    for reducer in (None, work.add_up):
        for items in (size, 10 * size):
            with stage() as rig:
                Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
                flow = workflow("scale").for_each("items", work.noop, reducer=reducer)
                started = time.perf_counter()
                status = wait_for_end(flow.dispatch({"items": range(items)}))
                duration = time.perf_counter() - started
                check(status.progress.succeeded, items)
                if reducer:
                    check(status.state["sum"], sum(range(items)))
                peaks = max(map(_peak_megabytes, _worker_pids(rig))), _peak_megabytes(os.getpid())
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
        pids = _worker_pids(rig)
        cpu, transactions = _cpu_seconds(pids), _transactions()
        time.sleep(period)
        share = (_cpu_seconds(pids) - cpu) / period
        queries = (_transactions() - transactions) / period
    print_row("an idle worker, Celery's own work included", f"{share:.1%} of a core, {queries:.1f} queries a second")


def measure(small: bool) -> None:
    _growth(1000 if small else 100_000)
    print_heading("Overheads", "what", "measured")
    _idle_cost(2 if small else 30)
