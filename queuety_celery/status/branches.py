"""A step run's branches, whether they are stored, leased or not yet taken."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import filterfalse, groupby
from operator import attrgetter, methodcaller
from typing import Any

from ..backend import get_backend
from ..definition.overrides import definition_of
from ..definition.steps import Reduce
from ..errors import UsageError
from ..records.branches import BranchRow, BranchStatus
from ..records.runs import Run, StepRun, StepStatus
from ..values import codec
from ..values.pages import ItemGone
from .lookup import load_run, moment, values_of

_BYTES_PER_READ = 4 * 1024 * 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class BranchInfo:
    """What `workflow_branches` gives for each branch."""

    index: int
    item: Any
    status: BranchStatus
    attempts: int
    output: Any
    error_type: str | None
    error_message: str | None
    details: Any
    started_at: datetime | None  # of its latest attempt
    duration: timedelta | None  # of that attempt, once it has ended
    task_id: str | None
    child_id: int | None
    branch_id: int | None  # None until its first attempt has ended


def workflow_branches(
    run_id: int, step: str | None = None, status: BranchStatus | str | None = None
) -> Iterator[BranchInfo]:
    """The branches of the run's latest fan-out, or of the latest pass through `step`, by index."""
    run = load_run(run_id)
    store = get_backend().shared_store
    if status is not None and status not in list(BranchStatus):
        raise UsageError(f"A branch's status is one of {', '.join(BranchStatus)}; not {status!r}.")
    if step is None:
        found = store.read(lambda reader: reader.step(run.id, run.fan_out_number or 0))
    else:
        passes = store.read(lambda reader: reader.steps(run.id, step))
        found = next((step_run for step_run in passes if step_run.kind != Reduce.kind), None)
        if found is None and step not in (names := store.read(lambda reader: definition_of(run, reader)).positions):
            raise UsageError(f"Run {run.id} has no step named {step!r}. Its steps are: {', '.join(names)}.")
    if found is None:
        return iter(())
    return branch_infos(run, found, branch_rows(found, None if status is None else BranchStatus(status)))


def branch_infos(run: Run, step: StepRun, rows: Iterable[BranchRow]) -> Iterator[BranchInfo]:
    """The rows with their items, and with their values decoded."""
    values = values_of(run, frozen=False)
    item_text = values.item_texts(step.items)
    for row in rows:
        try:
            item = codec.decode(item_text(row.index))
        except ItemGone:
            if step.keeps_results:
                raise
            continue  # it has just succeeded
        yield BranchInfo(
            index=row.index,
            item=item,
            status=row.status,
            attempts=row.attempts,
            output=None if row.output is None else values.output(row.output),
            error_type=row.error_type,
            error_message=row.error_message,
            details=None if row.details is None else codec.decode(row.details),
            started_at=moment(row.started_at),
            duration=None if row.duration is None else timedelta(seconds=max(row.duration, 0)),
            task_id=row.task_id,
            child_id=row.child_id,
            branch_id=row.id,
        )


def _stored_rows(step: StepRun, status: BranchStatus | None, start: int, cut: int) -> Iterator[BranchRow]:
    limit = 64 if cut else 1  # whole outputs may be huge
    while rows := get_backend().shared_store.read(methodcaller("branches", step, status, start, limit, cut)):
        yield from rows
        if len(rows) < limit:
            return
        size = sum(len(row.output or "") for row in rows)
        start, limit = rows[-1].index + 1, max(1, min(limit * 16, 2000, limit * _BYTES_PER_READ // (size + 1)))


def branch_rows(
    step: StepRun, status: BranchStatus | None = None, start: int = 0, among: Sequence[int] | None = None, cut: int = 0
) -> Iterator[BranchRow]:
    """Every branch of the step run from index `start`, or those `among` these sorted ones: stored, leased or not taken.

    `cut` is for a page that shows only the start of each output, and is read again soon.
    """
    store = get_backend().shared_store
    decided = step.status is StepStatus.SUCCEEDED
    unfinished = (BranchStatus.PENDING, BranchStatus.RUNNING)

    def shown(stored: BranchStatus) -> BranchStatus:
        return BranchStatus.SUPERSEDED if decided and stored in unfinished else stored

    # Ranges are read before rows, so a branch that ends in between is seen twice rather than never.
    in_ranges = store.read(lambda reader: reader.ranges(step)) if step.oldest_range < step.next_range else []
    in_ranges = [range_ for range_ in in_ranges if range_.has_branches]
    held = {
        attempt.branch: (attempt.number, range_.task_id, range_.leased_at)
        for range_ in in_ranges
        if not range_.is_free
        for attempt in range_.attempts
    }

    def as_it_is(row: BranchRow) -> BranchRow:
        if row.status is BranchStatus.PENDING and row.index in held:
            row.status, row.duration = BranchStatus.RUNNING, None
            row.attempts, row.task_id, row.started_at = held[row.index]
        row.status, row.due_at = shown(row.status), max(row.due_at, 0)
        return row

    stored: list[BranchStatus | None] = [None]
    sources: list[Iterable[BranchRow]] = []
    if status is not None:
        stored = [kind for kind in BranchStatus if shown(kind) is status]
    if status is None or not set(stored).isdisjoint(unfinished):
        # Those that have no row, or none that shows where they are.
        ranged = sorted(index for range_ in in_ranges for index, *_ in range_.attempts if index >= start)
        uncut = range(max(step.cursor, start), step.end if status is not BranchStatus.RUNNING else 0)
        ranged = ranged if among is None else sorted(set(ranged).intersection(among))
        wanted = uncut if among is None else filter(uncut.__contains__, among)
        ahead = filterfalse(set(step.taken_ahead or ()).__contains__, wanted)
        sources += [(BranchRow(index=index, status=BranchStatus.PENDING) for index in each) for each in (ranged, ahead)]
        if status is not None and ranged:  # any of them may have ended since, and its row then has the last word
            sources.insert(0, store.read(lambda reader: reader.branches_at(step, ranged, cut)))
    if among is not None:
        sources.insert(0, store.read(lambda reader: reader.branches_at(step, among, cut)))
    else:  # no index gives the pending rows in this order, so a page does not look for them in vain
        stored = [kind for kind in stored if step.queued or not cut or kind is not BranchStatus.PENDING]
        sources[:0] = [_stored_rows(step, kind, start, cut) for kind in stored]
    for _, versions in groupby(heapq.merge(*sources, key=attrgetter("index")), attrgetter("index")):
        row = as_it_is(next(versions))
        if status in (None, row.status) and (step.keeps_results or row.status is not BranchStatus.SUCCEEDED):
            yield row
