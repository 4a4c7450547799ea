"""Rebuilding an item as the dataclass, named tuple or pydantic model that its handler's annotation names."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

from ..errors import DefinitionError, InvalidItem
from ..values.plain import from_pydantic

Rebuild = Callable[[Any], Any]
_PROBLEMS_NAMED = 5


def _annotation(function: Callable[..., Any], position: int) -> Any:
    """None if there is none, or if it names what only a type checker imports."""
    try:
        parameter = list(inspect.signature(function).parameters.values())[position]
        alone: Any = SimpleNamespace(__annotations__={"item": parameter.annotation})
        names = getattr(inspect.unwrap(function), "__globals__", {})
        return get_type_hints(alone, names, include_extras=True)["item"]
    except Exception:
        return None


def _names_a_record(annotation: Any) -> bool:
    kind = get_origin(annotation) or annotation
    if inspect.isclass(kind):
        is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
        if is_named_tuple or dataclasses.is_dataclass(kind) or issubclass(kind, from_pydantic("BaseModel")):
            return True
    return any(map(_names_a_record, get_args(annotation)))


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
        adapter = pydantic.TypeAdapter(annotation)
    except pydantic.PydanticUserError as error:
        raise DefinitionError(f"{where}, which pydantic cannot validate. {error.message}") from None

    def rebuild(item: Any) -> Any:
        try:
            # Not strictly, since a tuple or an enum is stored as a plainer value.
            return adapter.validate_python(item, strict=False, by_alias=True, by_name=True)
        except pydantic.ValidationError as error:
            # Its own message quotes the item, which must stay out of logs.
            problems = [f"{'.'.join(map(str, ('item', *one['loc'])))}: {one['msg']}" for one in error.errors()]
            raise InvalidItem("; ".join(problems[:_PROBLEMS_NAMED])) from None

    return rebuild
