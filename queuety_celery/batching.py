"""Taking values a few at a time. From Python 3.12 on, `itertools.batched` does this."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

IDS_PER_READ = 500


def in_batches(values: Iterable[T], size: int = IDS_PER_READ) -> Iterator[list[T]]:
    remaining = iter(values)
    while batch := list(islice(remaining, size)):
        yield batch
