"""Hiding values under secret-looking keys, by the rule of the project's own error reports."""

from typing import Any

from django.views.debug import get_default_exception_reporter_filter


def masked(value: Any, key: str = "") -> Any:
    """`value`, which is stored under `key`, with its secrets replaced at every depth."""
    return get_default_exception_reporter_filter().cleanse_setting(key, value)


def is_secret(key: str) -> bool:
    return masked(None, key) is not None
