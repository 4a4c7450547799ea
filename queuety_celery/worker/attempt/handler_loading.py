"""Importing the project's code for a step: its handler, its source and the middleware."""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ...backend import Rows, get_backend
from ...definition.handlers import Handler
from ...definition.overrides import from_output
from ...definition.steps import Steering
from ...records import Attempt, Deferred, Failed
from ...values.packing import Packer
from ...values.pages import Read
from ..failures.exception_reading import message_of, storable
from ..lease import Lease
from .invocations import Callee
from .task_runner import TaskRunner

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


def _rows_of(handler: Handler, *, atomic: bool) -> Callable[[Any], Rows]:
    function = _load(handler)
    return lambda state: get_backend().rows(function(state), handler.name, atomic=atomic)


def runs_on_loop(lease: Lease) -> bool:
    """A deploy may have changed the handler since the dispatch. One that is async only now is called as if plain."""
    handler = lease.call.handler
    return handler.is_async and not (lease.range.is_read or _import(handler.dotted_path, handler.has_become_plain))


def load_middleware() -> list[Callable[..., Any]]:
    return [_import(path, partial(pkgutil.resolve_name, path)) for path in get_backend().settings.middleware]


def load_callee(
    lease: Lease,
    read: Read,
    packer: Packer,
    item_text: Callable[[int], str],
    outcome_of_error: Callable[[BaseException, Attempt], Failed | Deferred],
) -> Callee:
    spec, definition, handler = lease.assignment.spec, lease.assignment.definition, lease.call.handler
    function, source = _load(handler), spec.source
    of_rows = bool(source and source.of_rows)
    return Callee(
        step=lease.assignment.step,
        family=lease.assignment.run.family,
        read=read,
        spec=spec,
        call=lease.call,
        handler=TaskRunner(handler, spec) if handler.is_task else function,
        packer=packer,
        steering=Steering(definition.positions, partial(from_output, definition)),
        item_text=item_text,
        rebuild=None if of_rows else _import(handler.dotted_path, handler.item_rebuilder),
        rows=_rows_of(source.read, atomic=spec.call_options(0).atomic) if source and of_rows else None,
        total=_load(source.total) if source and source.total else None,
        outcome_of_error=outcome_of_error,
    )
