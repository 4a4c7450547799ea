"""The `QUEUETY` settings, checked."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from .errors import SetupError


@dataclass(frozen=True, kw_only=True)
class Settings:
    lease_seconds: float = 60
    sweep_seconds: float = 1
    max_items: int = 1_000_000
    max_value_bytes: int = 256 * 1024 * 1024
    max_transitions: int = 10_000
    middleware: tuple[str, ...] = ()

    @property
    def renewal_seconds(self) -> float:
        return self.lease_seconds / 4

    @property
    def message_seconds(self) -> float:
        """How long a task's message may go unseen by any worker before it is suspected of being lost."""
        return max(min(self.renewal_seconds, 5), self.sweep_seconds)

    @classmethod
    def parse(cls, given: object) -> "Settings":
        if not isinstance(given, Mapping):
            raise SetupError(f"QUEUETY must be a dict, not a {type(given).__name__}.")
        return cls(**dict(_checked(key, value) for key, value in given.items()))


def _checked(key: object, value: Any) -> tuple[str, Any]:
    known = [field.name.upper() for field in fields(Settings)]
    if key not in known:
        close = difflib.get_close_matches(str(key).upper(), known, n=1)
        fix = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(known)}."
        raise SetupError(f"QUEUETY has an unknown key, {key!r}. {fix}")
    name = str(key).lower()
    if name == "middleware":
        if isinstance(value, list | tuple) and all(isinstance(path, str) for path in value):
            return name, tuple(value)
        expected = "a list of dotted paths"
    else:
        in_seconds = name.endswith("_seconds")
        if (type(value) is int or (in_seconds and type(value) is float)) and 0 < value < math.inf:
            return name, value
        expected = "a number of seconds above 0" if in_seconds else "a whole number above 0"
    raise SetupError(f"QUEUETY[{key!r}] must be {expected}, not {value!r}.")
