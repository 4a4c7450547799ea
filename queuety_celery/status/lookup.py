"""From a run's id to its record and its values."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import TypeVar

from ..backend import get_backend
from ..errors import RunNotFound
from ..records.runs import Run
from ..store import Reader
from ..values.loading import ValueLoader

T = TypeVar("T")


def read(query: Callable[[Reader], T]) -> T:
    return get_backend().shared_store.read(query)


def moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def checked_id(run_id: object) -> int:
    if isinstance(run_id, str) and run_id.isascii() and run_id.isdigit() and len(run_id) < 20:
        run_id = int(run_id)  # as it comes from a URL
    if type(run_id) is not int or not 0 < run_id < 2**63:
        raise RunNotFound(run_id)
    return run_id


def load_run(run_id: int) -> Run:
    run = read(lambda reader: reader.run(checked_id(run_id)))
    if run is None:
        raise RunNotFound(run_id)
    return run


def values_of(run: Run, *, frozen: bool) -> ValueLoader:
    return ValueLoader(get_backend().shared_store.read, run.family, frozen=frozen)
