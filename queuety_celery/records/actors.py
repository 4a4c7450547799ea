"""Who is steering a run, for its history."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum
from typing import NamedTuple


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
