"""Handlers and sources: the shapes they may have, and how a worker finds one again by its import path."""

import inspect
import pkgutil
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias

from celery import current_app

from ..errors import DefinitionError
from . import options
from .functions import function_path, import_path, require_shape, require_signature
from .item_types import Rebuild, rebuilder

Output: TypeAlias = Mapping[str, Any] | Awaitable[Mapping[str, Any] | None] | None
SourcePage: TypeAlias = tuple[Iterable[Any], Any]


# The state is `Any` so that a handler may annotate it as a `TypedDict` of its own.
class Step(Protocol):
    """A class whose `handle` does the work of a step."""

    def handle(self, state: Any, /) -> Output: ...


class ForEachHandler(Protocol):
    """A class whose `handle_item` does the work of one branch."""

    def handle_item(self, state: Any, item: Any, index: int, /) -> Any: ...


class ChunkHandler(Protocol):
    """A class whose `handle_items` does the work of a chunk of branches."""

    def handle_items(self, state: Any, items: list[Any], /) -> Any: ...


class ForEachReducer(Protocol):
    """A class whose `reduce` sums up the result of a for_each."""

    def reduce(self, state: Any, for_each: Any, /) -> Output: ...


class TaskLike(Protocol):
    """A Celery task, or a signature of one."""

    def apply_async(self, *args: Any, **kwargs: Any) -> Any: ...


StepLike: TypeAlias = type[Step] | Callable[[Any], Output] | TaskLike
ForEachHandlerLike: TypeAlias = type[ForEachHandler] | Callable[[Any, Any, int], Any] | TaskLike
ChunkHandlerLike: TypeAlias = type[ChunkHandler] | Callable[[Any, list[Any]], Any]
ForEachReducerLike: TypeAlias = type[ForEachReducer] | Callable[[Any, Any], Output]

_PARAMETERS = {
    "handle": ("state",),
    "handle_item": ("state", "item", "index"),
    "handle_items": ("state", "items"),
    "reduce": ("state", "for_each"),
}
_ADVICE = {"handle_items": ", since the step has a chunk_size"}
_UNIMPLEMENTED = (Step.handle, ForEachHandler.handle_item, ChunkHandler.handle_items, ForEachReducer.reduce)


@dataclass(frozen=True, kw_only=True)
class Handler:
    """The import path and the shape of a user's function or class, or the name of a Celery task."""

    path: str  # "module:qualified.name", or the task's name
    method: str
    is_class: bool
    is_async: bool
    is_task: bool = False
    bound: str | None = None  # what a task's signature adds to the call, or a function's first argument
    is_recorded: bool = False  # its messages were made with the run, and `bound` is the digest of their pages

    @property
    def name(self) -> str:
        return self.path.rpartition(":")[2].rpartition(".")[2]

    @property
    def dotted_path(self) -> str:
        return self.path.replace(":", ".")

    def load(self) -> Callable[..., Any]:
        """Import it afresh, so that a deploy or `mock.patch` takes effect."""
        target: Callable[..., Any] = self._target()
        # A mock that stands for a class is neither a class nor a function.
        if inspect.isclass(target) or (self.is_class and not inspect.isfunction(target)):
            method = self.method
            return lambda *arguments: getattr(target(), method)(*arguments)
        return target if self.bound is None else partial(target, self.bound)

    def _target(self) -> Any:
        return current_app.tasks[self.path] if self.is_task else pkgutil.resolve_name(self.path)

    def item_rebuilder(self) -> Rebuild | None:
        is_known = not self.is_task or self.path in current_app.tasks
        if not (is_known and self.method in ("handle_item", "handle_items")):
            return None
        function = target = self._target()
        position = 1
        if self.is_task:
            function, position = target.run, 0
        elif inspect.isclass(target):
            function = getattr(target, self.method, None)
            position += inspect.isfunction(inspect.getattr_static(target, self.method, None))
        return rebuilder(function, position, of_chunk=self.method == "handle_items")

    def has_become_plain(self) -> bool:
        """Whether what is now at its path is an ordinary function or method, and not an async one."""
        target = pkgutil.resolve_name(self.path)
        function = getattr(target, self.method, None) if inspect.isclass(target) else target
        return inspect.isfunction(function) and not inspect.iscoroutinefunction(function)


@dataclass(frozen=True, kw_only=True)
class Source:
    """What `paged` and `rows` make. With `of_rows`, `read` gives a queryset, which the backend knows how to page."""

    read: Handler
    total: Handler | None = None
    of_rows: bool = False
    of_csv: bool = False  # its items are `CsvRow`s


def paged(
    fn: Callable[[Any, Any], SourcePage | Awaitable[SourcePage]],
    *,
    total: Callable[[Any], int | None] | None = None,
) -> Source:
    """A source whose `fn(state, cursor)` returns a page's items and the next cursor, or None in its place at the end.

    The first cursor is None. `total(state)` may estimate the number of items.
    """
    path = function_path(fn, "state", "cursor", may_be_async=True)
    read = function_at(path, is_async=inspect.iscoroutinefunction(fn))
    return Source(read=read, total=None if total is None else plain_function(total))


def plain_function(fn: Callable[[Any], object]) -> Handler:
    return function_at(function_path(fn, "state"))


def function_at(path: str, *, is_async: bool = False) -> Handler:
    return Handler(path=path, method="", is_class=False, is_async=is_async)


def describe(target: Any, method: str) -> tuple[Handler, dict[str, Any]]:
    """Check a user's class or function, and give its description and its `config()`."""
    path = import_path(target)
    name = target.__qualname__
    is_class = inspect.isclass(target)
    function, config = target, {}
    if is_class:
        require_signature(target, (), f"{name} is made anew for each call, so __init__ must need no arguments.")
        if getattr(target, method, None) in (None, *_UNIMPLEMENTED):
            raise DefinitionError(f"{name} needs a method {method}(self, {', '.join(_PARAMETERS[method])}).")
        function = getattr(target, method)
        config = _config(target)
    takes_self = is_class and inspect.isfunction(inspect.getattr_static(target, method))
    parameters = ("self",) * takes_self + _PARAMETERS[method]
    shown = f"{name}.{method}" if is_class else name
    require_shape(function, parameters, shown, _ADVICE.get(method, ""))
    return Handler(path=path, method=method, is_class=is_class, is_async=inspect.iscoroutinefunction(function)), config


def _config(handler_class: Any) -> dict[str, Any]:
    if not hasattr(handler_class, "config"):
        return {}
    where = f"{handler_class.__qualname__}.config()"
    config = handler_class().config() if callable(handler_class.config) else None
    if not isinstance(config, Mapping):
        raise DefinitionError(f"{where} must be a method that returns a dict of options.")
    return options.checked(config, where)
