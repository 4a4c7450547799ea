"""What a page says of a step run's source: how far it has been read, and the reads that have failed."""

from dataclasses import dataclass
from datetime import datetime

from queuety_celery.records import StepRun, StepStatus
from queuety_celery.status import moment

from ..models import FailedAttempt
from .branches import failed_attempts

READS_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class SourceReads:
    standing: str | None  # None once it has been read to its end
    items: int
    estimate: int | None
    next_page: int
    error: str | None  # of the next page, whose read is out of attempts or waits for another
    traceback: str
    due_at: datetime | None

    @property
    def unread(self) -> int:
        return max((self.estimate or 0) - self.items, 0)


def source_reads(step_run: StepRun, status: str) -> SourceReads | None:
    """`status` is the step run's, as the page shows it."""
    if (source := step_run.source) is None:
        return None
    standing, error, traceback = None, source.error, ""
    is_open = step_run.status is StepStatus.OPEN
    if step_run.has_more_pages:
        standing = (
            "Reading has stopped" if not is_open else "Reading is paused" if status == "paused" else "Still reading"
        )
    if source.error or source.attempts:
        latest = failed_attempts(step_run).filter(index=source.next_read).order_by("-id").first()
        if latest:
            error, traceback = error or f"{latest.error_type}: {latest.error_message}", latest.traceback
    return SourceReads(
        standing=standing,
        items=step_run.total,
        estimate=source.estimate if step_run.has_more_pages else None,
        next_page=source.pages + 1,
        error=error,
        traceback=traceback,
        due_at=moment(source.due_at) if is_open and source.due_at and not source.in_a_range else None,
    )


def failed_reads(step_run: StepRun) -> list[tuple[int, FailedAttempt]]:
    """The newest failed attempts to read a page, each with the number of that page."""
    if step_run.source is None:
        return []
    attempts = failed_attempts(step_run).filter(index__lt=0).order_by("index", "-id")
    return [(-attempt.index, attempt) for attempt in attempts[:READS_SHOWN]]
