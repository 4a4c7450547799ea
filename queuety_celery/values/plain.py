"""The plain value that stands for a value of another type. One that would lose something on the way is refused."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, MappingView
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial, singledispatch
from typing import Any
from uuid import UUID

from .frozen import FrozenDict, FrozenList, FrozenRow


class Refused(Exception):
    """Unwinds the walk over a value, collecting the path to the part at fault."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path: list[object] = []


def _refusal(value: object, problem: str) -> Refused:
    kind = type(value).__name__
    return Refused(f"is {'an' if kind[0] in 'AEIOaeio' else 'a'} {kind}{problem}")


def plain(value: Any) -> Any:
    """A value one step nearer to what the codec writes. A collection becomes a dict, a list or an iterator."""
    if isinstance(value, Enum):
        return value.value
    return _from_numpy(value) if is_numpy_scalar(value) else simplify(value)


@singledispatch
def simplify(value: Any) -> Any:
    """The rule for each type. The Django app registers its own types here."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, from_pydantic("BaseModel")):
        return value.model_dump(by_alias=False, round_trip=True)
    if isinstance(value, from_pydantic("AnyUrl")):
        return str(value)
    fix = "pass its primary key" if hasattr(value, "pk") else "convert it to a dict, list, str or number"
    raise _refusal(value, f": {fix}")


def from_pydantic(name: str) -> Any:
    """One of its classes, for `isinstance`. There can be no instance unless the project has imported it."""
    return getattr(sys.modules.get("pydantic"), name, ())


def is_numpy_scalar(value: object) -> bool:
    # There can be none unless the project has imported NumPy.
    return isinstance(value, getattr(sys.modules.get("numpy"), "generic", ()))


def _from_numpy(value: Any) -> Any:
    kind = value.dtype.kind
    if kind in "Mm":  # datetime64, timedelta64
        if value != value:
            return None
        # item() gives a bare count for what Python's types cannot hold, which includes any time in nanoseconds.
        if isinstance(item := value.item(), int) and value.dtype.name.endswith("s]"):
            in_microseconds = value.astype(f"{kind}8[us]")
            item = in_microseconds.item() if in_microseconds == value else item
        if isinstance(item, int):
            raise _refusal(value, " that Python's own types cannot hold exactly: round it, or convert it to a str")
        return item
    if kind == "f":
        if float(value) != value and value == value:
            raise _refusal(value, " with more digits than a float has: convert it to a float or a str")
        return float(value)
    return simplify(value) if kind == "c" else value.item()


def _check_attributes(value: Any, base: type) -> None:
    """Refuse an instance of a subclass that has attributes of its own."""
    state: Any = object.__getstate__(value)
    if state is None or getattr(value, "__dict__", None) is value:  # a dict whose keys double as attributes
        return
    parts = state if isinstance(state, tuple) else (state,)  # a pair if it has slots
    names = [name for part in parts if part for name in part if part[name] is not None and not hasattr(base, name)]
    if names and not _pickles_as(value, base):
        problem = f", and a plain {base.__name__} would lose its attribute {names[0]!r}: convert it yourself"
        raise _refusal(value, problem)


def _pickles_as(value: Any, base: type) -> bool:
    """By this a class says that its attributes are no part of its value, as Django REST framework's results do."""
    try:
        return value.__reduce__()[0] is base
    except Exception:
        return False


def _without_attributes(base: type, convert: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is not base:
        _check_attributes(value, base)
    return convert(value)


def _exact_time(convert: Callable[[Any], Any], value: Any) -> Any:
    if value != value:  # pandas' NaT, which stands for a missing value
        return None
    converted = convert(value)
    if value != converted:
        problem = f" that a plain {type(converted).__name__} cannot hold exactly: round it, or convert it to a str"
        raise _refusal(value, problem)
    return converted


def _from_mapping(value: Mapping[Any, Any]) -> dict[Any, Any]:
    pairs = list(value.items())
    converted = dict(pairs)
    # The mappings of web frameworks can hold several values for a key. Some list them all; others show only one.
    get_all = getattr(type(value), "getlist", None) or getattr(type(value), "get_list", None)
    hides_values = get_all and any(len(held := get_all(value, key)) > 1 and shown in held for key, shown in pairs)
    if hides_values or len(converted) < len(pairs):
        raise _refusal(value, " with several values for one key: convert it to a dict of lists")
    if isinstance(value, dict) and not get_all:  # other mappings keep their contents in attributes
        _check_attributes(value, dict)
    return converted


def _in_stable_order(values: Iterable[Any]) -> list[Any]:
    # A set's own order changes from process to process, which would defeat idempotency keys.
    try:
        return sorted(values)
    except TypeError:
        return sorted(values, key=repr)


# These call the base's methods, because a subclass may have its own way to print or convert itself.
_TO_BASE: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: lambda value: bytes(memoryview(value)),
    bytearray: bytes,
    Decimal: Decimal,
    UUID: lambda value: UUID(int=value.int),
    datetime: partial(_exact_time, lambda value: datetime.combine(datetime.date(value), datetime.timetz(value))),
    date: partial(_exact_time, lambda value: date.fromordinal(date.toordinal(value))),
    time: partial(_exact_time, lambda value: datetime.combine(date.min, value).timetz()),
    timedelta: partial(_exact_time, lambda value: timedelta.__add__(timedelta(), value)),
    list: iter,
    tuple: iter,
    set: _in_stable_order,
    frozenset: _in_stable_order,
}
for _base, _convert in _TO_BASE.items():
    simplify.register(_base, partial(_without_attributes, _base, _convert))
simplify.register(Mapping, _from_mapping)
simplify.register(FrozenDict, dict)
simplify.register(FrozenRow, FrozenRow.thawed)
simplify.register(memoryview, bytes)
for _base in (FrozenList, range, MappingView):
    simplify.register(_base, iter)
