"""A chunk whose call has raised is halved until the items at fault are alone, unless all calls fail.

A split only gives the items' rows a `chunk_limit`. Each part is then a range like any other, so rate limits, caps,
pauses and crashes need nothing of their own.
"""

from collections.abc import Sequence

from ...records.branches import Attempt, Failed
from ...records.runs import StepRun

# One bad item lets every other call succeed. After this many failures in a row, each split also tries an item alone.
_CALLS_BEFORE_PROBING = 4
# When this many items have failed alone, and nothing has succeeded since, it is taken for an outage.
_PROBES_OF_AN_OUTAGE = 6


def is_outage(step: StepRun) -> bool:
    return step.failed_probes >= _PROBES_OF_AN_OUTAGE


def split(step: StepRun, attempts: Sequence[Attempt], failed: Failed, max_attempts: int) -> list[Attempt] | None:
    """The same attempts, to be made again in smaller chunks; or None if they have all failed."""
    may_be_outage = not (failed.failure.permanent or failed.lost)
    if len(attempts) == 1:
        step.failed_probes += may_be_outage and attempts[0].chunk_limit == 1
        return None
    if max_attempts == 1:
        return None
    if may_be_outage and is_outage(step):
        # It is only a guess, so no item fails for good without a call of its own.
        return None if attempts[0].number < max_attempts else [attempt._replace(chunk_limit=1) for attempt in attempts]
    half = (len(attempts) + 1) // 2
    parts = [attempt._replace(chunk_limit=half) for attempt in attempts]
    step.failed_calls += may_be_outage
    if may_be_outage and step.failed_calls >= _CALLS_BEFORE_PROBING:
        parts[half] = parts[half]._replace(chunk_limit=1)
    return parts
