"""Reading the text of stored values, whole or one item at a time."""

from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from ..errors import RunNotFound
from ..records import Page, Paged, PagedList, SourceItems
from ..records.refs import ELEMENT_BREAK
from ..store import Reader

T = TypeVar("T")
_PAGES_PER_READ = 32


class ItemGone(RunNotFound):
    """The item has succeeded in a step that keeps no results, or its run has been pruned."""


class Read(Protocol):
    """Runs a query on whichever connection suits the caller."""

    def __call__(self, work: Callable[[Reader], T], /) -> T: ...


class PageReader:
    """Reads the pages of one family of runs. It keeps only what never changes, so any thread may call it."""

    def __init__(self, read: Read, family: int) -> None:
        self._read = read
        self._family = family

    def text(self, ref: Paged) -> str:
        return self._pages(ref.digest, 0, 1)[0].text

    def list_texts(self, ref: PagedList) -> Iterator[list[str]]:
        """The texts of a list's pages, a few at a time."""
        for digest, length in ref.segments:
            position = 0
            while position < length:
                pages = self._pages(digest, position, _PAGES_PER_READ)
                yield [page.text for page in pages]
                position = pages[-1].last + 1

    def item_texts(self, ref: PagedList | SourceItems) -> Callable[[int], str]:
        latest: tuple[int, list[str]] = 0, []

        def text_at(index: int) -> str:
            nonlocal latest
            first, texts = latest  # read once, since another thread may replace it
            if not 0 <= index - first < len(texts):
                digest, position = ref.locate(index)
                (page,) = self._pages(digest, position, 1)
                latest = first, texts = index - position + page.first, page.text.split(ELEMENT_BREAK)
            return texts[index - first]

        return text_at

    def _pages(self, digest: str, position: int, limit: int) -> list[Page]:
        pages = self._read(lambda reader: reader.pages(self._family, digest, position, limit))
        if not pages or pages[0].first > position:
            raise ItemGone(self._family)
        return pages
