"""How far a fan-out has come, and how fast it goes."""

import math
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from ..definition.completion import Rule
from ..definition.overrides import definition_of
from ..engine.counting import pace
from ..errors import UnreadableRun
from ..records.branches import BranchStatus
from ..records.runs import Run, StepRun, StepStatus
from ..store import Reader


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The counts of one fan-out."""

    step: str
    total: int
    succeeded: int
    failed: int
    superseded: int
    skipped: int = 0
    running: int = 0
    retrying: int = 0  # that wait for another attempt
    last_error: str | None = None  # of any attempt
    rate: float | None = None  # the branches that have lately ended in a second
    eta: timedelta | None = None
    estimated_total: int | None = None  # of a source, whose `total` is the number read so far
    more_to_read: bool = False  # its source has not been read to the end

    @property
    def done(self) -> int:
        return self.succeeded + self.failed + self.superseded + self.skipped


def branch_counts(step: StepRun) -> dict[BranchStatus, int]:
    """`step` is as `Reader.live_steps` gives it. The rest of a slot's batch counts as pending."""
    superseded = step.unfinished if step.status is StepStatus.SUCCEEDED else 0
    running = min(step.in_flight, step.unfinished - superseded)
    return {
        BranchStatus.SUCCEEDED: step.succeeded,
        BranchStatus.FAILED: step.failed,
        BranchStatus.SKIPPED: step.skipped,
        BranchStatus.SUPERSEDED: superseded,
        BranchStatus.RUNNING: running,
        BranchStatus.PENDING: step.unfinished - superseded - running,
    }


def progress_of(run: Run, step: StepRun, reader: Reader, now: float | None) -> Progress:
    """`step` is as `Reader.live_steps` gives it. `now` is None if nothing can be foretold, as in a paused run."""
    counts = branch_counts(step)
    rate, eta = (None, None) if now is None or step.status is not StepStatus.OPEN else _forecast(run, step, reader, now)
    return Progress(
        step=step.name,
        total=step.total,
        succeeded=step.succeeded,
        failed=step.failed,
        superseded=counts[BranchStatus.SUPERSEDED],
        skipped=step.skipped,
        running=counts[BranchStatus.RUNNING],
        retrying=step.retrying,
        last_error=step.last_error,
        rate=rate,
        eta=eta,
        estimated_total=step.source.estimate if step.source else None,
        more_to_read=step.has_more_pages,
    )


def _highest_rate(run: Run, step: StepRun, reader: Reader) -> float:
    if step.is_limited:
        with suppress(UnreadableRun):
            spec = definition_of(run, reader).spec(step.track, step.position)
            if not spec.has_several_handlers and (options := spec.call_options(0)).start_interval:
                return (options.chunk_size or 1) / options.start_interval
    return math.inf


def _forecast(run: Run, step: StepRun, reader: Reader, now: float) -> tuple[float | None, timedelta | None]:
    leases = (
        pace.LeaseStats(*reader.live_leases(step)) if step.checkpoints and step.in_flight else pace.LeaseStats(0, 0)
    )
    if (measured := pace.rate_and_head_start(step, leases, now)) is None:
        return None, None
    (rate, head_start), left = measured, step.unfinished
    rate = min(rate, _highest_rate(run, step, reader))  # the first start waited for none, which flatters a slow rate
    if step.source and step.has_more_pages:
        if step.source.estimate is None or step.source.estimate < step.total:
            return rate, None
        left += step.source.estimate - step.total
    if (rule := Rule(mode=step.mode, quorum=step.quorum)).is_race:
        left = min(left, rule.enough(step.total) - step.succeeded)
    # It cannot end before the first of its waiting branches is due.
    seconds = max(left / rate - head_start, (step.next_due or 0) - now, 0)
    return rate, timedelta(seconds=min(seconds, timedelta.max.total_seconds() / 2))
