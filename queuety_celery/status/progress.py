"""How far a fan-out has come, and how fast it goes."""

import math
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ..engine.counting import pace
from ..records.branches import BranchStatus
from ..records.runs import Run, StepRun, StepStatus
from ..store import Reader
from .waits import UNKNOWN, WaitReader, branches_needed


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
    eta: timedelta | None = None  # never less than a known wait, and None if the end of one is not known
    estimated_total: int | None = None  # of a source, whose `total` is the number read so far
    more_to_read: bool = False  # its source has not been read to the end

    @property
    def done(self) -> int:
        return self.succeeded + self.failed + self.superseded + self.skipped


def progress_json(progress: Progress) -> dict[str, Any]:
    return vars(progress) | {
        "done": progress.done,
        "eta": None if progress.eta is None else progress.eta.total_seconds(),
    }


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


def _forecast(run: Run, step: StepRun, reader: Reader, now: float) -> tuple[float | None, timedelta | None]:
    held, mean_start, handed_off = reader.activity(step) if step.checkpoints and step.in_flight else (0, 0, 0)
    leases = pace.LeaseStats(held, mean_start)
    if (measured := pace.rate_and_head_start(step, leases, now)) is None:
        return None, None
    waits = WaitReader(run, reader, now).of_step(step, handed_off)
    # The first start waited for none, which flatters a slow rate.
    highest = waits.limit.chunk_size / waits.limit.interval if waits.limit.interval else math.inf
    rate, head_start = min(measured[0], highest), measured[1]
    is_size_unknown = step.source and step.has_more_pages and (step.source.estimate or 0) < step.total
    if is_size_unknown or (known_wait := waits.until_end()) == UNKNOWN:
        return rate, None
    working_rate = rate
    if known_wait and not leases.held:
        # The rate falls while it waits, which would count the wait again for every branch that is left.
        # But a cost limit does let work through in bursts, each with such a wait after it.
        at = now + waits.cost_hold if waits.cost_hold else step.progressed_at or now
        working_rate = min((pace.rate_and_head_start(step, leases, at) or measured)[0], highest)
    seconds = max(branches_needed(step) / working_rate - head_start, waits.until_end(1 / working_rate))
    return rate, timedelta(seconds=min(seconds, timedelta.max.total_seconds() / 2))
