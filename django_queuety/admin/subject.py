"""The run that a page is about."""

from collections.abc import Collection
from dataclasses import replace

from django.http import Http404

from queuety_celery.backend import get_backend
from queuety_celery.definition.steps import Call, StepSpec
from queuety_celery.definition.stored import definition_of
from queuety_celery.records import RangeState, StepId, StepRun, Track
from queuety_celery.status import load_run

from .. import models
from .masking import secret_origins
from .previews import Previews


class Subject:
    """Owns a run, its definition and the previews of its values, for one request."""

    def __init__(self, run_id: int) -> None:
        self.run = run = load_run(run_id)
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
        wanted = [StepId(self.run.id, number) for number in numbers if number <= self.run.step_count]
        found = self._read(lambda reader: reader.live_steps(wanted)) if wanted else {}
        return {step_run.number: step_run for step_run in found.values()}

    def with_running_branches(self, step_run: StepRun) -> StepRun:
        """`in_flight` counts leases, but a chunk's is for many branches and the read of a page is for none."""
        work = self.spec(step_run).work(0)
        in_chunks = isinstance(work, Call) and work.options.chunk_size
        if not (step_run.in_flight and (in_chunks or step_run.source)):
            return step_run
        leased = [one for one in self._read(lambda reader: reader.ranges(step_run)) if one.state is RangeState.LEASED]
        if in_chunks:
            return replace(step_run, in_flight=sum(one.size for one in leased if not one.is_read))
        return replace(step_run, in_flight=max(step_run.in_flight - sum(one.is_read for one in leased), 0))

    def spec(self, step_run: StepRun | models.StepRun) -> StepSpec:
        return self.definition.spec(Track(step_run.track), step_run.position)

    def masking_key(self, state_key: str) -> str:
        """The key that decides whether this part of the state is secret."""
        return self._origins.get(state_key, state_key)
