"""Which runs are above which. A child is below its parent, and a linked run below the run whose failures it retries."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from ..store.failures import IDS_PER_READ, Above
from .lookup import read

T = TypeVar("T")


def in_batches(values: Iterable[T], size: int = IDS_PER_READ) -> Iterator[list[T]]:
    remaining = iter(values)
    while batch := list(islice(remaining, size)):
        yield batch


def lineages(run_ids: Iterable[int], above: Above) -> dict[int, set[int]]:
    """For each run: itself, the run above it, and so on to the top."""
    found = {run_id: {run_id} for run_id in run_ids}
    for run_id, higher in read(lambda reader: reader.runs_above(found, above)):
        found[run_id].add(higher)
    return found
