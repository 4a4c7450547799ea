"""Who is steering a run, for its history."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum
from secrets import token_hex
from typing import Any, NamedTuple

from .runs import Intervention


class Via(StrEnum):
    """The way by which an action has come to a run."""

    ADMIN = "admin"
    COMMAND = "command"
    PYTHON = "python"
    PARENT = "parent"


class Actor(NamedTuple):
    via: Via
    user: str | None = None  # of the admin


_actor: ContextVar[Actor | None] = ContextVar("queuety_actor", default=None)


def current_actor() -> Actor:
    return _actor.get() or Actor(Via.PYTHON)


@contextmanager
def acting(via: Via, user: str | None = None) -> Iterator[None]:
    token = _actor.set(Actor(via, user))
    try:
        yield
    finally:
        _actor.reset(token)


def new_line_id() -> str:
    """It puts in order the lines that the database's clock cannot tell apart."""
    return f"{time.time_ns():016x}{token_hex(8)}"


def history_line(now: float, action: str, step: str, details: dict[str, Any], line_id: str = "") -> Intervention:
    """For what the current actor has done."""
    via, user = current_actor()
    return Intervention(line_id or new_line_id(), now, action, step, user or "", details, via.value)
