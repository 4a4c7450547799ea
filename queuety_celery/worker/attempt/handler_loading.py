"""Importing the project's code for a step: its handler, its source and the middleware."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ... import threads
from ...backend import Rows, get_backend
from ...definition.handlers import Handler, function_at
from ...definition.item_types import Rebuild
from ...definition.overrides import steering_of
from ...definition.pending import Pending
from ...errors import InvalidItem, InvalidOutput
from ...records.branches import Attempt, Continued, Deferred, Failed, HandedOff, Outcome
from ...values import codec
from ...values.packing import Packer
from ...values.pages import Read
from ..failures.exception_reading import message_of, storable
from ..lease import Lease
from .task_calls import TaskCalls

T = TypeVar("T")


class HandlerMissing(Exception):
    """This worker cannot import the handler or a middleware."""


def _import(path: str, load: Callable[[], T]) -> T:
    try:
        return load()
    except Exception as error:
        problem = f"workers cannot import {path} ({type(error).__name__}: {message_of(error)})"
        raise HandlerMissing(storable(problem, 1000)) from error


def _load(handler: Handler) -> Callable[..., Any]:
    return _import(handler.dotted_path, handler.load)


def rows_of(handler: Handler, atomic: bool) -> Callable[[Any], Rows]:
    function = _load(handler)
    return lambda state: get_backend().rows(function(state), handler.name, atomic=atomic)


def _checked_row(typed: Rebuild | None, text: str) -> Any:
    if (row := codec.decode(text)).problem:
        raise InvalidItem(row.problem)
    return typed(text) if typed else row


def runs_on_loop(lease: Lease) -> bool:
    """A deploy may have changed the handler since the dispatch. One that is async only now is called as if plain.

    So is any under gevent, which then refuses its coroutine.
    """
    handler = lease.call.handler
    if not lease.range.has_branches or threads.is_green():
        return False
    return handler.is_async and not _import(handler.dotted_path, handler.has_become_plain)


def load_middleware() -> list[Callable[..., Any]]:
    return [_import(path, partial(pkgutil.resolve_name, path)) for path in get_backend().settings.middleware]


@dataclass(repr=False)
class Callee:
    """What the invocations of one handler in one step run share."""

    lease: Lease  # the first
    read: Read
    packer: Packer
    item_text: Callable[[int], str]
    outcome_of_error: Callable[[BaseException, Attempt], Failed | Deferred]  # it also logs the error

    def __post_init__(self) -> None:
        assignment, self.call = self.lease.assignment, self.lease.call
        self.step, self.family, self.spec = assignment.step, assignment.run.family, assignment.spec
        handler, source = self.call.handler, self.spec.source
        self._steering = steering_of(assignment.definition)
        self.rows = rows_of(source.read, self.spec.call_options(0).atomic) if source and source.of_rows else None
        self.rebuild = None if self.rows else _import(handler.dotted_path, handler.item_rebuilder)  # for typed items
        if source and source.of_csv:
            self.rebuild = partial(_checked_row, self.rebuild)
        if handler.is_task:  # its message has the item as it is stored, and its delivery makes the row or the object
            self.handler: Callable[..., Any] = TaskCalls(self.call, is_filled=bool(self.rows or self.rebuild))
            self.rows = self.rebuild = None
        else:
            self.handler = _load(handler)
        self.total = _load(source.total) if source and source.total else None
        options = self.call.options
        self.cost = _load(function_at(options.cost)) if options.cost and options.cost_limit else None

    def outcome_of(self, index: int, returned: Any) -> Outcome:
        if type(returned) is Continued:
            return returned
        if type(returned) is not Pending:
            return self.spec.pack(index, returned, self.packer, self._steering)
        if self.call.options.atomic:
            raise InvalidOutput("An atomic handler cannot return Pending, since its writes commit with its success.")
        return HandedOff(index, returned.seconds)
