"""Options that are changed on a run in flight: checking them, and the definition that has them.

A run stores them as JSON, by step. A step's address is its track and position, after the number of each child on the
way to it: "main:2", or "0/main:1" for the second step of the first child workflow.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from cachetools import LRUCache, cached
from celery import current_app

from .. import threads
from ..errors import DefinitionError, UnreadableRun
from ..records.refs import OPTIONS
from ..records.runs import Run, Track
from ..store import Reader
from .celery_tasks import check_attempts, may_restart
from .completion import ForEachMode
from .options import (
    CHILD_OPTIONS,
    REDUCER_OPTIONS,
    ChangeableOptions,
    check_chunk_size,
    check_concurrency_key,
    check_for_child,
    checked,
    with_tuples,
)
from .steps import Call, Child, Steering, StepSpec, Wait, Work
from .workflow import Definition

Overrides: TypeAlias = dict[str, dict[str, Any]]
_OF_THE_RULE = ("max_failures", "max_failure_percent")
_OF_FOR_EACH = ("chunk_size", *_OF_THE_RULE)


class UpdateOptions(ChangeableOptions, total=False):
    """The options that can be changed on a run in flight."""

    chunk_size: int
    max_failures: int | None
    max_failure_percent: float | None


CHANGEABLE = tuple(UpdateOptions.__annotations__)


class Target(NamedTuple):
    """A step of a definition, or of one of its descendants."""

    definition: Definition  # that has the step
    track: Track
    position: int
    prefix: str = ""

    @property
    def address(self) -> str:
        return f"{self.prefix}{self.track}:{self.position}"

    @property
    def spec(self) -> StepSpec:
        return self.definition.spec(self.track, self.position)


def steps_by_name(definition: Definition, prefix: str = "") -> Iterator[tuple[str, Target]]:
    """Main steps come first, then compensations and hooks, and then the steps of children, as "child.step"."""
    for (track, position), spec in definition.specs.items():
        if not spec.continues:
            yield spec.name, Target(definition, track, position, prefix)
    for number, child in enumerate(definition.children):
        for name, target in steps_by_name(child, f"{prefix}{number}/"):
            yield f"{child.name}.{name}", target


def named(definition: Definition, name: object) -> list[Target]:
    """A main step is the only one of its name. A child workflow or a compensation may be used more than once."""
    if isinstance(name, str) and name in definition.positions:
        return [Target(definition, Track.MAIN, definition.positions[name])]
    steps = list(steps_by_name(definition))
    if not (targets := [target for known, target in steps if known == name]):
        names = ", ".join(dict.fromkeys(known for known, _ in steps))
        raise DefinitionError(f"Workflow {definition.name!r} has no step named {name!r:.200}. Its steps are: {names}.")
    return targets


def as_stored(given: Mapping[str, Any], where: str) -> dict[str, Any]:
    """With the import path of any function."""
    of_handler = {key: value for key, value in given.items() if key not in _OF_FOR_EACH}
    return {**given, **checked(of_handler, where, *_OF_FOR_EACH)}


def overrides_for(targets: Sequence[Target], given: Mapping[str, Any], where: str) -> Overrides:
    """Check `given` as the builder would. A reducer follows its for_each in the options that it took from it."""
    given = as_stored(given, where)
    if fixed := [key for key in given if key not in CHANGEABLE]:
        raise DefinitionError(
            f"{where}: {fixed[0]} cannot be changed once a run has begun. These can: {', '.join(CHANGEABLE)}."
        )
    overrides: Overrides = {}
    for target in targets:
        _check(target, given)
        overrides[target.address] = dict(given)
        following = target._replace(position=target.position + 1)
        if (following.track, following.position) in target.definition.specs and following.spec.continues:
            overrides[following.address] = {key: value for key, value in given.items() if key in REDUCER_OPTIONS}
        if target.definition.is_in_canvas and not target.spec.is_recorded:
            overrides |= _for_the_canvas(target.definition, overrides)
    return {address: options for address, options in overrides.items() if options}


def _for_the_canvas(definition: Definition, overrides: Overrides) -> Overrides:
    """The step and hooks that continue a canvas follow the step from which they took their route."""
    changed = overrides.get(f"{Track.MAIN}:{definition.last_routed(-1)}", {})
    route = {key: value for key, value in changed.items() if key in ("queue", "priority")}
    last = {track: position for track, position in definition.specs if track is not Track.UNDO}
    return {f"{track}:{position}": route for track, position in last.items()} if route else {}


def _check(target: Target, given: Mapping[str, Any]) -> None:
    spec, work = target.spec, target.spec.work(0)
    if isinstance(work, Wait):
        raise DefinitionError(f"Step {spec.name!r} only waits, so it has no options. Name the step to change.")
    if isinstance(work, Child):
        own = {key: value for key, value in given.items() if key not in _OF_THE_RULE}
        check_for_child(own, target.definition.children[work.number].name)
    if "chunk_size" in given:
        if not work.options.chunk_size:
            raise DefinitionError(f"Step {spec.name!r} has no chunk_size, and its handler would not take chunks.")
        check_chunk_size(given["chunk_size"])
    for key, reason in _without_effect(spec).items():
        if given.get(key):
            raise DefinitionError(f"{key} does not apply to step {spec.name!r}, {reason}.")
    for name in _started_at_most_once(spec):
        check_attempts(name, {"max_attempts": 1}, given)
    changed = _changed_spec(spec, given)
    changed.rule.check_tolerance()
    check_concurrency_key(given, changed.call_options(0))


def _without_effect(spec: StepSpec) -> dict[str, str]:
    """The options that would change nothing on this step, each with the reason."""
    obstacles = {
        "outage_timeout": (not spec.can_wait_out_outages, "which is a race, sends Celery tasks or is no for_each"),
        "hold_while": (spec.is_recorded, "which is part of a chord"),
        "cost_limit": (not spec.call_options(0).cost, "which has no cost function"),
    }
    return {key: reason for key, (applies, reason) in obstacles.items() if applies}


def _started_at_most_once(spec: StepSpec) -> list[str]:
    """Its Celery tasks that lack acks_late, or may, if they are not imported here."""
    tasks = [work for work in spec.works if isinstance(work, Call) and work.handler.is_task]
    names = [work.handler.path for work in tasks if work.options.max_attempts == 1]
    return [name for name in names if not may_restart(current_app.tasks.get(name))]


def changeable(spec: StepSpec) -> dict[str, Any]:
    """The options that can be changed on this step, with their values. In a parallel step, the first handler's."""
    work = spec.work(0)
    if isinstance(work, Wait):
        return {}
    names = [
        name for name in CHANGEABLE if name not in _OF_FOR_EACH and (isinstance(work, Call) or name in CHILD_OPTIONS)
    ]
    values = {name: getattr(work.options, name) for name in names + ["chunk_size"] * bool(work.options.chunk_size)}
    if _started_at_most_once(spec):
        del values["max_attempts"]
    # A form can lift a `hold_while`, but must not name code to run.
    for name in (*_without_effect(spec), *["hold_while"] * (not spec.hold_while)):
        values.pop(name, None)
    if spec.rule.mode == ForEachMode.ALL_SETTLED:
        values |= {name: getattr(spec.rule, name) for name in _OF_THE_RULE}
    return values


def from_output(definition: Definition, given: object) -> Overrides:
    """For the `_options` of a step's output."""
    if not (isinstance(given, Mapping) and all(isinstance(options, Mapping) for options in given.values())):
        raise DefinitionError(
            f'{OPTIONS} must be a dict of options for each step, such as {{"send": {{"queue": "x"}}}}.'
        )
    overrides: Overrides = {}
    for name, options in given.items():
        overrides |= overrides_for(named(definition, name), options, f"{OPTIONS}[{name!r}]")
    return overrides


def merged(stored: str | None, changes: Overrides) -> str | None:
    overrides: Overrides = json.loads(stored or "{}")
    for address, options in changes.items():
        overrides[address] = overrides.get(address, {}) | options
    return json.dumps(overrides, sort_keys=True) if overrides else None


def of_child(overrides: Overrides, number: int) -> Overrides:
    """Those that are for the child workflow of this number, as a run of it has them."""
    prefix = f"{number}/"
    return {address.removeprefix(prefix): own for address, own in overrides.items() if address.startswith(prefix)}


def applied(definition: Definition, overrides: Overrides) -> Definition:
    if not overrides:
        return definition

    def changed(specs: Sequence[StepSpec], track: Track) -> tuple[StepSpec, ...]:
        return tuple(_changed_spec(spec, overrides.get(f"{track}:{at}", {})) for at, spec in enumerate(specs))

    steps = (
        replace(spec, undo=spec.undo and _changed_work(spec.undo, overrides.get(f"{Track.UNDO}:{at}", {})))  # type: ignore[arg-type]
        for at, spec in enumerate(changed(definition.steps, Track.MAIN))
    )
    return replace(
        definition,
        steps=tuple(steps),
        on_failure=changed(definition.on_failure, Track.ON_FAILURE),
        on_cancel=changed(definition.on_cancel, Track.ON_CANCEL),
        children=tuple(applied(child, of_child(overrides, at)) for at, child in enumerate(definition.children)),
    )


def _changed_spec(spec: StepSpec, given: Mapping[str, Any]) -> StepSpec:
    rule = replace(spec.rule, **{key: given[key] for key in _OF_THE_RULE if key in given})
    return replace(spec, rule=rule, works=tuple(_changed_work(work, given) for work in spec.works))


def _changed_work(work: Work, given: Mapping[str, Any]) -> Work:
    if isinstance(work, Wait):
        return work
    own = with_tuples({key: value for key, value in given.items() if key not in _OF_THE_RULE})
    if "rate_limit" in own:
        own["defined_rate"] = work.options.defined_rate or str(work.options.rate_limit)
    is_lowered_to_one = own.get("max_attempts") == 1 < work.options.max_attempts
    if is_lowered_to_one and isinstance(work, Call) and not work.handler.is_async:
        own["max_batch"] = 1  # a slot that has yet to hear of it would run a batch without committing between branches
    return replace(work, options=replace(work.options, **own))


@cached(LRUCache(256), key=lambda run, reader: (run.definition, run.path, run.overrides), lock=threads.new_lock())
def definition_of(run: Run, reader: Reader) -> Definition:
    """The one that the run was dispatched with, and the options that have been changed since."""
    if not (pages := reader.pages(run.family, run.definition, 0, 1)):
        raise UnreadableRun("Its stored definition is missing.")
    dispatched = Definition.parse(pages[0].text).descend(run.path)
    try:
        return applied(dispatched, json.loads(run.overrides or "{}"))
    except (ValueError, TypeError, AttributeError) as error:
        raise UnreadableRun(f"Its changed options cannot be read ({type(error).__name__}: {error}).") from error


def steering_of(definition: Definition) -> Steering:
    return Steering(definition.positions, partial(from_output, definition))
