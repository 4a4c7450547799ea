"""A step run's branches, whether they are stored, leased or not yet taken."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import filterfalse, groupby
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

from ..definition.overrides import definition_of
from ..definition.steps import Reduce
from ..errors import UsageError
from ..records.branches import BranchRow, BranchStatus
from ..records.runs import Run, StepRun, StepStatus
from ..values import codec
from ..values.loading import ValueLoader
from ..values.pages import ItemGone
from .lookup import load_run, moment, read, values_of
from .retries import Retried, Retries

_BYTES_PER_READ = 4 * 1024 * 1024
_ROWS_PER_READ = 2000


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
    total_attempts: int  # `attempts` starts again after a retry, and this does not
    failed_at: datetime | None  # when an attempt last failed
    retried: Retried | None  # if it has failed, and a linked run or its own child has tried again

    @property
    def is_resolved(self) -> bool:
        """Whether it has failed here, and has since succeeded or been skipped elsewhere."""
        return self.retried is not None and self.retried.is_resolved


def workflow_branches(
    run_id: int, step: str | None = None, status: BranchStatus | str | None = None
) -> Iterator[BranchInfo]:
    """The branches of the run's latest fan-out, or of the latest pass through `step`, by index."""
    run = load_run(run_id)
    if status is not None and status not in list(BranchStatus):
        raise UsageError(f"A branch's status is one of {', '.join(BranchStatus)}; not {status!r}.")
    if step is None:
        found = read(lambda reader: reader.step(run.id, run.fan_out_number or 0))
    else:
        passes = read(lambda reader: reader.steps(run.id, step))
        found = next((step_run for step_run in passes if step_run.kind != Reduce.kind), None)
        if found is None and step not in (names := read(lambda reader: definition_of(run, reader)).positions):
            raise UsageError(f"Run {run.id} has no step named {step!r}. Its steps are: {', '.join(names)}.")
    if found is None:
        return iter(())
    return branch_infos(run, found, branch_rows(found, None if status is None else BranchStatus(status)))


class Afterwards(NamedTuple):
    """What a branch's own row does not say of it."""

    total_attempts: int
    failed_at: datetime | None
    retried: Retried | None


def afterwards(step: StepRun, rows: Sequence[BranchRow], retries: Retries) -> list[Afterwards]:
    """For each row."""
    failed = read(lambda reader: reader.failed_attempts(step.id, [row.index for row in rows])) if rows else {}
    retried = retries.of_rows(step, rows)
    found = []
    for row in rows:
        count, latest_at = failed.get(row.index, (0, None))
        count += row.status in (BranchStatus.SUCCEEDED, BranchStatus.RUNNING)
        found.append(Afterwards(max(row.attempts, count), moment(latest_at), retried.get(row.index)))
    return found


def _with_afterwards(
    step: StepRun, rows: Iterable[BranchRow], retries: Retries
) -> Iterator[tuple[BranchRow, Afterwards]]:
    """In batches that grow, since a caller may want only the first few, and that hold few large outputs."""
    batch, size, limit = [], 0, 1
    for row in rows:
        batch.append(row)
        size += len(row.output or "")
        if len(batch) == limit or size >= _BYTES_PER_READ:
            yield from zip(batch, afterwards(step, batch, retries), strict=True)
            batch, size, limit = [], 0, min(limit * 16, _ROWS_PER_READ)
    yield from zip(batch, afterwards(step, batch, retries), strict=True)


def branch_infos(
    run: Run,
    step: StepRun,
    rows: Iterable[BranchRow],
    retries: Retries | None = None,
    values: ValueLoader | None = None,
) -> Iterator[BranchInfo]:
    """The rows with their items, and with their values decoded."""
    values = values or values_of(run, frozen=False)
    item_text = values.item_texts(step.items)
    retries = retries or Retries([run] if step.failed else [])
    for row, (total_attempts, failed_at, retried) in _with_afterwards(step, rows, retries):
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
            total_attempts=total_attempts,
            failed_at=failed_at,
            retried=retried,
        )


def _stored_rows(step: StepRun, status: BranchStatus | None, start: int, cut: int) -> Iterator[BranchRow]:
    limit = 64 if cut else 1  # whole outputs may be huge
    while rows := read(methodcaller("branches", step, status, start, limit, cut)):
        yield from rows
        if len(rows) < limit:
            return
        size = sum(len(row.output or "") for row in rows)
        start = rows[-1].index + 1
        limit = max(1, min(limit * 16, _ROWS_PER_READ, limit * _BYTES_PER_READ // (size + 1)))


def branch_rows(
    step: StepRun, status: BranchStatus | None = None, start: int = 0, among: Sequence[int] | None = None, cut: int = 0
) -> Iterator[BranchRow]:
    """Every branch of the step run from index `start`, or those `among` these sorted ones: stored, leased or not taken.

    `cut` is for a page that shows only the start of each output, and is read again soon.
    """
    decided = step.status is StepStatus.SUCCEEDED
    unfinished = (BranchStatus.PENDING, BranchStatus.RUNNING)

    def shown(stored: BranchStatus) -> BranchStatus:
        return BranchStatus.SUPERSEDED if decided and stored in unfinished else stored

    # Ranges are read before rows, so a branch that ends in between is seen twice rather than never.
    in_ranges = read(lambda reader: reader.ranges(step)) if step.oldest_range < step.next_range else []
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
            sources.insert(0, read(lambda reader: reader.branches_at(step, ranged, cut)))
    if among is not None:
        sources.insert(0, read(lambda reader: reader.branches_at(step, among, cut)))
    else:  # no index gives the pending rows in this order, so a page does not look for them in vain
        stored = [kind for kind in stored if step.queued or not cut or kind is not BranchStatus.PENDING]
        sources[:0] = [_stored_rows(step, kind, start, cut) for kind in stored]
    for _, versions in groupby(heapq.merge(*sources, key=attrgetter("index")), attrgetter("index")):
        row = as_it_is(next(versions))
        if status in (None, row.status) and (step.keeps_results or row.status is not BranchStatus.SUCCEEDED):
            yield row
