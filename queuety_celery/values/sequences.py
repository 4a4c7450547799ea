"""Long sequences: their runs of indexes, and one that loads its entries from the database as they are read."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from ..errors import UsageError
from .frozen import refuse_change
from .plain import simplify

# Given where to start, some entries and where the next ones start. It gives none only at the end.
LoadPart = Callable[[int], tuple[list[Any], int]]


def spans(indexes: list[int]) -> list[range]:
    """The same indexes, as runs of consecutive ones."""
    firsts, lasts = set(indexes) - {index + 1 for index in indexes}, set(indexes) - {index - 1 for index in indexes}
    return [range(first, last + 1) for first, last in zip(sorted(firsts), sorted(lasts), strict=True)]


class StoredSequence(Sequence[Any]):
    """Owns the part that was indexed last, and where each part that it has seen starts. Any thread may call it."""

    __setitem__ = __delitem__ = append = clear = extend = insert = pop = remove = reverse = sort = refuse_change

    def __init__(self, length: int, load_part: LoadPart) -> None:
        self._length = length
        self._load_part = load_part
        self._starts = {0: 0}  # by the position of a part's first entry, in order
        self._part: tuple[int, list[Any]] = 0, []

    def __len__(self) -> int:
        return self._length

    def _parts(self, position: int) -> Iterator[tuple[int, list[Any]]]:
        while position < self._length:
            entries, following = self._load_part(self._starts[position])
            if not entries:
                raise UsageError(
                    "The step's branches have changed since this aggregate was read. Read the state again."
                )
            self._starts.setdefault(position + len(entries), following)
            yield position, entries
            position += len(entries)

    def __iter__(self) -> Iterator[Any]:
        return islice((entry for _, entries in self._parts(0) for entry in entries), self._length)

    def __getitem__(self, index: Any) -> Any:
        wanted = range(self._length)[index]
        if isinstance(wanted, range):
            return [self[position] for position in wanted]
        first, entries = self._part
        if not first <= wanted < first + len(entries):
            positions = list(self._starts)
            parts = self._parts(positions[bisect_right(positions, wanted) - 1])
            self._part = first, entries = next(part for part in parts if wanted < part[0] + len(part[1]))
        return entries[wanted - first]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | StoredSequence):
            return NotImplemented
        return len(self) == len(other) and all(ours == theirs for ours, theirs in zip(self, other, strict=False))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __json__(self) -> list[Any]:
        """kombu's JSON serializer calls this."""
        return list(self)

    def __repr__(self) -> str:
        return f"<StoredSequence of {self._length:,} entries>"

    __sentry_repr__ = __repr__


simplify.register(StoredSequence, iter)
