"""Many small runs on one worker while the finished ones are pruned: does it grow, or slow down? Linux only."""

import time

from django.db import connection

from django_queuety.models import Branch, WorkflowRun
from django_queuety.pruning import prune
from queuety_celery import workflow

from . import work
from .database import our_tables
from .stage import REDIS_BACKEND, check, print_heading, print_row, stage, wait_for
from .usage import resident_megabytes, worker_pids

_PARTS = 10
_ITEMS = 3
_RUNS_PER_WAVE = 200
_SIZES = "SELECT SUM(n_dead_tup), SUM(pg_total_relation_size(relid)) FROM pg_stat_user_tables WHERE relname = ANY(%s)"

_small = workflow("soak").for_each("items", work.noop)


def _run_a_wave(runs: int) -> None:
    ids = [_small.dispatch({"items": range(_ITEMS)}) for _ in range(runs)]
    own = WorkflowRun.objects.filter(pk__range=(ids[0], ids[-1]))
    wait_for(lambda: not own.filter(finished_at=None).exists(), every=0.02)
    check(own.filter(status="completed").count(), runs)
    check(Branch.objects.filter(run__gte=ids[0], status="succeeded").count(), runs * _ITEMS)


def measure(small: bool) -> None:
    waves, runs, kept_seconds = (1, 20, 0.2) if small else (100, _RUNS_PER_WAVE, 10)
    columns = (
        "runs so far",
        "rate",
        "against the first",
        "worker",
        "its largest child",
        "runs kept",
        "dead rows",
        "tables",
    )
    print_heading("A soak with pruning", *columns)
    with stage(REDIS_BACKEND | {"CELERY_RESULT_EXPIRES": 60}) as rig:
        _run_a_wave(runs)  # imports and connections
        rates, pids = [], worker_pids(rig)
        for part in range(1, _PARTS + 1):
            started = time.perf_counter()
            for wave in range(waves):
                _run_a_wave(runs)
                if wave % 5 == 0:
                    prune(kept_seconds / 86400)
            rates.append(waves * runs / (time.perf_counter() - started))
            check(worker_pids(rig), pids)
            with connection.cursor() as cursor:
                cursor.execute(_SIZES, [our_tables()])
                dead, size = cursor.fetchone()
            parent, *children = map(resident_megabytes, pids)
            print_row(
                *(f"{part * waves * runs:,}", f"{rates[-1]:.0f}/s", f"{rates[-1] / rates[0]:.2f}x"),
                *(f"{parent:.1f} MB", f"{max(children):.1f} MB"),
                *(f"{WorkflowRun.objects.count():,}", f"{dead:,}", f"{size / 2**20:.0f} MB"),
            )
