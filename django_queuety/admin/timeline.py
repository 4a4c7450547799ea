"""A run's steps in order: those that it has taken, and those that lie ahead."""

from collections import Counter
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta
from itertools import accumulate
from typing import NamedTuple

from queuety_celery.definition.completion import ForEachMode, Rule
from queuety_celery.definition.options import Options
from queuety_celery.definition.steps import Call, Child, ForEach, Reduce, StepSpec, Wait, Work
from queuety_celery.records import RunStatus, StepRun, StepStatus, Track
from queuety_celery.status.lookup import moment

from ..models import FailedAttempt
from ..templatetags.queuety_admin import counted, duration
from .attention import recovered_children
from .branches import Failures, failures
from .controls import applicable_controls
from .previews import Preview
from .subject import Subject

STEPS_SHOWN = 50
# Each costs a few queries. An earlier step's failures are on its own page.
_STEPS_WITH_FAILURES_SHOWN = 3
_ROLES = {Track.UNDO: "compensation", Track.ON_FAILURE: "on_failure hook", Track.ON_CANCEL: "on_cancel hook"}


class Outline(NamedTuple):
    """What the definition says of a step."""

    name: str
    kind: str
    does: str
    rule: str | None
    controls: list[str]
    fans_out: bool
    has_children: bool


class SourceReads(NamedTuple):
    standing: str | None  # None once it has been read to its end
    error: str | None  # of the next page, whose read is out of attempts or waits for another
    traceback: str
    due_at: datetime | None


@dataclass(frozen=True, kw_only=True)
class TakenStep:
    row: StepRun
    outline: Outline
    status: str
    started_at: datetime
    took: timedelta
    # Its place in the time that the shown steps span, as percentages.
    offset: str
    width: str
    winning_item: Preview | None
    failures: list[Failures]
    recovered: int  # failed branches whose child has since completed
    controls: dict[str, bool]
    reads: SourceReads | None


class Timeline(NamedTuple):
    taken: list[TakenStep]
    ahead: list[Outline]
    earlier: int  # how many steps came before those shown
    is_latest: bool


def controls_of(work: Work) -> list[str]:
    """The options that differ from the defaults, as they are written in the workflow."""
    if isinstance(work, Wait):
        return []
    values = ((field.name, getattr(work.options, field.name), field.default) for field in fields(Options))
    return [
        f"{name}={list(value) if isinstance(value, tuple) else value}"
        for name, value, default in values
        if value != default and name != "defined_rate"
    ]


def describe_work(subject: Subject, work: Work) -> str:
    if isinstance(work, Call):
        return work.handler.dotted_path
    if isinstance(work, Child):
        return f"child workflow {subject.definition.children[work.number].name}"
    if work.signal is None:
        return f"waits {duration(work.seconds or 0)}"
    limit = "" if work.seconds is None else f" for up to {duration(work.seconds)}"
    return f"waits for the signal {work.signal}{limit}"


def _describe_rule(rule: Rule) -> str:
    if rule.mode == ForEachMode.QUORUM:
        return f"quorum of {rule.quorum:,}"
    if rule.mode != ForEachMode.ALL_SETTLED:
        return "first success wins" if rule.mode == ForEachMode.FIRST_SUCCESS else "all must succeed"
    limits = [] if rule.max_failures is None else [counted(rule.max_failures, "failure")]
    if rule.max_failure_percent is not None:
        limits.append(f"{rule.max_failure_percent:g}% failing")
    return f"all settled, tolerating {'at most ' + ' and '.join(limits) if limits else 'any failures'}"


def _describe_input(spec: ForEach) -> str:
    if spec.source is None:
        return spec.items_key
    return f"{'rows' if spec.source.of_rows else 'paged'}({spec.source.read.dotted_path})"


def outline(subject: Subject, spec: StepSpec, track: Track = Track.MAIN) -> Outline:
    first, *others = map(controls_of, spec.works)
    does = ", ".join(dict.fromkeys(describe_work(subject, work) for work in spec.works))
    controls = [control for control in first if all(control in other for other in others)]
    return Outline(
        name=spec.name,
        kind=_ROLES.get(track, "reducer" if isinstance(spec, Reduce) else spec.kind),
        does=f"{does} over {_describe_input(spec)}" if isinstance(spec, ForEach) else does,
        rule=_describe_rule(spec.rule) if spec.fans_out else None,
        controls=controls if spec.keep_results else [*controls, "keep_results=False"],
        fans_out=spec.fans_out,
        has_children=isinstance(spec.work(0), Child),
    )


def step_status(subject: Subject, step_run: StepRun) -> str:
    """An open step is running, waiting or paused as its run is."""
    return subject.run.status if step_run.status is StepStatus.OPEN else step_run.status


def source_reads(subject: Subject, step_run: StepRun) -> SourceReads | None:
    if (source := step_run.source) is None:
        return None
    is_open, failed = step_run.status is StepStatus.OPEN, FailedAttempt.objects.of_next_read(step_run)
    standing = "Reading is paused" if subject.run.status is RunStatus.PAUSED else "Still reading"
    return SourceReads(
        standing=(standing if is_open else "Reading has stopped") if step_run.has_more_pages else None,
        error=source.error or (f"{failed.error_type}: {failed.error_message}" if failed else None),
        traceback=failed.traceback if failed else "",
        due_at=moment(source.due_at) if is_open and source.due_at and not source.in_a_range else None,
    )


def timeline(subject: Subject, until: int | None, permissions: set[str]) -> Timeline:
    """The steps up to number `until`, or the latest."""
    run = subject.run
    last = min(until or run.step_count, run.step_count)
    earlier = max(last - STEPS_SHOWN, 0)
    rows = list(subject.steps(range(earlier + 1, last + 1)).values())
    now = datetime.now(UTC).timestamp()
    durations = [timedelta(seconds=(row.finished_at or now) - row.started_at - row.seconds_failed) for row in rows]
    offsets = list(accumulate(durations, initial=timedelta()))
    span = max(offsets[-1], timedelta(milliseconds=1))
    troubled = [row.number for row in rows if row.failed or row.queued][-_STEPS_WITH_FAILURES_SHOWN:]

    recovered = recovered_children([run.id]) if troubled and subject.definition.children else Counter()

    def taken(row: StepRun, took: timedelta, offset: timedelta) -> TakenStep:
        spec, is_troubled = subject.spec(row), row.number in troubled
        width = max(took / span, 0.02)
        return TakenStep(
            row=row,
            outline=outline(subject, spec, row.track),
            status=step_status(subject, row),
            started_at=datetime.fromtimestamp(row.started_at, UTC),
            took=took,
            offset=f"{min(offset / span, 1 - width):.2%}",
            width=f"{width:.2%}",
            winning_item=subject.item(row, row.winner) if row.winner is not None and spec.rule.is_race else None,
            failures=failures(subject, row) if is_troubled else [],
            recovered=recovered[run.id, row.number],
            controls=applicable_controls(subject, row, permissions) if is_troubled else {},
            reads=source_reads(subject, row),
        )

    is_latest = last == run.step_count
    ahead: tuple[StepSpec, ...] = ()
    if rows and is_latest and rows[-1].track == Track.MAIN and run.status is not RunStatus.COMPLETED:
        ahead = subject.definition.steps[rows[-1].position + 1 :]
    return Timeline(
        list(map(taken, rows, durations, offsets)), [outline(subject, spec) for spec in ahead], earlier, is_latest
    )
