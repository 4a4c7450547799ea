"""Changing a run's options while it is in flight."""

import json
from collections.abc import Mapping
from typing import Any
from uuid import uuid4

from ...definition import overrides
from ...definition.overrides import Overrides, Target
from ...definition.steps import Child
from ...errors import InvalidTransition
from ...records.branches import BranchStatus
from ...records.runs import RunEvent, RunEventKind, RunStatus, StepStatus
from ..counting import outages, pace, sources
from ..supply import holds
from ..supply.ranges import stop_supply
from ..transaction import RunTransaction

# No named backoff grows after this many failures.
_BACKOFF_STEPS = 60


def update(txn: RunTransaction, name: str | None, given: Mapping[str, Any]) -> None:
    run, step = txn.run, txn.step
    # The linked run that retries a completed run's failures inherits its options.
    is_over = run.status is RunStatus.COMPLETED and not any(step.failed for step in txn.db.steps(run.id))
    if is_over or run.status is RunStatus.CANCELLED:
        raise InvalidTransition(f"Run {run.id} is {run.status}, so its options can no longer be changed.")
    current = [Target(txn.definition, step.track, step.position)]
    targets = current if name is None else overrides.named(txn.definition, name)
    changes = overrides.overrides_for(targets, given, "update_workflow()")
    txn.record("update", name, **overrides.as_stored(given, "update_workflow()"))
    if run.status is RunStatus.COMPLETED:
        txn.override(changes)
    else:
        apply(txn, changes)


def inherit(txn: RunTransaction, changes: Overrides) -> None:
    """Take the changes that were made to the run's parent."""
    steps = overrides.steps_by_name(txn.definition)
    for name, options in {name: changes[target.address] for name, target in steps if target.address in changes}.items():
        txn.record("update", name, **options)
    apply(txn, changes)


def apply(txn: RunTransaction, changes: Overrides) -> None:
    run, step = txn.run, txn.step
    txn.override(changes)
    if txn.reads_old_snapshot:  # it may not see the ranges and children, so the rest waits for the commit
        txn.db.send(run.id, RunEvent(RunEventKind.UPDATE, run.id, None, json.dumps(changes)))
        return
    if changed := changes.get(Target(txn.definition, step.track, step.position).address):
        _resupply(txn, changed)
    if isinstance(work := txn.spec.work(0), Child) and (inherited := overrides.of_child(changes, work.number)):
        # Failed ones too, since a Retry resumes them.
        unfinished = (BranchStatus.RUNNING, BranchStatus.PENDING, BranchStatus.FAILED)
        txn.tell_children(RunEventKind.UPDATE, unfinished, json.dumps(inherited))


def _resupply(txn: RunTransaction, changed: Mapping[str, Any]) -> None:
    """Drop whatever was planned for the current step under its old options."""
    step = txn.step
    if step.status is StepStatus.SUCCEEDED:
        return
    stop_supply(txn)
    step.generation = uuid4().hex  # which also tells a slot that is at work to read the options again
    step.hold = step.missing_since = None
    step.resends = 0
    pace.restart(step)
    holds.lift_from_handlers(txn)
    if "hold_while" in changed:
        step.checked_at = step.hold_message = None
    if "outage_timeout" in changed and step.streak and step.streak.has_timed_out:
        outages.watch_afresh(step)
    if "backoff" in changed:
        options = txn.spec.call_options(0)
        latest = [txn.now + options.delay_after(failures) for failures in range(1, _BACKOFF_STEPS + 1)]
        txn.db.shorten_waits(step, None, latest)
        if step.source and step.source.attempts and not step.source.is_deferred:
            sources.update(step, due_at=min(step.source.due_at, txn.now + options.delay_after(step.source.attempts)))
