"""A run's steps in order: those that it has taken, and those that lie ahead."""

from dataclasses import fields
from datetime import UTC, datetime, timedelta
from itertools import accumulate

from queuety_celery.definition.completion import ForEachMode, Rule
from queuety_celery.definition.options import Options
from queuety_celery.definition.steps import Call, Child, ForEach, Reduce, StepSpec, Wait, Work
from queuety_celery.records.runs import RunStatus, StepRun, StepStatus, Track
from queuety_celery.records.sources import SourceState
from queuety_celery.status.lookup import moment
from queuety_celery.status.wording import counted

from ..models import FailedAttempt
from ..templatetags.queuety_admin import duration
from .branches import Failures, failures
from .controls import applicable_controls
from .subject import Subject

STEPS_SHOWN = 50
# Each costs a few queries. An earlier step's failures are on its own page.
_STEPS_WITH_FAILURES_SHOWN = 3
_ROLES = {Track.UNDO: "compensation", Track.ON_FAILURE: "on_failure hook", Track.ON_CANCEL: "on_cancel hook"}


class Outline:
    """What the definition says of a step."""

    def __init__(self, subject: Subject, spec: StepSpec, track: Track = Track.MAIN) -> None:
        self.name, self.fans_out, self.has_children = spec.name, spec.fans_out, isinstance(spec.work(0), Child)
        self.kind = _ROLES.get(track, "reducer" if isinstance(spec, Reduce) else spec.kind)
        does = ", ".join(dict.fromkeys(describe_work(subject, work) for work in spec.works))
        self.does = f"{does} over {_describe_input(spec)}" if isinstance(spec, ForEach) else does
        self.rule = _describe_rule(spec.rule) if spec.fans_out else None
        first, *others = map(controls_of, spec.works)
        controls = [control for control in first if all(control in other for other in others)]
        self.controls = controls if spec.keep_results else [*controls, "keep_results=False"]


class SourceReads:
    """How the reading of a source stands. Its error is that of the next page."""

    def __init__(self, subject: Subject, step_run: StepRun, source: SourceState) -> None:
        is_open, failed = step_run.status is StepStatus.OPEN, FailedAttempt.objects.of_next_read(step_run)
        standing = "Reading is paused" if subject.run.status is RunStatus.PAUSED else "Still reading"
        self.standing = (standing if is_open else "Reading has stopped") if step_run.has_more_pages else None
        self.error = source.error or (f"{failed.error_type}: {failed.error_message}" if failed else None)
        self.traceback = failed.traceback if failed else ""
        self.due_at = moment(source.due_at) if is_open and source.due_at and not source.in_a_range else None


class TakenStep:
    """A step run in the timeline, which spans `span`, of which `offset` went before it."""

    def __init__(self, subject: Subject, row: StepRun, took: timedelta, offset: timedelta, span: timedelta) -> None:
        spec, width = subject.spec(row), max(took / span, 0.02)
        self.row, self.took, self.started_at = row, took, moment(row.started_at)
        self.outline, self.status = Outline(subject, spec, row.track), step_status(subject, row)
        self.offset, self.width = f"{min(offset / span, 1 - width):.2%}", f"{width:.2%}"
        is_won = spec.rule.is_race and row.status is StepStatus.SUCCEEDED
        self.winning_item = subject.item(row, row.winner) if is_won and row.winner is not None else None
        self.reads = row.source and SourceReads(subject, row, row.source)
        self.failures: list[Failures] = []
        self.controls: dict[str, bool] = {}
        self.unresolved = row.failed and subject.retries.unresolved(row)
        self.resolved = row.failed - self.unresolved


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
    if spec.source.of_csv:
        return "a CSV file"
    return f"{'rows' if spec.source.of_rows else 'paged'}({spec.source.read.dotted_path})"


def step_status(subject: Subject, step_run: StepRun) -> str:
    """An open step is running, waiting or paused as its run is."""
    return subject.run.status if step_run.status is StepStatus.OPEN else step_run.status


class Timeline:
    """The steps up to number `until`, or the latest, and those that lie ahead."""

    def __init__(self, subject: Subject, until: int | None, permissions: set[str]) -> None:
        run, now = subject.run, datetime.now(UTC).timestamp()
        last = min(until or run.step_count, run.step_count)
        self.earlier, self.is_latest = max(last - STEPS_SHOWN, 0), last == run.step_count
        rows = list(subject.steps(range(self.earlier + 1, last + 1)).values())
        durations = [timedelta(seconds=(row.finished_at or now) - row.started_at - row.seconds_failed) for row in rows]
        offsets = list(accumulate(durations, initial=timedelta()))
        span = max(offsets[-1], timedelta(milliseconds=1))
        self.taken = [TakenStep(subject, *each, span) for each in zip(rows, durations, offsets, strict=False)]
        troubled = [step for step in self.taken if step.row.failed or step.row.queued]
        for step in troubled[-_STEPS_WITH_FAILURES_SHOWN:]:
            step.failures = failures(subject, step.row)
            step.controls = applicable_controls(subject, step.row, permissions)
        goes_on = rows and self.is_latest and rows[-1].track == Track.MAIN and run.status is not RunStatus.COMPLETED
        ahead = subject.definition.steps[rows[-1].position + 1 :] if goes_on else ()
        self.ahead = [Outline(subject, spec) for spec in ahead]
