"""Reading runs and their branches."""

import heapq
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from itertools import groupby
from operator import attrgetter, methodcaller
from typing import Any

from .backend import get_backend
from .definition.steps import Reduce, Wait
from .definition.stored import definition_of
from .errors import ResultTimeout, RunNotFound, UnreadableRun, UsageError, WorkflowCancelled, WorkflowFailed
from .records import BranchRow, BranchStatus, Run, RunStatus, StepId, StepRun, StepStatus
from .store import Reader
from .transport.broker import celery_app
from .transport.routing import BRANCH_TASK, queue_name
from .values import codec
from .values.loading import Values
from .values.pages import ItemGone
from .values.state import State
from .worker.current import running

_LONG_WAIT_SECONDS = 1
_BYTES_PER_READ = 4 * 1024 * 1024


def moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def checked_id(run_id: object) -> int:
    if isinstance(run_id, str) and run_id.isascii() and run_id.isdigit() and len(run_id) < 20:
        run_id = int(run_id)  # as it comes from a URL
    if type(run_id) is not int or not 0 < run_id < 2**63:
        raise RunNotFound(run_id)
    return run_id


def load_run(run_id: int) -> Run:
    run = get_backend().shared_store.read(lambda reader: reader.run(checked_id(run_id)))
    if run is None:
        raise RunNotFound(run_id)
    return run


def values_of(run: Run, *, frozen: bool) -> Values:
    return Values(get_backend().shared_store.read, run.family, frozen=frozen)


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The counts of one fan-out."""

    step: str
    total: int
    succeeded: int
    failed: int
    superseded: int
    skipped: int = 0
    estimated_total: int | None = None  # of a source, whose `total` is the number read so far
    more_to_read: bool = False  # its source has not been read to the end

    @property
    def done(self) -> int:
        return self.succeeded + self.failed + self.superseded + self.skipped

    @classmethod
    def of(cls, step: StepRun) -> "Progress":
        superseded = step.unfinished if step.status is StepStatus.SUCCEEDED else 0
        return cls(
            step=step.name,
            total=step.total,
            succeeded=step.succeeded,
            failed=step.failed,
            superseded=superseded,
            skipped=step.skipped,
            estimated_total=step.source.estimate if step.source else None,
            more_to_read=step.has_more_pages,
        )


@dataclass(frozen=True, kw_only=True)
class WorkflowStatus:
    """What `workflow_status` gives: a run as it was at one moment."""

    id: int
    name: str
    status: RunStatus
    current_step: str
    error: str | None
    progress: Progress | None
    task_id: str
    created_at: datetime
    finished_at: datetime | None
    parent_id: int | None
    source_id: int | None  # the run whose failures this one retries
    ending: RunStatus | None  # how it will end, while its compensations and hooks run
    waiting_for: str | None  # a signal's name
    wait_token: str | None
    wakes_at: datetime | None  # the end of a delay, or a signal's timeout
    unclaimed_queue: str | None  # where its work waits, if no worker has picked it up
    notice: str | None  # why nothing is running, if that needs saying
    _run: Run = field(repr=False, compare=False)

    @cached_property
    def state(self) -> State:
        return State(self._run.state, values_of(self._run, frozen=True).shared)


def unclaimed_queue(route: str | None, step: StepRun) -> str | None:
    """`step` is the run's current one, as `live_steps` gives it."""
    if not route or step.in_flight:
        return None
    return queue_name(celery_app(), route) or f"(whichever {BRANCH_TASK} is routed to)"


def _notice(run: Run, step: StepRun, reader: Reader) -> str | None:
    if run.problem and not run.status.finished:
        return f"Workers cannot go on with this run. {run.problem}"
    if run.status is not RunStatus.RUNNING or step.status is not StepStatus.OPEN:
        return None
    if step.missing_since is not None:
        handlers = definition_of(run, reader).spec(step.track, step.position).handlers
        paths = " or ".join(handler.dotted_path for handler in handlers)
        return f"Workers cannot import {paths}. Restart them with the code that has it; their logs say more."
    if queue := unclaimed_queue(run.route, step):
        return (
            f"No worker has picked up step {step.name!r} yet. It waits on the queue {queue!r}: "
            "check that a worker is running and consumes that queue."
        )
    if step.quiet_until and not step.in_flight and step.quiet_until > reader.now() + _LONG_WAIT_SECONDS:
        return f"Step {step.name!r} waits for its rate limit until {moment(step.quiet_until):%H:%M:%S} UTC."
    if step.source and step.source.attempts and not (step.in_flight or step.source.in_a_range):
        due = moment(step.source.due_at)
        return f"Step {step.name!r} could not read its source, and will try again at {due:%H:%M:%S} UTC."
    for row in reader.due_branches(step, None, 1) if step.next_due and not step.in_flight else ():
        if row.error_type:
            return (
                f"Step {step.name!r} will try again at {moment(row.due_at):%H:%M:%S} UTC. "
                f"An attempt failed with {row.error_type}: {row.error_message}"
            )
    return None


def workflow_status(run_id: int) -> WorkflowStatus:
    run = load_run(run_id)

    def read(reader: Reader) -> tuple[StepRun, StepRun | None, Wait | None, str | None]:
        current, latest_fan_out = StepId(run.id, run.step_number), StepId(run.id, run.fan_out_number or 0)
        steps = reader.live_steps({current, latest_fan_out})
        if (step := steps.get(current)) is None:
            raise RunNotFound(run.id)
        fan_out, wait = steps.get(latest_fan_out), None
        try:
            if not run.status.finished:
                work = definition_of(run, reader).spec(step.track, step.position).work(0)
                wait = work if isinstance(work, Wait) and step.status is StepStatus.OPEN and step.unfinished else None
            return step, fan_out, wait, _notice(run, step, reader)
        except UnreadableRun as problem:
            return step, fan_out, None, f"This process cannot read the run. {problem}"

    step, fan_out, wait, notice = get_backend().shared_store.read(read)
    return WorkflowStatus(
        id=run.id,
        name=run.name,
        status=run.status,
        current_step=run.current_step,
        error=run.error,
        progress=Progress.of(fan_out) if fan_out else None,
        task_id=run.task_id,
        created_at=datetime.fromtimestamp(run.created_at, UTC),
        finished_at=moment(run.finished_at),
        parent_id=run.parent_id,
        source_id=run.source_id,
        ending=None if run.status.finished else run.flow.ending,
        waiting_for=wait.signal if wait else None,
        wait_token=step.key if wait and wait.signal else None,
        wakes_at=moment(step.wake_at) if wait else None,
        unclaimed_queue=unclaimed_queue(run.route, step),
        notice=notice,
        _run=run,
    )


def _wait_for_end(run_id: int, started: float, timeout: float | None) -> None:
    while get_backend().shared_store.read(lambda reader: reader.is_unfinished(run_id)):
        waited = time.monotonic() - started
        if timeout is not None and waited >= timeout:
            status = workflow_status(run_id)
            notice = status.notice or f"It is {status.status}, at step {status.current_step!r}."
            raise ResultTimeout(f"Run {run_id} did not finish within {timeout:g} s. {notice}")
        time.sleep(min(0.001 + waited / 200, 0.25))


def workflow_result(run_id: int, timeout: float | None = None) -> dict[str, Any]:
    """Wait for the run to finish, and return its final state."""
    started = time.monotonic()
    while not (run := load_run(run_id)).status.finished:
        if running.get(None) is not None:
            raise UsageError(
                f"Run {run.id} has not finished, and a handler that waits for it holds a slot which it may need. "
                "Make it a child workflow, with then(child) or for_each(items_key, child)."
            )
        if get_backend().shared_store.in_transaction():
            raise UsageError(
                f"Run {run.id} has not finished, and waiting inside a transaction could last for ever. "
                "Call workflow_result after the commit; in a test, call drain() first."
            )
        _wait_for_end(run.id, started, timeout)
    if run.status is RunStatus.FAILED:
        raise WorkflowFailed(run.id, run.error or "")
    if run.status is RunStatus.CANCELLED:
        raise WorkflowCancelled(run.id)
    values = values_of(run, frozen=False)
    return {key: values.load(ref) for key, ref in run.state.items()}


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
        found = next((one for one in passes if one.kind != Reduce.kind), None)
        if found is None and step not in (names := store.read(lambda reader: definition_of(run, reader)).positions):
            raise UsageError(f"Run {run.id} has no step named {step!r}. Its steps are: {', '.join(names)}.")
    if found is None:
        return iter(())
    values = values_of(run, frozen=False)
    item_text = values.item_texts(found.items)

    def infos() -> Iterator[BranchInfo]:
        for row in branch_rows(found, None if status is None else BranchStatus(status)):
            try:
                item = codec.decode(item_text(row.index))
            except ItemGone:
                if found.keeps_results:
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
                task_id=row.task_id,
                child_id=row.child_id,
                branch_id=row.id,
            )

    return infos()


def _stored_rows(step: StepRun, status: BranchStatus | None, start: int) -> Iterator[BranchRow]:
    limit = 1  # outputs may be huge
    while rows := get_backend().shared_store.read(methodcaller("branches", step, status, start, limit)):
        yield from rows
        if len(rows) < limit:
            return
        size = sum(len(row.output or "") for row in rows)
        start, limit = rows[-1].index + 1, max(1, min(limit * 16, 2000, limit * _BYTES_PER_READ // (size + 1)))


def branch_rows(
    step: StepRun,
    status: BranchStatus | None = None,
    start: int = 0,
    stored_rows: Callable[[StepRun, BranchStatus | None, int], Iterator[BranchRow]] = _stored_rows,
) -> Iterator[BranchRow]:
    """Every branch of the step run from index `start`: stored, leased, or not yet taken."""
    store = get_backend().shared_store
    decided = step.status is StepStatus.SUCCEEDED
    unfinished = (BranchStatus.PENDING, BranchStatus.RUNNING)

    def shown(stored: BranchStatus) -> BranchStatus:
        return BranchStatus.SUPERSEDED if decided and stored in unfinished else stored

    # Ranges are read before rows, so a branch that ends in between is seen twice rather than never.
    in_ranges = store.read(lambda reader: reader.ranges(step)) if step.oldest_range < step.next_range else []
    held = {
        attempt.branch: (attempt.number, one.task_id)
        for one in in_ranges
        if not one.is_free
        for attempt in one.attempts
    }

    def as_it_is(row: BranchRow) -> BranchRow:
        if row.status is BranchStatus.PENDING and row.index in held:
            row.status, (row.attempts, row.task_id) = BranchStatus.RUNNING, held[row.index]
        row.status, row.due_at = shown(row.status), max(row.due_at, 0)
        return row

    stored: list[BranchStatus | None] = [None]
    sources: list[Iterable[BranchRow]] = []
    if status is not None:
        stored = [kind for kind in BranchStatus if shown(kind) is status]
    if status is None or not set(stored).isdisjoint(unfinished):
        # Those that have no row, or none that shows where they are.
        ranged = sorted(attempt.branch for one in in_ranges for attempt in one.attempts if attempt.branch >= start)
        uncut = range(max(step.cursor, start), step.end if status is not BranchStatus.RUNNING else 0)
        sources += [(BranchRow(index=index, status=BranchStatus.PENDING) for index in each) for each in (ranged, uncut)]
        if status is not None and ranged:  # any of them may have ended since, and its row then has the last word
            sources.insert(0, store.read(lambda reader: reader.branches_at(step, ranged)))
    sources = [stored_rows(step, kind, start) for kind in stored] + sources
    for _, versions in groupby(heapq.merge(*sources, key=attrgetter("index")), attrgetter("index")):
        row = as_it_is(next(versions))
        if status in (None, row.status) and (step.keeps_results or row.status is not BranchStatus.SUCCEEDED):
            yield row
