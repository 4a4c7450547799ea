"""A whole workflow as a value, and its stored form."""

import json
import re
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from ..errors import UnreadableRun
from ..records import refs
from ..records.runs import Track
from .completion import Rule
from .handlers import Handler, Source
from .options import Options, with_tuples
from .steps import Call, Child, Delay, ForEach, Parallel, Reduce, StepSpec, Then, Wait, WaitForSignal

FORMAT_VERSION = 1
# A quotation mark inside a JSON string is escaped, so this matches only keys.
_HAS_CLEANUP = re.compile(r'"(undo|on_cancel|children)":[\s\[]*\{')


@dataclass(frozen=True, kw_only=True)
class Definition:
    """The steps, hooks and children that a `Workflow` has built. It never changes, and is stored with each run."""

    name: str
    steps: tuple[StepSpec, ...] = ()
    children: tuple["Definition", ...] = ()
    on_failure: tuple[StepSpec, ...] = ()
    on_cancel: tuple[StepSpec, ...] = ()
    compensate_on_failure: bool = False
    deadline_seconds: float | None = None
    warning_seconds: float | None = None
    # If so, its last step and the last of each kind of hook tell a Celery canvas how the run has ended.
    is_in_canvas: bool = False

    @cached_property
    def specs(self) -> dict[tuple[Track, int], StepSpec]:
        """Every step, compensation and hook, by track and position. A compensation has the position of its step."""
        undos = {at: step.undo for at, step in enumerate(self.steps) if step.undo}
        return {
            **{(Track.MAIN, at): step for at, step in enumerate(self.steps)},
            **{(Track.UNDO, at): Then(name=undo.handler.name, works=(undo,)) for at, undo in undos.items()},
            **{(Track.ON_FAILURE, at): hook for at, hook in enumerate(self.on_failure)},
            **{(Track.ON_CANCEL, at): hook for at, hook in enumerate(self.on_cancel)},
        }

    def spec(self, track: Track, position: int) -> StepSpec:
        return self.specs[track, position]

    @cached_property
    def positions(self) -> dict[str, int]:
        return {step.name: position for position, step in enumerate(self.steps) if not step.continues}

    def last_routed(self, stop: int) -> int | None:
        """The position of the last step before `stop` that needs a worker. A canvas is continued on its queue."""
        return max((at for at, spec in enumerate(self.steps[:stop]) if spec.all_options), default=None)

    @cached_property
    def waits(self) -> tuple[Wait, ...]:
        return tuple(work for step in self.steps for work in step.works if isinstance(work, Wait))

    @cached_property
    def compensates(self) -> bool:
        return any(step.undo for step in self.steps) or any(child.compensates for child in self.children)

    @cached_property
    def depth(self) -> int:
        return max((child.depth + 1 for child in self.children), default=0)

    def handlers(self) -> list[Handler]:
        """Every handler that a run of it may call, its children's included."""
        own = [handler for spec in self.specs.values() for handler in spec.handlers]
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
        try:
            if (version := json.loads(text)["version"]) > FORMAT_VERSION:
                raise _Unknown(f"the format {version}")
            definition = json.loads(text, object_hook=_load)["workflow"]
            if not (isinstance(definition, cls) and definition.steps):
                raise ValueError("it has no steps")
        except _Unknown as unknown:
            raise UnreadableRun(
                f"Its definition has {unknown}, from a newer queuety-celery. It goes on when a worker is upgraded.",
                needs_newer_code=_HAS_CLEANUP.search(text) is not None,
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UnreadableRun(f"Its stored definition cannot be read ({type(error).__name__}: {error}).") from error
        return definition


class _Unknown(Exception):
    """Names a part of a stored definition that this version does not have."""


# These tags, and the classes' field names and defaults, are the stored format.
_TYPES: dict[str, type] = {
    "workflow": Definition,
    "call": Call,
    "child": Child,
    "wait": Wait,
    "handler": Handler,
    "options": Options,
    "rule": Rule,
    "source": Source,
    **{kind.kind: kind for kind in (Then, Parallel, ForEach, Reduce, Delay, WaitForSignal)},
}
_TAGS = {kind: tag for tag, kind in _TYPES.items()}
_DEFAULTS = {kind: {field.name: field.default for field in fields(kind)} for kind in _TAGS}


def _dump(part: Any) -> dict[str, Any]:
    """Defaults are left out, so that a worker can read any definition that does not use an option which it lacks."""
    defaults = _DEFAULTS[type(part)].items()
    given = {name: value for name, default in defaults if (value := getattr(part, name)) != default}
    return {"type": _TAGS[type(part)], **given}


def _load(members: dict[str, Any]) -> Any:
    if "type" not in members:
        return members
    if (kind := _TYPES.get(tag := members.pop("type"))) is None:
        raise _Unknown(f"a part of the type {tag!r:.80}")
    if unknown := members.keys() - _DEFAULTS[kind].keys():
        raise _Unknown(f"the option {min(unknown)!r:.80}")
    return kind(**with_tuples(members))
