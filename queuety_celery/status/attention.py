"""The parts of a status that take more queries, and so are read when they are first asked for."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

from ..definition.completion import ForEachMode
from ..engine.flow.reruns import is_given_up
from ..records.runs import Run, RunStatus, StepRun, StepStatus
from ..store.failures import Scope
from .actions import Action
from .failures import count_below, written_off
from .lookup import read
from .needs import Need, runs_with
from .retries import Retries


class Tolerated(NamedTuple):
    """A step's failures that its run completed in spite of, and the linked run that retries them if there is one."""

    step: str
    failed: int
    rerun: Run | None


class Attention:
    """Owns what some runs, which were read together, ask of a person. Each query is made once for all of them."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = {run.id: run for run in runs}
        self._having: dict[Need, set[int] | None] = {}

    @cached_property
    def _failing_steps(self) -> dict[int, list[StepRun]]:
        by_run = defaultdict(list)
        for step in read(lambda reader: reader.failing_steps(self._runs)):
            by_run[step.run_id].append(step)
        return dict(by_run)

    @cached_property
    def _families(self) -> dict[int, int]:
        """Of the runs that have others below them."""
        return read(lambda reader: reader.with_runs_below(self._runs))

    @cached_property
    def retries(self) -> Retries:
        # A linked run's own failures may have been repeated by the run that replaced it.
        return Retries([run for run in self._runs.values() if run.id in self._families or run.retried_run_id])

    @cached_property
    def failures_below(self) -> Counter[int]:
        families = {run_id: family for run_id, family in self._families.items() if run_id not in self._written_off}
        counts = count_below(set(families.values()))
        return Counter({run_id: counts[run_id] for run_id in families})

    @cached_property
    def _written_off(self) -> set[int]:
        return written_off([run.id for run in self._runs.values() if run.root_id])

    def own_failures(self, run: Run) -> int:
        steps = () if run.id in self._written_off else self._failing_steps.get(run.id, ())
        return sum(map(self.retries.unresolved, steps))

    def need(self, run: Run) -> Need | None:
        for need in (need for need in Need if run.status in need.statuses):
            if need not in self._having:
                scope = Scope(self._runs, set(self._families.values()))
                self._having[need] = read(partial(runs_with, need, scope=scope))
            if (having := self._having[need]) is None or run.id in having:
                return need
        return None

    def tolerated(self, run: Run) -> list[Tolerated]:
        """The latest step first. `retry_failed` takes all the passes through a step."""
        passes = defaultdict(list)
        for step in reversed(self._failing_steps.get(run.id, ()) if run.status is RunStatus.COMPLETED else ()):
            if step.status is StepStatus.SUCCEEDED and step.mode == ForEachMode.ALL_SETTLED:
                passes[step.position].append(step)
        found = []
        for position, steps in passes.items():
            rerun = self._rerun_at(run, position)
            if failed := sum(step.failed if rerun else self.retries.left_to_retry(step) for step in steps):
                found.append(Tolerated(steps[0].name, failed, rerun))
        return found

    def _rerun_at(self, run: Run, position: int) -> Run | None:
        linked = (each for each in self.retries.linked if each.retried_run_id == run.id and not is_given_up(each))
        return next((each for each in linked if each.flow.rerun and each.flow.rerun.position == position), None)

    def actions(self, run: Run) -> list[Action]:
        fitting = [action for action in Action if run.status in action.statuses and not action.obstacle(run)]
        if Action.RETRY_FAILED in fitting and all(step.rerun for step in self.tolerated(run)):
            fitting.remove(Action.RETRY_FAILED)
        return fitting
