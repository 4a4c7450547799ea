"""How far a step run has read its source."""

from dataclasses import dataclass
from typing import Final, NamedTuple

MAX_SOURCE_ITEMS: Final = 2_000_000_000


@dataclass(frozen=True, slots=True, kw_only=True)
class SourceState:
    """A source's cursor, and the attempts at its next read.

    The read of each page is work like a branch's, in a range of its own. It has no row: this is its record.
    """

    cursor: str | None = "null"  # encoded; None once the source has ended
    pages: int = 0  # that have been read
    page_size: int = 0  # of the last one
    estimate: int | None = None
    in_a_range: bool = False  # the next read is
    attempts: int = 0
    deferrals: int = 0
    due_at: float = 0
    is_deferred: bool = False  # `due_at` comes from a `RetryAfter`
    error: str | None = None  # set when the next read is out of attempts
    trimmed: int = 0  # items below this index have been looked at for deletion


def read_index(page: int) -> int:
    """What stands for a read where a branch's index is expected: in `FailedAttempt.index`, in keys and in the tables.

    The first page is 0, and is -1 there. The function is its own inverse.
    """
    return -1 - page


class PageRead(NamedTuple):
    """The outcome of a read that has succeeded. Its values are encoded."""

    branch: int
    items: list[str]
    cursor: str | None
    estimate: int | None
