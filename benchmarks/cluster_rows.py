"""The rows of the cluster benchmark: each one's job, its workers and its peer."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial

from django.apps import apps
from django.db import connection

from queuety_celery import workflow, workflow_result

from . import peers, work
from .contenders import TIMEOUT
from .stage import DJANGO_BACKEND, REDIS_BACKEND, check, seconds, wait_for

OURS, CHORD = "ours", "chord"
_UNRELATED_DELAY = 2


@dataclass(frozen=True, kw_only=True)
class Row:
    title: str
    job: Callable[[object, int], float]  # does this many on a contender, checks the result and gives the seconds
    count: int
    peers: tuple[str, ...] = ()
    options: dict[str, object] = field(default_factory=dict)
    backend: dict[str, object] = field(default_factory=REDIS_BACKEND.copy)
    distant: bool = False
    pool: str = "prefork"
    workers: int = 1
    slots: int = 2  # of each worker
    repeats: int = 1
    is_drop_in: bool = False  # we run the chord's own tasks, through our `chord`
    item_seconds: float = 0  # if given, the figure is a share of the ideal rate
    is_latency: bool = False  # the figure is a wait, which says nothing of a rate

    @property
    def all_slots(self) -> int:
        return self.workers * self.slots

    @property
    def ideal_rate(self) -> float:
        return self.all_slots / self.item_seconds


def _naps(length: float, contender, count: int) -> float:
    return seconds(partial(peers.naps, contender, [length] * count))


def _no_ops(contender, count: int) -> float:
    return seconds(partial(peers.fan_outs, contender, runs=1, items=count))


def _updates(contender, count: int) -> float:
    account = apps.get_model("backfill", "Account")
    ids = [made.pk for made in account.objects.bulk_create(account() for _ in range(count))]
    with connection.cursor() as cursor:
        cursor.execute(f"ANALYZE {account._meta.db_table}")
    duration = seconds(lambda: check(contender.start_fan_out(ids, work.add_point)(), sum(ids)))
    check(account.objects.filter(pk__gte=ids[0], points=1).count(), count)
    return duration


@cache
def _delayed(length: float):
    return workflow("delayed").delay(length).then(work.increment)


def _delay_among_many(_, count: int) -> float:
    """From dispatch to the result of a run with a short delay, which starts just as `count` other delays end."""
    runs = apps.get_model("django_queuety", "WorkflowRun").objects
    sample = 20
    each = seconds(lambda: [_delayed(86400).dispatch() for _ in range(sample)]) / sample
    due = time.monotonic() + 2 * each * count + 1
    # A delay is a length, so each run gets what is left, in tenths of a second so that runs share definitions.
    ids = [_delayed(max(round(due - time.monotonic(), 1), 0.1)).dispatch({"count": 0}) for _ in range(count)]
    many = runs.filter(pk__gte=ids[0], pk__lte=ids[-1])
    if many.filter(status="waiting").count() != count or (spare := due - time.monotonic()) < 0:
        raise SystemExit("The first delays ended before the last had begun. Is the machine busy?")
    time.sleep(spare)
    unrelated = _delayed(_UNRELATED_DELAY)
    duration = seconds(lambda: check(workflow_result(unrelated.dispatch({"count": 0}), TIMEOUT)["count"], 1))
    wait_for(lambda: not many.filter(finished_at=None).exists(), every=0.2)
    check(many.filter(status="completed").count(), count)
    return duration


def _filling(length: float, pool: str, slots: int, ideal_seconds: float) -> Row:
    return Row(
        title=f"{length * 1000:,.0f} ms items, 2 x {slots} {pool}",
        job=partial(_naps, length),
        count=2 * slots * max(round(ideal_seconds / length), 1),
        peers=(CHORD,),
        distant=True,
        pool=pool,
        workers=2,
        slots=slots,
        item_seconds=length,
    )


def _limited(row: Row, option: str, value: object) -> Row:
    return replace(row, title=f"{row.title}, `{option}={value!r}`", options={option: value}, peers=())


def rows(*, small: bool, ideal_seconds: float) -> dict[str, Row]:
    """By the names that the command line takes."""
    fewer_slots, fewer = (8, 20) if small else (1, 1)
    filling = {
        "threads-100ms": _filling(0.1, "threads", 64 // fewer_slots, ideal_seconds),
        "threads-500ms": _filling(0.5, "threads", 64 // fewer_slots, ideal_seconds),
        "prefork-100ms": _filling(0.1, "prefork", 16 // fewer_slots, ideal_seconds),
    }
    atomic = partial(Row, job=_updates, options={"atomic": True}, distant=True, repeats=3)
    drop_in = partial(Row, job=_no_ops, peers=(CHORD,), is_drop_in=True)
    prefork = filling["prefork-100ms"]
    return {
        **filling,
        "gevent-2s": _filling(2, "gevent", 500 // fewer_slots, 2 * ideal_seconds),
        # Limits that are too high to bind, so that only their bookkeeping is measured.
        **{
            f"{name}-capped": _limited(row, "max_concurrency", round(1.25 * row.all_slots))
            for name, row in filling.items()
        },
        **{
            f"{name}-rated": _limited(row, "rate_limit", f"{2 * row.ideal_rate:.0f}/s") for name, row in filling.items()
        },
        "atomic-2": atomic(title="`atomic=True`, one UPDATE an item, 2 prefork", count=1000 // fewer),
        "atomic-16": atomic(
            title=f"`atomic=True`, one UPDATE an item, 2 x {8 // fewer_slots} prefork",
            count=5000 // fewer,
            workers=2,
            slots=8 // fewer_slots,
        ),
        "one-attempt": Row(
            title="no-op items, `max_attempts=1`",
            job=_no_ops,
            count=3000 // fewer,
            peers=(CHORD,),
            options={"max_attempts": 1},
            repeats=3,
        ),
        "delays": Row(
            title=f"delays that end together: an unrelated {_UNRELATED_DELAY} s delay",
            job=_delay_among_many,
            count=5000 // fewer,
            is_latency=True,
        ),
        "chord": drop_in(title="our `chord`: no-op tasks", count=5000 // fewer, repeats=5),
        "chord-django-db": drop_in(
            title="our `chord`: no-op tasks, both with django-db",
            count=1000 // fewer,
            repeats=5,
            backend=DJANGO_BACKEND,
        ),
        "chord-prefork": replace(prefork, title=f"our `chord`: {prefork.title}", is_drop_in=True, repeats=5),
    }
