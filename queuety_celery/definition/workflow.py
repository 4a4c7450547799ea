"""A whole workflow as a value, and its stored form."""

import json
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from ..errors import SetupError
from ..records import Track
from ..values import refs
from .completion import Rule
from .handlers import Handler
from .options import Options
from .steps import Call, Child, Delay, ForEach, Node, Parallel, Reduce, Then, Wait, WaitForSignal

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Definition:
    name: str
    steps: tuple[Node, ...] = ()
    children: tuple["Definition", ...] = ()
    on_failure: tuple[Node, ...] = ()
    on_cancel: tuple[Node, ...] = ()
    compensate_on_failure: bool = False
    deadline_seconds: float | None = None

    def node(self, track: Track, position: int) -> Node:
        if track is Track.MAIN:
            return self.steps[position]
        if track is Track.UNDO:
            return self._compensations[position]
        return (self.on_failure if track is Track.ON_FAILURE else self.on_cancel)[position]

    @cached_property
    def _compensations(self) -> dict[int, Node]:
        return {
            position: Then(name=step.undo.handler.name, works=(step.undo,))
            for position, step in enumerate(self.steps)
            if step.undo
        }

    @cached_property
    def positions(self) -> dict[str, int]:
        return {step.name: position for position, step in enumerate(self.steps) if not step.continues}

    @cached_property
    def waits(self) -> tuple[Wait, ...]:
        return tuple(work for step in self.steps for work in step.works if isinstance(work, Wait))

    @cached_property
    def compensates(self) -> bool:
        return bool(self._compensations) or any(child.compensates for child in self.children)

    @cached_property
    def depth(self) -> int:
        return max((child.depth + 1 for child in self.children), default=0)

    def handlers(self) -> list[Handler]:
        """Every handler that a run of it may call, its children's included."""
        nodes = (*self.steps, *self._compensations.values(), *self.on_failure, *self.on_cancel)
        own = [work.handler for node in nodes for work in node.works if isinstance(work, Call)]
        return own + [handler for child in self.children for handler in child.handlers()]

    def descend(self, path: str) -> "Definition":
        """The child at `path`, which is a "/number" for each level."""
        definition = self
        for number in path.split("/")[1:]:
            definition = definition.children[int(number)]
        return definition

    @cached_property
    def text(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, "workflow": self}, default=_dump, separators=(",", ":"))

    @cached_property
    def digest(self) -> str:
        return refs.digest(self.text)

    @classmethod
    def parse(cls, text: str) -> "Definition":
        version = json.loads(text)["version"]
        if version != FORMAT_VERSION:
            raise SetupError(
                f"This run's definition has format {version}, from a newer queuety-celery. Upgrade this process."
            )
        definition: Definition = json.loads(text, object_hook=_load)["workflow"]
        return definition


# These tags, and the classes' field names, are the stored format.
_TYPES: dict[str, type] = {
    "workflow": Definition,
    "call": Call,
    "child": Child,
    "wait": Wait,
    "handler": Handler,
    "options": Options,
    "rule": Rule,
    **{kind.kind: kind for kind in (Then, Parallel, ForEach, Reduce, Delay, WaitForSignal)},
}
_TAGS = {kind: tag for tag, kind in _TYPES.items()}


def _dump(part: Any) -> dict[str, Any]:
    return {"type": _TAGS[type(part)], **{field.name: getattr(part, field.name) for field in fields(part)}}


def _load(members: dict[str, Any]) -> Any:
    if "type" not in members:
        return members
    kind = _TYPES[members.pop("type")]
    return kind(**{key: tuple(value) if isinstance(value, list) else value for key, value in members.items()})
