"""How fast a step run's branches have lately ended, from two checkpoints that move along with it."""

from typing import NamedTuple

from ...records.runs import ProgressSample, StepRun

# A checkpoint is added once both have passed since the last. The rate is so measured over once to twice as much.
_WINDOW_SECONDS = 10
_WINDOW_BRANCHES = 20


class LeaseStats(NamedTuple):
    """How many leases a step run has now, and when they began on average."""

    held: int
    mean_start: float


def begin(step: StepRun, first_start: float | None) -> None:
    """The time before a slot first took work says nothing of the rate."""
    if step.checkpoints is None and step.total > 1 and first_start:
        step.checkpoints = (ProgressSample(first_start, step.done),)


def restart(step: StepRun) -> None:
    """After a change that makes the rate so far no guide."""
    step.checkpoints = None


def _reached(step: StepRun, leases: LeaseStats, now: float) -> ProgressSample | None:
    """Slow branches end in waves, so the time that the running ones have had is left out."""
    if not (step.checkpoints and step.progressed_at) or (done := step.done - step.checkpoints[0].done) <= 0:
        return None
    if not leases.held:
        return ProgressSample(step.progressed_at, step.done)
    usual_seconds = leases.held * (now - step.checkpoints[0].time) / done  # so that one that hangs counts for little
    return ProgressSample(max(leases.mean_start, now - usual_seconds), step.done)


def move_along(step: StepRun, leases: LeaseStats, now: float) -> None:
    if step.checkpoints and (reached := _reached(step, leases, now)):
        last = step.checkpoints[-1]
        if reached.time - last.time >= _WINDOW_SECONDS and reached.done - last.done >= _WINDOW_BRANCHES:
            step.checkpoints = last, reached


def rate_and_head_start(step: StepRun, leases: LeaseStats, now: float) -> tuple[float, float] | None:
    """Branches a second, and the seconds that have already gone into the next ones. A long gap lowers the rate."""
    if not (step.checkpoints and (reached := _reached(step, leases, now))):
        return None
    first = step.checkpoints[0]
    seconds, gap = reached.time - first.time, max(now - reached.time, 0)
    if seconds <= 0:
        return None
    head_start = min(gap, seconds)
    return (reached.done - first.done) / (seconds + gap - head_start), head_start
