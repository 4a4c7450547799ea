"""Each contender's way to do the same jobs. `start_…` gives a function that waits for the result."""

from collections.abc import Callable, Sequence
from functools import cache, reduce

from celery import chain, chord

from queuety_celery import workflow, workflow_result

from . import work

Result = Callable[[], int]
TIMEOUT = 900


def celery_result(result) -> Result:
    # The defaults would be unfair: half a second between polls, and a check of every member at every message.
    return lambda: result.get(timeout=TIMEOUT, interval=0.002, follow_parents=False)


class Queuety:
    def __init__(self, **options) -> None:
        self._options = options

    @cache  # noqa: B019 (few are made, and a project defines its workflows once too)
    def _fan_out(self, handler):
        return workflow("bench").for_each("items", handler, reducer=work.add_up, **self._options)

    @cache  # noqa: B019
    def _steps(self, steps: int):
        return reduce(lambda flow, _: flow.then(work.increment), range(steps), workflow("steps"))

    def start_fan_out(self, items: Sequence, handler=work.noop, **state) -> Result:
        run_id = self._fan_out(handler).dispatch({"items": items, **state})
        return lambda: workflow_result(run_id, TIMEOUT)["sum"]

    def start_naps(self, naps: Sequence[float]) -> Result:
        return self.start_fan_out(naps, work.nap)

    def start_steps(self, steps: int) -> Result:
        run_id = self._steps(steps).dispatch({"count": 0})
        return lambda: workflow_result(run_id, TIMEOUT)["count"]


class Chord:
    """Celery's, unless it is given ours."""

    def __init__(self, make_chord=chord) -> None:
        self._chord = make_chord

    def start_fan_out(self, items: Sequence) -> Result:
        return celery_result(self._chord([work.noop_task.s(item) for item in items])(work.add_up_task.s()))

    def start_naps(self, naps: Sequence[float]) -> Result:
        header = [work.nap_task.s(nap, index) for index, nap in enumerate(naps)]
        return celery_result(self._chord(header)(work.add_up_task.s()))

    def start_steps(self, steps: int) -> Result:
        return celery_result(chain(*[work.increment_task.s() for _ in range(steps)]).delay(0))


class Chunks:
    """A hundred items to a task, with no record, retry or result of their own: the limit for Celery."""

    def start_fan_out(self, items: Sequence) -> Result:
        header = work.noop_task.chunks([(item,) for item in items], 100).group()
        return celery_result(chord(header)(work.add_up_chunks_task.s()))
