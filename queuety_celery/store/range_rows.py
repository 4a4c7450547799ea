"""Ranges and their reports to rows and back, and leasing them.

A row does not name its kind. That of a read has its `read_index` for an index, that of a check has the lowest index
of all, and that of a fresh range lists nothing.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

from ..records.branches import (
    Attempt,
    Checked,
    Continued,
    Deferred,
    Failed,
    Failure,
    HandedOff,
    HeldBack,
    Outcome,
    Skipped,
    Stored,
    Succeeded,
    Superseded,
)
from ..records.ranges import Holder, Range, RangeKind, RangeState, Report
from ..records.runs import StepId
from ..records.sources import PageRead, read_index
from .session import Frequent, Session, Statement
from .tables import DAMAGE, to_json, unreadable

RANGES_OF_STEP = "run_id = %s AND step_number = %s"
HAS_BRANCHES = 'g."first" >= 0'  # of the range `g`
_CHECK_INDEX = -(2**31)
_PLAIN_OUTCOMES = (PageRead, Checked, Skipped, Stored, Superseded, Deferred, HeldBack, HandedOff)
_CONTENTS = '"number", route, "first", "size", listed'
_LEASE = "token, task_id, holder, leased_at, expires_at, overdue, succeeded, max_attempts, is_message"
_COLUMNS = f"run_id, step_number, state, {_CONTENTS}, {_LEASE}"
SELECT_RANGES = f"SELECT {_COLUMNS}, report FROM queuety_range"


def ranges_query(step_number: str = "%s", oldest: str = "%s") -> str:
    """The lower bound spares the index entries of those that have been deleted."""
    return Frequent(
        f'{SELECT_RANGES} WHERE run_id = %s AND step_number = {step_number} AND "number" >= {oldest} ORDER BY "number"'
    )


def _translation(kind: RangeKind) -> Callable[[int], int]:
    """From a range's indexes to its row's, or back."""
    if kind is RangeKind.CHECK:
        return lambda index: _CHECK_INDEX - index
    return read_index if kind is RangeKind.READ else int


def dump_attempts(range_: Range) -> str | None:
    listed = [(_translation(range_.kind)(branch), *rest) for branch, *rest in range_.listed]
    return None if range_.kind is RangeKind.FRESH else to_json(listed)


def dump_report(range_: Range, report: Report) -> str:
    """A line of JSON, and then a line for each output, which would grow if it were quoted.

    A last line lists the failures that may be an outage's. 0.2.0 does not read that far.
    """
    index, outcomes, outputs = _translation(range_.kind), [], []
    for outcome in report.outcomes:
        kind, rest = type(outcome).__name__.lower(), tuple[Any, ...](outcome[1:])
        if isinstance(outcome, Succeeded):
            rest = ()
            outputs.append(outcome.output)
        elif isinstance(outcome, Failed):
            kind, rest = "chunkfailed" if outcome.of_chunk else kind, (astuple(outcome.failure), outcome.lost)
        elif isinstance(outcome, Continued):
            rest = outcome.message, outcome.seconds, outcome.failure and astuple(outcome.failure)
        outcomes.append([kind, index(outcome.branch), *rest])
    # A stored success has its times in its row, or is to have none.
    timed = [end.branch for end in report.outcomes if type(end) is not Stored and end.branch in report.timings]
    timings = [(index(branch), *report.timings[branch]) for branch in timed]
    suspects = to_json([end.branch for end in report.outcomes if type(end) is Failed and end.may_be_outage])
    return "\n".join([to_json([report.number, report.token, report.stalled, outcomes, timings]), *outputs, suspects])


def _load_report(text: str, index: Callable[[int], int]) -> Report:
    lines = iter(text.split("\n"))
    number, token, stalled, outcomes, timings = json.loads(next(lines))
    readers: dict[str, Callable[..., Outcome]] = {
        "succeeded": lambda branch: Succeeded(branch, next(lines)),
        "failed": lambda branch, failure, lost: Failed(branch, Failure(*failure), lost),
        "chunkfailed": lambda branch, failure, lost: Failed(branch, Failure(*failure), lost, of_chunk=True),
        "continued": lambda branch, text, seconds, why: Continued(branch, text, seconds, why and Failure(*why)),
        **{kind.__name__.lower(): kind for kind in _PLAIN_OUTCOMES},
    }
    loaded = tuple([readers[kind](index(branch), *rest) for kind, branch, *rest in outcomes])
    if suspects := set(json.loads(next(lines, "[]"))):
        loaded = tuple(
            [end._replace(may_be_outage=end.branch in suspects) if type(end) is Failed else end for end in loaded]
        )
    return Report(number, token, loaded, stalled, timings={index(at): (began, took) for at, began, took in timings})


def load_range(row: Sequence[Any]) -> Range:
    """From the columns of `SELECT_RANGES`. Those after the holder's may be left out."""
    run_id, step_number, state, number, route, first, size, listed, *lease = row
    if first < 0:
        kind = RangeKind.CHECK if first == _CHECK_INDEX else RangeKind.READ
    else:
        kind = RangeKind.FRESH if listed is None else RangeKind.LISTED
    index, report = _translation(kind), lease.pop() if len(lease) > len(Holder._fields) else None
    try:
        attempts = tuple([Attempt(index(branch), *rest) for branch, *rest in json.loads(listed)]) if listed else ()
        loaded = Range(
            run_id, step_number, number, RangeState(state), route, kind, index(first), size, attempts, *lease
        )
        loaded.report = report and _load_report(report, index)
    except DAMAGE as error:
        raise unreadable("range", error) from error
    return loaded


def insert_ranges(session: Session, ranges: Sequence[Range]) -> None:
    rows = []
    for new in ranges:
        contents = new.number, new.route, _translation(new.kind)(new.first), new.size, dump_attempts(new)
        lease = new.token, new.task_id, new.holder, new.leased_at, new.expires_at, False, 0, new.max_attempts
        rows.append((*new.step_id, new.state.value, *contents, *lease, new.is_message))
    session.insert_rows(f"queuety_range ({_COLUMNS})", rows)


def update_ranges(
    session: Session, step: StepId, where: Statement, assignments: Statement, **options: Any
) -> Sequence[tuple[Any, ...]]:
    """Those of a step run that nobody has locked. It takes the options of `Session.update_unlocked`."""
    scope = RANGES_OF_STEP, step
    return session.update_unlocked("queuety_range", scope, '"number"', where, assignments, **options)


def offered_from(floor: Statement, route: str | None) -> Statement:
    """The condition for the offered ranges from the number that `floor` gives, on this route or on any."""
    where = f"state = 'offered' AND \"number\" >= {floor[0]}"
    return (where, floor[1]) if route is None else (f"{where} AND route = %s", [*floor[1], route])


def lease_ranges(
    session: Session,
    step: StepId,
    holder: Holder,
    seconds: float,
    count: int,
    where: Statement,
    extra: Statement = ("0", ()),
    also: str = "",
) -> tuple[list[Range], Sequence[Any]]:
    """If it leases any, it also gives the columns of `extra`. `also` has more assignments, each ending in a comma."""
    times = f"leased_at = {session.now}, expires_at = {session.now} + {seconds}"
    leasing = f"{also}state = 'leased', {times}, token = %s, task_id = %s, holder = %s", holder
    rows = update_ranges(session, step, where, leasing, limit=count, returning=(f"{_CONTENTS}, {extra[0]}", extra[1]))
    return [load_range((*step, "leased", *row[:5], *holder)) for row in sorted(rows)], rows[0][5:] if rows else ()
