"""A long run beside an old snapshot, such as a backup's, which keeps PostgreSQL from clearing away dead rows."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext

from django.db import connections

from queuety_celery import workflow, workflow_result

from . import work
from .contenders import TIMEOUT
from .database import empty_our_tables
from .stage import check, print_heading, print_row, shown, stage


@contextmanager
def _old_snapshot() -> Iterator[None]:
    with closing(connections.create_connection("default")) as other, other.cursor() as cursor:
        cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        cursor.execute("SELECT count(*) FROM queuety_run")
        before = cursor.fetchone()
        yield
        cursor.execute("SELECT count(*) FROM queuety_run")
        check(cursor.fetchone(), before)  # so it was held to the end


def _start_times(items: int) -> list[float]:
    # With one attempt each item is leased and reported alone, which leaves the most dead rows.
    flow = workflow("long").for_each("items", work.stamp, max_attempts=1)
    results = workflow_result(flow.dispatch({"items": range(items)}), TIMEOUT)["items_results"]["results"]
    check(len(results), items)
    return sorted(result["output"] for result in results)


def _rate(times: list[float]) -> float:
    return (len(times) - 1) / (times[-1] - times[0])


def measure(small: bool) -> None:
    items = 500 if small else 30_000
    title = f"{items:,} no-op items with `max_attempts=1`, on two slots"
    print_heading(title, "another session", "time", "first fifth", "last fifth", "last against first")
    for label, meanwhile in {"none": nullcontext, "holds a snapshot from before the run": _old_snapshot}.items():
        empty_our_tables()
        with stage():
            _start_times(100)
            with meanwhile():
                times = _start_times(items)
        first, last = _rate(times[: items // 5]), _rate(times[-items // 5 :])
        print_row(label, shown(times[-1] - times[0]), f"{first:,.0f}/s", f"{last:,.0f}/s", f"{last / first:.2f}x")
