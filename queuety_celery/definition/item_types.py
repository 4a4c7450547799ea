"""Giving a handler its item as the dataclass, named tuple or pydantic model that its annotation names.

An instance is put together from the values that its fields had, as `copy` does it, since its validators have had their
turn. Plain data is validated. So is an instance that cannot be put together, and then no value of it may change.
"""

import copy
import inspect
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from itertools import repeat
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from ..errors import DefinitionError, InvalidItem
from ..values import codec
from ..values.plain import from_pydantic
from ..values.shapes import Shape, field_names, is_model, members, private_defaults, tag_of

Rebuild = Callable[[str], Any]  # from an item's stored text
Path = tuple[Any, ...]
_PROBLEMS_NAMED = 5
_COLLECTIONS = (tuple, set, frozenset, Counter, OrderedDict)
# What pydantic may put into a message from the class. All else in an error's context may come from the item.
_DECLARED_CONTEXT = frozenset(
    {"gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern", "expected", "class_name"}
)


def _annotation(function: Callable[..., Any], position: int) -> Any:
    """None if there is none, or if it names what only a type checker imports."""
    try:
        parameter = list(inspect.signature(function).parameters.values())[position]
        alone: Any = SimpleNamespace(__annotations__={"item": parameter.annotation})
        names = getattr(inspect.unwrap(function), "__globals__", {})
        return get_type_hints(alone, names, include_extras=True)["item"]
    except Exception:
        return None


def _is_record(kind: Any) -> bool:
    return bool(inspect.isclass(kind)) and field_names(kind) is not None


def _names_a_record(annotation: Any) -> bool:
    return _is_record(get_origin(annotation) or annotation) or any(map(_names_a_record, get_args(annotation)))


def _fits(value: Any, annotation: Any) -> bool:
    """Whether it is sure to need no conversion."""
    if type(value) is annotation:
        return True
    kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if kind in (Union, UnionType, Annotated):
        return any(_fits(value, choice) for choice in (arguments[:1] if kind is Annotated else arguments))
    if not arguments or _is_record(kind):
        return _is_record(kind) and isinstance(value, kind)
    if not (type(value) in (dict, list, *_COLLECTIONS) and inspect.isclass(kind) and issubclass(type(value), kind)):
        return False
    if isinstance(value, dict):
        return all(map(_fits, value, repeat(arguments[0]))) and all(map(_fits, value.values(), repeat(arguments[-1])))
    if kind is tuple and arguments[-1] is not ...:
        return len(value) == len(arguments) and all(map(_fits, value, arguments))
    return all(map(_fits, value, repeat(arguments[0])))


def _leaves(schema: Any, key: object = None) -> Iterator[tuple[object, Any]]:
    """All that is in one of pydantic's schemas, each with the key that it is under."""
    if isinstance(schema, dict):
        for name, part in schema.items():
            if key == "fields":
                yield "name", name
            yield from _leaves(part, name)
    elif isinstance(schema, list | tuple):
        for part in schema:
            yield from _leaves(part, key)
    else:
        yield key, schema


def _subclasses(kind: Any) -> Iterator[type]:
    """The newest first, since `dataclass(slots=True)` leaves behind the class that it replaces."""
    for subclass in reversed(kind.__subclasses__()):
        yield subclass
        yield from _subclasses(subclass)


class _Fields(dict[str, Any]):
    """Stands for a dataclass or a model that has yet to be validated."""

    shape: Shape


class _Positions(list[Any]):
    """Stands for a named tuple that has yet to be validated."""


def _assembled(kind: Any, data: Any, shape: Shape) -> Any:
    if issubclass(kind, tuple):
        return tuple.__new__(kind, data)
    record = object.__new__(kind)
    if is_model(record):
        given = data.keys() - shape.get("unset", ())
        extra = {name: data.pop(name) for name in shape.get("extra", ())}
        private = copy.deepcopy(private_defaults(kind)) if kind.__private_attributes__ else None
        has_extra = extra or kind.model_config.get("extra") == "allow"
        state = {"__dict__": data, "__pydantic_fields_set__": given, "__pydantic_private__": private}
        record.__setstate__(state | {"__pydantic_extra__": extra if has_extra else None})
    else:
        for name, value in data.items():
            object.__setattr__(record, name, value)
    return record


@lru_cache(256)
def _adapter(kind: type) -> Any:
    return from_pydantic("TypeAdapter")(kind)


class _Rebuilder:
    """Owns the classes that one annotation leads to, which are all that an item can become. Any thread may call it."""

    def __init__(self, annotation: Any, adapter: Any) -> None:
        self._annotation = annotation
        self._adapter = adapter
        self._classes: dict[str, type | None] = {tag_of(kind): kind for kind in _COLLECTIONS}
        self._declared: set[object] = set()  # the names of fields, and their aliases
        self._records: set[type] = set()
        self._learn(adapter)

    def __call__(self, text: str) -> Any:
        shape, data = codec.decode_shaped(text)
        if "lost" in shape:
            raise InvalidItem(f"{shape['lost']}: its value cannot be stored, and no serializer gives it back unchanged")
        if not shape:
            return self._validated(self._adapter, data, "item")
        item, is_whole = self._built(shape, data, "item")
        return item if is_whole and _fits(item, self._annotation) else self._unchanged(self._adapter, item, "item")

    def _learn(self, adapter: Any) -> None:
        adapter.rebuild(raise_errors=False)  # a class may have deferred its schema
        for key, leaf in _leaves(adapter.core_schema):
            kind: Any = type(leaf) if isinstance(leaf, Enum) else leaf
            if _is_record(kind):
                self._records = self._records | {kind}
            if issubclass(type(kind), type):
                if self._classes.setdefault(tag_of(kind), kind) is not kind:
                    self._classes[tag_of(kind)] = None  # one function made both, so their tags are no guide
            elif key in ("name", "alias", "validation_alias") and isinstance(leaf, str):
                self._declared.add(leaf)

    def _class(self, tag: str) -> Any:
        """None for a class that is neither in the annotation nor a subclass that this process has already imported."""
        if tag not in self._classes:
            url = from_pydantic("AnyUrl")
            others = (kind for base in (*self._records, url) for kind in (base, *_subclasses(base)))
            if found := next((kind for kind in others if tag_of(kind) == tag), None):
                with suppress(from_pydantic("PydanticUserError")):
                    self._learn(_adapter(found))
                self._classes.setdefault(tag, found)
        return self._classes.get(tag)

    def _built(self, shape: Shape, data: Any, where: str) -> tuple[Any, bool]:
        """The value, and whether it is whole. If not, what it is in must be validated."""
        kind = self._class(shape["class"]) if "class" in shape else None
        if "of" in shape:
            data, is_whole = self._built(shape["of"], data, where)
            if kind and is_whole and (kind in _COLLECTIONS or issubclass(kind, (Enum, from_pydantic("AnyUrl")))):
                with suppress(ValueError):
                    return kind(data), True
            if "needed" in shape:
                raise InvalidItem(f"{where}: the handler's annotation has no class for its value")
            return data, is_whole and kind is None
        is_whole, is_record = "validate" not in shape, "class" in shape
        for key, part in shape.get("parts", {}).items():
            is_named = type(data) is list or key in self._declared or (is_record and key not in shape.get("extra", ()))
            data[key], is_part_whole = self._built(part, data[key], f"{where}.{key if is_named else '*'}")
            is_whole &= is_part_whole
        if keys := shape.get("keys"):
            data = {self._built(keys.get(key, {}), key, f"{where}.*")[0]: member for key, member in data.items()}
        if not is_record:
            return data, is_whole
        if kind is None:
            return self._stranger(shape, data, where), False
        return self._record(kind, shape, data, where, is_whole), True

    def _record(self, kind: type, shape: Shape, data: Any, where: str, is_whole: bool) -> Any:
        names = field_names(kind) or ()
        if type(data) is dict:  # a deploy may have removed a field, or added one
            data = {key: member for key, member in data.items() if key in names or key in shape.get("extra", ())}
        is_same_sort = issubclass(kind, tuple) == (type(data) is list)
        if is_whole and is_same_sort and len(data) == len(names) + len(shape.get("extra", ())):
            return _assembled(kind, data, shape)
        return self._unchanged(_adapter(kind), _stand_in(shape, data), where, kind)

    def _stranger(self, shape: Shape, data: Any, where: str) -> Any:
        """An instance of another class may become one of ours, if there is no doubt of which."""

        def could_be(kind: type) -> bool:
            names = field_names(kind) or ()
            return len(data) == len(names) if type(data) is list else data.keys() <= {*names, *shape.get("extra", ())}

        if len(names := sorted(kind.__name__ for kind in self._records if could_be(kind))) > 1:
            raise InvalidItem(f"{where}: it was dispatched as another class, and could be {' or '.join(names)}")
        return _stand_in(shape, data)

    def _unchanged(self, adapter: Any, given: Any, where: str, kind: type | None = None) -> Any:
        before = list(self._contents(given, where))  # validators may change it in place
        is_root = kind and issubclass(kind, from_pydantic("RootModel"))
        item = self._validated(adapter, given.get("root") if is_root else given, where, by_alias=not kind)
        after: dict[Path, Any] = {path: rest for path, _, _, *rest in self._contents(item, where)}
        for path, name, in_record, old, gist in before:
            new, new_gist = after.get(path, (None, ...))
            # What is in no record was plain data, and may have been converted or moved.
            is_compared = in_record and path[:-1] in after
            is_same = gist is new_gist or gist == new_gist or (gist != gist and new_gist != new_gist)
            is_recast = _is_record(type(old)) and path in after and type(new) is not type(old)
            if is_recast or type(new) in (_Fields, _Positions) or (is_compared and not is_same):
                raise InvalidItem(f"{name}: the handler would not get the value that was dispatched")
            if type(old) is _Fields and is_model(new):
                new.model_fields_set.difference_update(old.shape.get("unset", ()))
        return item

    def _contents(self, value: Any, where: str, path: Path = (), in_record: bool = False) -> Iterator[tuple[Any, ...]]:
        """For the value and all in it: path, name, whether it is in a record, itself, and what must not change."""
        is_record = type(value) in (_Fields, _Positions) or _is_record(type(value))
        gist = [len(value)] if isinstance(value, dict | list | tuple) else set(value) if type(value) is set else value
        yield path, where, in_record, value, _Fields if is_record else gist
        shape = value.shape if type(value) is _Fields else None
        for key, name, member in members(value):
            if not (shape and key in shape.get("dumped", ())):
                shown = key if key in self._declared or (shape and key not in shape.get("extra", ())) else name
                yield from self._contents(member, f"{where}.{shown}", (*path, key), in_record or is_record)

    def _validated(self, adapter: Any, item: Any, where: str, *, by_alias: bool = True) -> Any:
        try:
            # Not strictly, since a tuple or an enum is stored as a plainer value.
            return adapter.validate_python(item, strict=False, by_alias=by_alias, by_name=True)
        except from_pydantic("ValidationError") as error:
            problems = [f"{self._place(item, where, found['loc'])}: {_complaint(found)}" for found in error.errors()]
        # Not from pydantic's error, which quotes the item.
        raise InvalidItem("; ".join(list(dict.fromkeys(problems))[:_PROBLEMS_NAMED]))

    def _place(self, item: Any, where: str, location: Path) -> str:
        """Declared fields and positions in lists. Any other key is data, and so is the tag of a union."""
        for step in location:
            inside = {key: member for key, _, member in members(item)}
            if step in self._declared or (type(step) is int and isinstance(item, list | tuple)):
                where += f".{step}"
            elif step in inside:
                where += ".*"
            item = inside.get(step, item)
        return where


def _stand_in(shape: Shape, data: Any) -> Any:
    if type(data) is list:
        return _Positions(data)
    fields = _Fields(data)
    fields.shape = shape
    return fields


def _complaint(problem: Any) -> str:
    if "url" not in problem:  # which only pydantic's own kinds of error have
        return "a validator refused it"
    return str(problem["msg" if _DECLARED_CONTEXT.issuperset(problem.get("ctx", ())) else "type"])


@lru_cache(256)
def rebuilder(function: Callable[..., Any], position: int, *, of_chunk: bool) -> Rebuild | None:
    """For the parameter at `position`, or with `of_chunk` for its elements. None if items are to stay plain."""
    annotation = _annotation(function, position)
    if of_chunk:
        annotation = next(iter(get_args(annotation)), None)
    if not _names_a_record(annotation):
        return None
    where = f"{function.__qualname__} takes items of the type {getattr(annotation, '__name__', annotation)}"
    try:
        import pydantic
    except ImportError:
        raise DefinitionError(f'{where}, which pydantic rebuilds: pip install "queuety-celery[pydantic]".') from None
    try:
        return _Rebuilder(annotation, pydantic.TypeAdapter(annotation))
    except pydantic.PydanticUserError as error:
        raise DefinitionError(f"{where}, which pydantic cannot validate. {error.message}") from None
