"""The rows of the big-inputs benchmark. Each method gives lines of the table, and they share what runs they can."""

import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from django_queuety.models import Branch
from queuety_celery import WorkflowStatus, cancel_workflow, workflow_status

from . import big_inputs_work as bodies
from . import work
from .big_inputs_trial import CHUNK, Trial, backfill, by_hand, check_changed_once, in_chunks, run, warm_workers
from .stage import check, shown, wait_for

_MOST_MEGABYTES = 150
_ATTEMPTS = 3
_BODIES = {bodies.bulk_update: "`bulk_update`", bodies.one_update: "one `UPDATE`"}
_KEEPING = {False: "`keep_results=False`", True: "results kept"}


class Line(NamedTuple):
    work: str
    measured: str
    target: str
    reached: bool


def shown_bytes(count: int) -> str:
    return f"{count / 1000:,.1f} KB" if count < 1_000_000 else f"{count / 1_000_000:,.1f} MB"


def _until_all_wait(count: int) -> Callable[[int], WorkflowStatus]:
    def wait(run_id: int) -> WorkflowStatus:
        waiting = Branch.objects.filter(run_id=run_id, status="pending", attempts=1)
        wait_for(lambda: waiting.count() == count or workflow_status(run_id).status.finished, every=0.5)
        return workflow_status(run_id)

    return wait


class Rows:
    """Owns the trials made so far, by title. `size` is the usual number of rows, and the others are in proportion."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.trials: dict[str, Trial] = {}

    def _backfill(self, body: Callable, count: int, keep_results: bool) -> Trial:
        title = f"{count:,} rows, {_BODIES[body]}, {_KEEPING[keep_results]}"
        if title not in self.trials:
            flow = in_chunks(body, keep_results=keep_results)
            with warm_workers(flow) as rig:
                self.trials[title] = backfill(rig, flow, count)
            check(self.trials[title].calls, count // CHUNK)
        return self.trials[title]

    def _beside_the_loop(self, body: Callable, loop_rows: int, least: float, goal: float) -> Iterator[Line]:
        # The loop runs between our two runs, so that it is next to both if the machine's speed drifts.
        trials = {False: self._backfill(body, self._size, False)}
        loop = by_hand(body, self._size, stop_after=loop_rows)
        trials[True] = self._backfill(body, self._size, True)
        for keep_results, trial in trials.items():
            yield Line(
                f"{self._size:,} rows, {_BODIES[body]}, {_KEEPING[keep_results]}",
                f"{trial.rate / loop:.2f}x: {trial.rate:,.0f}/s, and the loop {loop:,.0f}/s over {loop_rows:,} of them",
                f"{least}x (goal {goal}x)",
                trial.rate / loop >= least,
            )

    def bulk_update(self) -> Iterator[Line]:
        # The loop has no start-up to spread and does the same for each chunk, so a tenth of the table gives its rate.
        return self._beside_the_loop(bodies.bulk_update, self._size // 10, 1.3, 1.8)

    def one_update(self) -> Iterator[Line]:
        return self._beside_the_loop(bodies.one_update, self._size, 0.7, 1.2)

    def ten_times(self) -> Iterator[Line]:
        usual, large = (self._backfill(bodies.one_update, count, False) for count in (self._size, 10 * self._size))
        title, growth = f"{large.count:,} rows against {usual.count:,}", usual.rate / large.rate
        measured = f"{growth:.2f}x: {1e6 / large.rate:.1f} µs against {1e6 / usual.rate:.1f} µs"
        yield Line(f"{title}: time for each row", measured, "within 1.2x (goal flat)", growth <= 1.2)
        measured = f"{large.peak} MB against {usual.peak} MB"
        yield Line(f"{title}: largest process", measured, f"under {_MOST_MEGABYTES} MB", large.peak < _MOST_MEGABYTES)

    def first_chunk(self) -> Iterator[Line]:
        trial = self._backfill(bodies.one_update, 10 * self._size, False)
        title = f"from dispatch to the first chunk's handler, on {trial.count:,} rows"
        yield Line(title, shown(trial.first_call), "within 1 s (goal 0.2 s)", trial.first_call <= 1)

    def leftovers(self) -> Iterator[Line]:
        left = self._backfill(bodies.one_update, self._size, False).live_bytes
        title = f"live rows that {self._size:,} successes leave, {_KEEPING[False]}"
        yield Line(title, shown_bytes(left), "under 2 MB (goal a few KB)", left < 2_000_000)

    def reducer(self) -> Iterator[Line]:
        flow = in_chunks(bodies.return_keys, reducer=work.add_up)
        with warm_workers(flow) as rig:
            trial, status = run(rig, flow, self._size)
        check(status.state["sum"], sum(range(self._size + 1)))
        title = f"a reducer that iterates {self._size:,} results"
        self.trials[title] = trial
        yield Line(f"{title}: largest process", f"{trial.peak} MB", "under 150 MB", trial.peak < _MOST_MEGABYTES)

    def one_bad(self) -> Iterator[Line]:
        flow = in_chunks(bodies.raise_if_bad, mode="all_settled", max_attempts=_ATTEMPTS, backoff=[0.05])
        keys = (1, 2, 334, 500, 501, 667, CHUNK)  # the number of calls depends on where the bad item is
        with warm_workers(flow) as rig:
            calls = [backfill(rig, flow, CHUNK, [key]).calls - _ATTEMPTS for key in keys]
        yield Line(
            f"one item that raises in a chunk of {CHUNK:,}, in each of {len(keys)} places",
            f"{min(calls)} to {max(calls)} calls and its own {_ATTEMPTS}; only it failed",
            "at most 25 calls and its own",
            max(calls) <= 25,
        )

    def scattered(self) -> Iterator[Line]:
        count = self._size // 5
        bad = sorted(random.Random(0).sample(range(1, count + 1), count // 50))
        for body, name in {
            bodies.bulk_update_of_good: "`bulk_update`",
            bodies.one_update_of_good: "one `UPDATE`",
        }.items():
            flow, title = in_chunks(body, mode="all_settled"), f"{count:,} rows, {name}"
            for label, keys in {"none bad": [], "2% bad": bad}.items():
                with warm_workers(flow) as rig:
                    self.trials[f"{title}, {label}"] = backfill(rig, flow, count, keys)
            clean, spoiled = (self.trials[f"{title}, {label}"].seconds for label in ("none bad", "2% bad"))
            yield Line(
                f"{title}, 2% returned as `PermanentError`",
                f"{spoiled / clean:.2f}x: {shown(spoiled)} against {shown(clean)}; exactly those failed",
                "within 1.5x the time with none",
                spoiled / clean <= 1.5,
            )

    def outage(self) -> Iterator[Line]:
        count = self._size // 10
        # The backoff outlasts the trial, so a slow machine cannot hide calls by making them after it.
        flow = in_chunks(bodies.raise_if_down, backoff=[3600])
        with warm_workers(flow) as rig:
            trial, status = run(rig, flow, count, _until_all_wait(count), down=True)
            check((status.status.finished, status.progress.done), (False, 0))
            cancel_workflow(status.id)
        check_changed_once(0)
        title = f"{count:,} rows, and every call fails"
        self.trials[title] = trial
        yield Line(title, f"{trial.calls:,} calls until every item waits", "under 1,000 calls", trial.calls < 1000)
