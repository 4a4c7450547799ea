"""The run that a page is about."""

from collections.abc import Collection
from dataclasses import replace

from django.http import Http404

from queuety_celery.backend import get_backend
from queuety_celery.definition.overrides import definition_of
from queuety_celery.definition.steps import Child, ForEach, StepSpec
from queuety_celery.records.runs import Run, StepId, StepRun
from queuety_celery.status.lookup import load_run
from queuety_celery.store import Reader

from .previews import Preview, Previews, is_secret


def _secret_origins(run: Run, reader: Reader) -> dict[str, str]:
    """A child's `item` came out of an ancestor's list. If that list is secret, this maps "item" to its key."""
    definition = definition_of(replace(run, path=""), reader)
    origins: dict[str, str] = {}
    for number in map(int, run.path.split("/")[1:]):
        for spec in definition.steps:
            starts_child = isinstance(work := spec.work(0), Child) and work.number == number
            if starts_child and isinstance(spec, ForEach) and is_secret(spec.items_key):
                origins["item"] = spec.items_key
        definition = definition.children[number]
    return origins


class Subject:
    """Owns a run, its definition, its step runs and the previews of its values, for one request."""

    def __init__(self, run_or_id: Run | int, *known_steps: StepRun) -> None:
        self._steps = {step_run.number: step_run for step_run in known_steps}
        self.run = run = run_or_id if isinstance(run_or_id, Run) else load_run(run_or_id)
        self._read = get_backend().shared_store.read
        self.definition, self._origins = self._read(
            lambda reader: (definition_of(run, reader), _secret_origins(run, reader))
        )
        self.previews = Previews(run.family)

    def __str__(self) -> str:
        return f"{self.run.name} #{self.run.id}"

    def step(self, number: int) -> StepRun:
        if (step_run := self.steps([number]).get(number)) is None:
            raise Http404("The run has no such step.")
        return step_run

    def steps(self, numbers: Collection[int]) -> dict[int, StepRun]:
        unread = [number for number in numbers if number <= self.run.step_count and number not in self._steps]
        if wanted := [StepId(self.run.id, number) for number in unread]:
            self._steps |= {step.number: step for step in self._read(lambda reader: reader.live_steps(wanted)).values()}
        return {number: self._steps[number] for number in numbers if number in self._steps}

    def spec(self, step_run: StepRun) -> StepSpec:
        return self.definition.spec(step_run.track, step_run.position)

    def masking_key(self, state_key: str) -> str:
        """The key that decides whether this part of the state is secret."""
        return self._origins.get(state_key, state_key)

    def items_key(self, step_run: StepRun) -> str:
        """A step's items are as secret as the state key that they come from."""
        return self.masking_key(spec.items_key) if isinstance(spec := self.spec(step_run), ForEach) else ""

    def outputs_key(self, step_run: StepRun) -> str:
        """And its outputs as the key that they go to."""
        return spec.result_key if isinstance(spec := self.spec(step_run), ForEach) else ""

    def item(self, step_run: StepRun, index: int) -> Preview | None:
        return None if step_run.items is None else self.previews.item(step_run.items, index, self.items_key(step_run))
