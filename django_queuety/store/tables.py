"""Records to rows and back."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple, fields
from enum import StrEnum
from itertools import compress
from operator import attrgetter, ne
from typing import Any, Generic, NamedTuple, TypeVar

from queuety_celery.errors import UnreadableRun
from queuety_celery.records import (
    Attempt,
    BlockReason,
    BranchRow,
    BranchStatus,
    ChunkFailed,
    Deferred,
    Failed,
    Failure,
    FlowState,
    Hook,
    Outcome,
    PageRead,
    Pass,
    ProgressSample,
    Range,
    RangeState,
    Report,
    Rerun,
    Run,
    RunStatus,
    Share,
    Skipped,
    SourceState,
    StepRun,
    StepStatus,
    Stored,
    Succeeded,
    Superseded,
    Track,
)
from queuety_celery.values import refs

from .prepared import Frequent
from .session import Statement

R = TypeVar("R", Run, StepRun, Range, BranchRow, Share)


class Column(NamedTuple):
    """How a field that is not a plain value is stored."""

    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]


_to_json = json.JSONEncoder(separators=(",", ":")).encode
_REFS = Column(refs.dumps, refs.loads)
_BOOL = Column(bool, bool)
_NO_FLOW_STATE = FlowState()


def dump_flow_state(flow: FlowState) -> str:
    """Defaults are left out, so that older code can read whatever does not use what it lacks."""
    if flow is _NO_FLOW_STATE:
        return "{}"
    values = ((field.name, getattr(flow, field.name)) for field in fields(flow))
    return refs.dumps({name: value for name, value in values if value != getattr(_NO_FLOW_STATE, name)})


def _load_flow_state(text: str) -> FlowState:
    if text == "{}":
        return _NO_FLOW_STATE
    parts = json.loads(text)
    if parts.get("cleanup") is not None:
        parts["cleanup"] = tuple(Hook(Track(track), position) for track, position in parts["cleanup"])
    if rerun := parts.get("rerun"):
        parts["rerun"] = Rerun(*rerun)._replace(passes=tuple(map(Pass._make, Rerun(*rerun).passes)))
    parts["signals"] = refs.from_parsed(parts.get("signals", {}))
    parts["written"] = tuple(parts.get("written", ()))
    parts["ending"] = parts.get("ending") and RunStatus(parts["ending"])
    return FlowState(**parts)


def load_attempts(text: str) -> tuple[Attempt, ...]:
    return tuple([Attempt(*fields) for fields in json.loads(text)])


def dump_report(report: Report) -> str:
    """A line of JSON, and then a line for each output, which would grow if it were quoted."""
    outcomes: list[Any] = []
    outputs = []
    for outcome in report.outcomes:
        if isinstance(outcome, Succeeded):
            outputs.append(outcome.output)
            outcomes.append(["succeeded", outcome.branch])
        elif isinstance(outcome, Failed | ChunkFailed):
            outcomes.append([type(outcome).__name__.lower(), outcome.branch, astuple(outcome.failure), outcome.lost])
        else:
            outcomes.append([type(outcome).__name__.lower(), *outcome])
    # A stored success has its times in its row, or is to have none.
    timed = [one.branch for one in report.outcomes if type(one) is not Stored and one.branch in report.timings]
    timings = [(branch, *report.timings[branch]) for branch in timed]
    return "\n".join([_to_json([report.number, report.token, report.stalled, outcomes, timings]), *outputs])


def _load_report(text: str) -> Report:
    lines = iter(text.split("\n"))
    number, token, stalled, outcomes, timings = json.loads(next(lines))
    readers: dict[str, Callable[..., Outcome]] = {
        "succeeded": lambda branch: Succeeded(branch, next(lines)),
        "failed": lambda branch, failure, lost: Failed(branch, Failure(*failure), lost),
        "chunkfailed": lambda branch, failure, lost: ChunkFailed(branch, Failure(*failure), lost),
        "pageread": PageRead,
        "skipped": Skipped,
        "stored": Stored,
        "superseded": Superseded,
        "deferred": Deferred,
    }
    loaded = tuple([readers[kind](*rest) for kind, *rest in outcomes])
    return Report(number, token, loaded, stalled, timings={branch: (began, took) for branch, began, took in timings})


def _quoted(names: Sequence[str]) -> str:
    return '"' + '", "'.join(names) + '"'


class Table(Generic[R]):
    """Maps one kind of record to the table whose columns have its fields' names."""

    def __init__(self, name: str, record: type[R], key: Sequence[str], **converted: Column) -> None:
        self.name = name
        self._record: type[R] = record
        self._names = [field.name for field in fields(record)]
        self._converted = converted
        self._key = attrgetter(*key, key[0])  # the repeat makes it a tuple for any length
        self._where = " AND ".join(f'"{column}" = %s' for column in key)
        self._without_id = [column for column in self._names if column != "id"]
        self.snapshot: Callable[[R], tuple[Any, ...]] = attrgetter(*self._names)
        self.columns = _quoted(self._names)
        self.select = f"SELECT {self.columns} FROM {name}"

    def load(self, row: Sequence[Any]) -> R:
        values = dict(zip(self._names, row, strict=False))
        try:
            for name, column in self._converted.items():
                if values[name] is not None:
                    values[name] = column.load(values[name])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UnreadableRun(f"Its stored {name} cannot be read ({type(error).__name__}).") from error
        return self._record(**values)

    def copy(self, record: R) -> R:
        return self._record(**dict(zip(self._names, self.snapshot(record), strict=True)))

    def dump(self, name: str, value: Any) -> Any:
        return self._converted[name].dump(value) if name in self._converted and value is not None else value

    def _slot(self, name: str, value: Any, params: list[Any]) -> str:
        """psycopg parses a statement anew each time if it has over 50 parameters, so constants are spelt out."""
        if value is None:
            return "NULL"
        if isinstance(value, int) and 0 <= value <= 1:
            return str(value)
        if isinstance(value, StrEnum):
            return f"'{value}'"
        params.append(self._converted[name].dump(value) if name in self._converted else value)
        return "%s"

    def insert(self, *records: R) -> Statement:
        """The database chooses the ids unless the records have them."""
        names = self._names if getattr(records[0], "id", 0) else self._without_id
        if len(records) == 1:  # the database is quicker to parse it without the nulls
            names = [name for name in names if getattr(records[0], name) is not None]
        params: list[Any] = []
        rows = [", ".join([self._slot(name, getattr(record, name), params) for name in names]) for record in records]
        sql = f"INSERT INTO {self.name} ({_quoted(names)}) VALUES ({'), ('.join(rows)})"
        return Frequent(sql) if len(records) == 1 else sql, params

    def update(self, record: R, before: tuple[Any, ...]) -> Statement | None:
        """The statement that saves what has changed since the snapshot `before`."""
        params: list[Any] = []
        changed = compress(self._names, map(ne, before, self.snapshot(record)))
        assignments = [f'"{name}" = {self._slot(name, getattr(record, name), params)}' for name in changed]
        if not assignments:
            return None
        sql = Frequent(f"UPDATE {self.name} SET {', '.join(assignments)} WHERE {self._where}")
        return sql, [*params, *self._key(record)[:-1]]


RUNS = Table(
    "queuety_run",
    Run,
    ["id"],
    status=Column(str, RunStatus),
    state=_REFS,
    context=_REFS,
    flow=Column(dump_flow_state, _load_flow_state),
    tags=Column(_to_json, json.loads),
    has_shares=_BOOL,
    pruned=_BOOL,
)
STEPS = Table(
    "queuety_step",
    StepRun,
    ["run_id", "number"],
    track=Column(str, Track),
    status=Column(str, StepStatus),
    state=_REFS,
    writes=_REFS,
    items=_REFS,
    source=Column(lambda source: _to_json(asdict(source)), lambda text: SourceState(**json.loads(text))),
    keeps_results=_BOOL,
    opened=_BOOL,
    skipped_ahead=Column(_to_json, lambda text: tuple(json.loads(text))),
    reviving=_BOOL,
    is_limited=_BOOL,
    in_chunks=_BOOL,
    checkpoints=Column(_to_json, lambda text: tuple(map(ProgressSample._make, json.loads(text)))),
)
RANGES = Table(
    "queuety_range",
    Range,
    ["run_id", "step_number", "number"],
    state=Column(str, RangeState),
    listed=Column(_to_json, load_attempts),
    overdue=_BOOL,
    report=Column(dump_report, _load_report),
)
BRANCHES = Table(
    "queuety_branch",
    BranchRow,
    ["id"],
    status=Column(str, BranchStatus),
    waits_for=Column(str, BlockReason),
    isolated=_BOOL,
)
SHARES = Table("queuety_share", Share, ["run_id", "step_number"])
