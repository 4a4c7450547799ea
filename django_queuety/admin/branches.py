"""Reading one step run's branches: a page of them, and their failures by error type."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import NamedTuple

from django.db.models import Max, QuerySet

from queuety_celery.definition.steps import Call
from queuety_celery.records.branches import BranchRow, BranchStatus
from queuety_celery.records.runs import RunStatus, StepRun, StepStatus
from queuety_celery.status.branches import Afterwards, afterwards, branch_rows
from queuety_celery.status.lookup import moment

from ..models import Branch, FailedAttempt
from .previews import LONGEST_START
from .subject import Subject

PAGE_SIZE = 50
# No index holds error types, so only this many failures are looked through at a time.
FAILURES_EXAMINED = 10_000
# Nor does one hold durations, which would slow every success down.
DURATIONS_EXAMINED = 100_000
_SLOWEST_SHOWN = 20
_ERROR_TYPES_SHOWN = 6
_EXAMPLES_SHOWN = 3
_TRACEBACK_END = 6000


class ShownBranch:
    """A branch as a page shows it."""

    def __init__(self, subject: Subject, step_run: StepRun, row: BranchRow, later: Afterwards, traceback: str) -> None:
        work, previews = subject.spec(step_run).work(row.index), subject.previews
        self.row, self.traceback, self.item = row, traceback, subject.item(step_run, row.index)
        self.handler = work.handler.name if isinstance(work, Call) else None  # for a branch of parallel()
        self.output = None if row.output is None else previews.output(row.output, subject.keys.of_outputs(step_run))
        self.details = None if row.details is None else previews.value(row.details)
        self.attempts, self.retried = later.total_attempts, later.retried
        self.is_resolved = later.retried is not None and later.retried.is_resolved
        is_waiting = row.status is BranchStatus.PENDING and bool(row.error_type or row.deferrals)
        self.is_waiting = is_waiting and step_run.status is not StepStatus.CANCELLED  # for an attempt that may come
        keeps_time = step_run.status is StepStatus.OPEN and subject.run.status is RunStatus.RUNNING
        self.due_at = moment(row.due_at) if keeps_time and row.due_at > datetime.now(UTC).timestamp() else None

    @property
    def is_troubled(self) -> bool:
        return self.is_waiting or (self.row.status is BranchStatus.FAILED and not self.is_resolved)

    @property
    def took(self) -> timedelta | None:
        if self.row.status is BranchStatus.RUNNING and (began := moment(self.row.started_at)):
            return datetime.now(UTC) - began
        return None if self.row.duration is None else timedelta(seconds=self.row.duration)


class BranchPage(NamedTuple):
    branches: list[ShownBranch]
    next_start: int | None


class FailureGroup(NamedTuple):
    error_type: str
    size: int
    examples: list[ShownBranch]

    @property
    def unshown(self) -> int:
        return self.size - len(self.examples)


class Failures:
    """A step run's unresolved failures, or its pending ones that wait out a backoff, by error type."""

    def __init__(self, subject: Subject, step_run: StepRun, status: BranchStatus, *, has_examples: bool = True) -> None:
        rows = _stored(step_run, status)
        if status is BranchStatus.PENDING:
            rows = rows.filter(due_at__gt=0).order_by("due_at", "index")
        by_type, unexamined = _by_error_type(subject, step_run, rows)
        commonest = sorted(by_type, key=lambda error_type: -len(by_type[error_type]))[:_ERROR_TYPES_SHOWN]
        first = sorted(index for error_type in commonest for index in by_type[error_type][:_EXAMPLES_SHOWN])
        examples = branches_at(subject, step_run, first) if has_examples else []
        self.status, self.other_types = status, len(by_type) - len(commonest)
        self.examined = None if unexamined is None else FAILURES_EXAMINED  # if that was not all of them
        self.groups = [
            FailureGroup(name, len(by_type[name]), [branch for branch in examples if branch.row.error_type == name])
            for name in commonest
        ]


def _stored(step_run: StepRun, status: BranchStatus) -> QuerySet[Branch]:
    rows = Branch.objects.filter(run_id=step_run.run_id, visit=step_run.number).order_by("index")
    # Only a pending branch has a due time. Saying so lets the status index give the order.
    return rows.filter(status=status) if status is BranchStatus.PENDING else rows.filter(status=status, due_at=0)


def _tracebacks(step_run: StepRun, rows: Sequence[BranchRow]) -> dict[int, str]:
    """By index, the latest of each branch that still has its error."""
    attempts = FailedAttempt.objects.of_step(step_run).filter(index__in=[row.index for row in rows if row.error_type])
    latest = list(attempts.values("index").annotate(latest=Max("id")).values_list("latest", flat=True))
    return {
        index: f"…{text[-_TRACEBACK_END:]}" if len(text) > _TRACEBACK_END else text
        for index, text in attempts.filter(id__in=latest).values_list("index", "traceback")
    }


def _shown(subject: Subject, step_run: StepRun, rows: Sequence[BranchRow]) -> list[ShownBranch]:
    tracebacks = _tracebacks(step_run, rows)
    pairs = zip(rows, afterwards(step_run, rows, subject.retries), strict=True)
    return [ShownBranch(subject, step_run, row, later, tracebacks.get(row.index, "")) for row, later in pairs]


def branches_at(subject: Subject, step_run: StepRun, indexes: Sequence[int]) -> list[ShownBranch]:
    """`indexes` are sorted."""
    return _shown(subject, step_run, list(branch_rows(step_run, among=indexes, cut=LONGEST_START))) if indexes else []


def branch_page(subject: Subject, step_run: StepRun, status: BranchStatus | None, start: int) -> BranchPage:
    rows = list(islice(branch_rows(step_run, status, start, cut=LONGEST_START), PAGE_SIZE + 1))
    return BranchPage(_shown(subject, step_run, rows[:PAGE_SIZE]), rows[-1].index if len(rows) > PAGE_SIZE else None)


def slowest_page(subject: Subject, step_run: StepRun, start: int) -> BranchPage:
    stop = start + DURATIONS_EXAMINED
    rows = Branch.objects.filter(run_id=step_run.run_id, visit=step_run.number)
    timed = rows.filter(index__gte=start, index__lt=stop, duration__isnull=False)
    indexes = sorted(timed.order_by("-duration").values_list("index", flat=True)[:_SLOWEST_SHOWN])
    slowest = sorted(branches_at(subject, step_run, indexes), key=lambda branch: -(branch.row.duration or 0))
    return BranchPage(slowest, stop if stop < (step_run.original_total or step_run.total) else None)


def error_page(subject: Subject, step_run: StepRun, error_type: str, start: int) -> BranchPage:
    """The failed branches of one error type. A page may be short and still have a next one."""
    by_type, unexamined = _by_error_type(
        subject, step_run, _stored(step_run, BranchStatus.FAILED).filter(index__gte=start)
    )
    indexes = by_type.get(error_type, [])
    next_start = indexes[PAGE_SIZE] if len(indexes) > PAGE_SIZE else unexamined
    return BranchPage(branches_at(subject, step_run, indexes[:PAGE_SIZE]), next_start)


def _by_error_type(
    subject: Subject, step_run: StepRun, rows: QuerySet[Branch]
) -> tuple[dict[str, list[int]], int | None]:
    """The indexes of the first unresolved rows by error type, and the index of the first row that was left out."""
    examined = list(rows.values_list("index", "error_type")[: FAILURES_EXAMINED + 1])
    resolved = subject.retries.resolved_among(step_run, [index for index, _ in examined])
    by_type = defaultdict(list)
    for index, error_type in examined[:FAILURES_EXAMINED]:
        if error_type and index not in resolved:
            by_type[error_type].append(index)
    return by_type, examined[-1][0] if len(examined) > FAILURES_EXAMINED else None


def failures(subject: Subject, step_run: StepRun) -> list[Failures]:
    """The branches that are out of attempts, and then those that wait out a backoff."""
    counts = {BranchStatus.FAILED: subject.retries.unresolved(step_run), BranchStatus.PENDING: step_run.queued}
    found = (Failures(subject, step_run, status) for status, count in counts.items() if count)
    return [of_status for of_status in found if of_status.groups]
