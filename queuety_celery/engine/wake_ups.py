"""Announcing a step's offered ranges: the wake-ups to send, and the marks that slots and the sweeper go by."""

import math
from collections import Counter

from ..definition.steps import Call
from ..records import RangeState
from ..transport.messages import WakeUp
from . import ranges
from .transaction import RunTransaction

_MAX_COPIES = 16


def send_wake_ups(txn: RunTransaction, announced: Counter[str], width: int, *, needs_lock: bool, resend: bool) -> None:
    """`announced` counts the offers on each route that have a wake-up. One wake-up serves `width` ranges."""
    run, step = txn.run, txn.step
    free = [one for one in txn.ranges(step) if one.is_free]
    offered = [one for one in free if one.state is RangeState.OFFERED]
    take_from = None if needs_lock else free[0].number if free else step.next_range
    has_moved = bool(txn.report_times) or take_from != step.take_from
    step.take_from = take_from
    if resend:
        step.resends = min(step.resends + 1, 20)
    elif has_moved:
        step.resends = 0

    is_cut = step.range_size is not None or (txn.spec.mixed and isinstance(txn.spec.work(0), Call))
    takes_without_lock = take_from is not None and is_cut
    has_sent = False
    for route, count in Counter(one.route for one in offered).items():
        messages = math.ceil((count - max(announced[route], 0)) / width)
        if resend:  # busy workers may prefetch these too, so each round sends more
            messages = max(messages, min(2 ** (step.resends - 1), _MAX_COPIES))
        if messages > 0:
            has_sent = True
            number = step.number if takes_without_lock else None
            txn.effects.wake_ups += [WakeUp(run.id, route, step.group_id, number)] * messages

    has_more = len(free) > len(offered) or step.uncut or step.has_more_pages or ranges.has_due_rows(txn)
    if not (free and has_more):
        step.refill_at = None
    elif offered and (has_sent or not txn.report_times):
        step.refill_at = offered[(len(offered) - 1) // 2].number  # more slots may be free: look again soon
    else:
        step.refill_at = free[len(free) // 2].number

    run.route = offered[0].route if offered else None
    patience = max(txn.settings.sweep_seconds, 0.5)
    stale_at = txn.now + min(patience * 2**step.resends, max(txn.settings.lease_seconds, patience))
    if not offered:
        run.stale_at = None
    elif has_sent or has_moved or run.stale_at is None or run.stale_at > stale_at:  # the clock may have been set back
        run.stale_at = stale_at
