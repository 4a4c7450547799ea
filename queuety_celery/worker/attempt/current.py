"""`current()`: what a handler can learn about the attempt that it is."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ...errors import UsageError
from ...records.refs import digest


@dataclass(frozen=True, slots=True, kw_only=True)
class StepInfo:
    """What all the attempts of one step run share."""

    run_id: int
    workflow: str
    run_created_at: datetime
    step: str
    error: str | None
    context: Callable[[], Mapping[str, Any]]
    key: Callable[[int], str]


class Current:
    """What `current()` gives: the run, the step and the branch that the calling handler is working on."""

    __slots__ = ("_info", "_is_cancelled", "attempt", "deferrals", "index", "indexes")

    def __init__(
        self,
        info: StepInfo,
        is_cancelled: Callable[[], bool],
        index: int | None,
        indexes: list[int],
        attempt: int,
        deferrals: int = 0,
    ) -> None:
        self._info = info
        self._is_cancelled = is_cancelled
        self.index = index
        self.indexes = indexes  # of the call's branches: in a chunk, one for each of its items
        self.attempt = attempt
        self.deferrals = deferrals  # how often the branch has been put off without using an attempt

    @property
    def run_id(self) -> int:
        return self._info.run_id

    @property
    def workflow(self) -> str:
        return self._info.workflow

    @property
    def run_created_at(self) -> datetime:
        return self._info.run_created_at

    @property
    def context(self) -> Mapping[str, Any]:
        return self._info.context()

    @property
    def step(self) -> str:
        return self._info.step

    @property
    def key(self) -> str:
        """Globally unique, and the same for every attempt and retry of this branch, or of this very chunk."""
        return self._info.key(self.indexes[0]) if len(self.indexes) == 1 else digest(*self.keys)

    @property
    def keys(self) -> list[str]:
        """The key of each branch of `indexes`. It is the same in whichever chunk the branch is."""
        return list(map(self._info.key, self.indexes))

    @property
    def cancelled(self) -> bool:
        """Whether the branch has been superseded or its run cancelled."""
        return self._is_cancelled()

    @property
    def error(self) -> str | None:
        """In a hook or a compensation, why the run is stopping."""
        return self._info.error

    def __repr__(self) -> str:
        return f"<Current run={self.run_id} step={self.step!r} index={self.index} attempt={self.attempt}>"


running: ContextVar[Current] = ContextVar("queuety_current")


def current() -> Current:
    try:
        return running.get()
    except LookupError:
        raise UsageError(
            "current() works only inside a handler. To call one directly in a test, "
            "use django_queuety.testing.fake_current()."
        ) from None
