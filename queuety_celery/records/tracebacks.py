"""How a traceback is stored: a template that attempts which fail alike share, and each attempt's own messages.

The template has a numbered placeholder where each exception's "Type: message" lines belong. It is stored as a page
under its digest. An attempt's row holds `SHARED`, that digest and the messages.
"""

import re
from collections.abc import Sequence

from .branches import Failure
from .refs import digest
from .values import Page

# Control characters, which `escaped` keeps out of templates and messages.
SHARED = "\x1e"  # no traceback that was stored whole starts with it
ERROR_MESSAGE = "\x1d"  # stands for the row's error_message, so that a long one is not stored twice
PLACEHOLDER = "\x1f"  # in a template it is followed by ": " and a number; in a row it separates the messages
DIGEST_LENGTH = len(digest())

_ESCAPES = {ord(mark): f"\\x{ord(mark):02x}" for mark in (SHARED, ERROR_MESSAGE, PLACEHOLDER)}
_PLACEHOLDER_LINE = re.compile(rf"^([ |]*){PLACEHOLDER}: (\d+)$", re.MULTILINE)


def escaped(text: str) -> str:
    return text.translate(_ESCAPES)


def template_page(template: str) -> Page:
    return Page(digest("traceback", template), 0, 0, template)


def row_text(failure: Failure, template: Page) -> str:
    messages = PLACEHOLDER.join(map(escaped, failure.traceback_messages))
    if failure.message and PLACEHOLDER not in failure.message:
        messages = messages.replace(failure.message, ERROR_MESSAGE)
    return f"{SHARED}{template.digest}{messages}"


def filled(template: str, messages: Sequence[str]) -> str:
    def fill(placeholder: re.Match[str]) -> str:
        margin, number = placeholder[1], int(placeholder[2])  # the members of an exception group have a margin
        return margin + messages[number].replace("\n", f"\n{margin}") if number < len(messages) else placeholder[0]

    return _PLACEHOLDER_LINE.sub(fill, template)


def from_selected(text: str) -> str:
    """The traceback in what a query selects: itself, or `SHARED`, the template, `SHARED` and the messages."""
    if not text.startswith(SHARED):
        return text
    template, _, messages = text[1:].partition(SHARED)
    return filled(template, messages.split(PLACEHOLDER))
