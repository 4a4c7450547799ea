"""Workers to measure on, and the timing of one job."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from testproject.environment import service_url, why_unavailable
from testproject.rig import Rig

from .turns import pass_turn

PATIENCE = 600
MORE_REPEATS = int(os.environ.get("BENCHMARK_REPEATS", "1"))  # times as many
REDIS_BACKEND = {"CELERY_RESULT_BACKEND": service_url("redis"), "CELERY_RESULT_EXTENDED": False}
DJANGO_BACKEND = {"CELERY_RESULT_BACKEND": "django-db", "CELERY_RESULT_EXTENDED": False}


@contextmanager
def stage(settings: dict = REDIS_BACKEND, *, broker="redis", workers=1, slots=2, pool="prefork") -> Iterator[Rig]:
    if problem := why_unavailable(broker) or why_unavailable("redis"):
        raise SystemExit(problem)
    with tempfile.TemporaryDirectory() as directory, Rig(service_url(broker), Path(directory), **settings) as rig:
        for _ in range(workers):
            rig.worker("--include", "benchmarks.work", pool=pool, slots=slots, log="WARNING")
        yield rig


def check(got: object, expected: object) -> None:
    if got != expected:
        raise SystemExit(f"Wrong result: {got!r}, not {expected!r}.")


def wait_for(condition: Callable[[], object], every: float = 0.005) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        check(time.monotonic() < deadline, True)
        time.sleep(every)


def seconds(job: Callable[[], None]) -> float:
    time.sleep(0.05)  # let the last job's leftovers finish
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def rounds(repeats: int) -> Iterator[int]:
    """For the repeats of one measurement. Another revision that is being measured gets a turn before each."""
    for number in range(repeats * MORE_REPEATS):
        pass_turn()
        yield number


def median_of(repeats: int, measure: Callable[[], float]) -> float:
    return statistics.median(measure() for _ in rounds(repeats))


def shown(duration: float) -> str:
    return f"{duration * 1000:.3g} ms" if duration < 0.9995 else f"{duration:.3g} s"


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    pass_turn()


def print_heading(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))
