"""How long the admin's pages take with very many runs, and with very large runs over a list and over a source.

A few real runs are made by the engine, and the rest are copies of their rows, made in SQL.
"""

import argparse
import logging
import math
import statistics
import sys
import time
from datetime import timedelta

from django.db import connection, reset_queries
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from django.utils import timezone

from queuety_celery import paged, workflow, workflow_status
from testproject import showcase

from . import work
from .database import execute, scratch_database
from .stage import check

TARGET_MS = 300
ITEM_SEARCH = "its items, a search"
ITEM_SEARCH_TARGET_MS = 2000
REPEATS = 5
FAILS_AT = 411  # in showcase.index_page
SOURCE_FAILURES = 20


def make_numbers(count: int) -> None:
    """A table of the numbers from 0 to at least `count`."""
    execute("CREATE TABLE numbers (n integer PRIMARY KEY)")
    execute("INSERT INTO numbers VALUES (0)")
    for power in range(count.bit_length()):
        execute(f"INSERT INTO numbers SELECT n + {2**power} FROM numbers")


def copy_rows(model, where: str, start: int, stop: int, **expressions: str) -> None:
    """Copy the rows, called t, once for each n from `start` to `stop`, with other values for some columns."""
    table = model._meta.db_table
    columns = [field.column for field in model._meta.fields if field.column != "id" or "id" in expressions]
    names = ", ".join(f'"{column}"' for column in columns)
    values = ", ".join(expressions.get(column, f't."{column}"') for column in columns)
    execute(
        f"INSERT INTO {table} ({names}) SELECT {values} FROM numbers, (SELECT * FROM {table} WHERE {where}) t "
        f"WHERE n >= {start} AND n < {stop} ORDER BY n"
    )


def real_run(page_count: int) -> int:
    """A run whose fan-out, visit 2, has failed at branch FAILS_AT with those before it done."""
    from django_queuety.testing import drain

    flow = workflow("index_site", max_attempts=1, max_batch=1).then(showcase.write_draft)
    pages = (f"https://example.com/articles/{number}" for number in range(page_count))
    run_id = flow.for_each("pages", showcase.index_page).dispatch({"pages": pages}, tags={"order": 0})
    drain()
    return run_id


def seed_large_run(size: int, failing: int) -> int:
    """A run of `size` branches, all ended, of which the last `failing` have failed with one of three errors."""
    from django_queuety.models import Branch, FailedAttempt, StepRun

    run_id = real_run(size)
    of_visit, first_failure = f"run_id = {run_id} AND visit = 2", max(size - failing, FAILS_AT + 1)
    errors = "CASE n % 3 WHEN 0 THEN 'OSError' WHEN 1 THEN 'KeyError' ELSE 'TimeoutError' END"
    copy_rows(Branch, f'{of_visit} AND "index" = 0', FAILS_AT + 1, first_failure, index="n")
    for model in (Branch, FailedAttempt):
        copy_rows(model, f'{of_visit} AND "index" = {FAILS_AT}', first_failure, size, index="n", error_type=errors)
    counts = {"cursor": size, "succeeded": first_failure - 1, "failed": size - first_failure + 1}
    StepRun.objects.filter(run_id=run_id, number=2).update(**counts)
    return run_id


def source_run(size: int, keep_results: bool) -> int:
    """A real run over a source, which is its step 1, with SOURCE_FAILURES failures spread evenly."""
    from django_queuety.testing import drain

    options = {"chunk_size": 1000, "keep_results": keep_results, "mode": "all_settled"}
    flow = workflow("import").for_each(paged(work.numbers), work.refuse_multiples, **options)
    run_id = flow.dispatch({"count": size, "of": math.ceil(size / SOURCE_FAILURES)})
    drain()
    progress = workflow_status(run_id).progress
    check((progress.succeeded, progress.failed), (size - SOURCE_FAILURES, SOURCE_FAILURES))
    return run_id


def source_pages(size: int, keep_results: bool) -> dict[str, str]:
    run_id = source_run(size, keep_results)
    title, step = f"a source of {size:,}{'' if keep_results else ', `keep_results=False`'}", url("step", run_id, 1)
    return {
        f"{title}: the run": url("change", run_id),
        f"{title}: its step, first page": step,
        f"{title}: its step, last page": f"{step}?start={size - 50}",
        f"{title}: its {SOURCE_FAILURES} failures": f"{step}?status=failed",
    }


def seed_runs(count: int) -> int:
    """Runs of 20 workflows, a tenth of them failed. The newest fifth are children of the run that is returned."""
    from django_queuety.models import Branch, ErrorText, FailedAttempt, StepRun, Tag, Value, WorkflowRun

    run_id = real_run(500)
    is_child, has_failed = f"n >= {count - count // 5}", "n % 10 = 0"
    parent = f"CASE WHEN {is_child} THEN {run_id} END"
    names = " ".join(f"WHEN {number} THEN 'workflow_{number}'" for number in range(20))
    copy_rows(
        *(WorkflowRun, f"id = {run_id}", 1, count),
        id=f"{run_id} + n",
        name=f"CASE n % 20 {names} END",
        status=f"CASE WHEN {has_failed} THEN 'failed' ELSE 'completed' END",
        error=f"CASE WHEN {has_failed} THEN t.error END",
        parent_id=parent,
        root_id=parent,
    )
    failed = f"CASE WHEN {has_failed} THEN t.failed ELSE 0 END"
    copy_rows(StepRun, f"run_id = {run_id}", 1, count, run_id=f"{run_id} + n", failed=failed)
    for model, where in {Branch: f'"index" = {FAILS_AT}', FailedAttempt: "TRUE", Value: "TRUE"}.items():
        # The newest failed runs that are no children also have their failed branch and its item.
        last = (count - count // 5) // 10
        copy_rows(model, f"run_id = {run_id} AND {where}", max(last - 300, 1), last, run_id=f"{run_id} + n * 10")
    # Each run has a tag, and each failed run ten errors of its own.
    as_text = f"CAST(n AS {'CHAR' if connection.vendor == 'mysql' else 'TEXT'})"
    copy_rows(Tag, f"run_id = {run_id}", 1, count, run_id=f"{run_id} + n", value=as_text)
    copy_rows(ErrorText, f"run_id = {run_id}", 1, count, run_id=f"{run_id} + n - n % 10", digest=as_text)
    return run_id


def url(view: str, *arguments: int) -> str:
    return reverse(f"admin:django_queuety_workflowrun_{view}", args=arguments)


def measure(client: Client, label: str, address: str) -> bool:
    reset_queries()
    with CaptureQueriesContext(connection) as queries:
        status = client.get(address).status_code
    query_count = len(queries)
    if status != 200:
        raise SystemExit(f"{address} answered {status}.")
    times, cpu_before = [], time.process_time()
    for _ in range(REPEATS):
        started = time.perf_counter()
        client.get(address)
        times.append((time.perf_counter() - started) * 1000)
    median, cpu = statistics.median(times), (time.process_time() - cpu_before) * 1000 / REPEATS
    target = ITEM_SEARCH_TARGET_MS if label.startswith(ITEM_SEARCH) else TARGET_MS
    print(
        f"| {label} | {query_count} | {median:.0f}{'' if median < target else ', too slow'} | {cpu:.0f} |",
        flush=True,
    )
    return median < target


def seed(run_count: int, size: int) -> dict[str, str]:
    """Fill the tables, and give the addresses of the pages to time."""
    make_numbers(max(run_count, size))
    few, many = seed_large_run(size, failing=30), seed_large_run(size, failing=size)
    sources = source_pages(500, True) | source_pages(size, True) | source_pages(size, False)
    parent = seed_runs(run_count)
    for table in ("run", "step", "branch", "failed_attempt", "value", "tag", "error_text"):
        analyse = {"postgresql": "VACUUM ANALYZE", "mysql": "ANALYZE TABLE", "sqlite": "ANALYZE"}[connection.vendor]
        execute(f"{analyse} queuety_{table}")
    an_hour_ago = timezone.localtime() - timedelta(hours=1)
    runs, branches = url("changelist"), reverse("admin:django_queuety_branch_changelist")
    return {
        "runs": runs,
        "runs, a late page": f"{runs}?p={max(run_count // 70, 1)}",
        "runs, failed": f"{runs}?status__exact=failed",
        "runs, with failed branches": f"{runs}?failures=any",
        "runs, sorted by workflow": f"{runs}?o=1",
        "runs that need a person": f"{runs}?needs=any",
        "runs, search": f"{runs}?q=TimeoutError",
        "runs, search for two words": f"{runs}?q=hung+up",
        "runs, search by tag": f"{runs}?q=order=1234",
        "runs, children of one": f"{runs}?parent={parent}",
        "failures of all runs": url("failures"),
        "failures of all runs, of a past day": f"{url('failures')}?since=2020-01-01&until=2020-01-02",
        "failures of all runs, of the last hour": f"{url('failures')}?since={an_hour_ago:%Y-%m-%dT%H:%M}",
        "failures of all runs, of one workflow": f"{url('failures')}?workflow=workflow_10",
        "failures of all runs, by tag": f"{url('failures')}?tag=order={run_count * 79 // 1000 * 10}",
        "failures of all runs, by error": f"{url('failures')}?error=TimeoutError",
        "failures of all runs, by an error that none has": f"{url('failures')}?error=unheard",
        "failures of the large run": f"{url('failures')}?run={many}",
        "failures of a run with many children": f"{url('failures')}?run={parent}",
        "a run with many children": url("change", parent),
        "large run, 31 failures": url("change", few),
        "large run, nearly all failed": url("change", many),
        "its branches, first page": url("step", many, 2),
        "its branches, last page": f"{url('step', many, 2)}?start={size - 50}",
        "its branches, one error type": f"{url('step', many, 2)}?error=KeyError&start={size // 2}",
        "its branches, the few failures": f"{url('step', few, 2)}?status=failed",
        "its branches, the slowest": f"{url('step', many, 2)}?slowest=1",
        f"{ITEM_SEARCH} for the last one": f"{url('step', many, 2)}?item=articles/{size - 1}",
        "the form to change its limits": url("limits", many),
        "its history": url("history", many),
        "one branch": url("branch", many, 2, size - 1),
        "branches of all runs": branches,
        "branches of all runs, a status that none has": f"{branches}?status__exact=pending",
        "branches of all runs, running": f"{branches}?status__exact=running",
        "branches of all runs, search by run": f"{branches}?q={few}",
        **sources,
    }


def run(run_count: int, size: int) -> bool:
    from django.contrib.auth.models import User

    pages = seed(run_count, size)
    client = Client(headers={"host": "localhost"})
    client.force_login(User.objects.create_superuser("admin"))
    print(f"\nThe admin on {connection.display_name}: {run_count:,} runs, and four of {size:,} branches each.\n")
    print(f"| page | queries | ms, median of {REPEATS} | of which this process's CPU |\n|---|---|---|---|")
    return all([measure(client, label, address) for label, address in pages.items()])  # noqa: C419 (measure them all)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.admin", description=__doc__)
    parser.add_argument("--database", choices=("postgres", "mariadb", "sqlite"), default="postgres")
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--branches", type=int, default=1_000_000)
    parser.add_argument("--small", action="store_true", help="a quick check, not a measurement")
    arguments = parser.parse_args()
    if arguments.small:
        arguments.runs, arguments.branches = 1000, 1000
    if arguments.runs < 100 or not 500 <= arguments.branches <= 1_000_000:
        parser.error("--runs is at least 100, and --branches from 500 to 1000000")
    with scratch_database(arguments.database):
        logging.getLogger("queuety").setLevel(logging.CRITICAL)
        sys.exit(0 if run(arguments.runs, arguments.branches) or arguments.small else 1)


if __name__ == "__main__":
    main()
