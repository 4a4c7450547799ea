"""A run's error as it holds now. The stored one is from the moment of failure, and much can change after that."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from ..definition.completion import Verdict
from ..definition.overrides import definition_of
from ..definition.steps import StepSpec
from ..engine.flow.advance import reason_quoting
from ..errors import UnreadableRun
from ..records.branches import BranchStatus
from ..records.runs import Run, StepRun
from .actions import Action
from .branches import branch_rows
from .lookup import read
from .retries import Retries
from .wording import counted


def _is_due_to_branches(run: Run, step: StepRun) -> bool:
    return bool(run.error and run.flow.cause and step.deciding_error and step.number == run.flow.stopped_at)


def is_unchanged(run: Run, step: StepRun, retries: Retries) -> bool:
    """Whether the branch that its error quotes still fails it. It takes no query."""
    is_touched = step.skipped or run.overrides or retries.recovered[step.id]
    return _is_due_to_branches(run, step) and not is_touched


def current_error(run: Run, step: StepRun, retries: Retries) -> str | None:
    """`step` is the run's current one."""
    with suppress(UnreadableRun):
        if run.error and run.flow.cause and _is_due_to_branches(run, step):
            spec = read(partial(definition_of, run)).spec(step.track, step.position)
            return _cause(run, step, spec, retries) + run.error.removeprefix(run.flow.cause)
    return run.error


def _cause(run: Run, step: StepRun, spec: StepSpec, retries: Retries) -> str:
    recovered = retries.recovered[step.id]
    at_best = replace(step, failed=step.failed - recovered, succeeded=step.succeeded + recovered + step.unfinished)
    if spec.verdict(at_best) is Verdict.FAILED:
        done = retries.recovered_for(step)
        first = next((row for row in branch_rows(step, BranchStatus.FAILED, cut=1) if row.index not in done), None)
        reason, _ = reason_quoting(first, at_best, spec)
        return f"Step {step.name!r} failed: {reason}"
    changes = {
        f"{counted(recovered, 'failed child has', 'failed children have')} completed": recovered,
        f"{counted(step.skipped, 'branch has', 'branches have')} been skipped": step.skipped,
        f"it now tolerates its {counted(at_best.failed, 'failure')}": at_best.failed,
    }
    since = ", and ".join(text for text, count in changes.items() if count)
    advice = "" if Action.RETRY.obstacle(run) else " Retry the run to go on."
    return f"Step {step.name!r} failed, but that no longer holds: {since}.{advice}"
