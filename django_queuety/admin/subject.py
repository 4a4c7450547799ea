"""The run that a page is about."""

from collections.abc import Collection

from django.http import Http404

from queuety_celery.backend import get_backend
from queuety_celery.definition.steps import StepSpec
from queuety_celery.definition.stored import definition_of
from queuety_celery.records import Run, StepId, StepRun, Track
from queuety_celery.status import load_run

from .. import models
from .masking import secret_origins
from .previews import Previews


class Subject:
    """Owns a run, its definition, its step runs and the previews of its values, for one request."""

    def __init__(self, run_or_id: Run | int, *known_steps: StepRun) -> None:
        self._steps = {step_run.number: step_run for step_run in known_steps}
        self.run = run = run_or_id if isinstance(run_or_id, Run) else load_run(run_or_id)
        self._read = get_backend().shared_store.read
        self.definition, self._origins = self._read(
            lambda reader: (definition_of(run, reader), secret_origins(run, reader))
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
            self._steps |= {one.number: one for one in self._read(lambda reader: reader.live_steps(wanted)).values()}
        return {number: self._steps[number] for number in numbers if number in self._steps}

    def spec(self, step_run: StepRun | models.StepRun) -> StepSpec:
        return self.definition.spec(Track(step_run.track), step_run.position)

    def masking_key(self, state_key: str) -> str:
        """The key that decides whether this part of the state is secret."""
        return self._origins.get(state_key, state_key)
