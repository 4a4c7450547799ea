"""Run events: acting on what a run's parent, children and neighbours at a shared limit have told it."""

import json
from collections.abc import Callable

from ...records.actors import Via, acting
from ...records.branches import BranchStatus
from ...records.runs import RunEvent, RunEventKind, RunStatus
from ..flow import stopping, transitions
from ..flow.advance import advance
from ..flow.children import count_children
from ..supply import holds
from ..transaction import RunTransaction
from . import branches, control, updates

_EVENTS_PER_TRANSACTION = 200


def read_events(txn: RunTransaction) -> None:
    if txn.reads_old_snapshot or not txn.has_events:
        return
    events = txn.db.take_events(txn.run.id, _EVENTS_PER_TRANSACTION)
    if senders := {event.sender_id for event in events if event.kind is RunEventKind.FINISHED}:
        count_children(txn, txn.db.settled_children(senders))
    for event in events:
        if event.kind is RunEventKind.EARLIER_TURN:
            if event.time:  # at a shared cap there is nothing to do but look, which every transaction does
                holds.shorten(txn, event.time)
        elif event.kind is RunEventKind.LIFT_HOLD:
            branches.lift_hold(txn, event.time or 0)
        elif event.kind is not RunEventKind.FINISHED:
            with acting(Via.PARENT):
                _obey(txn, event)
    if len(events) == _EVENTS_PER_TRANSACTION:
        txn.effects.recipients.append(txn.run.id)


def _obey(txn: RunTransaction, event: RunEvent) -> None:
    # What a run has left for itself to do is already in its history.
    kind, is_own = event.kind, event.sender_id == txn.run.id
    if kind is RunEventKind.UPDATE:
        (updates.apply if is_own else updates.inherit)(txn, json.loads(event.overrides or "{}"))
    elif kind is RunEventKind.RETRY:
        if not control.retry_obstacle(txn.run):
            control.retry(txn)
    elif kind in (RunEventKind.CANCEL, RunEventKind.ABANDON):
        _give_up(txn, control.call_off if is_own else control.cancel)
    elif not (control.pause if kind is RunEventKind.PAUSE else control.resume)(txn) and transitions.may_go_on(txn.run):
        stopping.tell_all_children(txn, kind)  # it has failed, say, but they may be running
    # The parent ignores a child that has unread events, so it must hear the outcome again.
    if txn.run.status.finished:
        txn.tell_parent()
    advance(txn)


def _give_up(txn: RunTransaction, cancel: Callable[[RunTransaction], bool]) -> None:
    run = txn.run
    if run.status is RunStatus.COMPLETED:
        # It will be in no aggregate, so nothing else could undo it.
        if run.parent_id and run.flow.undo and not _is_awaited(txn):
            txn.record("cancel")
            stopping.stop(txn, RunStatus.CANCELLED, stopping.CANCELLED_CAUSE)
    elif not cancel(txn):
        # It is already on its way out, and the parent may be waiting for it to get there.
        control.resume(txn)


def _is_awaited(txn: RunTransaction) -> bool:
    """Whether the parent has yet to count this run. It counts none that has unread events, so this needs no lock."""
    run = txn.run
    step = txn.db.step(run.parent_id or 0, run.parent_step or 0)
    rows = txn.db.branches(step, None, run.parent_index or 0, 1) if step else []
    return any(row.child_id == run.id and row.status is BranchStatus.RUNNING for row in rows)
