"""Values as a page shows them: masked, cut short, and all read in two queries at most."""

import pprint
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from django.db.models import Case, F, Q, TextField, When
from django.db.models.functions import Substr
from django.utils.text import Truncator

from queuety_celery.records import refs
from queuety_celery.records.values import Aggregate, Items, Paged, PagedList, Ref, SourceItems
from queuety_celery.values import codec
from queuety_celery.values.packing import PAGE_ELEMENTS
from queuety_celery.values.sequences import spans

from ..masking import is_secret, masked
from ..models import Value

_LINE_LENGTH = 160
_BLOCK_LINES = 12
_BLOCK_LENGTH = 3000
_ELEMENTS_SHOWN = 300
# Masking needs a value's structure, so one is read whole or not at all. Of a list, whole elements are read.
_LONGEST_READ = 32_000
LONGEST_START = _LONGEST_READ + 1  # which tells whether there is more
_START_OF_TEXT = Substr("text", 1, LONGEST_START)


class Excerpt(NamedTuple):
    value: Any
    cut: bool = False


class _Remark(str):
    """Stands in for a value, and is shown without quotes."""

    __repr__ = str.__str__


_GONE = Excerpt(_Remark("(deleted)"))
_TOO_LARGE = Excerpt(_Remark("(too large to show)"), cut=True)


def excerpt(text: str) -> Excerpt:
    return Excerpt(codec.decode(text)) if len(text) <= _LONGEST_READ else _TOO_LARGE


class Preview:
    def __init__(self, read: Callable[[], Excerpt], key: str) -> None:
        self._read = read
        self._key = key
        self.secret = is_secret(key)

    @cached_property
    def _excerpt(self) -> Excerpt:
        value, cut = Excerpt(None) if self.secret else self._read()
        try:
            repr(value)
        except ValueError:  # it has an int with more digits than Python will write
            return _TOO_LARGE
        return Excerpt(masked(value, self._key), cut)

    @cached_property
    def _lines(self) -> list[str]:
        if self.secret:
            return [self.line]
        value = self._excerpt.value
        # pprint would break a long text into quoted pieces.
        text = repr(value) if isinstance(value, str | bytes) else pprint.pformat(value, compact=True, sort_dicts=False)
        return text.split("\n")

    @property
    def line(self) -> str:
        value = self._excerpt.value
        return Truncator(value if self.secret else repr(value)).chars(_LINE_LENGTH)

    @property
    def block(self) -> str:
        return "\n".join(self._lines[:_BLOCK_LINES])[:_BLOCK_LENGTH] + ("\n…" if self.cut else "")

    @property
    def cut(self) -> bool:
        return self._excerpt.cut or len(self._lines) > _BLOCK_LINES or sum(map(len, self._lines)) > _BLOCK_LENGTH


class Previews:
    """Previews of one family's values. Ask for all that a page needs before showing any: the first reads them all."""

    def __init__(self, family: int) -> None:
        self._pages = Value.objects.filter(run_id=family)
        self._digests: set[str] = set()
        self._elements: dict[str, list[int]] = defaultdict(list)  # by digest

    def value(self, ref: Ref, key: str = "") -> Preview:
        self._want(ref)
        return Preview(lambda: self._start(ref), key)

    def item(self, items: Items, index: int, key: str) -> Preview:
        if isinstance(items, str):
            return self.value(refs.inline_elements(items)[index], key)
        assert isinstance(items, PagedList | SourceItems)
        digest, position = items.locate(index)
        self._elements[digest].append(position)
        return Preview(lambda: self._element(digest, position), key)

    def output(self, start: str, key: str) -> Preview:
        if not refs.holds_writes(start):
            return self.value(start, key)
        if len(start) > _LONGEST_READ:
            return Preview(lambda: _TOO_LARGE, key)
        writes = refs.output_to_writes(start)
        for ref in writes.values():
            self._want(ref)

        def read() -> Excerpt:
            parts = {name: self._start(ref) for name, ref in writes.items()}
            return Excerpt({name: part.value for name, part in parts.items()}, any(p.cut for p in parts.values()))

        return Preview(read, key)

    def _want(self, ref: Ref) -> None:
        if isinstance(ref, Paged):
            self._digests.add(ref.digest)
        elif isinstance(ref, PagedList):
            self._digests.add(ref.segments[0].digest)

    def _start(self, ref: Ref) -> Excerpt:
        if isinstance(ref, str):
            return excerpt(ref)
        if isinstance(ref, Aggregate):
            return Excerpt(_Remark(f"(the results of a for_each of run #{ref.run_id})"), cut=True)
        digest = ref.digest if isinstance(ref, Paged) else ref.segments[0].digest
        if (text := self._starts.get(digest)) is None:
            return _GONE
        if isinstance(ref, Paged):
            return excerpt(text)
        texts = codec.without_notes(text).split(refs.ELEMENT_BREAK)
        texts = texts[: -1 if len(text) > _LONGEST_READ else None][:_ELEMENTS_SHOWN]
        texts = texts[: bisect_right(list(accumulate(map(len, texts))), _BLOCK_LENGTH) + 1]  # the rest would be cut off
        return Excerpt(codec.decode_all(texts), len(texts) < ref.length) if texts else _TOO_LARGE

    def _element(self, digest: str, index: int) -> Excerpt:
        for page_digest, first, texts in self._element_pages:
            if page_digest == digest and 0 <= index - first < len(texts):
                return excerpt(texts[index - first])
        return _GONE

    @cached_property
    def _starts(self) -> dict[str, str]:
        return dict(self._pages.filter(digest__in=self._digests, first=0).values_list("digest", _START_OF_TEXT))

    @cached_property
    def _element_pages(self) -> list[tuple[str, int, list[str]]]:
        holding = [
            Q(digest=digest, first__lte=span[-1], last__range=(span[0], span[-1] + PAGE_ELEMENTS))
            for digest, indexes in self._elements.items()
            for span in spans(indexes)
        ]
        # Only a page of one element can be large.
        text = Case(When(first=F("last"), then=_START_OF_TEXT), default=F("text"), output_field=TextField())
        pages = self._pages.filter(Q(*holding, _connector=Q.OR)).values_list("digest", "first", text)
        return [(digest, first, text.split(refs.ELEMENT_BREAK)) for digest, first, text in pages]
