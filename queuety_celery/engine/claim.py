"""Giving a slot its next branches."""

import math
from dataclasses import dataclass
from itertools import takewhile

from ..definition.options import Options
from ..definition.steps import Call, Child, Node, Wait
from ..definition.workflow import Definition
from ..records import BranchRow, BranchStatus, Claim, Held, Run, Visit
from . import pacing
from .children import CHILDREN_PER_TURN, start_children
from .turn import Turn


@dataclass(frozen=True, slots=True, kw_only=True)
class Ask:
    """A slot's request for work."""

    token: str
    task_id: str
    holder: str
    route: str | None  # None takes work from any
    only_visit: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Grant:
    """A claim, with everything needed to run it."""

    token: str
    run: Run
    visit: Visit
    definition: Definition
    node: Node
    call: Call
    held: tuple[Held, ...]
    made_at: float  # on this machine's monotonic clock
    spare_failures: int  # one more than this fails the step
    booking: pacing.Booking | None


def claim(turn: Turn, ask: Ask) -> Grant | None:
    visit, node = turn.visit, turn.node
    if not turn.may_start_branches or ask.only_visit not in (None, visit.number):
        return None
    chosen = _choose_one_of_several(turn, ask) if node.mixed else _choose(turn, ask)
    if not chosen:
        return None
    work = node.work(chosen[0].branch)
    assert not isinstance(work, Wait)
    booking = pacing.book(turn, work.options, len(chosen))
    held = tuple(chosen[: booking.starts] if booking else chosen)
    if not held:
        return None
    _take(turn, held, ask.task_id)
    if isinstance(work, Child):
        start_children(turn, work, held)
        return None

    # A batch runs one branch at a time, so it fills one place.
    places = len(held) if work.handler.is_async else 1
    visit.places += places
    turn.tx.add_claim(
        Claim(
            token=ask.token,
            run_id=turn.run.id,
            visit=visit.number,
            held=held,
            places=places,
            task_id=ask.task_id,
            holder=ask.holder,
            expires_at=turn.now + turn.settings.lease_seconds,
        )
    )
    return Grant(
        token=ask.token,
        run=turn.run,
        visit=visit,
        definition=turn.definition,
        node=node,
        call=work,
        held=held,
        made_at=turn.clock,
        spare_failures=node.rule.tolerated(visit.total) - visit.failed,
        booking=booking,
    )


def _free_places(visit: Visit, options: Options, ask: Ask) -> float:
    if ask.route not in (None, options.route):
        return 0
    return (options.max_concurrency or math.inf) - visit.places


def _held(row: BranchRow) -> Held:
    return Held(row.index, row.attempts + 1, row.deferrals, row.alone, has_row=True)


def _choose(turn: Turn, ask: Ask) -> list[Held]:
    visit, work = turn.visit, turn.node.work(0)
    if isinstance(work, Wait) or (free := _free_places(visit, work.options, ask)) <= 0:
        return []
    assert turn.batch_size
    one_by_one = isinstance(work, Call) and not work.handler.is_async
    size = turn.batch_size(work) if isinstance(work, Call) else CHILDREN_PER_TURN
    # A batch with more than the successes still needed would run losers that could have been spared.
    limit = int(min(size, turn.node.rule.enough(visit.total) - visit.succeeded if one_by_one else free))
    if limit <= 0:
        return []

    def must_run_alone(held: Held) -> bool:
        # A lost claim costs all its branches an attempt, which must never be an innocent one's last.
        return one_by_one and (held.alone or held.attempt >= work.options.max_attempts)

    chosen = []
    if visit.next_due is not None and visit.next_due <= turn.now:
        chosen = [_held(row) for row in turn.tx.due_branches(visit, turn.now, limit)]
        if chosen and not must_run_alone(chosen[0]):
            return list(takewhile(lambda held: not must_run_alone(held), chosen))
    if not chosen:
        chosen = list(map(Held, range(visit.cursor, min(visit.cursor + limit, visit.end))))
    return chosen[:1] if chosen and must_run_alone(chosen[0]) else chosen


def _choose_one_of_several(turn: Turn, ask: Ask) -> list[Held]:
    if ask.only_visit is None and turn.visit.queued:
        for row in turn.tx.due_branches(turn.visit, turn.now, turn.visit.total):
            call = turn.node.work(row.index)
            if isinstance(call, Call) and _free_places(turn.visit, call.options, ask) > 0:
                return [_held(row)]
    return []


def _take(turn: Turn, branches: tuple[Held, ...], task_id: str) -> None:
    visit = turn.visit
    if not branches[0].has_row:
        # Their rows are written once, with their outcomes. Until then the claim is their record.
        visit.cursor += len(branches)
        return
    rows = [
        BranchRow(
            index=held.branch,
            status=BranchStatus.RUNNING,
            attempts=held.attempt,
            deferrals=held.deferrals,
            alone=held.alone,
            task_id=task_id,
        )
        for held in branches
    ]
    turn.tx.put_branches(visit, rows)
    visit.queued -= len(rows)
    visit.next_due = turn.tx.next_due(visit) if visit.queued else None
