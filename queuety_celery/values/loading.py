"""From refs to the values that they stand for."""

from collections.abc import Callable
from itertools import chain
from typing import Any

from ..errors import RunNotFound
from ..records import Aggregate, Items, Paged, PagedList, Ref, SourceItems, refs
from . import codec
from .aggregate import AggregateBuilder
from .cache import Cache
from .frozen import FrozenDict, FrozenList, SharedValue, freeze
from .pages import PageReader, Read


class ValueLoader:
    """Loads the values of a family, which is a top-level run and its descendants. Any thread may call it.

    With `frozen`, the values are read-only.
    With `may_read_later`, the results of a source are left in the database until they are read.
    """

    def __init__(
        self,
        read: Read,
        family: int,
        *,
        frozen: bool,
        cache: Cache | None = None,
        may_read_later: bool = True,
    ) -> None:
        self._may_read_later = may_read_later
        self._read = read
        self._family = family
        self._frozen = frozen
        self._cache = cache
        self._pages = PageReader(read, family)

    def load(self, ref: Ref) -> Any:
        """The caller's own copy of a value."""
        if isinstance(ref, str):
            return self._finish(codec.decode(ref))
        if isinstance(ref, Paged):
            return self._finish(codec.decode(self._pages.text(ref)))
        if isinstance(ref, PagedList):
            # A few pages at a time, so that the whole list is never in memory both plain and frozen.
            parts = (self._finish(codec.decode_all(texts)) for texts in self._pages.list_texts(ref))
            return (FrozenList if self._frozen else list)(chain.from_iterable(parts))
        return self._aggregate(ref)

    def shared(self, ref: Ref) -> SharedValue:
        """A frozen value for many attempts, from the cache if it is there."""
        may_change = isinstance(ref, Aggregate) and not ref.settled
        if self._cache is None or isinstance(ref, str) or may_change:
            return SharedValue(self.load(ref))
        shared = self._cache.get((self._family, ref), lambda: self.load(ref))
        shared.verified()
        return shared

    def output(self, text: str) -> Any:
        if not refs.holds_writes(text):
            return self.load(text)
        writes = refs.state_writes(refs.output_to_writes(text))
        return (FrozenDict if self._frozen else dict)({key: self.load(ref) for key, ref in writes.items()})

    def item_texts(self, ref: Items | None) -> Callable[[int], str]:
        """A function from an index to that item's text, which reads only the page that it needs."""
        if isinstance(ref, PagedList | SourceItems):
            return self._pages.item_texts(ref)
        if isinstance(ref, str):
            return refs.inline_elements(ref).__getitem__
        return lambda index: "null"

    def _finish(self, value: Any) -> Any:
        return freeze(value) if self._frozen else value

    def _aggregate(self, ref: Aggregate) -> dict[str, Any]:
        step = self._read(lambda reader: reader.step(ref.run_id, ref.number))
        if step is None:
            raise RunNotFound(ref.run_id)
        builder = AggregateBuilder(
            read=self._read,
            step=step,
            item_text=self.item_texts(step.items),
            load_output=self.output,
            frozen=self._frozen,
            may_read_later=self._may_read_later,
        )
        return builder.build(settled=ref.settled)
