"""Whether an item has a phrase, in any case: as the pages write it, as JSON does, or as its plain text."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, time
from typing import Any

from queuety_celery.values import codec

_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
# What may stand before and after a whole value, in any spelling.
_BEFORE, _AFTER = r"""'"\[{:, """, r"""'"\]},"""


def _unescaped(text: str) -> str:
    return _ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text) if "\\" in text else text


def _plain(value: Any) -> str:
    return value.isoformat() if isinstance(value, date | time) else str(value)


_spaced_json = json.JSONEncoder(ensure_ascii=False, default=_plain).encode


def encoded(value: Any) -> str:
    return codec.encode(value, "item", sys.maxsize)


class Phrase:
    """With `is_exact`, it must be a whole item, or at any depth a whole value, with or without its key."""

    def __init__(self, text: str, *, is_exact: bool) -> None:
        typed = text if is_exact else text.removesuffix("…") or text  # a page cuts a long item short
        meant = {typed, _unescaped(typed)}
        meant |= {re.sub(r'(":|,(?="))(?! )', r"\1 ", each) for each in meant if '":' in each}
        self._texts = {each.casefold() for each in meant}
        self._is_exact = is_exact
        self._may_be_json = '"' in text or ", " in text
        whole = "{0}(?<![^{1}]{0})(?![^{2}])" if is_exact else "{0}"
        self._search = re.compile(
            "|".join(whole.format(re.escape(each), _BEFORE, _AFTER) for each in self._texts)
        ).search

    def may_be_on(self, page: str) -> bool:
        """A look at a whole stored page, which misses nothing and decodes nothing."""
        if "\\" in page or "{" in page or "[" in page:
            return True
        # It has only plain texts, numbers and constants, whose spellings differ in their quotes and in None.
        lower = page.lower()
        return any(text.strip("'\"") in lower or (text in "none" and "null" in lower) for text in self._texts)

    def may_be_in(self, value: Any, text: str) -> bool:
        """A quick look, which misses nothing. `text` is the value as it is stored."""
        search = self._search
        if search(_unescaped(text).casefold()):
            return True
        try:
            shown = repr(value)
        except ValueError:  # an int with too many digits
            return False
        return bool(
            search(shown.casefold()) or (self._may_be_json and search(_unescaped(_spaced_json(value)).casefold()))
        )

    def is_in(self, value: Any) -> bool:
        if not self._is_exact:
            return self.may_be_in(value, encoded(value))
        return any(whole.casefold() in self._texts for whole in _wholes(value))


def _spellings(value: Any) -> Iterator[str]:
    yield _unescaped(encoded(value))
    with suppress(ValueError):
        yield from (repr(value), _unescaped(_spaced_json(value)), _plain(value))


def _wholes(value: Any) -> Iterator[str]:
    yield from _spellings(value)
    if isinstance(value, dict):
        for key, member in value.items():
            yield from (text[1:-1] for text in _spellings({key: member}))
            yield from _wholes(member)
    elif isinstance(value, list):
        for element in value:
            yield from _wholes(element)
