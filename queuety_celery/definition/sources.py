"""Sources: inputs of a for_each that are read a page at a time, while its branches already run."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..errors import DefinitionError
from .handlers import Handler, describe_function

SourcePage: TypeAlias = tuple[Iterable[Any], Any]


@dataclass(frozen=True, kw_only=True)
class Source:
    """What `paged` and `rows` make. With `of_rows`, `read` gives a queryset, which the backend knows how to page."""

    read: Handler
    total: Handler | None = None
    of_rows: bool = False

    @property
    def handlers(self) -> list[Handler]:
        return [self.read, self.total] if self.total else [self.read]


def paged(
    fn: Callable[[Any, Any], SourcePage | Awaitable[SourcePage]],
    *,
    total: Callable[[Any], int | None] | None = None,
) -> Source:
    """A source whose `fn(state, cursor)` returns a page's items and the next cursor, or None in its place at the end.

    The first cursor is None. `total(state)` may estimate the number of items.
    """
    return Source(read=describe_function(fn, "state", "cursor"), total=None if total is None else plain_function(total))


def plain_function(fn: Callable[[Any], object]) -> Handler:
    handler = describe_function(fn, "state")
    if handler.is_async:
        raise DefinitionError(f"{handler.name} must be a plain def, not an async one.")
    return handler
