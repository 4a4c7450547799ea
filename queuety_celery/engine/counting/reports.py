"""Leaving a report on its range, without the run's lock. It waits there for `outcomes` to count it."""

from dataclasses import replace

from ...definition.steps import StepSpec
from ...records.branches import Continued, Failed, Stored, Succeeded
from ...records.ranges import Range, Report
from ...records.sources import PageRead
from ...store import UnlockedWrites

# Quoting can make a text several times as long, and MariaDB refuses a statement of more than 16 MiB by default.
_MAX_WAITING_CHARACTERS = 256 * 1024


def is_too_large_to_wait(spec: StepSpec, report: Report) -> bool:
    """Whether `store_report` would leave too much in the range's one row."""
    texts: list[str] = []
    keeps_outputs = _keeps_outputs(spec, report)
    for outcome in report.outcomes:
        if isinstance(outcome, PageRead):
            texts += outcome.items
        elif isinstance(outcome, Continued):
            texts.append(outcome.message)
        elif isinstance(outcome, Failed):
            failure = outcome.failure
            texts += failure.message, failure.traceback, failure.details or "", *failure.traceback_messages
        elif keeps_outputs and isinstance(outcome, Succeeded):
            texts.append(outcome.output)
    return sum(map(len, texts)) > _MAX_WAITING_CHARACTERS


def _keeps_outputs(spec: StepSpec, report: Report) -> bool:
    """Only the run's lock can tell whether a success of a race counts, or one that an interim report has brought."""
    return spec.rule.is_race or report.stalled


def store_report(
    db: UnlockedWrites, family: int, spec: StepSpec, leased: Range, report: Report, *, offer: bool
) -> None:
    """Nothing is changed if the lease has ended, so it is safe to repeat. `offer` passes the range's place on."""
    successes = [outcome for outcome in report.outcomes if type(outcome) is Succeeded]
    db.add_pages(family, [page for success in successes for page in success.pages])
    if _keeps_outputs(spec, report):
        successes = []
    stored = 0 if report.stalled else len(successes) + sum(type(outcome) is Stored for outcome in report.outcomes)
    rest = None
    if stored < leased.size or report.stalled:
        left = (Stored(end.branch) if successes and type(end) is Succeeded else end for end in report.outcomes)
        rest = replace(report, outcomes=tuple(left))
    db.end_lease(leased, successes, report.timings, stored, rest, offer=offer)
