"""Which step comes next: jumps on the way forward, compensations and hooks on the way out."""

from dataclasses import replace

from ...definition.steps import END
from ...definition.workflow import Definition
from ...records.runs import FlowState, Hook, Run, RunStatus, Track
from ...records.values import Ref
from ...values import codec


def next_position(definition: Definition, position: int, jump: Ref | None) -> int | None:
    """The main step after `position`, or None at the end of the run."""
    target = codec.decode(jump) if isinstance(jump, str) else None
    if target == END:
        return len(definition.steps) - 1 if definition.is_in_canvas else None
    following = position + 1 if target is None else definition.positions[target]
    return following if following < len(definition.steps) else None


def may_go_on(run: Run) -> bool:
    """Whether the run can still take a main step, if need be after a retry."""
    flow = run.flow
    is_over = run.status is RunStatus.COMPLETED or flow.ending is RunStatus.CANCELLED
    return not (is_over or flow.undone or flow.cancel_next)


def cleanup_failed(run: Run) -> bool:
    """Whether the run failed on its way out: in a compensation, an on_cancel hook, or a child's."""
    flow = run.flow
    return run.status is RunStatus.FAILED and (flow.cleanup is None or run.step_number != flow.stopped_at)


def undoes_work(definition: Definition, ending: RunStatus | None) -> bool:
    return definition.compensates and (ending is RunStatus.CANCELLED or definition.compensate_on_failure)


def plan_cleanup(flow: FlowState, definition: Definition) -> FlowState:
    """Decide what a stopping run must do: undo its step runs or not, and then call which hooks."""
    if flow.ending is RunStatus.CANCELLED:
        hooks = [Hook(Track.ON_CANCEL, position) for position in range(len(definition.on_cancel))]
    else:
        hooks = [Hook(Track.ON_FAILURE, position) for position in range(len(definition.on_failure))]
    if definition.is_in_canvas and (flow.has_told_canvas or flow.rerun):  # or the run that it is linked to has
        hooks.pop()
    undone = flow.undo is not None and undoes_work(definition, flow.ending)
    return replace(flow, cleanup=tuple(hooks), undone=undone)
