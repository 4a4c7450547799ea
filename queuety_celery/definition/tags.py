"""Tags: short texts by which a run can be found."""

from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from enum import Enum
from uuid import UUID

from ..errors import UsageError
from .options import MAX_NAME_LENGTH, is_name

MAX_TAGS = 20


def checked_tags(tags: object) -> dict[str, str]:
    """With each value as text."""
    if tags is None:
        return {}
    if not isinstance(tags, Mapping):
        raise UsageError(f'tags must be a dict, such as {{"order": 1234}}, not a value of type {type(tags).__name__}.')
    if len(tags) > MAX_TAGS:
        raise UsageError(f"A run takes at most {MAX_TAGS} tags, not {len(tags):,}.")
    return {_name(name): _text(name, value) for name, value in tags.items()}


def _name(name: object) -> str:
    if not is_name(name) or "=" in str(name):  # "name=value" must have one meaning
        raise UsageError(f'A tag\'s name is 1 to {MAX_NAME_LENGTH} printable characters without "=", not {name!r:.80}.')
    return str(name)


def _text(name: object, value: object) -> str:
    value = value.value if isinstance(value, Enum) else value
    if not isinstance(value, str | int | float | Decimal | UUID | date):
        raise UsageError(f"The tag {name!r} must be a text, number, UUID or date, not a {type(value).__name__}.")
    if not is_name(text := str(value)):
        raise UsageError(f"The tag {name!r} must be 1 to {MAX_NAME_LENGTH} printable characters as text.")
    return text
