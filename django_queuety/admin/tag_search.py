"""Finding runs by a tag as people type it. A secret tag is never found, or its value could be guessed."""

import re
from collections.abc import Collection, Iterator
from itertools import islice

from django.db.models import Q

from queuety_celery.batching import in_batches
from queuety_celery.definition.options import is_name

from ..masking import is_secret
from ..models import Tag

_SEPARATOR = re.compile(r"\s*[=:#]\s*|\s+")
_MAX_SEPARATORS = 8  # a name may have some of its own
_VALUES_PER_QUERY = 6  # MariaDB limits the size of a pattern


def conditions_for(texts: Collection[str]) -> dict[str, Q]:
    """A condition on runs for each of these texts that means some tag. It asks the database which do."""
    readings = {text: list(_readings(text)) for text in texts}
    values = sorted({value for pairs in readings.values() for _, value in pairs})
    tags = {tag for batch in in_batches(values, _VALUES_PER_QUERY) for tag in _visible_tags(batch)}
    conditions = {}
    for text, pairs in readings.items():
        wanted = {(name.casefold(), value.casefold()) for name, value in pairs}
        meant = [
            Q(name=name, value=value)
            for name, value in tags
            if wanted & {("", value.casefold()), (name.casefold(), value.casefold())}
        ]
        if meant:
            conditions[text] = Q(pk__in=Tag.objects.filter(Q(*meant, _connector=Q.OR)).values("run_id"))
    return conditions


def _readings(text: str) -> Iterator[tuple[str, str]]:
    """Each name and value that it could mean. An empty name stands for any."""
    text = text.strip()
    separators = islice(_SEPARATOR.finditer(text), _MAX_SEPARATORS)
    for name, value in [("", text), *((text[: at.start()], text[at.end() :]) for at in separators if at.start())]:
        is_quoted = value[:1] == value[-1:] and value[:1] in "\"'"
        yield from ((name, meant) for meant in {value, value[1:-1] if is_quoted else value} if is_name(meant))


def _visible_tags(values: Collection[str]) -> list[tuple[str, str]]:
    """The different tags that have one of these values, in any case.

    Databases disagree on the case of letters beyond ASCII, so the pattern spells out each letter's. Every spelling
    sorts between the upper and the lower one, whichever of those a collation puts first, and so the index can serve.
    Each case of the first letter has its own range, which keeps those narrow where capitals sort apart.
    """
    ranges, patterns = set[tuple[str, str]](), []
    for value in values:
        letters = [sorted({c, *(case for case in (c.lower(), c.upper()) if len(case) == 1)}) for c in value]
        rests = ["".join(cases[end] for cases in letters[1:]) for end in (0, -1)]
        ranges |= {(start + low, start + high) for start in letters[0] for low, high in (rests, rests[::-1])}
        patterns.append("".join(f"(?:{'|'.join(cases)})" if cases[1:] else re.escape(cases[0]) for cases in letters))
    near = Q(*(Q(value__range=ends) for ends in ranges), _connector=Q.OR)
    tags = Tag.objects.filter(near, value__regex=f"^(?:{'|'.join(patterns)})$")
    return [(name, value) for name, value in tags.values_list("name", "value").distinct() if not is_secret(name)]
