"""Us and the peers on the same jobs."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .contenders import Chord, Chunks, Queuety
from .stage import DJANGO_BACKEND, REDIS_BACKEND, check, print_heading, print_row, rounds, seconds, shown, stage

US, REDIS, CHUNKS, DBOS = "queuety-celery", "chord, Redis", "chunks, Redis", "DBOS"
DJANGO, REUSED = "chord, django-db", "django-db, connection reused"
PGQUEUER = "pgqueuer"
CONTENDERS = (US, REDIS, DJANGO, REUSED, DBOS, PGQUEUER, CHUNKS)
Medians = dict[str, dict[str, float]]


def fan_outs(contender, runs: int, items: int) -> None:
    results = [contender.start_fan_out(range(items)) for _ in range(runs)]
    check([result() for result in results], [sum(range(items))] * runs)


def steps(contender, count: int) -> None:
    check(contender.start_steps(count)(), count)


def naps(contender, lengths: list[float]) -> None:
    check(contender.start_naps(lengths)(), sum(range(len(lengths))))


class Job(NamedTuple):
    title: str
    run: Callable
    repeats: int
    needs: str = "start_fan_out"
    left_out: tuple[str, ...] = ()


def jobs(small: bool) -> tuple[Job, ...]:
    """The first is the headline."""
    many, some, few, slow = (200, 20, 4, 10) if small else (10_000, 1000, 100, 200)
    return (
        Job(f"{many:,} no-op items", partial(fan_outs, runs=1, items=many), 5, left_out=(DJANGO, REUSED, DBOS)),
        Job(f"{some:,} no-op items", partial(fan_outs, runs=1, items=some), 5),
        Job(f"{few} runs of 10 items", partial(fan_outs, runs=few, items=10), 5),
        Job("one run of 10 items", partial(fan_outs, runs=1, items=10), 3 if small else 31),
        Job(f"{few} steps in a row", partial(steps, count=few), 7, "start_steps"),
        Job(f"{slow} items of 20 ms (ideal {slow / 100:g} s)", partial(naps, lengths=[0.02] * slow), 5, "start_naps"),
    )


def _measure(medians: Medians, jobs: tuple[Job, ...], contenders: dict[str, object]) -> None:
    for contender in contenders.values():
        fan_outs(contender, runs=4, items=3)  # imports and connections, not counted
    for job in jobs:
        times = defaultdict(list)
        # In turns, so that a slow spell of the machine falls on all alike.
        for _ in rounds(job.repeats):
            for name, contender in contenders.items():
                if name not in job.left_out and hasattr(contender, job.needs):
                    times[name].append(seconds(partial(job.run, contender)))
        medians[job.title] |= {name: statistics.median(own) for name, own in times.items()}


def compare(jobs: tuple[Job, ...], *, other_peers: bool = True) -> Medians:
    medians: Medians = defaultdict(dict)
    with stage(REDIS_BACKEND):
        _measure(medians, jobs, {US: Queuety(), REDIS: Chord(), CHUNKS: Chunks()})
    if other_peers:
        from . import dbos_peer, pgqueuer_peer  # installed only with the bench extra

        with stage(DJANGO_BACKEND):
            _measure(medians, jobs, {DJANGO: Chord()})
        with stage(DJANGO_BACKEND | {"CELERY_DB_REUSE_MAX": 10_000}):
            _measure(medians, jobs, {REUSED: Chord()})
        with dbos_peer.running() as dbos:
            _measure(medians, jobs, {DBOS: dbos})
        with stage(workers=0) as rig, pgqueuer_peer.running(rig) as pgqueuer:
            _measure(medians, jobs, {PGQUEUER: pgqueuer})

    print_heading("Beside the peers (median time, and how many times ours)", "job", *CONTENDERS)
    for title, times in medians.items():
        peers = (
            f"{shown(times[name])} ({times[name] / times[US]:.2f}x)" if name in times else "" for name in CONTENDERS[1:]
        )
        print_row(title, shown(times[US]), *peers)
    return medians
