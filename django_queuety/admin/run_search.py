"""What a search of the runs matches."""

import re

from django.db.models import Q
from django.utils.text import smart_split, unescape_string_literal

from ..models import ErrorText
from . import tag_search
from .base import id_in

MAX_WORDS = 8
MAX_LENGTH = 500
# As in "ticket = 1234". A tag of more words is found if it is the whole search, or is in quotes.
_WORDS_IN_A_TAG = 3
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
    spans = [range(at, at + size) for size in range(1, _WORDS_IN_A_TAG + 1) for at in range(len(words) - size + 1)]
    phrases = [(range(len(words)), term), *((span, " ".join(words[span.start : span.stop])) for span in spans)]
    tags = tag_search.conditions_for({phrase for _, phrase in phrases})
    each_word = [_in_name_or_errors(word) for word in words]
    for span, phrase in phrases:
        for position in span if phrase in tags else ():
            each_word[position] |= tags[phrase]
    return as_a_whole | Q(*each_word)


def tagged(text: str) -> Q:
    """The runs that have a tag, given as its value or as "name=value", "name:value" or "name value", in any case."""
    return tag_search.conditions_for([text]).get(text, Q(pk__in=[]))


def _in_name_or_errors(word: str) -> Q:
    errors = ErrorText.objects.filter(text__contains=word.lower()).values("run_id")
    return Q(name__icontains=word) | Q(error__icontains=word) | Q(pk__in=errors)
