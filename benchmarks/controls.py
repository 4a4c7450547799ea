"""The fan-out controls: async handlers against a chord, achieved rates, and how soon losers stop."""

import argparse
import bisect
import statistics
import time

from celery import chord

from queuety_celery import workflow, workflow_result
from testproject.linkcheck.mock_site import MockSite
from testproject.linkcheck.workflows import check_links
from testproject.providers.mock_providers import MockProviders
from testproject.providers.workflows import best_quote, best_quote_async

from . import controls_work, work
from .contenders import celery_result
from .database import scratch_database
from .stage import PATIENCE, REDIS_BACKEND, check, median_of, print_heading, print_row, seconds, shown, stage, wait_for


def measure_links(count: int) -> None:
    print_heading(f"{count:,} requests of 100 ms on two prefork slots", "", "time", "times faster")
    with stage({**REDIS_BACKEND, "CELERY_IMPORTS": [controls_work.__name__]}), MockSite(0.1) as site:
        urls = [f"{site.url}/gone/0", *(f"{site.url}/page/{number}" for number in range(1, count))]

        def as_chord(urls: list[str]) -> None:
            header = [controls_work.check_link_task.s(url) for url in urls]
            check(celery_result(chord(header)(controls_work.count_broken_task.s()))(), 1)

        def as_workflow(urls: list[str]) -> None:
            check(workflow_result(check_links.dispatch({"urls": urls}), PATIENCE)["broken"], {urls[0]: "HTTP 404"})

        as_chord(urls[:4])
        as_workflow(urls[:200])
        site.hits.clear()
        theirs = seconds(lambda: as_chord(urls))
        ours = median_of(3, lambda: seconds(lambda: as_workflow(urls)))
        check((len(site.hits), set(site.hits.values())), (count, {4}))
    print_row("chord, Redis result backend", shown(theirs), 1)
    print_row("async handler, `per_slot=100` (median of 3)", shown(ours), f"{theirs / ours:.0f}")


def start_times(per_second: int, runs: int, duration: int) -> list[float]:
    flow = workflow("paced").for_each("items", work.stamp, rate_limit=f"{per_second}/s", rate_key="bench")
    run_ids = [flow.dispatch({"items": range(per_second * duration // runs)}) for _ in range(runs)]
    aggregates = [workflow_result(run_id, PATIENCE)["items_results"] for run_id in run_ids]
    return sorted(result["output"] for aggregate in aggregates for result in aggregate["results"])


def measure_rates(duration: int) -> None:
    title = f"Rate limits, {duration} s on two workers of two slots"
    print_heading(title, "limit", "runs sharing it", "achieved", "of the limit", "most starts in any second")
    with stage(workers=2):
        start_times(100, 1, 1)
        for per_second in (1, 20, 200):
            for runs in (1, 2):
                times = start_times(per_second, runs, duration)
                achieved = (len(times) - 1) / (times[-1] - times[0])
                most = max(bisect.bisect_left(times, start + 1) - number for number, start in enumerate(times))
                print_row(f"{per_second}/s", runs, f"{achieved:.3g}/s", f"{achieved / per_second:.1%}", most)


def seconds_to_stop(flow, head_start: float) -> float:
    with MockProviders() as providers:
        run_id = flow.dispatch({"providers": providers.urls("abcde")})
        wait_for(lambda: len(providers.asked) == 5)
        time.sleep(head_start)
        decided_at = time.monotonic()
        providers.answer("a", 900)
        providers.answer("b", 700)
        check(workflow_result(run_id, PATIENCE)["cents"], 700)
        wait_for(lambda: len(providers.closed_at) == 5)
        return max(providers.closed_at.values()) - decided_at


def measure_losers(races: int) -> None:
    print_heading(f"From the deciding answer to the last loser's `finally`, {races} races", "", "median", "worst")
    with stage(slots=5):
        for label, flow in [("`interrupt=True`", best_quote), ("async", best_quote_async)]:
            # Workers look for losers at intervals, so the races are decided at different points of one.
            times = [seconds_to_stop(flow, 0.5 * race / races) for race in range(races)]
            print_row(label, shown(statistics.median(times)), shown(max(times)))


def main() -> None:
    parts = ("links", "rates", "losers")
    parser = argparse.ArgumentParser(description="Needs PostgreSQL and Redis.")
    parser.add_argument("part", nargs="?", choices=parts, help="by default, all")
    parser.add_argument("--small", action="store_true", help="a quick check, not a measurement")
    arguments = parser.parse_args()
    with scratch_database():
        if arguments.part in (None, "links"):
            measure_links(200 if arguments.small else 2000)
        if arguments.part in (None, "rates"):
            measure_rates(4 if arguments.small else 20)
        if arguments.part in (None, "losers"):
            measure_losers(3 if arguments.small else 20)


if __name__ == "__main__":
    main()
