"""Whole values as JSON, and failures as CSV. They are masked like the pages: no permission reveals a secret."""

import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from django.http import Http404, QueryDict, StreamingHttpResponse
from django.utils.text import slugify

from queuety_celery.records import refs
from queuety_celery.records.branches import BranchRow, BranchStatus
from queuety_celery.records.runs import StepRun
from queuety_celery.records.values import Aggregate, Ref
from queuety_celery.status.branches import BranchInfo, branch_infos, branch_rows
from queuety_celery.status.failures import FailedBranch
from queuety_celery.status.lookup import read, values_of
from queuety_celery.values import codec

from ..attachments import attachment
from ..exports import csv_of
from ..json_lines import json_lines
from ..masking import MaskingLoader, is_secret, masked
from .run_page import key_handle
from .step_pages import LARGEST_INDEX, BranchFilter
from .subject import Subject

_ROWS_AT_ONCE = 50  # of a search, each with its whole output


def state(subject: Subject, query: QueryDict) -> StreamingHttpResponse:
    return _attachment(subject, "state", _state_json(subject))


def state_value(subject: Subject, query: QueryDict, handle: str) -> StreamingHttpResponse:
    for key, ref in subject.run.state.items():
        if key_handle(key) == handle:
            return _attachment(subject, slugify(key[:80]) or "value", _value_json(subject, ref, key))
    raise Http404("The run's state has no such key.")


def context(subject: Subject, query: QueryDict) -> StreamingHttpResponse:
    return _attachment(subject, "context", _value_json(subject, subject.run.context))


def step(subject: Subject, query: QueryDict, number: int) -> StreamingHttpResponse:
    return _attachment(subject, f"step-{number}", _branches_json(subject, subject.step(number), query))


def failures(subject: Subject, query: QueryDict, number: int) -> StreamingHttpResponse:
    step_run = subject.step(number)
    given_up = BranchStatus.SKIPPED if query.get("status") == BranchStatus.SKIPPED else BranchStatus.FAILED
    left = (info for info in _branches(subject, step_run, query, given_up) if not info.is_resolved)
    found = (FailedBranch(subject.run, step_run, info) for info in left)
    return csv_of(found, f"run-{subject.run.id}-step-{number}-{given_up}.csv")


def branch(subject: Subject, query: QueryDict, number: int, index: int) -> StreamingHttpResponse:
    step_run = subject.step(number)
    rows = branch_rows(step_run, among=[index]) if index <= LARGEST_INDEX else ()
    for info in _infos(subject, step_run, rows):
        return _attachment(subject, f"step-{number}-branch-{index}", _branch_json(subject, step_run, info))
    raise Http404("The step has no such branch.")


def _attachment(subject: Subject, name: str, pieces: Iterable[str]) -> StreamingHttpResponse:
    return attachment(pieces, f"run-{subject.run.id}-{name}.json", "application/json")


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


def _state_json(subject: Subject) -> Iterator[str]:
    yield "{"
    for position, (key, ref) in enumerate(subject.run.state.items()):
        yield f"{',' if position else ''}\n{json.dumps(key)}: "
        yield from _value_json(subject, ref, key)
    yield "\n}"


def _value_json(subject: Subject, ref: Ref, key: str = "") -> Iterable[str]:
    """A for_each's results come as the list of its branches, which need not be in memory at once."""
    values = values_of(subject.run, frozen=False)
    if is_secret(key := subject.keys.of_state(key)):
        return [_text(None, key)]
    if isinstance(ref, Aggregate):
        owner = Subject(ref.run_id)
        return _branches_json(owner, owner.step(ref.number), QueryDict())
    if length := refs.list_length(ref):
        element = values.item_texts(ref)
        return _array([_text(codec.decode(element(index)))] for index in range(length))
    return [_text(values.load(ref))]


def _infos(subject: Subject, step_run: StepRun, rows: Iterable[BranchRow]) -> Iterator[BranchInfo]:
    return branch_infos(subject.run, step_run, rows, subject.retries, MaskingLoader(read, subject.run.family))


def _branches(
    subject: Subject, step_run: StepRun, query: QueryDict, status: BranchStatus | None = None
) -> Iterator[BranchInfo]:
    """Those that the step's page lists for this query. `status` takes the place of the query's."""
    if not (form := BranchFilter(query)).is_valid():
        raise Http404("Branches cannot be filtered like that.")
    error_type, search = form.cleaned_data["error"], form.search(subject, step_run)
    status = BranchStatus.FAILED if error_type else status or form.cleaned_data["status"]
    groups = search.in_groups(_ROWS_AT_ONCE) if search else [None]
    rows = (row for indexes in groups for row in branch_rows(step_run, status, among=indexes))
    return _infos(subject, step_run, (row for row in rows if error_type in ("", row.error_type)))


def _branches_json(subject: Subject, step_run: StepRun, query: QueryDict) -> Iterator[str]:
    return _array(_branch_json(subject, step_run, info) for info in _branches(subject, step_run, query))


def _branch_json(subject: Subject, step_run: StepRun, info: BranchInfo) -> Iterator[str]:
    # Each is encoded alone, since a value may already be nested as deep as the codec allows.
    members = {
        "index": str(info.index),
        "status": json.dumps(info.status),
        "attempts": str(info.total_attempts),
        "item": _text(info.item, subject.keys.of_items(step_run)),
        "error_type": json.dumps(info.error_type),
        "error_message": json.dumps(info.error_message),
        "details": _text(info.details),
        "child_id": json.dumps(info.child_id),
        "retried": json.dumps(info.retried and asdict(info.retried)),
    }
    yield "{" + "".join(f'"{name}": {text}, ' for name, text in members.items()) + '"output": '
    has_output = info.status is BranchStatus.SUCCEEDED or info.output is not None
    yield from _output_pieces(info.output, subject.keys.of_outputs(step_run)) if has_output else ["null"]
    yield "}"
