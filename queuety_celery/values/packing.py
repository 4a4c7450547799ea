"""Turning values into refs and pages: short values inline, long ones in immutable pages named by their content.

A list keeps one element to a line, so a slot reads its own items without parsing the rest.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, chain, islice
from typing import Any

from ..errors import LimitExceeded, UnstorableValue
from ..records.refs import ELEMENT_BREAK, digest, digest_of_pieces
from ..records.values import Page, Paged, PagedList, Ref, Refs, Segment
from . import codec

_INLINE_BYTES = 200
_PAGE_BYTES = 256 * 1024
PAGE_ELEMENTS = 1000
# A shorter segment is stored again with what follows it: keeping it would cost more in refs and reads.
_SEGMENT_BYTES = 2048
# A segment is merged with those after it once they are this many times as long. So a list that grows by n equal
# steps has about 7 log8(n) segments at most, and each element is stored about log8(n) + 1 times.
_MERGE_RATIO = 7


@dataclass(frozen=True, slots=True)
class Packer:
    """Encodes values within the project's limit and the database's."""

    max_bytes: int
    database_bytes: int
    database_limit: str
    # The state that the values will be merged into. What it already has under the same key is not stored again.
    state: Refs = field(default_factory=dict, repr=False)

    def text(self, value: Any, name: str) -> str:
        return self.fitting(codec.encode(value, name, self.max_bytes), name)

    def fitting(self, text: str, name: str) -> str:
        size = len(text)
        # Drivers escape these characters, and the database counts the escaped length.
        if size * 2 > self.database_bytes and size + sum(map(text.count, "\"'\\\n\r")) > self.database_bytes:
            raise LimitExceeded(f"{name} takes {size:,} bytes, too many for {self.database_limit}.")
        return text

    def value(self, value: Any, name: str, earlier: Ref | None = None) -> tuple[Ref, list[Page]]:
        """The value's ref, and the pages that it needs besides those of `earlier`."""
        elements = codec.as_elements(value)
        if elements is not None:
            return self._list(elements, name, earlier)
        text = self.text(value, name)
        if len(text) <= _INLINE_BYTES:
            return text, []
        ref = Paged(digest(text), len(text))
        return ref, [] if ref == earlier else [Page(ref.digest, 0, 0, text)]

    def mapping(self, values: Mapping[Any, Any]) -> tuple[Refs, list[Page]]:
        refs: Refs = {}
        pages: list[Page] = []
        for key, value in codec.as_dict(values, "The state").items():
            if not isinstance(key, str):
                raise UnstorableValue(f"The state's keys must be str, and {key!r} is not.")
            name = str.__str__(key)
            refs[name], more = self.value(value, name, self.state.get(name))
            pages += more
        return refs, pages

    def _list(self, elements: Iterable[Any], name: str, earlier: Ref | None) -> tuple[Ref, list[Page]]:
        pages = _segment_pages(codec.encode_elements(elements, name, self.max_bytes))
        size = _size(pages)
        if size <= _INLINE_BYTES:
            return f"[{''.join(page.text for page in pages)}]", []
        segments = _shared_segments(pages, earlier) if isinstance(earlier, PagedList) else []
        start = sum(segment.length for segment in segments)
        if start:
            pages = _segment_pages(_element_texts(pages, start))
        for page in pages:
            self.fitting(page.text, f"{name}[{start + page.first}]")
        if pages:
            segments.append(_segment(pages))
        return PagedList(tuple(segments), size), pages


def _segment_pages(texts: Iterator[str]) -> list[Page]:
    """Where the pages end depends only on the elements, so equal elements always get the same digest."""
    spans = []
    first = 0
    waiting: list[str] = []
    while waiting := [*waiting, *islice(texts, PAGE_ELEMENTS - len(waiting))]:
        count = len(waiting)
        if sum(map(len, waiting)) > _PAGE_BYTES:
            count = max(bisect_right(list(accumulate(map(len, waiting))), _PAGE_BYTES), 1)
        spans.append((first, first + count - 1, ELEMENT_BREAK.join(waiting[:count])))
        first += count
        del waiting[:count]
    key = digest("list", *(text for _, _, text in spans))
    return [Page(key, *span) for span in spans]


def item_pages(key: str, first: int, texts: Iterable[str]) -> list[Page]:
    """The pages that add elements from position `first` to the list with this digest."""
    return [Page(key, first + page.first, first + page.last, page.text) for page in _segment_pages(iter(texts))]


def _segment(pages: list[Page]) -> Segment:
    return Segment(pages[0].digest, pages[-1].last + 1)


def _size(pages: list[Page]) -> int:
    return sum(len(page.text) for page in pages)


def _element_texts(pages: list[Page], start: int) -> Iterator[str]:
    return chain.from_iterable(
        page.text.split(ELEMENT_BREAK)[max(start - page.first, 0) :] for page in pages if page.last >= start
    )


def _shared_segments(pages: list[Page], earlier: PagedList) -> list[Segment]:
    """The segments of `earlier` that the list in `pages` starts with, as far as they are worth keeping."""
    shared = []
    texts = _element_texts(pages, 0)
    remaining = pages[-1].last + 1
    for segment in earlier.segments:
        remaining -= segment.length
        if not 0 <= remaining < _MERGE_RATIO * segment.length:
            break
        candidate = _segment_pages(islice(texts, segment.length))
        if _segment(candidate) != segment or (remaining and _size(candidate) < _SEGMENT_BYTES):
            break
        shared.append(segment)
    return shared


def fingerprint(refs: Refs, pages: Iterable[Page]) -> str:
    """Equal for equal mappings, whatever the order of their keys. `pages` must be all that `refs` need.

    Stored runs are found by it, so it must never change for a state.
    """
    texts: dict[str, dict[int, str]] = {}
    for page in pages:
        texts.setdefault(page.digest, {})[page.first] = page.text
    parts: list[Iterable[str]] = []
    for key, ref in sorted(refs.items()):
        if isinstance(ref, str):
            parts += [[key], codec.canonical([codec.without_notes(ref)])]
        elif isinstance(ref, Paged):
            parts += [[key], ["None"], codec.canonical([texts[ref.digest][0]])]
        elif isinstance(ref, PagedList):
            whole = [codec.without_notes(text) for segment in ref.segments for text in texts[segment.digest].values()]
            if sum(map(len, whole)) + len(ELEMENT_BREAK) * (len(whole) - 1) <= _INLINE_BYTES:  # but for its notes
                parts += [[key], codec.canonical([f"[{ELEMENT_BREAK.join(whole)}]"])]
            else:
                parts += [[key], [str(ref.length)], codec.canonical(whole)]
    return digest_of_pieces(parts)
