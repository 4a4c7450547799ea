"""Reading the text of stored values, whole or one item at a time."""

import sys
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Protocol, TypeVar

from ..errors import RunNotFound
from ..records.refs import ELEMENT_BREAK
from ..records.values import Page, PagedList, SourceItems
from ..store import Reader

T = TypeVar("T")
_PAGES_PER_READ = 32


class ItemGone(RunNotFound):
    """The item has succeeded in a step that keeps no results, or its run has been pruned."""


class Read(Protocol):
    """Runs a query on whichever connection suits the caller."""

    def __call__(self, work: Callable[[Reader], T], /) -> T: ...


def page_with(read: Read, family: int, digest: str, position: int) -> Page:
    pages = read(lambda reader: reader.pages(family, digest, position, 1))
    if not pages or pages[0].first > position:
        raise ItemGone(family)
    return pages[0]


def of_list(read: Read, family: int, ref: PagedList | SourceItems, start: int = 0) -> Iterator[tuple[int, str]]:
    """The index of each page's first element, and its text, from `start`. Only a source may lack some."""
    offset = 0
    for digest, length in ref.segments if isinstance(ref, PagedList) else [(ref.digest, sys.maxsize)]:
        position = max(start - offset, 0)
        while position < length:
            pages = read(methodcaller("pages", family, digest, position, _PAGES_PER_READ))
            if isinstance(ref, PagedList) and not (pages and pages[0].first <= position):
                raise ItemGone(family)
            yield from ((offset + page.first, page.text) for page in pages)
            position = pages[-1].last + 1 if pages else length
        offset += length


def item_texts(read: Read, family: int, ref: PagedList | SourceItems) -> Callable[[int], str]:
    """Any thread may call the function that this gives."""
    latest: tuple[int, list[str]] = 0, []

    def text_at(index: int) -> str:
        nonlocal latest
        first, texts = latest  # read once, since another thread may replace it
        if not 0 <= index - first < len(texts):
            digest, position = ref.locate(index)
            page = page_with(read, family, digest, position)
            latest = first, texts = index - position + page.first, page.text.split(ELEMENT_BREAK)
        return texts[index - first]

    return text_at
