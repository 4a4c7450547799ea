"""Reading the text of stored values, whole or one item at a time."""

import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

from ..errors import RunNotFound
from ..records import Page, Paged, PagedList, SourceItems
from ..records.refs import ELEMENT_BREAK
from ..store import Reader
from .cache import RecentlyUsed

T = TypeVar("T")
_PAGES_PER_READ = 32
_BYTES_PER_TEXT = sys.getsizeof("") + 16
_BYTES_PER_START = 40
_KNOWN_STARTS = 1024


class ItemGone(RunNotFound):
    """The item has succeeded in a step that keeps no results, or its run has been pruned."""


class Read(Protocol):
    """Runs a query on whichever connection suits the caller."""

    def __call__(self, work: Callable[[Reader], T], /) -> T: ...


class _ItemPage(NamedTuple):
    first: int
    texts: list[str]


class PageReader:
    """Reads the pages of one family of runs. It keeps only what never changes, so any thread may call it."""

    def __init__(self, read: Read, family: int, item_pages: RecentlyUsed | None) -> None:
        self._read = read
        self._family = family
        self._item_pages = item_pages
        self._last_listed: list[Page] = []  # an aggregate is often loaded just after the list of its items

    def text(self, ref: Paged) -> str:
        return self._pages(ref.digest, 0, 1)[0].text

    def list_texts(self, ref: PagedList) -> Iterator[list[str]]:
        """The texts of a list's pages, a few at a time."""
        for digest, length in ref.segments:
            position = 0
            while position < length:
                pages = self._last_listed = self._pages(digest, position, _PAGES_PER_READ)
                yield [page.text for page in pages]
                position = pages[-1].last + 1

    def item_texts(self, ref: PagedList | SourceItems) -> Callable[[int], str]:
        latest: tuple[int, list[str]] = 0, []

        def text_at(index: int) -> str:
            nonlocal latest
            first, texts = latest  # read once, since another thread may replace it
            if not 0 <= index - first < len(texts):
                digest, position = ref.locate(index)
                page = self._item_page(digest, position)
                latest = first, texts = index - position + page.first, page.texts
            return texts[index - first]

        return text_at

    def _item_page(self, digest: str, position: int) -> _ItemPage:
        cache = self._item_pages
        if cache is None:
            return self._read_item_page(digest, position)
        # Where a page starts is not known until it is read, so a segment's entry lists the starts seen lately.
        segment = self._family, digest

        def cached() -> _ItemPage | None:
            start = max(filter(position.__ge__, cache.find(segment) or ()), default=None)
            page: _ItemPage | None = cache.find((segment, start))
            return page if page and position < page.first + len(page.texts) else None

        if page := cached():
            return page
        with cache.loading(segment):
            if page := cached():
                return page
            page = self._read_item_page(digest, position)
            cache.put((segment, page.first), page, sum(map(len, page.texts)) + _BYTES_PER_TEXT * len(page.texts))
            starts = [page.first, *(cache.find(segment) or ())][:_KNOWN_STARTS]
            cache.put(segment, starts, _BYTES_PER_START * len(starts))
            return page

    def _read_item_page(self, digest: str, position: int) -> _ItemPage:
        known = (page for page in self._last_listed if page.digest == digest and page.first <= position <= page.last)
        page = next(known, None) or self._pages(digest, position, 1)[0]
        return _ItemPage(page.first, page.text.split(ELEMENT_BREAK))

    def _pages(self, digest: str, position: int, limit: int) -> list[Page]:
        pages = self._read(lambda reader: reader.pages(self._family, digest, position, limit))
        if not pages or pages[0].first > position:
            raise ItemGone(self._family)
        return pages
