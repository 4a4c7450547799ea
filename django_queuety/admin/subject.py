"""The run that a page is about."""

from django.http import Http404

from queuety_celery.backend import get_backend
from queuety_celery.definition.steps import Node
from queuety_celery.definition.stored import definition_of
from queuety_celery.records import Track, Visit
from queuety_celery.status import load_run

from ..models import StepRun
from .masking import secret_origins
from .previews import Previews


class Subject:
    def __init__(self, run_id: int) -> None:
        self.run = run = load_run(run_id)
        self._read = get_backend().shared_store.read
        self.definition, self._origins = self._read(
            lambda reader: (definition_of(run, reader), secret_origins(run, reader))
        )
        self.previews = Previews(run.family)

    def __str__(self) -> str:
        return f"{self.run.name} #{self.run.id}"

    def visit(self, number: int) -> Visit:
        visit = self._read(lambda reader: reader.visit(self.run.id, number)) if number <= self.run.visits else None
        if visit is None:
            raise Http404("The run has no such step.")
        return visit

    def node(self, visit: Visit | StepRun) -> Node:
        return self.definition.node(Track(visit.track), visit.position)

    def masking_key(self, state_key: str) -> str:
        """The key that decides whether this part of the state is secret."""
        return self._origins.get(state_key, state_key)
