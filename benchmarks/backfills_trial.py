"""Measures one row of the backfill benchmark on a database and workers of its own, and prints the result as JSON."""

import csv
import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from django.db import connection
from django.test import override_settings

from queuety_celery import workflow

from .database import execute, scratch_database
from .distant import distant_servers
from .shapes import wait_for_end
from .stage import REDIS_BACKEND, check, rounds, seconds, shown, stage
from .usage import peak_megabytes, worker_pids

_COLUMNS = ["name", "email", "city"]
_CHUNK = 1000


def _saved_each(job: Callable[[], object], count: int) -> float:
    execute("TRUNCATE bench_person")
    execute(
        f"INSERT INTO bench_person SELECT id, 'Ada', 'ada@example.com', 'Oslo', 0 FROM generate_series(1, {count}) id"
    )
    execute("VACUUM ANALYZE bench_person")
    duration = seconds(job)
    check(work.Person.objects.filter(saves=1).count(), count)
    return count / duration


def _maintenance_task() -> Callable[[], object]:
    from maintenance_tasks import MaintenanceTask, runner

    class Backfill(MaintenanceTask):
        def collection(self):
            return work.people({})

        def process(self, person):
            work.save({}, person, 0)

    return partial(runner.start, f"{Backfill.__module__}.{Backfill.__qualname__}")


def _write_csv(path: Path, count: int) -> None:
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS)
        writer.writerows((f"Müller, Zoë {number}", f"person{number}@example.com", "Oslo") for number in range(count))


def _imported(job: Callable[[Path], object], path: Path, count: int) -> float:
    execute("TRUNCATE bench_person")
    _write_csv(path, count)
    duration = seconds(partial(job, path))
    check(work.Person.objects.filter(name__startswith="Müller, Zoë ").values("email").distinct().count(), count)
    check(work.Person.objects.count(), count)
    return count / duration


def _our_import(path: Path) -> float:
    """Gives the seconds until its first chunk."""
    note = path.with_suffix(".first")
    note.unlink(missing_ok=True)
    flow = workflow("import").for_each(
        csv_rows(work.upload, columns=_COLUMNS), work.create, chunk_size=_CHUNK, atomic=True, keep_results=False
    )
    started = time.time()
    wait_for_end(flow.dispatch({"file": path.name, "first_call": str(note)}))
    return float(note.read_text().split()[0]) - started


def _import_export(path: Path) -> None:
    """With the options that its manual gives for bulk imports of new rows."""
    import tablib
    from import_export import resources

    class People(resources.ModelResource):
        class Meta:
            model, fields = work.Person, _COLUMNS
            use_bulk, batch_size, skip_diff, force_init_instance = True, _CHUNK, True, True
            import_id_fields = ()

    with path.open(newline="", encoding="utf-8-sig") as file:
        People().import_data(tablib.Dataset().load(file, format="csv"), raise_errors=True)


def _growth(workers: Callable, path: Path, count: int) -> str:
    found = []
    for size in (count, 10 * count):
        with workers() as rig:
            _imported(_our_import, path, 4 * _CHUNK)
            first = []
            rate = _imported(lambda file, first=first: first.append(_our_import(file)), path, size)
            peak = max(map(peak_megabytes, worker_pids(rig)))
        found.append(f"{size:,} rows: {rate:,.0f}/s, largest process {peak} MB, first chunk after {shown(first[0])}")
    return "; ".join(found)


def measure(row: str, scale: int, stack: ExitStack) -> object:
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "people.csv")
    stack.enter_context(override_settings(MEDIA_ROOT=path.parent))
    settings = {**REDIS_BACKEND, "CELERY_IMPORTS": [work.__name__], "MEDIA_ROOT": str(path.parent)}
    with connection.schema_editor() as editor:
        editor.create_model(work.Person)
    if row == "csv-growth":
        return _growth(partial(stage, settings), path, 200_000 // scale)
    if is_distant := row in ("distant", "atomic"):
        settings |= dict.fromkeys(
            ("CELERY_BROKER_URL", "CELERY_RESULT_BACKEND"), stack.enter_context(distant_servers()).redis_url
        )
    stack.enter_context(stage(settings, slots=8 if is_distant else 2))
    if row == "csv":
        jobs = [(partial(_imported, job, path), 500_000) for job in (_our_import, _import_export)]
    else:
        flow = workflow("backfill").for_each(rows(work.people), work.save, atomic=row == "atomic")
        # The peer's loop has no start-up to spread, so fewer rows give its rate.
        jobs = [
            (partial(_saved_each, lambda: wait_for_end(flow.dispatch())), 10_000 if is_distant else 20_000),
            (partial(_saved_each, _maintenance_task()), 2000 if is_distant else 10_000),
        ]
    for job, _ in jobs:
        job(1000)
    rates = [[job(count // scale) for job, count in jobs] for _ in rounds(5 if scale == 1 else 1)]
    return list(zip(*rates, strict=True))


if __name__ == "__main__":
    with scratch_database(), ExitStack() as cleanup:
        from django_queuety.sources import csv_rows, rows

        from . import backfills_work as work  # it defines a model, so Django must be set up first

        print(json.dumps(measure(sys.argv[1], 10 if sys.argv[2:] else 1, cleanup)))
