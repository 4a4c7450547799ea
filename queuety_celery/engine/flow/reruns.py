"""Linked runs, which `retry_failed` makes: which passes they repeat, and how they keep out of the rest of a loop."""

from itertools import pairwise

from ...definition.steps import Child, ForEach
from ...errors import InvalidTransition, UsageError
from ...records.refs import digest
from ...records.runs import Pass, Rerun, Run, RunStatus, StepRun, StepStatus, Track
from ..transaction import RunTransaction
from . import transitions


def is_given_up(linked: Run) -> bool:
    return linked.status is not RunStatus.COMPLETED and not transitions.may_go_on(linked)


def plan(txn: RunTransaction, name: str | None) -> Run | tuple[str, Rerun]:
    """The linked run that there already is, or else the idempotency key and the way of a new one."""
    run = txn.run
    if run.status is not RunStatus.COMPLETED:
        advice = " Use retry_workflow." if run.status is RunStatus.FAILED else ""
        raise InvalidTransition(f"Run {run.id} is {run.status}; retry_failed is for a completed run.{advice}")
    history = [step for step in reversed(txn.db.steps(run.id)) if step.track is Track.MAIN]
    failing = _passes_with_failures(txn, history, name)
    position, quorum = failing[0].position, failing[0].quorum or 1
    passes = [Pass(run.id, step.number) for step in failing if step.failed >= quorum]
    if not passes:
        raise InvalidTransition(
            f"The {failing[-1].failed} failed branch(es) of run {run.id} could not reach the quorum of {quorum}."
        )
    # A linked run that follows one which was cancelled or compensated has a key that is made from that one's.
    key = digest("failures of", run.task_id, str(failing[-1].number))
    while linked := txn.db.run_with_key(key):
        if not is_given_up(linked):
            return linked
        passes, key = _passes_left_by(txn, linked, position, passes), digest(key, str(linked.id))
    if not passes:
        raise InvalidTransition(f"Run {run.id} has no branches that are still failed: a linked run has done them.")
    if isinstance(txn.spec_of(failing[0]).work(0), Child) and txn.db.some_children(run.id, 1):
        raise InvalidTransition(f"A child of run {run.id} is running again by itself. Ask when it has ended.")
    return key, _way_through(run, history, position)._replace(passes=tuple(passes))


def _passes_with_failures(txn: RunTransaction, history: list[StepRun], name: str | None) -> list[StepRun]:
    """Those of the named for_each, or else of the latest that succeeded in spite of failures."""
    run = txn.run
    fan_outs = [step for step in history if step.kind == ForEach.kind and name in (None, step.name)]
    if name is not None and not fan_outs:
        raise UsageError(f"Run {run.id} has not been through a for_each named {name!r}.")
    failing = [step for step in fan_outs if step.failed and step.status is StepStatus.SUCCEEDED]
    if not failing:
        advice = " Failures inside its child runs are retried on those runs." if txn.definition.children else ""
        raise InvalidTransition(f"Run {run.id} has no failed branches{f' in {name!r}' if name else ''}.{advice}")
    return [step for step in failing if step.position == failing[-1].position]


def _passes_left_by(txn: RunTransaction, linked: Run, position: int, began_with: list[Pass]) -> list[Pass]:
    if not linked.status.finished or transitions.cleanup_failed(linked) or txn.db.has_work_under_way(linked.id):
        raise InvalidTransition(f"The linked run {linked.id} is still stopping. Ask when its work has ended.")
    undone = linked.flow.undone and txn.definition.steps[position].undo is not None
    if undone and not txn.definition.steps[position].keep_results:  # it has no record of what was undone
        return [earlier._replace(undone=True) for earlier in began_with]
    opened = [
        Pass(linked.id, step.number, undone)
        for step in reversed(txn.db.steps(linked.id))
        if step.track is Track.MAIN and step.position == position
        if (step.total if undone else _unsuccessful(step)) >= (step.quorum or 1)
    ]
    return opened + list(linked.flow.rerun.passes if linked.flow.rerun else ())


def _unsuccessful(step: StepRun) -> int:
    return step.failed if step.status is StepStatus.SUCCEEDED else step.failed + step.unfinished


def _way_through(run: Run, history: list[StepRun], position: int) -> Rerun:
    """Find the loop around the for_each at `position` from the way that the run took."""
    if run.flow.rerun and run.flow.rerun.position == position:  # its own way did not show the loop
        return run.flow.rerun._replace(has_left=False)
    taken = [step.position for step in history]
    taken = taken[taken.index(position) :]
    jumps_back = [before for before, after in pairwise(taken) if after <= position]
    reducers = [step.position for step in history if step.position == position + 1 and step.kind == "reduce"]
    loop_end = max([position, *jumps_back, *reducers])
    last_pass = len(taken) - taken[::-1].index(position)
    return Rerun(position, (), loop_end, next((later for later in taken[last_pass:] if later > loop_end), None))


def redirect(txn: RunTransaction, position: int | None) -> tuple[int | None, Pass | None]:
    """Where a run goes that would go to `position`, and the earlier pass that it repeats there, if any.

    A linked run never goes round the loop by itself, which would run items that have succeeded.
    """
    rerun = txn.run.flow.rerun
    if rerun is None or (position is not None and txn.run.step_count and rerun.position < position <= rerun.loop_end):
        return position, None
    if rerun.passes:
        txn.update_flow(rerun=rerun._replace(passes=rerun.passes[1:]))
        return rerun.position, rerun.passes[0]
    txn.update_flow(rerun=rerun._replace(has_left=True))
    if position is not None and position <= rerun.position:
        position = None if rerun.has_left else rerun.exit
    continues_canvas = txn.definition.is_in_canvas and position == len(txn.definition.steps) - 1
    return None if continues_canvas else position, None
