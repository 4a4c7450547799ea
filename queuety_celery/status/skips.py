"""What would follow from skipping branches."""

from dataclasses import replace
from typing import NamedTuple

from ..definition.completion import Verdict
from ..definition.steps import StepSpec
from ..records.runs import Run, RunStatus, StepRun, StepStatus
from .wording import counted


class SkipForecast(NamedTuple):
    message: str
    fails: bool = False  # the step would fail, or could no longer succeed


def forecast_skip(run: Run, step: StepRun, spec: StepSpec, *, failed: int, waiting: int) -> SkipForecast:
    """By the step's own verdict on the counts that it would have without so many failed and waiting branches."""
    source = step.source and replace(step.source, error=None)  # a retry reads on
    after = replace(step, failed=step.failed - failed, skipped=step.skipped + failed + waiting, source=source)
    left, needed = after.total - after.skipped, spec.rule.enough(after.total - after.skipped)
    has_stopped, when = step.status is not StepStatus.OPEN, " once it is resumed" * (run.status is RunStatus.PAUSED)
    if spec.verdict(replace(after, failed=0)) is Verdict.FAILED:
        why = f"needs {counted(needed, 'success')}, and would have {counted(left, 'branch')}"
        ending = "stays failed" if has_stopped else f"will fail{when}"
        return SkipForecast(f"The step {why} left. The run {ending}, and no retry can mend that.", fails=True)
    if has_stopped:
        return SkipForecast("The run stays failed until you press Retry.")
    verdict = spec.verdict(after)
    if verdict is Verdict.FAILED:
        why = spec.rule.explain_failure(left, after.failed)
        return SkipForecast(f"The run will fail{when}: without the skipped branches, {why}.", fails=True)
    if verdict is Verdict.SUCCEEDED:
        ending = "its trial ends" if run.flow.pause_after is not None else "the run goes on"
        return SkipForecast(f"No other branch is left, so {ending}{when}.")
    if spec.rule.is_race:
        more = counted(needed - after.succeeded, "more success")
        return SkipForecast(f"The step still needs {more} from its other branches.")
    return SkipForecast(f"The step goes on with its other branches{when}.")
