"""Reading runs and their branches."""

import heapq
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from itertools import groupby
from operator import attrgetter, methodcaller
from typing import Any

from .backend import get_backend
from .definition.steps import Call, Reduce, Wait
from .definition.stored import definition_of
from .errors import ResultTimeout, RunNotFound, UsageError, WorkflowCancelled, WorkflowFailed
from .records import BranchRow, BranchStatus, Run, RunStatus, StepStatus, Visit
from .store import Reader
from .transport.broker import celery_app
from .transport.routing import BRANCH_TASK, queue_name
from .values import codec
from .values.loading import Values
from .values.state import State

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
    step: str
    total: int
    succeeded: int
    failed: int
    superseded: int

    @property
    def done(self) -> int:
        return self.succeeded + self.failed + self.superseded

    @classmethod
    def of(cls, visit: Visit) -> "Progress":
        superseded = visit.unfinished if visit.status is StepStatus.SUCCEEDED else 0
        return cls(
            step=visit.name, total=visit.total, succeeded=visit.succeeded, failed=visit.failed, superseded=superseded
        )


@dataclass(frozen=True, kw_only=True)
class WorkflowStatus:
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


def unclaimed_queue(route: str | None, places: int) -> str | None:
    if not route or places:
        return None
    return queue_name(celery_app(), route) or f"(whichever {BRANCH_TASK} is routed to)"


def _notice(run: Run, visit: Visit, reader: Reader) -> str | None:
    if run.status is not RunStatus.RUNNING or visit.status is not StepStatus.OPEN:
        return None
    if visit.missing_since is not None:
        works = definition_of(run, reader).node(visit.track, visit.position).works
        paths = " or ".join(work.handler.dotted_path for work in works if isinstance(work, Call))
        return f"Workers cannot import {paths}. Restart them with the code that has it; their logs say more."
    if queue := unclaimed_queue(run.route, visit.places):
        return (
            f"No worker has picked up step {visit.name!r} yet. It waits on the queue {queue!r}: "
            "check that a worker is running and consumes that queue."
        )
    for row in reader.due_branches(visit, None, 1) if visit.next_due and not visit.places else ():
        if row.error_type:
            return (
                f"Step {visit.name!r} will try again at {moment(row.due_at):%H:%M:%S} UTC. "
                f"An attempt failed with {row.error_type}: {row.error_message}"
            )
    return None


def workflow_status(run_id: int) -> WorkflowStatus:
    run = load_run(run_id)

    def read(reader: Reader) -> tuple[Visit, Visit | None, Wait | None, str | None]:
        visit = reader.visit(run.id, run.visit)
        if visit is None:
            raise RunNotFound(run.id)
        fan_out: Visit | None = visit
        if run.fan_out_visit != run.visit:
            fan_out = reader.visit(run.id, run.fan_out_visit) if run.fan_out_visit else None
        wait = None
        if run.status in (RunStatus.WAITING, RunStatus.PAUSED) and visit.status is StepStatus.OPEN and visit.unfinished:
            work = definition_of(run, reader).node(visit.track, visit.position).work(0)
            wait = work if isinstance(work, Wait) else None
        return visit, fan_out, wait, _notice(run, visit, reader)

    visit, fan_out, wait, notice = get_backend().shared_store.read(read)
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
        ending=None if run.status.finished else run.journey.ending,
        waiting_for=wait.signal if wait else None,
        wait_token=visit.key if wait and wait.signal else None,
        wakes_at=moment(visit.wake_at) if wait else None,
        unclaimed_queue=unclaimed_queue(run.route, visit.places),
        notice=notice,
        _run=run,
    )


def workflow_result(run_id: int, timeout: float | None = None) -> dict[str, Any]:
    """Wait for the run to finish, and return its final state."""
    started = time.monotonic()
    while not (run := load_run(run_id)).status.finished:
        if get_backend().shared_store.in_transaction():
            raise UsageError(
                f"Run {run.id} has not finished, and waiting inside a transaction could last for ever. "
                "Call workflow_result after the commit; in a test, call drain() first."
            )
        waited = time.monotonic() - started
        if timeout is not None and waited >= timeout:
            notice = workflow_status(run.id).notice or f"It is {run.status}, at step {run.current_step!r}."
            raise ResultTimeout(f"Run {run.id} did not finish within {timeout:g} s. {notice}")
        time.sleep(min(0.001 + waited / 100, 0.25))
    if run.status is RunStatus.FAILED:
        raise WorkflowFailed(run.id, run.error or "")
    if run.status is RunStatus.CANCELLED:
        raise WorkflowCancelled(run.id)
    values = values_of(run, frozen=False)
    return {key: values.load(ref) for key, ref in run.state.items()}


@dataclass(frozen=True, slots=True, kw_only=True)
class BranchInfo:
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
    """The branches of the run's latest fan-out, or of the latest visit to `step`, by index."""
    run = load_run(run_id)
    store = get_backend().shared_store
    if status is not None and status not in list(BranchStatus):
        raise UsageError(f"A branch's status is one of {', '.join(BranchStatus)}; not {status!r}.")
    if step is None:
        visit = store.read(lambda reader: reader.visit(run.id, run.fan_out_visit or 0))
    else:
        visits = store.read(lambda reader: reader.visits(run.id, step))
        visit = next((visit for visit in visits if visit.kind != Reduce.kind), None)
        if visit is None and step not in (names := store.read(lambda reader: definition_of(run, reader)).positions):
            raise UsageError(f"Run {run.id} has no step named {step!r}. Its steps are: {', '.join(names)}.")
    if visit is None:
        return iter(())
    values = values_of(run, frozen=False)
    item_text = values.item_texts(visit.items)
    return (
        BranchInfo(
            index=row.index,
            item=codec.decode(item_text(row.index)),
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
        for row in branch_rows(visit, None if status is None else BranchStatus(status))
    )


def _stored_rows(visit: Visit, status: BranchStatus | None, start: int) -> Iterator[BranchRow]:
    limit = 1  # outputs may be huge
    while rows := get_backend().shared_store.read(methodcaller("branches", visit, status, start, limit)):
        yield from rows
        if len(rows) < limit:
            return
        size = sum(len(row.output or "") for row in rows)
        start, limit = rows[-1].index + 1, max(1, min(limit * 16, 2000, limit * _BYTES_PER_READ // (size + 1)))


def branch_rows(
    visit: Visit,
    status: BranchStatus | None = None,
    start: int = 0,
    stored_rows: Callable[[Visit, BranchStatus | None, int], Iterator[BranchRow]] = _stored_rows,
) -> Iterator[BranchRow]:
    """Every branch of the visit from index `start`: stored, in a slot's hands, or not yet taken."""
    store = get_backend().shared_store
    decided = visit.status is StepStatus.SUCCEEDED
    unfinished = (BranchStatus.PENDING, BranchStatus.RUNNING)

    def shown(stored: BranchStatus) -> BranchStatus:
        return BranchStatus.SUPERSEDED if decided and stored in unfinished else stored

    sources: list[Iterator[BranchRow]] = []
    if status in (None, shown(BranchStatus.RUNNING)) and visit.places:
        # Claims are read before rows, so a branch that ends in between is seen twice rather than never.
        held = (
            BranchRow(index=held.branch, status=BranchStatus.RUNNING, attempts=held.attempt, task_id=claim.task_id)
            for claim in store.read(lambda reader: reader.claims_on(visit))
            for held in claim.held
            if held.branch >= start
        )
        sources.append(iter(sorted(held, key=attrgetter("index"))))
    if status in (None, shown(BranchStatus.PENDING)):
        untaken = range(max(visit.cursor, start), visit.end)
        sources.append(BranchRow(index=index, status=BranchStatus.PENDING) for index in untaken)
    stored = [None] if status is None else [kind for kind in BranchStatus if shown(kind) is status]
    sources = [stored_rows(visit, kind, start) for kind in stored] + sources
    for _, versions in groupby(heapq.merge(*sources, key=attrgetter("index")), attrgetter("index")):
        row = next(versions)
        row.status = shown(row.status)
        yield row
