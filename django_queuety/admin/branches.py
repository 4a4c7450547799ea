"""Reading one step run's branches: a page of them, and their failures by error type."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice
from typing import NamedTuple

from django.db.models import Count, Max, Q, QuerySet

from queuety_celery.definition.steps import Call
from queuety_celery.records import BranchRow, BranchStatus, RunStatus, StepRun, StepStatus
from queuety_celery.status.branches import branch_rows
from queuety_celery.status.lookup import moment

from ..models import Branch, FailedAttempt, WorkflowRun
from .item_search import search_items
from .previews import Preview, start_of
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
_PLAIN_COLUMNS = (
    "id",
    "index",
    "attempts",
    "deferrals",
    "task_id",
    "child_id",
    "error_type",
    "error_message",
    "duration",
)


@dataclass(frozen=True, kw_only=True)
class ShownBranch:
    row: BranchRow
    item: Preview | None
    handler: str | None  # in place of an item, for a branch of parallel()
    output: Preview | None
    details: Preview | None
    traceback: str
    attempts: int  # in all, where its row counts them only since the last retry
    is_waiting: bool  # for another attempt, which may still come
    due_at: datetime | None  # if that is in the future, and its run is not paused
    has_recovered: bool  # it has failed, and its child has since completed by a retry of its own

    @property
    def is_troubled(self) -> bool:
        return self.is_waiting or self.row.status is BranchStatus.FAILED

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

    @property
    def has_recovered(self) -> bool:
        return not self.unshown and all(branch.has_recovered for branch in self.examples)


@dataclass(frozen=True, kw_only=True)
class Failures:
    status: BranchStatus  # failed, or pending for those that have attempts left
    groups: list[FailureGroup]
    other_types: int
    examined: int | None  # if that was not all of them


def _stored(step_run: StepRun, status: BranchStatus | None = None) -> QuerySet[Branch]:
    rows = Branch.objects.filter(run_id=step_run.run_id, visit=step_run.number).order_by("index")
    if status is None:
        return rows
    if status is BranchStatus.PENDING and not step_run.queued:
        return rows.none()
    # Only a pending branch has a due time. Saying so lets the status index give the order.
    return rows.filter(status=status) if status is BranchStatus.PENDING else rows.filter(status=status, due_at=0)


def _cut_rows(limit: int, which: Q, step_run: StepRun, status: BranchStatus | None, start: int) -> Iterator[BranchRow]:
    """With only the start of each output and of its details, which may be huge."""
    rows = _stored(step_run, status).filter(which, index__gte=start)
    columns = rows.values_list(
        "status", "due_at", "started_at", start_of("output"), start_of("details"), *_PLAIN_COLUMNS
    )
    for stored_status, due_at, started_at, output, details, *plain in columns[:limit]:
        yield BranchRow(
            status=BranchStatus(stored_status),
            due_at=due_at.timestamp(),
            started_at=started_at and started_at.timestamp(),
            output=output,
            details=details,
            **dict(zip(_PLAIN_COLUMNS, plain, strict=True)),
        )


def _failures_of(step_run: StepRun, rows: Sequence[BranchRow]) -> tuple[dict[int, int], dict[int, str]]:
    """By index: how many attempts have failed, and the latest traceback if the branch still has its error."""
    attempts = FailedAttempt.objects.of_step(step_run).filter(index__in=[row.index for row in rows])
    counted = list(attempts.values_list("index").annotate(Count("id"), Max("id")))
    with_errors = {row.index for row in rows if row.error_type}
    texts = attempts.filter(id__in=[pk for index, _, pk in counted if index in with_errors])
    return {index: count for index, count, _ in counted}, {
        index: f"…{text[-_TRACEBACK_END:]}" if len(text) > _TRACEBACK_END else text
        for index, text in texts.values_list("index", "traceback")
    }


def _shown(subject: Subject, step_run: StepRun, rows: Sequence[BranchRow]) -> list[ShownBranch]:
    spec, previews = subject.spec(step_run), subject.previews
    failure_counts, tracebacks = _failures_of(step_run, rows)
    failed_children = [row.child_id for row in rows if row.child_id and row.status is BranchStatus.FAILED]
    completed = WorkflowRun.objects.filter(pk__in=failed_children, status=RunStatus.COMPLETED)
    recovered = set(completed.values_list("pk", flat=True))
    is_open, now = step_run.status is StepStatus.OPEN, datetime.now(UTC).timestamp()
    keeps_time = is_open and subject.run.status is RunStatus.RUNNING

    def shown(row: BranchRow) -> ShownBranch:
        has_one_more = row.status in (BranchStatus.SUCCEEDED, BranchStatus.RUNNING)
        is_waiting = row.status is BranchStatus.PENDING and bool(row.error_type or row.deferrals)
        return ShownBranch(
            row=row,
            item=subject.item(step_run, row.index),
            handler=work.handler.name if isinstance(work := spec.work(row.index), Call) else None,
            output=None if row.output is None else previews.output(row.output, subject.outputs_key(step_run)),
            details=None if row.details is None else previews.value(row.details),
            traceback=tracebacks.get(row.index, ""),
            attempts=max(row.attempts, failure_counts.get(row.index, 0) + has_one_more),
            is_waiting=is_waiting and step_run.status is not StepStatus.CANCELLED,
            due_at=moment(row.due_at) if keeps_time and row.due_at > now else None,
            has_recovered=row.status is BranchStatus.FAILED and row.child_id in recovered,
        )

    return list(map(shown, rows))


def branches_at(subject: Subject, step_run: StepRun, indexes: Sequence[int]) -> list[ShownBranch]:
    """`indexes` are sorted."""
    if not indexes:
        return []
    stored_rows = partial(_cut_rows, len(indexes), Q(index__in=indexes))
    return _shown(subject, step_run, list(branch_rows(step_run, None, 0, stored_rows, indexes)))


def branch_page(subject: Subject, step_run: StepRun, status: BranchStatus | None, start: int) -> BranchPage:
    limit = PAGE_SIZE + 1
    rows = list(islice(branch_rows(step_run, status, start, partial(_cut_rows, limit, Q())), limit))
    return BranchPage(_shown(subject, step_run, rows[:PAGE_SIZE]), rows[-1].index if len(rows) > PAGE_SIZE else None)


def search_page(subject: Subject, step_run: StepRun, phrase: str, start: int) -> BranchPage:
    """A page may be short and still have a next one."""
    assert step_run.items is not None
    indexes, next_start = search_items(step_run.items, subject.run.family, phrase, start, PAGE_SIZE)
    return BranchPage(branches_at(subject, step_run, indexes), next_start)


def slowest_page(subject: Subject, step_run: StepRun, start: int) -> BranchPage:
    stop = start + DURATIONS_EXAMINED
    timed = _stored(step_run).filter(index__gte=start, index__lt=stop, duration__isnull=False)
    indexes = sorted(timed.order_by("-duration").values_list("index", flat=True)[:_SLOWEST_SHOWN])
    slowest = sorted(branches_at(subject, step_run, indexes), key=lambda branch: -(branch.row.duration or 0))
    return BranchPage(slowest, stop if stop < (step_run.original_total or step_run.total) else None)


def error_page(subject: Subject, step_run: StepRun, error_type: str, start: int) -> BranchPage:
    """The failed branches of one error type. A page may be short and still have a next one."""
    by_type, unexamined = _by_error_type(_stored(step_run, BranchStatus.FAILED).filter(index__gte=start))
    indexes = by_type.get(error_type, [])
    next_start = indexes[PAGE_SIZE] if len(indexes) > PAGE_SIZE else unexamined
    return BranchPage(branches_at(subject, step_run, indexes[:PAGE_SIZE]), next_start)


def _by_error_type(rows: QuerySet[Branch]) -> tuple[dict[str, list[int]], int | None]:
    """The indexes of the first rows by error type, and the index of the first row that was left out."""
    examined = list(rows.values_list("index", "error_type")[: FAILURES_EXAMINED + 1])
    by_type = defaultdict(list)
    for index, error_type in examined[:FAILURES_EXAMINED]:
        if error_type:
            by_type[error_type].append(index)
    return by_type, examined[-1][0] if len(examined) > FAILURES_EXAMINED else None


def failures(subject: Subject, step_run: StepRun) -> list[Failures]:
    """The branches that are out of attempts, and then those that wait out a backoff."""
    sources = {}
    if step_run.failed:
        sources[BranchStatus.FAILED] = _stored(step_run, BranchStatus.FAILED)
    if step_run.queued:
        backing_off = _stored(step_run, BranchStatus.PENDING).filter(due_at__gt=0)
        sources[BranchStatus.PENDING] = backing_off.order_by("due_at", "index")
    found = (_grouped(status, rows, partial(branches_at, subject, step_run)) for status, rows in sources.items())
    return [of_status for of_status in found if of_status.groups]


def error_types(step_run: StepRun) -> Failures:
    """The branches that are out of attempts, with no examples."""
    return _grouped(BranchStatus.FAILED, _stored(step_run, BranchStatus.FAILED), lambda indexes: [])


def _grouped(
    status: BranchStatus, rows: QuerySet[Branch], show: Callable[[list[int]], Sequence[ShownBranch]]
) -> Failures:
    by_type, unexamined = _by_error_type(rows)
    commonest = sorted(by_type, key=lambda error_type: -len(by_type[error_type]))[:_ERROR_TYPES_SHOWN]
    examples = show(sorted(index for error_type in commonest for index in by_type[error_type][:_EXAMPLES_SHOWN]))
    return Failures(
        status=status,
        groups=[
            FailureGroup(name, len(by_type[name]), [branch for branch in examples if branch.row.error_type == name])
            for name in commonest
        ],
        other_types=len(by_type) - len(commonest),
        examined=None if unexamined is None else FAILURES_EXAMINED,
    )
