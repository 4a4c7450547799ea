"""A handler's options: what is valid, what wins, and how long to back off."""

import difflib
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypedDict

from ..errors import DefinitionError
from .functions import function_path

MAX_CHUNK_SIZE = 100_000
MAX_DEFERRALS = 100
MAX_NAME_LENGTH = 200
MAX_SECONDS = 100 * 365 * 24 * 3600
CHILD_OPTIONS = ("queue", "priority", "max_concurrency")
# What a reducer takes from its for_each. The others are about the branches.
REDUCER_OPTIONS = ("max_attempts", "backoff", "retry_on", "queue", "priority", "atomic")
_RATE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*/\s*([smh])\s*")
_PERIODS = {"s": 1, "m": 60, "h": 3600}
_BACKOFFS: dict[str, Callable[[int], float]] = {
    "fixed": lambda failures: 60,
    "linear": lambda failures: 60 * failures,
    "exponential": lambda failures: min(30 * 2 ** min(failures, 10), 3600),
}
COST_OPTIONS = ("cost", "cost_limit")
_FUNCTIONS = {"hold_while": ("state",), "cost": ("state", "item")}
_RENAMED = {"handler_class": "handler", "reducer_class": "reducer"}


class Rate(NamedTuple):
    """So much in so many seconds."""

    amount: float
    seconds: float

    @classmethod
    def parse(cls, text: str) -> "Rate":
        match = _RATE.fullmatch(text)
        assert match
        return cls(float(match[1]), _PERIODS[match[2]])


class ChangeableOptions(TypedDict, total=False):
    """The options of a handler that can be changed on a run in flight."""

    queue: str | None
    priority: int | None
    max_concurrency: int | None
    concurrency_key: str | None
    rate_limit: str | None
    rate_key: str | None
    timeout: float | None
    max_attempts: int
    backoff: Literal["fixed", "linear", "exponential"] | Sequence[float]
    outage_timeout: float
    hold_while: Callable[[Any], str | None] | None
    cost_limit: str | None


class StepOptions(ChangeableOptions, total=False):
    """The options of a step, a `config()` method or a whole workflow."""

    retry_on: type[BaseException] | Sequence[type[BaseException]] | None
    max_batch: int | None
    interrupt: bool
    atomic: bool
    per_slot: int
    cost: Callable[[Any, Any], float] | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options in force for one handler: its `StepOptions` merged, with the defaults."""

    max_attempts: int = 3
    backoff: str | tuple[float, ...] = "exponential"
    retry_on: tuple[str, ...] | None = None  # as `class_name` gives them, so that nothing stored is ever imported
    queue: str | None = None
    priority: int | None = None
    max_batch: int | None = None
    max_concurrency: int | None = None
    concurrency_key: str | None = None
    rate_limit: str | None = None
    rate_key: str | None = None
    timeout: float | None = None
    soft_timeout: float | None = None  # in format 2, a task's soft_time_limit
    interrupt: bool = False
    atomic: bool = False
    per_slot: int = 1
    outage_timeout: float = 3600
    hold_while: str | None = None  # these two are import paths
    cost: str | None = None
    cost_limit: str | None = None
    chunk_size: int | None = None  # only for_each() sets it, since it changes the handler's arguments
    # Once `rate_limit` has been changed in flight, the first one as text. It still names the step run's own limit.
    defined_rate: str | None = None

    @cached_property
    def route(self) -> str:
        """The priority and queue as one comparable text."""
        return f"{'' if self.priority is None else self.priority}:{self.queue or ''}"

    @cached_property
    def start_interval(self) -> float | None:
        """Seconds from one start to the next, or None if starts are not paced."""
        if self.rate_limit:
            rate = Rate.parse(self.rate_limit)
            return rate.seconds / rate.amount
        return 0 if self.rate_key or self.cost_limit else None

    def only(self, *names: str) -> "Options":
        """Its route and these, with the defaults for the rest."""
        return Options(**{name: getattr(self, name) for name in ("queue", "priority", *names)})

    def calls_for(self, branches: int) -> int:
        """How many calls of the handler a range of that many branches takes."""
        return 1 if self.chunk_size else branches

    def delay_after(self, failures: int) -> float:
        if isinstance(self.backoff, str):
            return _BACKOFFS[self.backoff](failures) * random.uniform(1, 1.1)
        return self.backoff[min(failures, len(self.backoff)) - 1]


def celery_options(route: str) -> dict[str, Any]:
    """`Options.route` as arguments for Celery."""
    priority, queue = route.split(":", 1)
    return ({"priority": int(priority)} if priority else {}) | ({"queue": queue} if queue else {})


def is_count(value: object, least: int = 1) -> bool:
    return type(value) is int and least <= value < 2**31


def is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= MAX_SECONDS


def is_name(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_NAME_LENGTH and value.isprintable()


def _is_backoff(value: Any) -> bool:
    if isinstance(value, str):
        return value in _BACKOFFS
    return isinstance(value, list | tuple) and bool(value) and all(map(is_seconds, value))


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _are_exceptions(value: Any) -> bool:
    return all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in _as_tuple(value))


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_rate(value: Any) -> bool:
    match = _RATE.fullmatch(value) if isinstance(value, str) else None
    return match is not None and float(match[1]) * MAX_SECONDS >= _PERIODS[match[2]]


_COUNT = (is_count, "a whole number, 1 or more")
_NAME = (is_name, f"a name of 1 to {MAX_NAME_LENGTH} printable characters")
_FLAG = (lambda value: isinstance(value, bool), "True or False")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "max_attempts": _COUNT,
    "backoff": (_is_backoff, '"fixed", "linear", "exponential" or a list of delays in seconds'),
    "retry_on": (_are_exceptions, "a tuple of exception classes"),
    "queue": _NAME,
    "priority": (lambda value: is_count(value, 0) and value <= 255, "a whole number from 0 to 255"),
    "max_batch": _COUNT,
    "max_concurrency": _COUNT,
    "concurrency_key": _NAME,
    "rate_limit": (is_rate, 'a rate such as "20/s", "100/m" or "5/h"'),
    "rate_key": _NAME,
    "timeout": (lambda value: is_seconds(value) and value > 0, "a number of seconds above 0"),
    "interrupt": _FLAG,
    "atomic": _FLAG,
    "per_slot": _COUNT,
    "outage_timeout": (is_seconds, "a number of seconds, or 0 never to wait"),
    "hold_while": (callable, "a module-level function of (state), or None"),
    "cost": (callable, "a module-level function of (state, item)"),
    "cost_limit": (is_rate, 'an amount in a time, such as "90000/m"'),
}


def checked(given: Mapping[str, Any], where: str, *other_keywords: str) -> dict[str, Any]:
    """`given` as arguments for `Options`, or a `DefinitionError` that starts with `where`."""
    for key, value in given.items():
        if key not in _RULES:
            raise DefinitionError(f"{where}: unknown option {key!r}. {_suggestion(key, other_keywords)}")
        valid, expected = _RULES[key]
        if not valid(value) and not (value is None and getattr(Options, key) is None):
            raise DefinitionError(f"{where}: {key} must be {expected}, not {value!r}.")
    if given.get("retry_on") is not None:
        given = {**given, "retry_on": [*map(class_name, _as_tuple(given["retry_on"]))]}
    paths = {key: function_path(given[key], *takes) for key, takes in _FUNCTIONS.items() if given.get(key)}
    return with_tuples(given) | paths


def with_tuples(members: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in members.items()}


def check_chunk_size(size: object) -> None:
    if not (isinstance(size, int) and is_count(size) and size <= MAX_CHUNK_SIZE):
        raise DefinitionError(f"chunk_size must be a whole number from 1 to {MAX_CHUNK_SIZE:,}, not {size!r}.")


def check_for_child(given: Mapping[str, Any], child_name: str) -> None:
    if refused := [key for key in given if key not in CHILD_OPTIONS]:
        raise DefinitionError(
            f"{refused[0]} does not apply to the child workflow {child_name!r}. Set it on the child's own steps."
        )


def check_concurrency_key(given: Mapping[str, Any], merged: Options) -> None:
    if given.get("concurrency_key") and not merged.max_concurrency:
        raise DefinitionError("concurrency_key names a cap that steps share, so it needs max_concurrency too.")


def _suggestion(key: str, other_keywords: Sequence[str]) -> str:
    if key in ("chunk_size", "keep_results"):
        return "Pass it to for_each()."
    if key in _RENAMED:
        return f"Pass it to for_each() as {_RENAMED[key]}=."
    close = difflib.get_close_matches(str(key), [*_RULES, *other_keywords], n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(_RULES)}."
