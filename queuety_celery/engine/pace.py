"""How fast a step run's branches have lately ended, from two checkpoints that move along with it."""

from collections.abc import Iterable

from ..records import Checkpoint, StepRun

# A checkpoint is added once both have passed since the last. The rate is so measured over once to twice as much.
_WINDOW_SECONDS = 10
_WINDOW_BRANCHES = 20


def begin(step: StepRun, start_times: Iterable[float | None]) -> None:
    """The time before a slot first took work says nothing of the rate."""
    if step.checkpoints is None and step.total > 1 and (times := [time for time in start_times if time]):
        step.checkpoints = (Checkpoint(min(times), step.done),)


def restart(step: StepRun) -> None:
    """After a change that makes the rate so far no guide."""
    step.checkpoints = None


def note_progress(step: StepRun, time: float) -> None:
    step.progressed_at = time = max(time, step.progressed_at or 0)
    if step.checkpoints:
        last = step.checkpoints[-1]
        if time - last.time >= _WINDOW_SECONDS and step.done - last.done >= _WINDOW_BRANCHES:
            step.checkpoints = last, Checkpoint(time, step.done)


def rate_and_idle_seconds(step: StepRun, now: float) -> tuple[float, float] | None:
    """Branches a second, and how much of the time since the last one ended is the ordinary gap between two.

    Slow branches end in waves, so the rate is taken up to the last end. It falls once the gap is long.
    """
    if not (step.checkpoints and step.progressed_at):
        return None
    since, done_before = step.checkpoints[0]
    seconds, idle = step.progressed_at - since, max(now - step.progressed_at, 0)
    if seconds <= 0 or step.done <= done_before:
        return None
    ordinary = min(idle, seconds)
    return (step.done - done_before) / (seconds + idle - ordinary), ordinary
