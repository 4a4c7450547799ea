"""`current()`: what a handler can learn about the attempt that it is."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import cache, partial
from typing import Any

from ...backend import get_backend
from ...engine.engine import Assignment
from ...errors import UsageError
from ...records.refs import digest
from ...records.tokens import Address
from ...values.loading import ValueLoader
from ...values.pages import Read


@dataclass(slots=True, eq=False, repr=False)
class Current:
    """What `current()` gives: the run, the step and the branch that the calling handler is working on."""

    run_id: int
    workflow: str
    run_created_at: datetime
    step: str
    error: str | None  # in a hook or a compensation, why the run is stopping
    dry_run: bool  # whatever the handler writes to the database will be rolled back
    _load_context: Callable[[], Mapping[str, Any]]
    _key_of: Callable[[int], str]
    _token_of: Callable[[int], str]

    _is_cancelled: Callable[[], bool]
    index: int | None
    indexes: list[int]  # of the call's branches: in a chunk, one for each of its items
    attempt: int
    deferrals: int = 0  # how often the branch has been put off without using an attempt

    @property
    def context(self) -> Mapping[str, Any]:
        return self._load_context()

    @property
    def key(self) -> str:
        """Globally unique, and the same for every attempt and retry of this branch, or of this very chunk."""
        return self._key_of(self.indexes[0]) if len(self.indexes) == 1 else digest(*self.keys)

    @property
    def keys(self) -> list[str]:
        """The key of each branch of `indexes`. It is the same in whichever chunk the branch is."""
        return list(map(self._key_of, self.indexes))

    @property
    def token(self) -> str:
        """For `complete_branch` and `fail_branch`. It cannot be guessed, and is the same for every attempt."""
        if len(self.indexes) != 1:
            raise UsageError("Each item of a chunk has a token of its own. Use current().tokens.")
        return self.tokens[0]

    @property
    def tokens(self) -> list[str]:
        """The token of each branch of `indexes`."""
        return list(map(self._token_of, self.indexes))

    @property
    def cancelled(self) -> bool:
        """Whether the branch has been superseded or its run cancelled."""
        return self._is_cancelled()

    def __repr__(self) -> str:
        return f"<Current run={self.run_id} step={self.step!r} index={self.index} attempt={self.attempt}>"


class CurrentFactory:
    """Makes the `Current` of each attempt in one step run. It owns what they share, which is read when first needed."""

    def __init__(self, assignment: Assignment, read: Read, values: ValueLoader) -> None:
        run, step = assignment.run, assignment.step
        self._context = context = cache(lambda: values.shared(run.context))
        self._secret = secret = cache(lambda: read(lambda reader: reader.secret_of(run)))
        about = run.id, run.name, get_backend().as_datetime(run.created_at), step.name, run.flow.cause, run.flow.dry_run
        lookups = lambda: context().get(), step.branch_key, lambda index: Address(*step.id, index).token(secret())
        self.make = partial(Current, *about, *lookups)  # it takes the rest of the fields

    def load(self) -> None:
        self._context().get()
        self._secret()


running: ContextVar[Current] = ContextVar("queuety_current")


def current() -> Current:
    try:
        return running.get()
    except LookupError:
        raise UsageError(
            "current() works only inside a handler. To call one directly in a test, "
            "use django_queuety.testing.fake_current()."
        ) from None
