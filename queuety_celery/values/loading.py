"""Reading stored values: state keys, items, outputs and aggregates."""

import bisect
from collections.abc import Callable, Hashable, Iterator
from operator import methodcaller
from typing import Any, Protocol, TypeVar

from cachetools import TTLCache

from .. import threads
from ..errors import RunNotFound
from ..records import Aggregate, BranchStatus, Page, Paged, PagedList, Ref, Visit
from ..store import Reader
from . import codec, refs
from .frozen import FrozenDict, FrozenList, freeze
from .refs import NEXT_STEP

T = TypeVar("T")
_CACHE_BYTES = 128 * 1024 * 1024
_PAGES_PER_READ = 32
_OUTPUTS_PER_READ = 10_000


class Read(Protocol):
    """Runs a query on whichever connection suits the caller."""

    def __call__(self, work: Callable[[Reader], T], /) -> T: ...


class Cache:
    """A worker process's recently used values. They are immutable, so nothing is ever out of date."""

    def __init__(self) -> None:
        self._lock = threads.new_lock()
        # No value counts for more than a quarter, so that a huge one is kept too.
        self._entries: TTLCache[Hashable, tuple[Any, int]] = TTLCache(
            _CACHE_BYTES, ttl=60, getsizeof=lambda entry: min(entry[1] + 200, _CACHE_BYTES // 4)
        )

    def get(self, key: Hashable, load: Callable[[], tuple[T, int]]) -> T:
        with self._lock:
            entry = self._entries.get(key)
        if entry is None:
            entry = load()
            with self._lock:
                self._entries[key] = entry
        value: T = entry[0]
        return value

    def expire(self) -> None:
        with self._lock:
            self._entries.expire()


class Values:
    """The values of one family of runs, read-only if `frozen`."""

    def __init__(self, read: Read, family: int, *, frozen: bool, cache: Cache | None = None) -> None:
        self._read = read
        self._family = family
        self._frozen = frozen
        self._cache = cache

    def load(self, ref: Ref) -> Any:
        if isinstance(ref, str):
            return self._finish(codec.decode(ref))
        if not isinstance(ref, Aggregate):
            value = self._cached((self._family, ref), lambda: (self._finish(self._join(ref)), ref.size))
            # heapq's C functions can change even a read-only list.
            is_intact = isinstance(ref, Paged) or len(value) == ref.length
            return value if is_intact else self._finish(self._join(ref))
        run_id, number, settled, key = ref.run_id, ref.number, ref.settled, ref.key
        if not settled:
            return self._aggregate(run_id, number, settled)[0]
        return self._cached((key, run_id), lambda: self._aggregate(run_id, number, settled))

    def output(self, text: str) -> Any:
        if not refs.holds_writes(text):
            return self.load(text)
        writes = refs.output_to_writes(text)
        writes.pop(NEXT_STEP, None)
        return self._dict({key: self.load(ref) for key, ref in writes.items()})

    def item_texts(self, ref: Ref | None) -> Callable[[int], str]:
        """A function from an index to that item's text, which reads only the page that it needs."""
        if ref is None:
            return lambda index: "null"
        if isinstance(ref, str):
            return refs.inline_elements(ref).__getitem__
        assert isinstance(ref, PagedList)
        first, texts = 0, list[str]()

        def text_at(index: int) -> str:
            nonlocal first, texts
            if not 0 <= index - first < len(texts):
                digest, position = ref.locate(index)
                page = self._pages(digest, position, 1)[0]
                first, texts = index - position + page.first, page.text.split(refs.ELEMENT_BREAK)
            return texts[index - first]

        return text_at

    @property
    def _dict(self) -> type[dict[Any, Any]]:
        return FrozenDict if self._frozen else dict

    def _finish(self, value: Any) -> Any:
        return freeze(value) if self._frozen else value

    def _cached(self, key: Hashable, load: Callable[[], tuple[T, int]]) -> T:
        return self._cache.get(key, load) if self._cache else load()[0]

    def _pages(self, digest: str, element: int, limit: int) -> list[Page]:
        pages = self._read(lambda reader: reader.pages(self._family, digest, element, limit))
        if not pages:
            raise RunNotFound(self._family)
        return pages

    def _join(self, ref: Paged | PagedList) -> Any:
        if isinstance(ref, Paged):
            return codec.decode(self._pages(ref.digest, 0, 1)[0].text)
        return [element for segment in ref.segments for element in self._segment(*segment)]

    def _segment(self, digest: str, length: int) -> list[Any]:
        elements: list[Any] = []
        while len(elements) < length:
            elements += codec.decode_all(page.text for page in self._pages(digest, len(elements), _PAGES_PER_READ))
        return elements

    def _aggregate(self, run_id: int, number: int, settled: bool) -> tuple[dict[str, Any], int]:
        visit = self._read(lambda reader: reader.visit(run_id, number))
        if visit is None:
            raise RunNotFound(run_id)
        entry, sequence = self._dict, FrozenList if self._frozen else list
        item_text = self.item_texts(visit.items)
        results: list[dict[str, Any]] = []
        size = 0
        for indexes, ids, texts in self._successes(visit):
            item_texts = list(map(item_text, indexes))
            items = self._finish(codec.decode_all(item_texts))
            outputs = map(self.output, texts) if refs.holds_writes(texts[0]) else self._finish(codec.decode_all(texts))
            results += [
                entry(index=index, item=item, output=output, branch_id=branch_id)
                for index, item, output, branch_id in zip(indexes, items, outputs, ids, strict=True)
            ]
            size += sum(map(len, texts)) + sum(map(len, item_texts)) + 200 * len(indexes)
        failures = list(self._failures(visit, item_text)) if visit.failed else []
        winner = None
        if visit.winner is not None:
            winner = results[bisect.bisect_left(results, visit.winner, key=lambda result: result["index"])]
        aggregate = entry(
            mode=visit.mode,
            quorum=visit.quorum,
            total=visit.total,
            succeeded=len(results),
            failed=len(failures),
            settled=settled,
            winner=winner,
            results=sequence(results),
            failures=sequence(failures),
        )
        return aggregate, size + 500 * len(failures)

    def _successes(self, visit: Visit) -> Iterator[tuple[tuple[Any, ...], ...]]:
        """Columns of indexes, ids and outputs, a range at a time."""
        # A run that retries failures has only some of the list's indexes, and no cursor.
        stop = visit.cursor or refs.list_length(visit.items or "[]") or 0
        for start in range(0, stop, _OUTPUTS_PER_READ):
            if rows := self._read(methodcaller("outputs", visit, start, start + _OUTPUTS_PER_READ)):
                yield tuple(zip(*rows, strict=True))

    def _failures(self, visit: Visit, item_text: Callable[[int], str]) -> Iterator[dict[str, Any]]:
        start = 0
        while rows := self._read(methodcaller("branches", visit, BranchStatus.FAILED, start, 1000)):
            for row in rows:
                yield self._dict(
                    index=row.index,
                    item=self.load(item_text(row.index)),
                    error_type=row.error_type,
                    error_message=row.error_message,
                    details=self.load(row.details or "null"),
                    branch_id=row.id,
                )
            start = rows[-1].index + 1
