"""Exceptions that break the usual rules, and handlers that raise the one that their item names, or that fork."""

import asyncio
import functools
import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass

from django.contrib.auth.models import Group

from queuety_celery import PermanentError, RetryAfter, current

from .ledger import Ledger


def _refuse(*_):
    raise KeyError("refused")


def _odd(name, base=Exception, **members):
    return type(name, (base,), {"__module__": __name__, **members})("odd")


@dataclass(frozen=True)
class Frozen(Exception):
    reason: str


@dataclass(frozen=True)
class FrozenPermanent(PermanentError):
    reason: str


@dataclass(frozen=True)
class FrozenRetryAfter(RetryAfter):
    seconds: float


@contextmanager
def passing(attempt=None):
    yield


def _through_a_context_manager():
    with passing():
        raise Frozen("odd")


def _caused_by(cause):
    raise ValueError("odd") from cause


def _in_a_circle():
    first, second = ValueError("odd"), KeyError("second")
    first.__cause__, second.__cause__ = second, first
    return first


def _nested(depth):
    return functools.reduce(lambda inner, _: ExceptionGroup("odd", [inner]), range(depth), ValueError("odd"))


# For each, how to make it, its recorded type and the attempts that it uses out of two.
ERRORS = {
    "getattr": (lambda: _odd("Getattr", __getattr__=_refuse), "Getattr", 2),
    "answers anything": (lambda: _odd("Anything", __getattr__=lambda *_: 7), "Anything", 2),
    "getattribute": (lambda: _odd("Getattribute", __getattribute__=_refuse), "Getattribute", 2),
    "str": (lambda: _odd("Mute", __str__=_refuse, __repr__=_refuse), "Mute", 2),
    "bool": (lambda: _odd("Bool", __bool__=_refuse), "Bool", 2),
    "falsy": (lambda: _odd("Empty", __len__=lambda _: 0), "Empty", 2),
    "eq": (lambda: _odd("Eq", __eq__=_refuse, __hash__=_refuse), "Eq", 2),
    "notes": (lambda: _odd("Notes", __notes__=property(_refuse)), "Notes", 2),
    "notes of another type": (lambda: _odd("Notes", __notes__=[7, _odd("Mute", __str__=_refuse)]), "Notes", 2),
    "cause": (lambda: _odd("Cause", __cause__=property(_refuse)), "Cause", 2),
    "message": (lambda: _odd("Message", message=property(_refuse), exceptions=7), "Message", 2),
    "syntax": (lambda: SyntaxError("odd", ("file", "line", "offset", 7)), "SyntaxError", 2),
    "odd cause": (lambda: _caused_by(_odd("Getattr", __getattr__=_refuse)), "ValueError", 2),
    "circle": (_in_a_circle, "ValueError", 2),
    "frozen": (lambda: Frozen("odd"), "Frozen", 2),
    "frozen inside the handler": (_through_a_context_manager, "Frozen", 2),
    "frozen permanent": (lambda: FrozenPermanent("odd"), "FrozenPermanent", 1),
    "details": (
        lambda: _odd("Details", PermanentError, __init__=lambda *_: None, details=property(_refuse)),
        "Details",
        1,
    ),
    "seconds": (lambda: _odd("Seconds", RetryAfter, __init__=lambda *_: None, seconds=object()), "Seconds", 2),
    "group": (lambda: ExceptionGroup("odd", [Frozen("a"), _odd("Getattr", __getattr__=_refuse)]), "ExceptionGroup", 2),
    "deep group": (lambda: _nested(200), "ExceptionGroup", 2),
    "base group": (lambda: BaseExceptionGroup("odd", [asyncio.CancelledError()]), "BaseExceptionGroup", 2),
    "permanent group": (
        lambda: ExceptionGroup("odd", [PermanentError("a"), FrozenPermanent("b")]),
        "ExceptionGroup",
        1,
    ),
}
# What `workflow_branches` gives for ITEMS, as (error_type, attempts).
ITEMS = [item for name in ERRORS for item in (name, None)]
EXPECTED = [ERRORS[item][1:] if item else (None, 1) for item in ITEMS]


def raising(state, item, index):
    Ledger().note("start")
    if item:
        raise ERRORS[item][0]()
    return index


async def raising_async(state, item, index):
    await asyncio.sleep(0)
    return raising(state, item, index)


def raising_behind_a_decorator(state, item, index):
    return raising_async(state, item, index)


def forking(state, item, index):
    """Its child leaves the handler in the way that the item says. Gives the child's exit status."""
    Ledger().note("start")
    if not item:
        return None
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if item == "return":
        return "the child's output"
    if item == "raise":
        raise ValueError("the child's error")
    sys.exit(int(item))


async def forking_async(state, item, index):
    return forking(state, item, index)


def forking_behind_a_decorator(state, item, index):
    return forking_async(state, item, index)


def writing_and_forking(state, item, index):
    Group.objects.create(name=current().key)
    return forking(state, item, index)


@contextmanager
def noting_the_end(attempt):
    try:
        yield
    finally:
        Ledger().note("left middleware")
