"""What the plain form of an item leaves out: the class of each record in it, and the values that its fields really had.

A record is a dataclass, a named tuple or a pydantic model. A shape is a dict, and is empty for plain data. Its keys are
part of the stored format:

    class       the tag of the value's class
    of          for a class that is no record, the shape of the plain value that stands for it
    needed      that plain value is not equal to it
    parts, keys the shapes of its members and of its keys, by key or position
    unset, extra    a model's fields that were not given, and those that its class does not declare
    dumped      a model's fields that are stored as their serializers gave them
    validate    only validation can make it, as when it has attributes besides its fields
    lost        in place of all these, the field whose value could not be stored
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, reduce
from operator import getitem
from typing import Any
from uuid import UUID

from ..records.refs import digest
from .plain import Refused, from_pydantic, plain, simplify

Shape = dict[str, Any]
Path = tuple[Any, ...]
_SCALARS = frozenset({type(None), bool, int, float, str, bytes, datetime, date, time, timedelta, Decimal, UUID})


class Lost(Exception):
    """The field of this name has a value that cannot be stored."""


@lru_cache(1024)
def tag_of(kind: Any) -> str:
    """A reader can only compare it with the tags of classes that it already has."""
    return digest(kind.__module__, kind.__qualname__)[:10]


@lru_cache(1024)
def field_names(kind: Any) -> tuple[str, ...] | None:
    """None if the class is no record."""
    if issubclass(kind, tuple):
        return getattr(kind, "_fields", None)
    if simplify.dispatch(kind) is not simplify.dispatch(object):  # it is stored as its base type
        return None
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return tuple(kind.model_fields) if issubclass(kind, from_pydantic("BaseModel")) else None


def is_model(value: object) -> bool:
    return isinstance(value, from_pydantic("BaseModel"))


def members(value: Any) -> Iterator[tuple[Any, str, Any]]:
    """The key of each member, a name for it that gives no data away, and its value."""
    names = field_names(value.__class__)
    if isinstance(value, dict):
        yield from ((key, "*", member) for key, member in value.items())
    elif isinstance(value, list | tuple):
        yield from ((at, names[at] if names else str(at), member) for at, member in enumerate(value))
    elif is_model(value):
        yield from ((name, name, vars(value)[name]) for name in names or () if name in vars(value))
        yield from members(value.model_extra or {})
    else:
        yield from ((name, name, getattr(value, name, None)) for name in names or ())


def private_defaults(model: Any) -> dict[str, Any]:
    undefined = from_pydantic("PrivateAttr")().default
    return {name: held.default for name, held in model.__private_attributes__.items() if held.default is not undefined}


def _has_other_attributes(record: Any, names: tuple[str, ...]) -> bool:
    if is_model(record) and (private := record.__pydantic_private__) and private != private_defaults(record):
        return True
    others = getattr(record, "__dict__", {}).keys() - names
    # A cached property makes its value again.
    return any(name[:2] != "__" and not hasattr(getattr(type(record), name, None), "__get__") for name in others)


class Describer:
    """Describes one item, whose plain form `load_plain` gives."""

    def __init__(self, load_plain: Callable[[], Any]) -> None:
        self.met_model = False  # if not, the data is the same as the plain form
        self._load_plain = load_plain
        self._above: set[int] = set()

    def describe(self, value: Any, path: Path = (), where: str = "item") -> tuple[Shape, Any]:
        """Its shape, and its data as no serializer has seen it. Raises `Lost`, or `Refused`."""
        kind: Any = type(value)
        if kind in _SCALARS:
            return {}, value
        if isinstance(value, Iterator):  # making the plain form has used it up
            data = self._plain_at(path, where)
            if type(data) is not list or not _SCALARS.issuperset(map(type, data)):
                raise Lost(where)
            return {"validate": 1}, data
        if id(value) in self._above:
            raise Refused("contains itself")
        self._above.add(id(value))
        try:
            if kind in (dict, list) or field_names(kind) is not None:
                return self._with_members(value, path, where)
            simpler = plain(value)
            shape, data = self.describe(list(simpler) if isinstance(simpler, Iterator) else simpler, path, where)
            is_needed = isinstance(value, (Enum, from_pydantic("AnyUrl"))) and value != simpler
            return {"class": tag_of(kind), "of": shape} | ({"needed": 1} if is_needed else {}), data
        finally:
            self._above.remove(id(value))

    def _with_members(self, value: Any, path: Path, where: str) -> tuple[Shape, Any]:
        shape: Shape = {}
        data = {}
        for key, name, member in members(value):
            if type(key) not in (str, int):
                key_shape, key = self.describe(key, path, where)
                if type(key) not in (str, int):
                    raise Refused("has a key that is no str or int")
                shape.setdefault("keys", {})[key] = key_shape
            if type(member) in _SCALARS:
                data[key] = member
                continue
            inside = path if isinstance(value, from_pydantic("RootModel")) else (*path, key)
            try:
                part, data[key] = self.describe(member, inside, f"{where}.{name}")
            except Refused:
                if not is_model(value):
                    raise
                part, shape["validate"] = {}, 1
                if self._survives_its_serializer(value, key, path):
                    data[key] = self._plain_at(inside, f"{where}.{name}")
                    shape.setdefault("dumped", []).append(key)
                elif key in value.model_fields_set:
                    raise Lost(f"{where}.{name}") from None
            if part:
                shape.setdefault("parts", {})[key] = part
        if (names := field_names(value.__class__)) is not None:
            shape["class"] = tag_of(value.__class__)
            if _has_other_attributes(value, names):
                shape["validate"] = 1
        if is_model(value):
            self.met_model = True
            unset = [name for name in data if name not in value.model_fields_set]
            shape |= {key: found for key, found in (("unset", unset), ("extra", [*(value.model_extra or ())])) if found}
        return shape, list(data.values()) if isinstance(value, list | tuple) else data

    def _survives_its_serializer(self, model: Any, name: str, path: Path) -> bool:
        """Only here is the value at hand to compare."""
        with suppress(Exception):
            dumped = self._plain_at(path, "")
            if name in model.model_fields_set or name in dumped:
                twin = model.model_validate(dumped, strict=False, by_alias=False, by_name=True)
                return bool(getattr(twin, name) == getattr(model, name))
        return False

    def _plain_at(self, path: Path, where: str) -> Any:
        try:
            return reduce(getitem, path, self._load_plain())
        except (LookupError, TypeError):
            raise Lost(where) from None
