"""Records to rows and back."""

import json
from collections.abc import Callable, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

from queuety_celery.records import (
    BranchRow,
    BranchStatus,
    Budget,
    Claim,
    Held,
    Journey,
    Message,
    Run,
    RunStatus,
    StepStatus,
    Stop,
    Track,
    Visit,
)
from queuety_celery.values import refs

from .session import Statement

R = TypeVar("R", Run, Visit, Claim, Budget, BranchRow)


class Column(NamedTuple):
    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]


_to_json = json.JSONEncoder(separators=(",", ":")).encode
_REFS = Column(refs.dumps, refs.loads)
_BOOL = Column(bool, bool)
_NO_JOURNEY = Journey()


def _dump_journey(journey: Journey) -> str:
    if journey == _NO_JOURNEY:
        return "{}"
    return refs.dumps({field.name: getattr(journey, field.name) for field in fields(journey)})


def _load_journey(text: str) -> Journey:
    if text == "{}":
        return _NO_JOURNEY
    parts = json.loads(text)
    if parts["cleanup"] is not None:
        parts["cleanup"] = tuple(Stop(Track(track), position) for track, position in parts["cleanup"])
    parts["signals"] = refs.from_parsed(parts["signals"])
    parts["written"] = tuple(parts["written"])
    parts["ending"] = parts["ending"] and RunStatus(parts["ending"])
    return Journey(**parts)


def _dump_held(held: tuple[Held, ...]) -> str:
    # A branch that has never been taken before needs only its index.
    return _to_json([one if one.has_row else one.branch for one in held])


def _load_held(text: str) -> tuple[Held, ...]:
    return tuple([Held(one) if type(one) is int else Held(*one) for one in json.loads(text)])


def _quoted(names: Sequence[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


class Table(Generic[R]):
    def __init__(self, name: str, record: type[R], key: Sequence[str], **converted: Column) -> None:
        self.name = name
        self._record: type[R] = record
        self._names = [field.name for field in fields(record)]
        self._converted = converted
        self._key = attrgetter(*key, key[0])  # the repeat makes it a tuple for any length
        self._where = " AND ".join(f'"{column}" = %s' for column in key)
        self._inserted = [column for column in self._names if column != "id"]
        self.snapshot: Callable[[R], tuple[Any, ...]] = attrgetter(*self._names)
        self.columns = _quoted(self._names)
        self.select = f"SELECT {self.columns} FROM {name}"
        self._insert_into = f"INSERT INTO {name} ({_quoted(self._inserted)})"

    def load(self, row: Sequence[Any]) -> R:
        values = dict(zip(self._names, row, strict=False))
        for name, column in self._converted.items():
            if values[name] is not None:
                values[name] = column.load(values[name])
        return self._record(**values)

    def dump(self, name: str, value: Any) -> Any:
        return self._converted[name].dump(value) if name in self._converted and value is not None else value

    def insert(self, record: R, suffix: str = "") -> Statement:
        # psycopg parses a statement anew each time if it has over 50 parameters, so blanks are spelt out.
        slots, params = [], []
        for name in self._inserted:
            value = getattr(record, name)
            if value is None or value is False or (type(value) is int and not value):
                slots.append("NULL" if value is None else str(value))
            else:
                slots.append("%s")
                params.append(self.dump(name, value))
        return f"{self._insert_into} VALUES ({', '.join(slots)}) {suffix}", params

    def update(self, record: R, before: tuple[Any, ...]) -> Statement | None:
        """The statement that saves what has changed since the snapshot `before`."""
        changed = [
            (name, new) for name, old, new in zip(self._names, before, self.snapshot(record), strict=True) if old != new
        ]
        if not changed:
            return None
        assignments = ", ".join([f'"{name}" = %s' for name, _ in changed])
        params: list[Any] = [self.dump(name, value) for name, value in changed]
        return f"UPDATE {self.name} SET {assignments} WHERE {self._where}", [*params, *self._key(record)[:-1]]


RUNS = Table(
    "queuety_run",
    Run,
    ["id"],
    status=Column(str, RunStatus),
    state=_REFS,
    context=_REFS,
    journey=Column(_dump_journey, _load_journey),
    pruned=_BOOL,
)
VISITS = Table(
    "queuety_step",
    Visit,
    ["run_id", "number"],
    track=Column(str, Track),
    status=Column(str, StepStatus),
    state=_REFS,
    writes=_REFS,
    items=_REFS,
    opened=_BOOL,
    reviving=_BOOL,
    messages=Column(_to_json, lambda text: tuple([Message(*parts) for parts in json.loads(text)])),
)
CLAIMS = Table("queuety_claim", Claim, ["token"], held=Column(_dump_held, _load_held), overdue=_BOOL)
BUDGETS = Table("queuety_budget", Budget, ["key"])
BRANCHES = Table("queuety_branch", BranchRow, ["id"], status=Column(str, BranchStatus), alone=_BOOL)
