"""A run's status and result, and finding runs."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property, partial
from operator import methodcaller
from typing import Any, NamedTuple

from ..backend import get_backend
from ..definition.options import is_name
from ..definition.overrides import definition_of
from ..definition.steps import Wait
from ..definition.tags import checked_tags
from ..errors import ResultTimeout, RunNotFound, UnreadableRun, UsageError, WorkflowCancelled, WorkflowFailed
from ..records.runs import Run, RunStatus, StepId, StepRun, StepStatus
from ..store import Reader, RunFilter
from ..transport.broker import celery_app
from ..transport.routing import shown_queue
from ..values.state import State
from ..worker.attempt.current import running
from .actions import Action
from .attention import Attention
from .blocking import Blocked, why_blocked
from .current_error import current_error, is_unchanged
from .lookup import checked_id, load_run, moment, read, values_of
from .needs import Need
from .progress import Progress, progress_json, progress_of
from .wording import counted

_RUNS_PER_READ = 50


@dataclass(frozen=True, kw_only=True)
class WorkflowStatus:
    """What `workflow_status` gives: a run as it was at one moment."""

    id: int
    name: str
    status: RunStatus
    current_step: str
    error: str | None
    progress: Progress | None
    tags: Mapping[str, str] = field(hash=False)
    task_id: str
    created_at: datetime
    last_progress_at: datetime  # when a branch last ended, or else when its current step began
    finished_at: datetime | None
    parent_id: int | None
    source_id: int | None  # the run whose failures this one retries
    ending: RunStatus | None  # how it will end, while its compensations and hooks run
    waiting_for: str | None  # a signal's name
    wait_token: str | None
    wakes_at: datetime | None  # the end of a delay, or a signal's timeout
    unclaimed_queue: str | None  # where its work waits, if no worker has picked it up
    dry_run: bool
    is_late: bool  # it was unfinished at the time that `warn_after` names
    blocked: Blocked | None
    notice: str | None  # the message of `blocked`, if a person may need to act
    _run: Run = field(repr=False, compare=False)
    _step: StepRun = field(repr=False, compare=False)
    _attention: Attention = field(repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        """Plain JSON for a progress page. It has no state, context, tags or token, and no text of an error."""
        if progress := self.progress and progress_json(self.progress):
            del progress["last_error"]
            if not progress["more_to_read"]:  # the total is known, and a bar must not go by the guess
                progress["estimated_total"] = None
        return {
            "id": self.id,
            "name": self.name,
            "status": self.status.value,
            "finished": self.status.finished,
            "ending": self.ending and self.ending.value,
            "current_step": self.current_step,
            "progress": progress,
            "blocked": self.blocked and self.blocked.cause.value,
            "dry_run": self.dry_run,
            "is_late": self.is_late,
            "created_at": self.created_at.isoformat(),
            "finished_at": self.finished_at and self.finished_at.isoformat(),
        }

    @property
    def needs(self) -> Need | None:
        """Why it needs a person, if it or a descendant does."""
        return self._attention.need(self._run)

    @property
    def need_message(self) -> str | None:
        """A sentence for a need that its error does not explain."""
        if self.blocked and self.blocked.needs_person:
            return self.blocked.message
        if not self.status.finished and self.needs is Need.STUCK:
            return "It cannot finish: no worker is running, or a run below it is stuck."
        if (below := self.failures_below) and self.needs is Need.TOLERATED:
            return f"The runs below it have {counted(below, 'unresolved failure')}."
        return None

    @property
    def unresolved_failures(self) -> int:
        """The failed branches that nothing has done or skipped since, with those below it."""
        return self._attention.own_failures(self._run) + self.failures_below

    @property
    def failures_below(self) -> int:
        """Those of them that are in its descendants and linked runs."""
        return self._attention.failures_below[self.id]

    @property
    def actions(self) -> list[Action]:
        return self._attention.actions(self._run)

    @cached_property
    def current_error(self) -> str | None:
        """`error` as it holds now, after skips, a higher tolerance or the retries of its children."""
        return self.error and current_error(self._run, self._step, self._attention.retries)

    @property
    def short_error(self) -> str | None:
        """For a list that shows the step and its counts: only the branch's error, while that is the whole cause."""
        is_whole = self.error == self._run.flow.cause and is_unchanged(self._run, self._step, self._attention.retries)
        return self._step.deciding_error if is_whole else self.current_error

    @cached_property
    def state(self) -> State:
        return State(self._run.state, values_of(self._run, frozen=True).shared)

    @cached_property
    def context(self) -> Mapping[str, Any]:
        context: Mapping[str, Any] = values_of(self._run, frozen=True).load(self._run.context)
        return context


class StatusSnapshot(NamedTuple):
    """A status, and the records that it was made from. The step runs are as `Reader.live_steps` gives them."""

    status: WorkflowStatus
    run: Run
    step: StepRun
    fan_out: StepRun | None
    attention: Attention


def workflow_status(run_id: int) -> WorkflowStatus:
    return status_snapshot(run_id).status


def status_snapshot(run_id: int) -> StatusSnapshot:
    if not (found := read(partial(_snapshots, [checked_id(run_id)]))):
        raise RunNotFound(run_id)
    return next(iter(found.values()))


def status_snapshots(run_ids: Sequence[int]) -> dict[int, StatusSnapshot]:
    """With queries for all of them together. A run that is gone or damaged is left out."""
    try:
        return read(partial(_snapshots, run_ids))
    except UnreadableRun:
        each = (status_snapshots([run_id]) for run_id in run_ids) if len(run_ids) > 1 else ()
        return {run_id: snapshot for found in each for run_id, snapshot in found.items()}


def _snapshots(run_ids: Sequence[int], reader: Reader) -> dict[int, StatusSnapshot]:
    runs = reader.runs(run_ids)
    steps = reader.live_steps(
        {StepId(run.id, at) for run in runs for at in (run.step_number, run.fan_out_number) if at}
    )
    now = 0 if all(run.status.finished for run in runs) else reader.now()
    snapshots, attention = {}, Attention(runs)
    for run in runs:
        fan_out = steps.get(StepId(run.id, run.fan_out_number or 0))
        if step := steps.get(StepId(run.id, run.step_number)):
            status = _status(run, step, fan_out, attention, reader, now)
            snapshots[run.id] = StatusSnapshot(status, run, step, fan_out, attention)
    return snapshots


def _status(
    run: Run, step: StepRun, fan_out: StepRun | None, attention: Attention, reader: Reader, now: float
) -> WorkflowStatus:
    wait, blocked = _wait_of(run, step, reader), why_blocked(run, step, reader, now)
    is_moving = run.status is RunStatus.RUNNING and not (blocked and blocked.needs_person)
    return WorkflowStatus(
        id=run.id,
        name=run.name,
        status=run.status,
        current_step=run.current_step,
        error=run.error,
        progress=progress_of(run, fan_out, reader, now if is_moving else None) if fan_out else None,
        tags=run.tags or {},
        task_id=run.task_id,
        created_at=datetime.fromtimestamp(run.created_at, UTC),
        last_progress_at=datetime.fromtimestamp(step.moved_at, UTC),
        finished_at=moment(run.finished_at),
        parent_id=run.parent_id,
        source_id=run.retried_run_id,
        ending=None if run.status.finished else run.flow.ending,
        waiting_for=wait.signal if wait else None,
        wait_token=step.key if wait and wait.signal else None,
        wakes_at=moment(step.wake_at) if wait else None,
        unclaimed_queue=shown_queue(celery_app(), run.route) if run.route and not step.in_flight else None,
        dry_run=run.flow.dry_run,
        is_late=run.is_late or (not run.status.finished and run.late_at is not None and run.late_at <= now),
        blocked=blocked,
        notice=blocked.notice if blocked else None,
        _run=run,
        _step=step,
        _attention=attention,
    )


def _wait_of(run: Run, step: StepRun, reader: Reader) -> Wait | None:
    if not run.status.finished and step.status is StepStatus.OPEN and step.unfinished:
        with suppress(UnreadableRun):
            work = definition_of(run, reader).spec(step.track, step.position).work(0)
            return work if isinstance(work, Wait) else None
    return None


def find_workflows(
    name: str | None = None,
    status: RunStatus | str | Iterable[RunStatus | str] | None = None,
    tags: Mapping[str, object] | None = None,
    *,
    children: bool = True,
) -> Iterator[WorkflowStatus]:
    """The runs that have this name, one of these statuses and all these tags, newest first."""
    is_several = isinstance(status, Iterable) and not isinstance(status, str)
    statuses: list[Any] = [] if status is None else list(status) if is_several else [status]
    for given in statuses:
        if given not in list(RunStatus):
            raise UsageError(f"A run's status is one of {', '.join(RunStatus)}; not {given!r:.80}.")
    if not isinstance(name, str | None):
        raise UsageError(f"A workflow's name is a str, not a value of type {type(name).__name__}.")
    wanted = RunFilter(name, [RunStatus(str(given)) for given in statuses], checked_tags(tags), children)
    matches_nothing = (name is not None and not is_name(name)) or (status is not None and not statuses)
    return iter(()) if matches_nothing else _found(wanted)


def _found(wanted: RunFilter) -> Iterator[WorkflowStatus]:
    before = 2**63 - 1
    while run_ids := read(methodcaller("find_runs", wanted, before, _RUNS_PER_READ)):
        snapshots = status_snapshots(run_ids)
        for run in (snapshots[run_id].status for run_id in run_ids if run_id in snapshots):
            is_exact = wanted.name in (None, run.name) and wanted.tags.items() <= run.tags.items()
            if is_exact and run.status in (wanted.statuses or RunStatus):
                yield run
        if len(run_ids) < _RUNS_PER_READ:
            return
        before = run_ids[-1]


def _wait_for_end(run_id: int, started: float, timeout: float | None) -> None:
    while read(lambda reader: reader.is_unfinished(run_id)):
        waited = time.monotonic() - started
        if timeout is not None and waited >= timeout:
            status = workflow_status(run_id)
            standing = f"It is {status.status}, at step {status.current_step!r}."
            notice = status.notice or f"{standing} {status.blocked.message if status.blocked else ''}".rstrip()
            raise ResultTimeout(f"Run {run_id} did not finish within {timeout:g} s. {notice}")
        # The look that finds the end comes at most 2% late, and after some seconds far less.
        time.sleep(min(max(waited / 50, 0.001), 0.02 + waited / 1000, 0.25))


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
