"""Which of a run's values are secret, and how they are hidden from pages and downloads."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from django.views.debug import get_default_exception_reporter_filter

from queuety_celery.definition.overrides import definition_of
from queuety_celery.definition.steps import Child, ForEach
from queuety_celery.records.runs import Run, StepRun
from queuety_celery.records.values import Aggregate, Ref
from queuety_celery.status.lookup import load_run
from queuety_celery.store import Reader
from queuety_celery.values.loading import ValueLoader


def masked(value: Any, key: str = "") -> Any:
    """`value`, stored under `key`, with its secrets replaced at every depth, as in the project's error reports."""
    return get_default_exception_reporter_filter().cleanse_setting(key, _with_links_opened(value))


def _with_links_opened(value: Any) -> Any:
    """Format 2 stored the callbacks of a chord's member as JSON in a text, in which nothing would be masked."""
    if type(value) is list:
        return list(map(_with_links_opened, value))
    if type(value) is dict and "task" in value and "args" in value:
        with suppress(ValueError, TypeError):
            return value | {name: json.loads(value[name]) for name in ("link", "link_error") if name in value}
    return value


def is_secret(key: str) -> bool:
    return masked(None, key) is not None


def masked_tags(tags: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, masked(value, name)) for name, value in tags.items()]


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


class MaskingKeys:
    """Owns a run's definition, and from it the keys that decide which of the run's values are secret."""

    def __init__(self, run: Run, reader: Reader) -> None:
        self.definition, self._origins = definition_of(run, reader), _secret_origins(run, reader)

    def of_state(self, state_key: str) -> str:
        return self._origins.get(state_key, state_key)

    def of_items(self, step_run: StepRun) -> str:
        """A step's items are as secret as the state key that they come from."""
        spec = self.definition.spec(step_run.track, step_run.position)
        return self.of_state(spec.items_key) if isinstance(spec, ForEach) else ""

    def of_outputs(self, step_run: StepRun) -> str:
        """And its outputs as the key that they go to."""
        spec = self.definition.spec(step_run.track, step_run.position)
        return spec.result_key if isinstance(spec, ForEach) else ""


class MaskingLoader(ValueLoader):
    """The results of a for_each name its items, under a key that does not show them to be secret."""

    def load(self, ref: Ref) -> Any:
        if isinstance(ref, Aggregate):
            run = load_run(ref.run_id)
            keys, step_run = self.read(lambda reader: (MaskingKeys(run, reader), reader.step(run.id, ref.number)))
            if step_run and is_secret(key := keys.of_items(step_run)):
                return masked(None, key)
        return super().load(ref)
