"""What people type into the command line or a form, as values."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_TEXT_OPTIONS = ("queue", "concurrency_key", "rate_limit", "rate_key", "cost_limit")


def strict_json(text: str | bytes) -> Any:
    """Raises `ValueError` or `RecursionError`, also for what Python's own reader lets through."""
    return json.loads(text, object_pairs_hook=_unique_keys, parse_constant=_finite, parse_float=_finite)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a number that JSON has")
    return number


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):  # json would silently keep the last
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is repeated")
    return members


def number_in(text: str) -> Any:
    """What is not a number stays text, so that it gets the error that it would in Python."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def option_value(name: str, text: str) -> Any:
    if text.lower() in ("", "none"):
        return None
    if name == "backoff" and not text.isalpha():
        return [number_in(part) for part in text.strip("[]").split(",")]
    return text if name in _TEXT_OPTIONS else number_in(text)


def option_text(value: Any) -> str:
    return "" if value is None else ", ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def assignments(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())
