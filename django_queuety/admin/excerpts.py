"""Reading the start of a stored value. Masking needs the value's structure, so a cut text must still parse."""

import re
from typing import Any, NamedTuple

from django.db.models.functions import Substr

from queuety_celery.values import codec

EXCERPT_LENGTH = 3000
_CHARACTER = r'[^"\\]|\\[^u]|\\ud[89ab]..\\u....|\\u(?!d[89ab])....'
_TOKEN = re.compile(rf'(?P<string>"(?:{_CHARACTER})*)(?P<closed>"?)|' + r'[{}\[\]:,]|[^\s"{}\[\]:,]+')
_CLOSERS = {"{": "}", "[": "]"}


class Excerpt(NamedTuple):
    value: Any
    cut: bool = False


def start_of(column: str) -> Substr:
    """One character more than an excerpt, which tells whether there is more."""
    return Substr(column, 1, EXCERPT_LENGTH + 1)


def excerpt(text: str) -> Excerpt:
    if len(text) <= EXCERPT_LENGTH:
        return Excerpt(codec.decode(text))
    whole = closed(text[:EXCERPT_LENGTH])
    return Excerpt(codec.decode(whole) if whole else "…", cut=True)


def closed(start: str) -> str:
    """The longest start of a cut JSON text that can be made valid, with its brackets closed; "" if there is none."""
    closers = ""
    end, ending = 0, ""
    previous = ""
    tagged_depth: int | None = None  # a date, bytes or the like is kept whole or not at all
    for token in _TOKEN.finditer(start):
        text = token[0]
        is_key = closers[:1] == "}" and previous in ("{", ",")
        if token["string"] and not token["closed"]:
            if not is_key and tagged_depth is None:
                end, ending = token.end(), f'\\u2026"{closers}'
            break
        if text in _CLOSERS:
            closers = _CLOSERS[text] + closers
            if tagged_depth is None and start.startswith('{"$:', token.start()):
                tagged_depth = len(closers)
            keeps = text == "["  # an object may yet prove to be a tagged value
        elif text in ("}", "]"):
            if tagged_depth == len(closers):
                tagged_depth = None
            closers, keeps = closers[1:], True
        else:
            # A number at the very end may have lost digits.
            keeps = not is_key and text not in (":", ",") and token.end() < len(start)
        if keeps and tagged_depth is None:
            end, ending = token.end(), closers
        previous = text
    return start[:end] + ending
