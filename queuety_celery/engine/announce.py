"""Deciding how many branch tasks a run should have on their way, and when it next needs attention."""

import math
from collections import Counter
from uuid import uuid4

from ..definition.steps import Call, Wait
from ..records import Message, StepStatus
from ..transport.broker import Group
from .turn import Turn

# Up to this many items, each gets a message at once. A larger fan-out keeps as many on their way as it has
# slots at work, so it doubles until the slots are full, and other tasks never queue behind many of ours.
_SMALL_FAN_OUT = 16
_MAX_WINDOW = 64
_MAX_REMEMBERED = 128
_MAX_COPIES = 16
# A message that a later one has overtaken by this long is in a busy worker's prefetch, or lost.
_OVERTAKEN_SECONDS = 0.1


def message_started(turn: Turn, message_id: str) -> None:
    visit = turn.visit
    for position, started in enumerate(visit.messages):
        if started.id == message_id:
            overtaken = (
                message._replace(expires=turn.now + _OVERTAKEN_SECONDS)
                if message.route == started.route and message.expires is None
                else message
                for message in visit.messages[:position]
            )
            visit.messages = (*overtaken, *visit.messages[position + 1 :])
            visit.resends = 0
            turn.run.stale_at = None
            return


def resend(turn: Turn, route: str, cutoff: float) -> bool:
    """Replace the messages on `route`, which the caller has reason to think will not come."""
    run, visit = turn.run, turn.visit
    if run.route != route or run.stale_at is None or run.stale_at > cutoff:
        return False
    visit.messages = tuple(m._replace(expires=0) if m.route == route else m for m in visit.messages)
    # Busy workers may prefetch these too, so each round sends more.
    _send(turn, route, min(2**visit.resends, _MAX_COPIES))
    visit.resends = min(visit.resends + 1, 20)
    return True


def announce(turn: Turn) -> None:
    run, visit, now = turn.run, turn.visit, turn.now
    wanted, timers = _demand(turn)
    expected = [m for m in visit.messages if m.route in wanted and (m.expires is None or m.expires > now)]
    for route, count in wanted.items():
        expected += _send(turn, route, count - sum(message.route == route for message in expected))
    run.route = expected[0].route if expected else None
    if not expected:
        run.stale_at = None
    elif run.stale_at is None:
        patience = max(turn.settings.sweep_seconds, 0.5)
        run.stale_at = now + min(patience * 2**visit.resends, max(turn.settings.lease_seconds, patience))

    timers += [message.expires for message in expected]
    if not run.status.finished:
        timers.append(None if run.journey.ending else run.deadline)
        if visit.status is StepStatus.OPEN:
            timers += [visit.wake_at, now if visit.reviving else None]
    run.due_at = min((timer for timer in timers if timer is not None), default=None)
    if run.due_at is not None:
        turn.effects.alarms[run.id] = run.due_at - now


def _send(turn: Turn, route: str, count: int) -> list[Message]:
    messages = [Message(str(uuid4()), route) for _ in range(count)]
    if messages:
        visit = turn.visit
        visit.messages = (*visit.messages, *messages)[-_MAX_REMEMBERED:]
        turn.run.stale_at = None
        turn.effects.groups.append(Group(turn.run.id, visit.group_id, messages))
    return messages


def _demand(turn: Turn) -> tuple[dict[str, int], list[float | None]]:
    """The messages wanted on each route, and the times at which more may be."""
    visit, node, now = turn.visit, turn.node, turn.now
    work = node.work(0)
    if not turn.may_start_branches or isinstance(work, Wait) or not (visit.untaken or visit.queued):
        return {}, []
    if visit.quiet_until is not None and visit.quiet_until > now:
        return {}, [visit.quiet_until]
    if node.mixed:
        return _mixed_demand(turn)

    queued_are_due = visit.next_due is not None and visit.next_due <= now
    ready = visit.untaken + (visit.queued if queued_are_due else 0)
    if work.options.max_concurrency:
        ready = min(ready, work.options.max_concurrency - visit.places)
    timers = [] if queued_are_due else [visit.next_due]
    if ready <= 0:
        return {}, timers
    if turn.batch_size is None or not isinstance(work, Call) or work.options.rate_limit:
        # The slot that takes this one knows how quick the handler is, and sends the rest of the group.
        return {work.options.route: 1}, timers
    size = max(turn.batch_size(work), 1)
    running = visit.unfinished - visit.untaken - visit.queued
    slots_at_work = min(visit.places, math.ceil(running / size))
    window = ready if visit.total <= _SMALL_FAN_OUT else min(max(slots_at_work, 2), _MAX_WINDOW)
    return {work.options.route: min(math.ceil(ready / size), window)}, timers


def _mixed_demand(turn: Turn) -> tuple[dict[str, int], list[float | None]]:
    visit = turn.visit
    wanted: Counter[str] = Counter()
    timers: list[float | None] = []
    for row in turn.tx.due_branches(visit, None, visit.total):
        call = turn.node.work(row.index)
        assert isinstance(call, Call)
        if row.due_at > turn.now:
            timers.append(row.due_at)
        elif visit.places + wanted.total() < (call.options.max_concurrency or math.inf):
            wanted[call.options.route] = min(wanted[call.options.route] + 1, _MAX_WINDOW)
    return wanted, timers
