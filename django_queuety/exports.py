"""Failures as a CSV file that can be handed on. Secrets are masked as in the admin, but for a supplier's rows."""

import csv
import io
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from django.http import StreamingHttpResponse
from django.utils import timezone

from queuety_celery.errors import UnreadableRun, UsageError
from queuety_celery.records.runs import Run
from queuety_celery.status.failures import FailedBranch, FailureSearch, with_failing_runs_below
from queuety_celery.status.lookup import checked_id, read, values_of
from queuety_celery.values import codec
from queuety_celery.values.csv_row import CsvRow

from .attachments import attachment
from .masking import MaskingKeys, masked

__all__ = ["failures_csv"]

Reason = Callable[[str, str], str]
MAX_FIELDS = 1000
_UNREADABLE = "This site cannot read the run, so its failures are missing."
_HIDDEN_ITEM = "(this site cannot read the run)"
# In characters of the first rows. Nothing is sent until they have been read, and a proxy will not wait long.
_READ_FOR_THE_HEADING = 2_000_000
_COLUMNS = ("branch", "item", "error_type", "error_message", "run", "workflow", "step", "time", "details", "retried")
# What a spreadsheet would take for a formula, or for a number or date that it would then write differently.
_FORMULA = r"[\s\0]*[=+\-@＝＋－＠]|[\t\r]"  # noqa: RUF001
_NOT_LEFT_AS_TEXT = re.compile(rf"{_FORMULA}|\s*[\d.][\d\s.,:/eE+%-]*$")
# A supplier mends the file and sends it again, so amounts and telephone numbers must come back as they were.
_HARMFUL = re.compile(rf"(?![+-][\d ().,/-]*\Z)(?:{_FORMULA})")


def failures_csv(
    run_ids: Iterable[int], *, reason: Reason | None = None, filename: str = "failures.csv"
) -> StreamingHttpResponse:
    """The unresolved failures of these runs and of the runs below them, each once. It checks no permission.

    With `reason`, which is given an error's type and message, the file is for whoever supplied the items. It then has
    only each item's line and fields, and what `reason` returns.
    """
    if isinstance(run_ids, int | str):
        raise UsageError(f"failures_csv takes a list of run ids, as in failures_csv([{run_ids!r:.40}]).")
    return csv_of(FailureSearch(with_failing_runs_below(map(checked_id, run_ids))), filename, reason)


def csv_of(failures: Iterable[FailedBranch], filename: str, reason: Reason | None = None) -> StreamingHttpResponse:
    shown = with_masked_items(failures)
    # The search adds to this list as it goes.
    unreadable = failures.unreadable if isinstance(failures, FailureSearch) else []
    if reason:
        missing = (_Row([None], {}, [reason(UnreadableRun.__name__, _UNREADABLE)]) for _ in unreadable)
        rows = chain((_row_for_supplier(*each, reason) for each in shown), missing)
        lines = _table(("line",), ("reason",), _HARMFUL, rows)
    else:
        rows = chain((_row(*each) for each in shown), map(_row_of_unreadable, unreadable))
        lines = _table(_COLUMNS, (), _NOT_LEFT_AS_TEXT, rows)
    return attachment(lines, filename, "text/csv; charset=utf-8")


def with_masked_items(failures: Iterable[FailedBranch]) -> Iterator[tuple[FailedBranch, Any]]:
    """A step that has no items of its own, in a child that was started for one, has that."""
    run, keys = None, None
    for failure in failures:
        if failure.run is not run:
            run, keys = failure.run, _masking_keys(failure.run)
        if keys is None:  # nothing says whether its items are secret
            yield failure, _HIDDEN_ITEM
        elif failure.step.items is None and failure.run.parent_id and (ref := failure.run.state.get("item")):
            item = values_of(failure.run, frozen=False).load(ref)
            yield failure._replace(branch=replace(failure.branch, item=item)), masked(item, keys.of_state("item"))
        else:
            yield failure, masked(failure.branch.item, keys.of_items(failure.step))


def _masking_keys(run: Run) -> MaskingKeys | None:
    try:
        return read(partial(MaskingKeys, run))
    except UnreadableRun:
        return None


class _Row(NamedTuple):
    first: Sequence[object]
    fields: dict[Any, Any]
    last: Sequence[object] = ()


def _row(failure: FailedBranch, item: Any) -> _Row:
    run, step, branch = failure
    local_time = timezone.localtime(failure.time).isoformat(timespec="seconds")
    what = branch.index, item, branch.error_type, branch.error_message
    fields = item if isinstance(item, dict) else {}
    if isinstance(branch.item, CsvRow):
        fields = {"file_line": branch.item.line} | fields
    return _Row((*what, run.id, run.name, step.name, local_time, masked(branch.details), branch.retried), fields)


def _row_of_unreadable(run_id: int) -> _Row:
    cells = {"error_type": UnreadableRun.__name__, "error_message": _UNREADABLE, "run": run_id}
    return _Row(list(map(cells.get, _COLUMNS)), {})


def _line(failure: FailedBranch) -> int | None:
    """A step without items is no line of the input, unless it is in a child that was started for one."""
    run, step, branch = failure
    if isinstance(branch.item, CsvRow):
        return branch.item.line
    if step.items is not None:
        return branch.index + 1
    return None if branch.item is None or run.parent_index is None else run.parent_index + 1


def _row_for_supplier(failure: FailedBranch, item: Any, reason: Reason) -> _Row:
    branch = failure.branch
    if isinstance(branch.item, CsvRow):  # a masked cell would come back as data once they had mended the file
        item = branch.item
    why = reason(branch.error_type or "", branch.error_message or "")
    return _Row([_line(failure)], item if isinstance(item, dict) else {} if item is None else {"item": item}, [why])


def _table(first: Sequence[str], last: Sequence[str], to_mark: re.Pattern[str], rows: Iterator[_Row]) -> Iterator[str]:
    """The fields of the first rows get columns. Others are in that of the whole item, or else in an extra one."""
    cell, ahead, size = partial(_cell, to_mark), [], 0
    while size < _READ_FOR_THE_HEADING and (row := next(rows, None)):
        ahead.append(row)
        size += sum(len(cell(value)) + 1 for value in (*row.first, row.fields, *row.last))
    seen = dict.fromkeys(name for row in ahead for name in row.fields)
    names = dict.fromkeys(islice(seen, MAX_FIELDS))
    has_all = "item" in first or (size < _READ_FOR_THE_HEADING and names == seen)
    extra = [] if has_all else ["other_fields"]
    headings = [f"item.{name}" if name in (*first, *extra, *last) else name for name in names]
    yield "\ufeff"  # the mark tells Excel that it is UTF-8
    yield _csv_line(map(cell, [*first, *headings, *extra, *last]))
    for start, fields, end in chain(ahead, rows):
        others = [{name: fields[name] for name in fields if name not in names} or None] if extra else []
        yield _csv_line(map(cell, [*start, *map(fields.get, names), *others, *end]))


def _csv_line(cells: Iterable[str]) -> str:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(cells)
    return line.getvalue()


def _cell(to_mark: re.Pattern[str], value: object) -> str:
    """A leading apostrophe makes a spreadsheet keep a cell as text."""
    if value is None:
        return ""
    try:
        text = json.dumps(value, default=str, ensure_ascii=False) if isinstance(value, dict | list) else str(value)
    except ValueError:  # it has an int with more digits than Python will write
        text = codec.encode(value, "value", sys.maxsize)
    is_exact_number = type(value) is int and 0 <= value < 10**11
    return f"'{text}" if to_mark.match(text) and not is_exact_number else text
