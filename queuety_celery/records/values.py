"""The kinds of ref, which point to long values, and pages, which are the stored pieces of those values."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias


@dataclass(frozen=True, slots=True)
class Paged:
    """A long value that is not a list. It is stored as one page."""

    digest: str
    size: int  # of its text


class Segment(NamedTuple):
    """Consecutive elements of a list, stored as the pages that have this digest."""

    digest: str
    length: int


@dataclass(frozen=True, slots=True)
class PagedList:
    """A long list. One that was made by appending shares its first segments with the list that it came from."""

    segments: tuple[Segment, ...]
    size: int  # of its text

    @property
    def length(self) -> int:
        return sum(segment.length for segment in self.segments)

    def locate(self, index: int) -> tuple[str, int]:
        """The digest of the segment that holds an element, and the element's position in that segment."""
        for digest, length in self.segments:
            if index < length:
                return digest, index
            index -= length
        raise IndexError(index)


@dataclass(frozen=True, slots=True)
class Aggregate:
    """A fan-out's result, which is built from its branch rows when it is read."""

    run_id: int
    number: int  # of the step run
    settled: bool
    key: str


@dataclass(frozen=True, slots=True)
class SourceItems:
    """The items that a source has given so far. Each of its pages adds stored pages with this digest."""

    digest: str

    def locate(self, index: int) -> tuple[str, int]:
        return self.digest, index


# Where a value is. A short value's ref is its own text.
Ref: TypeAlias = str | Paged | PagedList | Aggregate
# Never changed in place, so records can share one and the store can tell when it differs.
Refs: TypeAlias = dict[str, Ref]
# Where a for_each's items are.
Items: TypeAlias = Ref | SourceItems


class Page(NamedTuple):
    """Part of a stored value: elements `first` to `last` of a list, or all of anything else."""

    digest: str
    first: int
    last: int
    text: str
