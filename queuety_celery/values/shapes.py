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
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any
from uuid import UUID

from ..records.refs import digest
from .plain import Refused, from_pydantic, plain, simplify

Shape = dict[str, Any]
_ABSENT = object()  # the plain form of what a serializer has left out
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


def describe(value: Any, stored: Any, where: str = "item", above: tuple[int, ...] = ()) -> tuple[Shape, Any]:
    """Its shape, and its data as no serializer has seen it. `stored` is its plain form. Raises `Lost`, or `Refused`."""
    kind: Any = type(value)
    if kind in _SCALARS:
        return {}, value
    if isinstance(value, Iterator):  # making the plain form has used it up
        if type(stored) is not list or not _SCALARS.issuperset(map(type, stored)):
            raise Lost(where)
        return {"validate": 1}, stored
    if id(value) in above:
        raise Refused("contains itself")
    above = (*above, id(value))
    if kind in (dict, list) or field_names(kind) is not None:
        shape, data = _describe_members(value, stored, where, above)
        return shape | _describe_class(value, data), list(data.values()) if isinstance(value, list | tuple) else data
    simpler = plain(value)
    shape, data = describe(list(simpler) if isinstance(simpler, Iterator) else simpler, stored, where, above)
    is_needed = isinstance(value, (Enum, from_pydantic("AnyUrl"))) and value != simpler
    return {"class": tag_of(kind), "of": shape} | ({"needed": 1} if is_needed else {}), data


def _describe_members(value: Any, stored: Any, where: str, above: tuple[int, ...]) -> tuple[Shape, dict[Any, Any]]:
    shape: Shape = {}
    data = {}
    for key, name, member in members(value):
        if type(key) not in (str, int):
            key_shape, key = describe(key, _ABSENT, where, above)
            if type(key) not in (str, int):
                raise Refused("has a key that is no str or int")
            shape.setdefault("keys", {})[key] = key_shape
        dumped = stored if isinstance(value, from_pydantic("RootModel")) else _member(stored, key)
        try:
            part, data[key] = describe(member, dumped, f"{where}.{name}", above)
        except Refused:
            if not is_model(value):
                raise
            part, shape["validate"] = {}, 1
            if dumped is not _ABSENT and _survives_its_serializer(value, key, stored):
                data[key] = dumped
                shape.setdefault("dumped", []).append(key)
            elif key in value.model_fields_set:
                raise Lost(f"{where}.{name}") from None
        if part:
            shape.setdefault("parts", {})[key] = part
    return shape, data


def _describe_class(value: Any, data: dict[Any, Any]) -> Shape:
    if (names := field_names(value.__class__)) is None:
        return {}
    shape: Shape = {"class": tag_of(value.__class__), "validate": int(_has_other_attributes(value, names))}
    if is_model(value):
        shape["unset"] = [name for name in data if name not in value.model_fields_set]
        shape["extra"] = list(value.model_extra or ())
    return {key: found for key, found in shape.items() if found}


def _survives_its_serializer(model: Any, name: str, stored: Any) -> bool:
    """Only here is the value at hand to compare."""
    try:
        twin = model.model_validate(stored, strict=False, by_alias=False, by_name=True)
        return bool(getattr(twin, name) == getattr(model, name))
    except Exception:
        return False


def _member(stored: Any, key: Any) -> Any:
    try:
        return stored[key]
    except (LookupError, TypeError):
        return _ABSENT
