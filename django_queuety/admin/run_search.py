"""What a search of the runs matches."""

import re

from django.db.models import Q
from django.utils.text import smart_split, unescape_string_literal

from ..models import ErrorText, Tag
from .base import id_in

MAX_WORDS = 8
MAX_LENGTH = 500
# As the admin prints a run, or its id alone.
_NAME_AND_ID = re.compile(r"(.*?)\s*#(\d+)")


def words_in(term: str) -> list[str]:
    """A quoted phrase is one word."""
    return [
        unescape_string_literal(word) if len(word) > 1 and word[0] == word[-1] and word[0] in "\"'" else word
        for word in smart_split(term)
    ]


def is_too_long(term: str) -> bool:
    return len(term) > MAX_LENGTH or len(words_in(term)) > MAX_WORDS


def matching(term: str) -> Q:
    term = term.strip()
    as_a_whole = Q(pk=id_in(term) or 0) | Q(task_id=term)
    if named := _NAME_AND_ID.fullmatch(term):
        if not named[1]:
            return as_a_whole
        as_a_whole |= Q(pk=id_in(named[2]) or 0, name=named[1])
    words = words_in(term)
    if len(words) > 1:
        as_a_whole |= _tagged(term)
    return as_a_whole | Q(*(_in_name_or_errors(word) | _tagged(word) for word in words))


def _in_name_or_errors(word: str) -> Q:
    errors = ErrorText.objects.filter(text__contains=word.lower()).values("run_id")
    return Q(name__icontains=word) | Q(error__icontains=word) | Q(pk__in=errors)


def _tagged(text: str) -> Q:
    """By a tag's value, or by "name=value"."""
    name, _, value = text.partition("=")
    return Q(pk__in=Tag.objects.filter(Q(value=text) | Q(name=name, value=value)).values("run_id"))
