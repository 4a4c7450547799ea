"""The run that a page is about."""

from collections.abc import Collection

from django.http import Http404

from queuety_celery.definition.steps import StepSpec
from queuety_celery.records.runs import Run, StepId, StepRun
from queuety_celery.status.attention import Attention
from queuety_celery.status.lookup import load_run, read
from queuety_celery.status.retries import Retries

from ..masking import MaskingKeys
from .previews import Preview, Previews


class Subject:
    """Owns a run, its definition, its step runs and the previews of its values, for one request."""

    def __init__(self, run_or_id: Run | int, *known_steps: StepRun, attention: Attention | None = None) -> None:
        self._steps = {step_run.number: step_run for step_run in known_steps}
        self.run = run = run_or_id if isinstance(run_or_id, Run) else load_run(run_or_id)
        self._attention = attention or Attention([run])
        self.keys = read(lambda reader: MaskingKeys(run, reader))
        self.definition = self.keys.definition
        self.previews = Previews(run.family)

    @property
    def retries(self) -> Retries:
        return self._attention.retries

    def __str__(self) -> str:
        return f"{self.run.name} #{self.run.id}"

    def step(self, number: int) -> StepRun:
        if (step_run := self.steps([number]).get(number)) is None:
            raise Http404("The run has no such step.")
        return step_run

    def steps(self, numbers: Collection[int]) -> dict[int, StepRun]:
        unread = [number for number in numbers if number <= self.run.step_count and number not in self._steps]
        if wanted := [StepId(self.run.id, number) for number in unread]:
            self._steps |= {step.number: step for step in read(lambda reader: reader.live_steps(wanted)).values()}
        return {number: self._steps[number] for number in numbers if number in self._steps}

    def spec(self, step_run: StepRun) -> StepSpec:
        return self.definition.spec(step_run.track, step_run.position)

    def item(self, step_run: StepRun, index: int) -> Preview | None:
        items = step_run.items
        return None if items is None else self.previews.item(items, index, self.keys.of_items(step_run))
