"""Hiding values under secret-looking keys, by the rule of the project's own error reports."""

from dataclasses import dataclass, replace
from typing import Any

from django.views.debug import get_default_exception_reporter_filter

from queuety_celery.definition.steps import Child, ForEach, StepSpec
from queuety_celery.definition.stored import definition_of
from queuety_celery.records import Run
from queuety_celery.store import Reader


def masked(value: Any, key: str = "") -> Any:
    """`value`, which is stored under `key`, with its secrets replaced at every depth."""
    return get_default_exception_reporter_filter().cleanse_setting(key, value)


def is_secret(key: str) -> bool:
    return masked(None, key) is not None


@dataclass(frozen=True)
class BranchKeys:
    """The state keys that a step's items come from and its outputs go to. They are as secret as those keys."""

    item: str = ""
    output: str = ""

    @classmethod
    def of(cls, spec: StepSpec) -> "BranchKeys":
        return cls(spec.items_key, spec.result_key) if isinstance(spec, ForEach) else cls()


def secret_origins(run: Run, reader: Reader) -> dict[str, str]:
    """A child's `item` came out of an ancestor's list. If that list is secret, this maps "item" to its key."""
    definition = definition_of(replace(run, path=""), reader)
    origins: dict[str, str] = {}
    for number in map(int, run.path.split("/")[1:]):
        for spec in definition.steps:
            work = spec.work(0)
            if isinstance(work, Child) and work.number == number and is_secret(key := BranchKeys.of(spec).item):
                origins["item"] = key
        definition = definition.children[number]
    return origins
