"""Which runs are above which. A child is below its parent, and a linked run below the run whose failures it retries."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from ..store import Reader
from ..store.failures import Origin

_IDS_PER_READ = 500
T = TypeVar("T")


def in_batches(values: Iterable[T], size: int = _IDS_PER_READ) -> Iterator[list[T]]:
    remaining = iter(values)
    while batch := list(islice(remaining, size)):
        yield batch


def parent(origin: Origin) -> int | None:
    return origin.parent_id


def parent_or_retried(origin: Origin) -> int | None:
    return origin.parent_id or origin.retried_run_id


def counted_in(origin: Origin) -> int | None:
    """A failed or cancelled child is one failure, at its parent's branch, whatever has failed below it."""
    return None if origin.is_stopped_child else parent_or_retried(origin)


def parent_unless_stopped(origin: Origin) -> int | None:
    return None if origin.is_stopped_child else origin.parent_id


def ways_up(reader: Reader, run_ids: Iterable[int], above: Callable[[Origin], int | None]) -> dict[int, list[int]]:
    """For each run: itself, the run above it, and so on to the top."""
    starts = set(run_ids)
    known: dict[int, int | None] = {}
    unknown = starts
    while unknown:
        known |= dict.fromkeys(unknown)
        for batch in in_batches(unknown):
            known |= {run_id: above(origin) for run_id, origin in reader.origins(batch).items()}
        unknown = {higher for run_id in unknown if (higher := known[run_id]) and higher not in known}

    def way(run_id: int | None) -> list[int]:
        steps = []
        while run_id:
            steps.append(run_id)
            run_id = known[run_id]
        return steps

    return {run_id: way(run_id) for run_id in starts}
