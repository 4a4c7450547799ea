"""Whole values as streamed JSON files. They are masked like the pages: no permission reveals a secret."""

import json
import sys
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from typing import Any

from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header

from queuety_celery.records import Aggregate, BranchRow, BranchStatus, Ref, StepRun
from queuety_celery.status import branch_rows, values_of
from queuety_celery.values import codec, refs

from .masking import BranchKeys, is_secret, masked
from .subject import Subject

_CHUNK_LENGTH = 64 * 1024


def attachment(filename: str, pieces: Iterable[str]) -> StreamingHttpResponse:
    headers = {
        "Content-Disposition": content_disposition_header(True, f"{filename}.json"),
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingHttpResponse(_chunks(pieces), content_type="application/json", headers=headers)


def _chunks(pieces: Iterable[str]) -> Iterator[str]:
    chunk = ""
    for piece in pieces:
        chunk += piece
        if len(chunk) >= _CHUNK_LENGTH:
            yield chunk
            chunk = ""
    yield f"{chunk}\n"


def _text(value: Any, key: str = "") -> str:
    return codec.encode(masked(value, key), "value", sys.maxsize)


def _array(texts: Iterable[str]) -> Iterator[str]:
    yield "["
    for position, text in enumerate(texts):
        yield f"{',' if position else ''}\n{text}"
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
        return _array(_text(codec.decode(element(index))) for index in range(length))
    return [_text(values.load(ref))]


def branches_json(subject: Subject, step_run: StepRun, status: BranchStatus | None) -> Iterator[str]:
    return _array(_branch_texts(subject, step_run, branch_rows(step_run, status)))


def branch_json(subject: Subject, step_run: StepRun, index: int) -> list[str]:
    rows = takewhile(lambda row: row.index == index, islice(branch_rows(step_run, None, index), 1))
    return list(_branch_texts(subject, step_run, rows))


def _branch_texts(subject: Subject, step_run: StepRun, rows: Iterable[BranchRow]) -> Iterator[str]:
    values = values_of(subject.run, frozen=False)
    item_text = values.item_texts(step_run.items)
    keys = BranchKeys.of(subject.spec(step_run))
    for row in rows:
        # Each is encoded alone, since a value may already be nested as deep as the codec allows.
        members = {
            "index": str(row.index),
            "status": json.dumps(row.status),
            "attempts": str(row.attempts),
            "item": _text(codec.decode(item_text(row.index)), subject.masking_key(keys.item)),
            "output": "null" if row.output is None else _text(values.output(row.output), keys.output),
            "error_type": json.dumps(row.error_type),
            "error_message": json.dumps(row.error_message),
            "details": _text(codec.decode(row.details or "null")),
            "child_id": json.dumps(row.child_id),
        }
        yield "{" + ", ".join(f'"{name}": {text}' for name, text in members.items()) + "}"
