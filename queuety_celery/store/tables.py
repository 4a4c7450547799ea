"""Records to rows and back."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from enum import EnumType, StrEnum
from itertools import compress
from operator import attrgetter, ne
from typing import Any, Generic, NamedTuple, TypeVar, get_args

from ..errors import UnreadableRun
from ..records import refs
from ..records.branches import BranchRow
from ..records.limits import Share
from ..records.outages import Streak
from ..records.runs import FlowState, Hook, Pass, ProgressSample, Rerun, Run, RunStatus, StepRun, Track
from ..records.sources import SourceState
from .session import Frequent, Statement

R = TypeVar("R", Run, StepRun, BranchRow, Share)


class Column(NamedTuple):
    """How a field that is not a plain value is stored."""

    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]


# The fields whose columns have an older name.
_RENAMED = {
    "retried_run_id": "source_id",
    "result_sync_due": "report_due",
    "generation": "group_id",
    "held_until": "quiet_until",
    "taken_ahead": "skipped_ahead",
}
DAMAGE = (ValueError, LookupError, TypeError, AttributeError)  # what reading a damaged or newer value may raise
to_json = json.JSONEncoder(separators=(",", ":")).encode
_REFS = Column(refs.dumps, refs.loads)
_NO_FLOW_STATE = FlowState()


def dump_flow_state(flow: FlowState) -> str:
    """Defaults are left out, so that older code can read whatever does not use what it lacks."""
    values = ((field.name, getattr(flow, field.name)) for field in fields(flow))
    return refs.dumps({name: value for name, value in values if value != getattr(_NO_FLOW_STATE, name)})


def _load_flow_state(text: str) -> FlowState:
    parts = json.loads(text)
    if parts.get("cleanup") is not None:
        parts["cleanup"] = tuple(Hook(Track(track), position) for track, position in parts["cleanup"])
    if rerun := parts.get("rerun"):
        parts["rerun"] = Rerun(*rerun)._replace(passes=tuple(map(Pass._make, Rerun(*rerun).passes)))
    parts["signals"] = refs.from_parsed(parts.get("signals", {}))
    parts["written"] = tuple(parts.get("written", ()))
    parts["ending"] = parts.get("ending") and RunStatus(parts["ending"])
    return FlowState(**parts)


def _load_streak(text: str) -> Streak:
    parts = json.loads(text)
    return Streak(**parts | {"suspects": tuple(map(tuple, parts["suspects"])), "error_types": (*parts["error_types"],)})


def unreadable(name: str, error: Exception) -> UnreadableRun:
    return UnreadableRun(f"Its stored {name} cannot be read ({type(error).__name__}).")


def _column_names(record: Any) -> dict[str, str]:
    return {field.name: f'"{_RENAMED.get(field.name, field.name)}"' for field in fields(record)}


def _plain_columns(record: Any) -> dict[str, Column]:
    """Drivers give enums and booleans back as plain texts and numbers."""
    kinds = {field.name: (*get_args(field.type), field.type)[0] for field in fields(record)}
    return {name: Column(str, kind) for name, kind in kinds.items() if isinstance(kind, EnumType) or kind is bool}


class Table(Generic[R]):
    """Maps one kind of record to the table that has a column for each of its fields."""

    def __init__(self, name: str, record: type[R], key: Sequence[str], **converted: Column) -> None:
        self.name = name
        self._record: type[R] = record
        self._columns: dict[str, str] = _column_names(record)
        self._converted: dict[str, Column] = _plain_columns(record) | converted
        self._key = key
        self._where = " AND ".join(f"{self._columns[name]} = %s" for name in key)
        self.snapshot: Callable[[R], tuple[Any, ...]] = attrgetter(*self._columns)
        self.columns = ", ".join(self._columns.values())
        self.select = f"SELECT {self.columns} FROM {name}"

    def load(self, row: Sequence[Any]) -> R:
        values = dict(zip(self._columns, row, strict=False))
        try:
            for name, column in self._converted.items():
                if values[name] is not None:
                    values[name] = column.load(values[name])
        except DAMAGE as error:
            raise unreadable(name, error) from error
        return self._record(**values)

    def _sql_of(self, record: R, name: str, params: list[Any]) -> str:
        """psycopg parses a statement anew each time if it has over 50 parameters, so constants are spelt out."""
        if (value := getattr(record, name)) is None:
            return "NULL"
        if isinstance(value, int) and 0 <= value <= 1:
            return str(value)
        if isinstance(value, StrEnum):
            return f"'{value}'"
        params.append(self._converted[name].dump(value) if name in self._converted else value)
        return "%s"

    def insert(self, record: R) -> Statement:
        """The database chooses the id."""
        params: list[Any] = []
        names = [name for name in self._columns if name != "id" and getattr(record, name) is not None]
        values = ", ".join([self._sql_of(record, name, params) for name in names])
        columns = ", ".join(map(self._columns.__getitem__, names))
        return Frequent(f"INSERT INTO {self.name} ({columns}) VALUES ({values})"), params

    def update(self, record: R, before: tuple[Any, ...]) -> Statement | None:
        """The statement that saves what has changed since the snapshot `before`."""
        params: list[Any] = []
        changed = compress(self._columns, map(ne, before, self.snapshot(record)))
        if not (assignments := [f"{self._columns[name]} = {self._sql_of(record, name, params)}" for name in changed]):
            return None
        sql = Frequent(f"UPDATE {self.name} SET {', '.join(assignments)} WHERE {self._where}")
        return sql, [*params, *(getattr(record, name) for name in self._key)]


RUNS = Table(
    "queuety_run",
    Run,
    ["id"],
    state=_REFS,
    context=_REFS,
    flow=Column(dump_flow_state, _load_flow_state),
    tags=Column(to_json, json.loads),
)
STEPS = Table(
    "queuety_step",
    StepRun,
    ["run_id", "number"],
    state=_REFS,
    writes=_REFS,
    items=_REFS,
    source=Column(lambda source: to_json(asdict(source)), lambda text: SourceState(**json.loads(text))),
    streak=Column(lambda streak: to_json(asdict(streak)), _load_streak),
    taken_ahead=Column(to_json, lambda text: tuple(json.loads(text))),
    checkpoints=Column(to_json, lambda text: tuple(map(ProgressSample._make, json.loads(text)))),
)
BRANCHES = Table("queuety_branch", BranchRow, ["id"])
SHARES = Table("queuety_share", Share, ["run_id", "step_number"])
