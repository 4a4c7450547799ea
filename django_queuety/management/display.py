"""Runs as lines of text and as JSON."""

import base64
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from datetime import date, time
from itertools import islice
from typing import Any

from queuety_celery import (
    BranchInfo,
    BranchStatus,
    HistoryEntry,
    Need,
    Progress,
    Retried,
    RunStatus,
    Stats,
    WorkflowStatus,
    workflow_branches,
)
from queuety_celery.records.runs import StepRun
from queuety_celery.status.failures import FailureSearch, with_failing_runs_below
from queuety_celery.status.progress import progress_json

from ..json_lines import json_lines
from ..masking import masked_tags
from ..models import FailedAttempt, WorkflowRun
from ..templatetags.queuety_admin import clock, duration, pace
from ..typed import assignments

_BAR_WIDTH = 24
_FAILURES_SHOWN = 5
_HISTORY_SHOWN = 20
_WORKED_OUT = ("current_error", "needs", "unresolved_failures", "failures_below", "actions")


def printable(text: str) -> str:
    """`text` on one line, with nothing in it that a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def as_json(value: object) -> Iterator[str]:
    return json_lines(value, _to_json)


def _to_json(value: object) -> str:
    # The second pass turns NaN and the infinities, which JSON lacks, into text.
    return json.dumps(json.loads(json.dumps(value, default=_as_text), parse_constant=str), indent=2)


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def facts(run: WorkflowStatus) -> dict[str, Any]:
    public = {field.name: getattr(run, field.name) for field in fields(run) if not field.name.startswith("_")}
    public |= {name: getattr(run, name) for name in _WORKED_OUT}
    progress, blocked = run.progress and progress_json(run.progress), run.blocked and asdict(run.blocked)
    return public | {"progress": progress, "blocked": blocked}


def failures(run: WorkflowStatus, *, in_full: bool) -> list[dict[str, Any]]:
    """The first few failed branches, or all of them with their items."""
    if not (run.progress and run.progress.failed):
        return []
    failed = islice(workflow_branches(run.id, status=BranchStatus.FAILED), None if in_full else _FAILURES_SHOWN)
    return [_failure(branch, with_item=in_full) for branch in failed]


def failures_below(run: WorkflowStatus, *, in_full: bool) -> list[dict[str, Any]]:
    """The same for the unresolved failures of its descendants and linked runs."""
    below = FailureSearch(with_failing_runs_below([run.id]) - {run.id}) if run.failures_below else ()
    failed = islice(below, None if in_full else _FAILURES_SHOWN)
    return [{"run": each.run.id} | _failure(each.branch, with_item=in_full) for each in failed]


def _failure(branch: BranchInfo, *, with_item: bool) -> dict[str, Any]:
    names = ["index", "error_type", "error_message", *["item"] * with_item]
    return {name: getattr(branch, name) for name in names} | (
        {"retried": asdict(branch.retried)} if branch.retried else {}
    )


def _failure_line(failure: dict[str, Any]) -> str:
    item = f" (item {json.dumps(failure['item'], default=str, ensure_ascii=False)})" if "item" in failure else ""
    error, retried = f"{failure['error_type']}: {failure['error_message']}", failure.get("retried")
    if retried := retried and Retried(**retried):
        error = str(retried) if retried.is_resolved else f"{error} ({retried})"
    return f"branch {failure['index']}{item}: {error}"


def source_failure(fan_out: StepRun | None) -> dict[str, Any] | None:
    if not (fan_out and (attempt := FailedAttempt.objects.of_next_read(fan_out))):
        return None
    return {name: getattr(attempt, name) for name in ("page", "error_type", "error_message", "traceback")}


def _expected(progress: Progress) -> int:
    return max(progress.total, progress.estimated_total or 0) if progress.more_to_read else progress.total


def _counts(progress: Progress) -> str:
    total = f"{progress.total:,}{' read so far' if progress.more_to_read else ''}"
    if (expected := _expected(progress)) > progress.total:
        total += f" of about {expected:,}"
    others = {"failed": progress.failed, "skipped": progress.skipped, "superseded": progress.superseded}
    others["retrying"] = progress.retrying
    return ", ".join([f"{progress.done:,}/{total}", *(f"{count:,} {kind}" for kind, count in others.items() if count)])


def _bar(progress: Progress) -> str:
    """With the counts and the pace."""
    figures = ", ".join(filter(None, [_counts(progress), pace(progress)]))
    if progress.more_to_read and progress.estimated_total is None:
        return f"[{'?' * _BAR_WIDTH}] {figures}"
    whole = _expected(progress) + progress.more_to_read  # so that it is never full before the source has ended
    filled = _BAR_WIDTH * progress.done // whole if whole else _BAR_WIDTH
    return f"[{'#' * filled:.<{_BAR_WIDTH}}] {figures}"


def _standing(run: WorkflowStatus) -> str:
    if run.ending:
        return f"{run.status} (will end as {run.ending})"
    if run.status is RunStatus.WAITING:
        signal = f" for the signal {run.waiting_for!r}" if run.waiting_for else ""
        return f"waiting{signal}{f' until {clock(run.wakes_at)}' if run.wakes_at else ''}"
    return run.status


def progress_line(run: WorkflowStatus) -> str:
    where = _standing(run) if run.status is RunStatus.COMPLETED else f"{run.current_step}: {_standing(run)}"
    where += f" ({run.blocked.reason})" if run.blocked and run.status is RunStatus.RUNNING else ""
    return f"{_bar(run.progress)}  {where}" if run.progress else where


def _history_line(entry: HistoryEntry) -> str:
    details = f": {assignments(entry.details)}" if entry.details else ""
    who = f" (by {entry.by or entry.via})" if entry.by or entry.via else ""
    return f"{clock(entry.time)} {entry.action} {entry.step}{details}{who}"


def _unresolved(run: WorkflowStatus) -> str:
    below = f", {run.failures_below:,} of them in the runs below it" if run.failures_below else ""
    return f"{run.unresolved_failures:,} unresolved failure(s){below}"


def description(
    run: WorkflowStatus,
    failures: Sequence[dict[str, Any]],
    below: Sequence[dict[str, Any]],
    source: dict[str, Any] | None,
    history: Sequence[HistoryEntry],
) -> Iterator[str]:
    yield f"{'Dry run' if run.dry_run else 'Run'} {run.id} ({run.name}): {_standing(run)}"
    unlisted = run.progress.failed - len(failures) if run.progress else 0
    reruns = WorkflowRun.objects.filter(source_id=run.id, pruned=False).order_by("pk").values_list("pk", "status")
    rows = [
        ("step", run.current_step),
        ("progress", run.progress and f"{run.progress.step} {_bar(run.progress)}"),
        ("running", run.progress and run.progress.running and f"{run.progress.running:,} branch(es)"),
        ("tags", ", ".join(f"{name}={value}" for name, value in masked_tags(run.tags))),
        ("started", clock(run.created_at)),
        ("late", run.is_late and "it has taken longer than its warn_after"),
        ("moved", not run.finished_at and clock(run.last_progress_at)),
        ("finished", run.finished_at and clock(run.finished_at)),
        ("parent", run.parent_id and f"run {run.parent_id}"),
        ("retries", run.source_id and f"the failures of run {run.source_id}"),
        *(("retried", f"by run {run_id}, which is {status}") for run_id, status in reruns),
        ("token", run.wait_token),
        ("error", run.current_error),
        *(("failure", _failure_line(failure)) for failure in failures),
        ("", unlisted > 0 and f"and {unlisted:,} more. --failures lists them all, with their items."),
        *(("below", f"run {failure['run']}, {_failure_line(failure)}") for failure in below),
        ("source", source and "page {page}: {error_type}: {error_message}\n{traceback}".format(**source).rstrip()),
        ("attempt", run.progress and run.progress.retrying and run.progress.last_error),
        ("history", len(history) > _HISTORY_SHOWN and f"{len(history) - _HISTORY_SHOWN:,} earlier, which --json lists"),
        *(("history", _history_line(entry)) for entry in history[-_HISTORY_SHOWN:]),
        ("blocked", run.blocked and f"{run.blocked.reason}: {run.blocked.message}"),
        ("to do", run.unresolved_failures and _unresolved(run)),
        ("needs", run.needs and f"a person ({run.needs})"),
        ("actions", ", ".join(action.replace("_", "-") for action in run.actions)),
    ]
    for label, value in rows:
        for number, line in enumerate(str(value).split("\n") if value else ()):
            yield f"  {'' if number else label:<10}{line}"


def table(runs: Sequence[WorkflowStatus]) -> Iterator[str]:
    rows = [["ID", "WORKFLOW", "STATUS", "STEP", "PROGRESS", "STARTED"]]
    for run in runs:
        progress = _counts(run.progress) if run.progress else "-"
        status = str(run.status)
        if run.blocked and run.blocked.needs_person:
            status += f" ({run.blocked.cause})"
        elif run.needs is Need.STUCK:
            status += " (stuck)"
        status += " (failed items)" * (run.needs is Need.TOLERATED)
        status += " (late)" * (run.is_late and not run.finished_at) + " (dry run)" * run.dry_run
        rows.append([str(run.id), run.name, status, run.current_step, progress, clock(run.created_at)])
    return _aligned(rows)


def stats_tables(stats: Stats) -> Iterator[str]:
    queues = [["QUEUE", "DUE", "RUNNING", "WAITING", "OLDEST DUE"]]
    for queue, (*counts, age) in stats.queues.items():
        queues.append([queue, *(f"{count:,}" for count in counts), "-" if age is None else duration(age)])
    workflows = [["WORKFLOW", *(status.upper() for status in RunStatus)]]
    workflows += [[name, *(f"{count:,}" for count in counts.values())] for name, counts in stats.workflows.items()]
    yield from (*_aligned(queues), "", *_aligned(workflows))
    delayed = [[name, reason, f"{count:,}"] for name, held in stats.held.items() for reason, count in held.items()]
    if delayed := delayed + [[name, "late", f"{count:,}"] for name, count in stats.late.items()]:
        yield from ("", *_aligned([["WORKFLOW", "HELD OR LATE", "RUNS"], *sorted(delayed)]))


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def ending(run: WorkflowStatus) -> str:
    """The last line of a wait for a run that has completed or paused."""
    line = f"{'Dry run' if run.dry_run else 'Run'} {run.id} "
    line += "completed." if run.status is RunStatus.COMPLETED else "is paused. `queuety resume` does the rest."
    if failed := run.unresolved_failures:
        line += f" {failed:,} item(s) failed: see `queuety status {run.id} --failures`."
    return line
