"""Leaving a report on its range, without the run's lock. It waits there for `outcomes` to count it."""

from dataclasses import replace

from ...definition.steps import StepSpec
from ...records import Range, Report, Stored, Succeeded
from ...store import UnlockedWrites


def store_report(
    db: UnlockedWrites, family: int, spec: StepSpec, leased: Range, report: Report, *, offer: bool
) -> None:
    """Nothing is changed if the lease has ended, so it is safe to repeat. `offer` passes the range's place on."""
    successes = [outcome for outcome in report.outcomes if type(outcome) is Succeeded]
    db.add_pages(family, [page for success in successes for page in success.pages])
    # Only the run's lock can tell whether a success of a race counts, or one that an interim report may have brought.
    if spec.rule.is_race or report.stalled:
        successes = []
    stored = 0 if report.stalled else len(successes) + sum(type(outcome) is Stored for outcome in report.outcomes)
    rest = None
    if stored < leased.size or report.stalled:
        left = (Stored(end.branch) if successes and type(end) is Succeeded else end for end in report.outcomes)
        rest = replace(report, outcomes=tuple(left))
    db.end_lease(leased, successes, report.timings, stored, rest, offer=offer)
