"""Whether a change to a step's options comes too late for a run."""

from collections.abc import Callable, Collection
from enum import Enum, auto

from ..definition import overrides
from ..definition.completion import ForEachMode
from ..definition.options import REDUCER_OPTIONS
from ..definition.overrides import Target
from ..definition.steps import Call, Child, ForEach, StepSpec, Wait
from ..definition.workflow import Definition
from ..engine.flow import transitions
from ..records.runs import Run, StepRun, Track


class Prospect(Enum):
    AHEAD = auto()  # the run is at the step, or has yet to come to it
    MAY_RETURN = auto()  # it is past the step, but a jump or a linked run could lead back
    PASSED = auto()


def prospect_of(
    run: Run,
    definition: Definition,
    step_numbered: Callable[[int], StepRun],
    name: str,
    options: Collection[str] = REDUCER_OPTIONS,
) -> Prospect:
    """For a change of these options on the step of this name. A compensation or hook is always ahead."""
    targets = overrides.named(definition, name)
    if any(target.track is not Track.MAIN for target in targets):
        return Prospect.AHEAD
    if not transitions.may_go_on(run):
        return Prospect.PASSED
    last = max(_last_position(definition, target, options) for target in targets)
    current = step_numbered(run.flow.stopped_at or run.step_number).position
    if last >= current:
        return Prospect.AHEAD
    may_be_linked = any(spec.rule.mode == ForEachMode.ALL_SETTLED for spec in definition.steps[: last + 1])
    may_jump = any(map(_may_jump, definition.steps[current:]))
    return Prospect.MAY_RETURN if may_be_linked or may_jump else Prospect.PASSED


def _last_position(definition: Definition, target: Target, options: Collection[str]) -> int:
    """Of the run's own steps on which the change has an effect."""
    steps = definition.steps
    if target.prefix:
        number = int(target.prefix.partition("/")[0])
        return max(at for at, spec in enumerate(steps) if _starts_child(spec, number))
    is_reduced = any(spec.continues for spec in steps[target.position + 1 : target.position + 2])
    return target.position + (is_reduced and any(option in REDUCER_OPTIONS for option in options))


def _starts_child(spec: StepSpec, number: int) -> bool:
    return any(isinstance(work, Child) and work.number == number for work in spec.works)


def _may_jump(spec: StepSpec) -> bool:
    """Only a handler knows whether it will."""
    work = spec.work(0)
    if isinstance(work, Wait):
        return bool(work.on_timeout)
    return not isinstance(spec, ForEach) and any(isinstance(work, Call) for work in spec.works)
