"""From refs to the values that they stand for."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from ..errors import RunNotFound
from ..records import refs
from ..records.values import Aggregate, Items, Paged, PagedList, Ref, SourceItems
from . import codec, pages
from .aggregate import AggregateBuilder
from .cache import Cache
from .frozen import FrozenDict, FrozenList, SharedValue, freeze
from .pages import Read


@dataclass(frozen=True, repr=False)
class ValueLoader:
    """Loads the values of a family, which is a top-level run and its descendants. Any thread may call it."""

    read: Read
    family: int
    frozen: bool = False  # whether the values are to be read-only
    cache: Cache | None = None
    may_read_later: bool = True  # whether the results of a source may stay in the database until they are read

    def load(self, ref: Ref) -> Any:
        """The caller's own copy of a value."""
        if isinstance(ref, str):
            return self._finish(codec.decode(ref))
        if isinstance(ref, Paged):
            return self._finish(codec.decode(pages.page_with(self.read, self.family, ref.digest, 0).text))
        if isinstance(ref, PagedList):
            # A page at a time, so that the whole list is never in memory both plain and frozen.
            parts = (self._finish(codec.decode_all([text])) for _, text in pages.of_list(self.read, self.family, ref))
            return (FrozenList if self.frozen else list)(chain.from_iterable(parts))
        return self._aggregate(ref)

    def shared(self, ref: Ref) -> SharedValue:
        """A frozen value for many attempts, from the cache if it is there."""
        may_change = isinstance(ref, Aggregate) and not ref.settled
        if self.cache is None or isinstance(ref, str) or may_change:
            return SharedValue(self.load(ref))
        shared = self.cache.get((self.family, ref), lambda: self.load(ref))
        shared.verified()
        return shared

    def output(self, text: str) -> Any:
        if not refs.holds_writes(text):
            return self.load(text)
        writes = refs.state_writes(refs.output_to_writes(text))
        return (FrozenDict if self.frozen else dict)({key: self.load(ref) for key, ref in writes.items()})

    def item_texts(self, ref: Items | None) -> Callable[[int], str]:
        """A function from an index to that item's text, which reads only the page that it needs."""
        if isinstance(ref, PagedList | SourceItems):
            return pages.item_texts(self.read, self.family, ref)
        if isinstance(ref, str):
            return refs.inline_elements(ref).__getitem__
        return lambda index: "null"

    def _finish(self, value: Any) -> Any:
        return freeze(value) if self.frozen else value

    def _aggregate(self, ref: Aggregate) -> dict[str, Any]:
        step = self.read(lambda reader: reader.step(ref.run_id, ref.number))
        if step is None:
            raise RunNotFound(ref.run_id)
        item_text = self.item_texts(step.items)
        builder = AggregateBuilder(self.read, step, item_text, self.output, self.frozen, self.may_read_later)
        return builder.build(settled=ref.settled)
