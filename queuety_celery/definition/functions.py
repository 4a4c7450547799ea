"""Checking that a worker can import a function or class of the user's, and call it with what it will be given."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from celery import Task
from celery.canvas import Signature

from ..errors import DefinitionError


def function_path(target: Any, *parameters: str, may_be_async: bool = False) -> str:
    """For a function that has no form as a class."""
    path = import_path(target)
    if inspect.isclass(target):
        raise DefinitionError(f"{target.__qualname__} is a class. Pass a function of ({', '.join(parameters)}).")
    require_shape(target, parameters, target.__qualname__)
    if inspect.iscoroutinefunction(target) and not may_be_async:
        raise DefinitionError(f"{target.__name__} must be a plain def, not an async one.")
    return path


def require_shape(function: Callable[..., Any], parameters: tuple[str, ...], name: str, advice: str = "") -> None:
    require_signature(function, parameters, f"{name} must take ({', '.join(parameters)}){advice}.")
    if inspect.isasyncgenfunction(function):
        raise DefinitionError(f"{name} is an async generator: collect its values and return them.")


def import_path(target: Any) -> str:
    if isinstance(target, Task | Signature):
        raise DefinitionError(f"{target.name} is a Celery task, and this takes a plain function.")
    if inspect.ismethod(target) or not (callable(target) and hasattr(target, "__qualname__")):
        raise DefinitionError(
            f"A handler is a module-level class or function, not a value of type {type(target).__name__}. "
            "Pass the class or function itself, and put its arguments in the state."
        )
    name = target.__qualname__
    if "<" in name:
        what = "A lambda" if name.endswith("<lambda>") else f"{name} is nested in a function, and so"
        raise DefinitionError(f"{what} cannot be imported by a worker. Define the handler at module level.")
    path = f"{target.__module__}:{name}"
    try:
        if target.__module__ in ("__main__", "__mp_main__"):
            raise ImportError("a worker has another main module")
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise DefinitionError(
            f"A worker cannot import {name} from {target.__module__ or 'a shell'}. Define it under that name at the "
            "top level of a module such as yourapp/workflows.py, not in a script or a shell."
        ) from error
    if found is not target and inspect.unwrap(target, stop=lambda inner: inner is found) is found:
        raise DefinitionError(
            f"This is a wrapper around {name}, and a worker would import {name} without it. "
            "Put the decorator on the handler where it is defined."
        )
    return path


def require_signature(function: Callable[..., Any], parameters: tuple[str, ...], complaint: str) -> None:
    try:
        # A decorator may supply arguments, so what counts is what the outermost function takes...
        signature = inspect.signature(function, follow_wrapped=False)
        # ...unless it only passes them on.
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in signature.parameters.values()):
            signature = inspect.signature(function)
    except ValueError:
        signature = inspect.signature(function)
    try:
        signature.bind(*parameters)
    except TypeError:
        raise DefinitionError(f"{complaint} It takes {signature}.") from None
