"""Outages, a cost limit and `hold_while`, against a mock service on loopback. Each call takes 20 ms, on 16 slots."""

import asyncio
import math
import random
import statistics
import time
from bisect import bisect_left
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from itertools import accumulate, product

from celery import chord

from queuety_celery import cancel_workflow, workflow, workflow_result, workflow_status
from testproject.loopback import LoopbackServer, Reply

from . import holds_work, work
from .stage import PATIENCE, check, print_heading, print_row, rounds, seconds, shown, stage, wait_for

SLOTS = 16
CALL_SECONDS = 0.02
COST_LIMIT = 40_000


class Service(LoopbackServer):
    """It goes down after so many calls, or fails some at random, or those for bad items. It notes each call."""

    def __init__(
        self, down_after: float = math.inf, down_for: float = 0, failure_rate: float = 0, bad: range = range(0)
    ) -> None:
        self.served: list[tuple[float, int]] = []
        self.refused = 0
        self.down_at = self.up_at = math.inf
        self._down_after, self._down_for, self._failure_rate = down_after, down_for, failure_rate
        self._dice, self._bad = random.Random(1), bad

    async def respond(self, request):
        now = time.time()
        if len(self.served) >= self._down_after and self.down_at == math.inf:
            self.down_at, self.up_at = now, now + self._down_for
        if self.down_at <= now < self.up_at:
            self.refused += 1
            return Reply(503)
        self.served.append((now, request.data))
        await asyncio.sleep(CALL_SECONDS)
        return Reply(503 if self._dice.random() < self._failure_rate or request.data in self._bad else 200)

    def seconds_to_full_speed(self) -> float:
        """From its recovery to the end of the first quarter of a second that has 80% of the calls it had before."""
        times = [at for at, _ in self.served]
        before = bisect_left(times, self.down_at)
        needed = int(0.8 * (before - bisect_left(times, self.down_at - 1)) / 4)
        ends = (
            last for first, last in zip(times[before:], times[before + needed :], strict=False) if last - first < 0.25
        )
        return next(ends, math.nan) - self.up_at


def _dispatch(service: Service, items, handler=holds_work.call, state=None, **options) -> int:
    flow = workflow("holds").for_each("items", handler, mode="all_settled", **options)
    return flow.dispatch({"items": items, "url": service.url, **(state or {})})


def _failures(run_id: int) -> int:
    return workflow_result(run_id, 2 * PATIENCE)["items_results"]["failed"]


@contextmanager
def _workers():
    with stage(workers=0) as rig:
        rig.worker("--include", "benchmarks.work,benchmarks.holds_work", slots=SLOTS, log="ERROR")
        yield


def _outage(count: int, down_for: float, repeats: int) -> None:
    """The runs sit out their outages side by side. Those differ in length, so as to end at any point between probes."""
    columns = ("contender", "items failed", "calls to the dead service", "from its recovery to full speed", "at most")
    print_heading(f"An outage of {down_for:g} s or a little more, on default options", *columns)
    shapes = {"single items": {}, "chunks of 10": {"handler": holds_work.call_for_chunk, "chunk_size": 10}}
    with _workers(), ExitStack() as stack:
        runs = defaultdict(list)
        for number, (name, options) in product(range(repeats), shapes.items()):
            calls = count // options.get("chunk_size", 1)
            service = stack.enter_context(Service(max(calls - 2000, calls // 2), down_for + 6 * number))
            runs[name].append((service, _dispatch(service, range(count), **options)))
            wait_for(lambda service=service: service.refused, 0.1)
        theirs = stack.enter_context(Service(count // 2, down_for))
        result = chord(holds_work.call_task.s(theirs.url, item) for item in range(count))(work.add_up_task.s())
        for name, own in runs.items():
            failed = sum(_failures(run_id) for _, run_id in own)
            calls = statistics.median(service.refused for service, _ in own)
            times = [service.seconds_to_full_speed() for service, _ in own]
            print_row(name, failed, calls, shown(statistics.median(times)), shown(max(times)))
        wait_for(result.ready, 1)
        failed = count - len({item for _, item in theirs.served})
        print_row("Celery's chord", f"{failed:,}", f"{theirs.refused:,}", "", "")


def _random_failures(count: int, repeats: int) -> None:
    print_heading("2% of the calls fail at random", "by default", "with `outage_timeout=0`", "ratio")

    def measure(**options) -> float:
        with Service(failure_rate=0.02) as service:
            options |= {"backoff": [0.1], "max_attempts": 10}
            return seconds(lambda: check(_failures(_dispatch(service, range(count), **options)), 0))

    with _workers():
        pairs = [(measure(), measure(outage_timeout=0)) for _ in rounds(repeats)]
    watched, unwatched = map(statistics.median, zip(*pairs, strict=True))
    print_row(shown(watched), shown(unwatched), f"{watched / unwatched:.2f}x")


def _bad_stretch(count: int) -> None:
    bad = range(count // 2, count * 3 // 4)
    print_heading(
        f"A stretch of {len(bad):,} bad items", "until the last good item", "with `outage_timeout=0`", "failed"
    )

    def measure(**options) -> tuple[float, int]:
        with Service(bad=bad) as service:
            failed = _failures(_dispatch(service, range(count), **options))
        return max(at for at, item in service.served if item not in bad) - service.served[0][0], failed

    with _workers():
        short = {"backoff": [30 * (count > 1000)], "max_attempts": 2}
        (watched, failed), (unwatched, _) = measure(**short), measure(**short, outage_timeout=0)
    print_row(shown(watched), shown(unwatched), f"{failed:,}")


def _cost_limit(count: int, repeats: int) -> None:
    print_heading(
        "Two runs under one cost_limit, with costs from 1 to 4,000", "limit", "most in a window", "share used"
    )
    dice = random.Random(2)

    def measure(limit: int, unit: str, period: int, items: int) -> tuple[float, float]:
        with Service() as service:
            options = {"cost": holds_work.its_value, "cost_limit": f"{limit}/{unit}", "rate_key": service.url}
            runs = [_dispatch(service, [dice.randint(1, 4000) for _ in range(items)], **options) for _ in range(2)]
            check(sum(map(_failures, runs)), 0)
        times, totals = [at for at, _ in service.served], [0, *accumulate(cost for _, cost in service.served)]
        most = max(totals[bisect_left(times, at + period)] - totals[first] for first, at in enumerate(times))
        # What starts in the last window is left out, since no time is spent waiting for it to pass.
        last = bisect_left(times, times[-1] - period / 2)
        return most / limit, totals[last] / limit / ((times[last] - times[0]) / period)

    with _workers():
        limits = [(COST_LIMIT, "s", 1, count, repeats), *[(90_000, "m", 60, 55, 1)] * (repeats > 1)]
        for *limit, times in limits:
            mosts, shares = zip(*(measure(*limit) for _ in rounds(times)), strict=True)
            print_row(f"{limit[0]:,}/{limit[1]}", f"{max(mosts):.1%}", f"{statistics.median(shares):.1%}")


def _hold_while(count: int, repeats: int) -> None:
    print_heading("From hold_while having a sentence to the last start", "median", "longest")

    def measure(after: float) -> float:
        with Service() as service:
            state = {"stop_at": (stop_at := time.time() + after)}
            run_id = _dispatch(service, range(count), state=state, hold_while=holds_work.from_its_time)
            wait_for(lambda: (blocked := workflow_status(run_id).blocked) and blocked.reason == "held", 0.1)
            time.sleep(1)
            cancel_workflow(run_id)
            return service.served[-1][0] - stop_at

    with _workers():
        times = [measure(0.6 + number) for number in rounds(repeats)]
    print_row(shown(statistics.median(times)), shown(max(times)))


def measure(small: bool) -> None:
    repeats = 1 if small else 5
    _hold_while(20_000, repeats)
    _cost_limit(30 if small else 120, repeats)
    _random_failures(500 if small else 20_000, repeats)
    _bad_stretch(800 if small else 20_000)
    _outage(*((2000, 10) if small else (20_000, 300)), repeats)
