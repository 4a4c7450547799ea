"""Whole values as JSON, and failures as CSV. They are masked like the pages: no permission reveals a secret."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from typing import Any

from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header

from queuety_celery.records import Aggregate, BranchRow, BranchStatus, Ref, StepRun
from queuety_celery.status import branch_rows, values_of
from queuety_celery.status.branches import with_items
from queuety_celery.values import codec, refs

from ..json_lines import json_lines
from .masking import is_secret, masked
from .subject import Subject

_CHUNK_LENGTH = 64 * 1024
_CONTENT_TYPES = {"json": "application/json", "csv": "text/csv; charset=utf-8"}
# What a spreadsheet would take for a formula, or for a number or date that it would then write differently.
_NOT_LEFT_AS_TEXT = re.compile(r"[\s\0]*[=+\-@＝＋－＠]|[\t\r]|\s*[\d.][\d\s.,:/eE+%-]*$")  # noqa: RUF001


def attachment(filename: str, pieces: Iterable[str], kind: str = "json") -> StreamingHttpResponse:
    headers = {
        "Content-Disposition": content_disposition_header(True, f"{filename}.{kind}"),
        "X-Content-Type-Options": "nosniff",
    }
    chunks = (chunk.encode(errors="backslashreplace") for chunk in _chunks(pieces))
    return StreamingHttpResponse(chunks, content_type=_CONTENT_TYPES[kind], headers=headers)


def _chunks(pieces: Iterable[str]) -> Iterator[str]:
    chunk = ""
    for piece in pieces:
        chunk += piece
        if len(chunk) >= _CHUNK_LENGTH:
            yield chunk
            chunk = ""
    yield chunk if chunk.endswith("\n") else f"{chunk}\n"


def _encoded(value: Any) -> str:
    text = codec.encode(value, "value", sys.maxsize)
    if "NaN" in text or "Infinity" in text:  # which JSON lacks
        return json.dumps(json.loads(text, parse_constant=lambda name: {"$:float": name}))
    return text


def _text(value: Any, key: str = "") -> str:
    return _encoded(masked(value, key))


def _output_pieces(output: Any, key: str) -> Iterator[str]:
    """A child's output may hold the results of a source, which are masked as they are read."""
    for position, line in enumerate(json_lines(masked(output, key), _encoded, masked)):
        yield f"\n{line}" if position else line


def _array(elements: Iterable[Iterable[str]]) -> Iterator[str]:
    yield "["
    for position, pieces in enumerate(elements):
        yield ",\n" if position else "\n"
        yield from pieces
    yield "\n]"


def state_json(subject: Subject) -> Iterator[str]:
    yield "{"
    for position, (key, ref) in enumerate(subject.run.state.items()):
        yield f"{',' if position else ''}\n{json.dumps(key)}: "
        yield from value_json(subject, ref, subject.masking_key(key))
    yield "\n}"


def value_json(subject: Subject, ref: Ref, key: str = "") -> Iterable[str]:
    """A for_each's results come as the list of its branches, which need not be in memory at once."""
    values = values_of(subject.run, frozen=False)
    if is_secret(key):
        return [_text(None, key)]
    if isinstance(ref, Aggregate):
        owner = Subject(ref.run_id)
        return branches_json(owner, owner.step(ref.number), None)
    if length := refs.list_length(ref):
        element = values.item_texts(ref)
        return _array([_text(codec.decode(element(index)))] for index in range(length))
    return [_text(values.load(ref))]


def branches_json(
    subject: Subject, step_run: StepRun, status: BranchStatus | None, error_type: str = ""
) -> Iterator[str]:
    return _array(_branch_pieces(subject, step_run, _rows(step_run, status, error_type)))


def _rows(step_run: StepRun, status: BranchStatus | None, error_type: str) -> Iterator[BranchRow]:
    rows = branch_rows(step_run, BranchStatus.FAILED if error_type else status)
    return (row for row in rows if error_type in ("", row.error_type))


def failures_csv(subject: Subject, step_run: StepRun, status: BranchStatus, error_type: str) -> Iterator[str]:
    item_text = values_of(subject.run, frozen=False).item_texts(step_run.items)
    item_key = subject.items_key(step_run)
    yield "\ufeff" + _csv_line("branch", "item", "error_type", "error_message")  # the mark tells Excel that it is UTF-8
    for row, stored in with_items(step_run, _rows(step_run, status, error_type), item_text):
        item = masked(stored, item_key)
        shown = json.dumps(item, default=str, ensure_ascii=False) if isinstance(item, dict | list) else item
        yield _csv_line(row.index, shown, row.error_type, row.error_message)


def _csv_line(*values: object) -> str:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(map(_cell, values))
    return line.getvalue()


def _cell(value: object) -> str:
    """A leading apostrophe makes a spreadsheet keep a cell as text."""
    text = "" if value is None else str(value)
    is_exact_number = type(value) is int and 0 <= value < 10**11
    return f"'{text}" if _NOT_LEFT_AS_TEXT.match(text) and not is_exact_number else text


def branch_json(subject: Subject, step_run: StepRun, index: int) -> Iterator[str] | None:
    rows = takewhile(lambda row: row.index == index, islice(branch_rows(step_run, None, index), 1))
    return next(_branch_pieces(subject, step_run, rows), None)


def _branch_pieces(subject: Subject, step_run: StepRun, rows: Iterable[BranchRow]) -> Iterator[Iterator[str]]:
    values = values_of(subject.run, frozen=False)
    item_text = values.item_texts(step_run.items)
    for row, item in with_items(step_run, rows, item_text):
        # Each is encoded alone, since a value may already be nested as deep as the codec allows.
        members = {
            "index": str(row.index),
            "status": json.dumps(row.status),
            "attempts": str(row.attempts),
            "item": _text(item, subject.items_key(step_run)),
            "error_type": json.dumps(row.error_type),
            "error_message": json.dumps(row.error_message),
            "details": _text(codec.decode(row.details or "null")),
            "child_id": json.dumps(row.child_id),
        }
        start = "{" + "".join(f'"{name}": {text}, ' for name, text in members.items()) + '"output": '
        yield chain(
            [start],
            ["null"]
            if row.output is None
            else _output_pieces(values.output(row.output), subject.outputs_key(step_run)),
            "}",
        )
