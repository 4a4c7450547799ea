"""Which runs are above which. A child is below its parent, and a linked run below the run whose failures it retries."""

from collections.abc import Iterable

from ..store.failures import Above
from .lookup import read


def lineages(run_ids: Iterable[int], above: Above) -> dict[int, set[int]]:
    """For each run: itself, the run above it, and so on to the top."""
    found = {run_id: {run_id} for run_id in run_ids}
    for run_id, higher in read(lambda reader: reader.runs_above(found, above)):
        found[run_id].add(higher)
    return found
