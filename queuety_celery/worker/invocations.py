"""One call of the project's code, for an item, a chunk or a page: what it is given, and what its return value means."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from ..backend import Rows, get_backend
from ..definition.item_types import Rebuild
from ..definition.options import is_count
from ..definition.steps import Call, Steering, StepSpec
from ..errors import InvalidOutput, LimitExceeded
from ..records import Attempt, ChunkFailed, Deferred, Failed, Outcome, PageRead, Skipped, StepRun
from ..values import codec
from ..values.packing import Packer
from .current import Current, running
from .exception_reading import is_a

State = Mapping[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Callee:
    """What the invocations of one handler in one step run share."""

    spec: StepSpec
    call: Call
    handler: Callable[..., Any]
    packer: Packer
    steering: Steering
    item_text: Callable[[int], str]
    rebuild: Rebuild | None  # for a handler that takes typed items
    rows: Callable[[State], Rows] | None  # of a `rows` source
    total: Callable[[State], Any] | None  # of a `paged` source
    outcome_of_error: Callable[[BaseException, Attempt], Failed | Deferred]  # it also logs the error


class Invocation(ABC):
    """One call of the project's code, for an item, a chunk or a page of a source.

    It is made before the attempt begins. `load` and `invoke` then run inside the middleware and the transaction.
    """

    __slots__ = ("_callee", "attempts", "batch")
    attempts: Sequence[Attempt]
    batch: "RowBatch | None"  # if it has one, `load` must be called first, in a thread that may make queries
    _callee: Callee

    @abstractmethod
    def load(self, state: State, current: Current) -> None: ...

    @abstractmethod
    def invoke(self, state: State) -> Any:
        """What the handler returns, which may be a coroutine."""

    @abstractmethod
    def outcomes(self, returned: Any) -> Sequence[Outcome]: ...

    def raised(self, outcome: Failed | Deferred) -> Sequence[Outcome]:
        """The outcomes of a call that has raised, given that of its first branch."""
        return (outcome,)


class RowBatch:
    """Owns the instances of some items of a `rows` source, which it reads with one query when the first is needed."""

    def __init__(self, callee: Callee, attempts: Sequence[Attempt]) -> None:
        self._callee = callee
        self._keys = {attempt.branch: callee.item_text(attempt.branch) for attempt in attempts}
        self._instances: dict[int, Any] | None = None

    def instances(self, state: State) -> dict[int, Any]:
        """By index. Those that are gone, or no longer match, are left out."""
        if self._instances is None:
            assert self._callee.rows
            loaded = self._callee.rows(state).load(codec.decode_all(self._keys.values()))
            self._instances = {index: one for index, one in zip(self._keys, loaded, strict=True) if one is not None}
        return self._instances


class ItemInvocation(Invocation):
    """A call for one branch."""

    __slots__ = ("_index", "_instance", "_text")

    def __init__(self, callee: Callee, batch: RowBatch | None, attempt: Attempt) -> None:
        self.attempts = (attempt,)
        self._callee = callee
        self._index = attempt.branch
        self._text = callee.item_text(attempt.branch)
        self.batch = batch

    def load(self, state: State, current: Current) -> None:
        assert self.batch
        self._instance = self.batch.instances(state).get(self._index)

    def invoke(self, state: State) -> Any:
        if self.batch and self._instance is None:
            return None
        item = self._instance if self.batch else codec.decode(self._text)
        if self._callee.rebuild:
            item = self._callee.rebuild(item)
        return self._callee.handler(*self._callee.spec.arguments(state, item, self._index))

    def outcomes(self, returned: Any) -> Sequence[Outcome]:
        if self.batch and self._instance is None:
            return (Skipped(self._index),)
        callee = self._callee
        return (callee.spec.pack(self._index, returned, callee.packer, callee.steering),)


class ChunkInvocation(Invocation):
    """A call for all the branches of a range."""

    def __init__(self, callee: Callee, attempts: Sequence[Attempt]) -> None:
        self.attempts = self._given = attempts
        self._callee = callee
        self._invalid: dict[Attempt, Exception] = {}
        self.batch = RowBatch(callee, attempts) if callee.rows else None
        self._items = [] if callee.rows else codec.decode_all([callee.item_text(one.branch) for one in attempts])

    def load(self, state: State, current: Current) -> None:
        assert self.batch
        instances = self.batch.instances(state)
        self._items = list(instances.values())
        if len(instances) < len(self.attempts):
            self._given = [attempt for attempt in self.attempts if attempt.branch in instances]
            current.indexes = list(instances)

    def invoke(self, state: State) -> Any:
        if self._callee.rebuild:
            self._rebuild_items(self._callee.rebuild)
        return self._callee.handler(state, self._items) if self._items else None

    def _rebuild_items(self, rebuild: Rebuild) -> None:
        """An invalid item fails alone, and the handler gets the others."""
        valid = {}
        for attempt, item in zip(self._given, self._items, strict=True):
            try:
                valid[attempt] = rebuild(item)
            except Exception as error:
                self._invalid[attempt] = error
        self._given, self._items = list(valid), list(valid.values())
        running.get().indexes = [attempt.branch for attempt in valid]

    def outcomes(self, returned: Any) -> Sequence[Outcome]:
        callee, given = self._callee, self._given
        outcomes = self._left_out()
        if returned is None:
            return outcomes + callee.spec.pack_nothing([attempt.branch for attempt in given])
        # A generator's body runs here, so what it raises is the call's.
        entries = None if is_a(returned, set | frozenset) else codec.as_elements(returned)
        entries = None if entries is None else list(islice(entries, len(given) + 1))
        if entries is None or len(entries) != len(given):
            # No item is at fault, and another call would repeat what this one has done.
            error = InvalidOutput(self._wrong_shape(returned, entries))
            return outcomes + [callee.outcome_of_error(error, attempt) for attempt in given]
        return outcomes + list(map(self._outcome, given, entries))

    def _left_out(self) -> list[Outcome]:
        if self._given is self.attempts:
            return []
        gone = {one.branch for one in self.attempts} - {one.branch for one in chain(self._given, self._invalid)}
        invalid = [self._callee.outcome_of_error(error, attempt) for attempt, error in self._invalid.items()]
        return [*map(Skipped, gone), *invalid]

    def _outcome(self, attempt: Attempt, entry: Any) -> Outcome:
        callee = self._callee
        if isinstance(entry, BaseException):
            return callee.outcome_of_error(entry, attempt)
        try:
            return callee.spec.pack(attempt.branch, entry, callee.packer, callee.steering)
        except Exception as error:
            if callee.call.options.atomic:  # its writes must be rolled back, and only a split can tell them apart
                raise
            return callee.outcome_of_error(error, attempt)

    def _wrong_shape(self, returned: Any, entries: list[Any] | None) -> str:
        count = len(self._given)
        if entries is None:
            found = f"a value of type {type(returned).__name__}"
        else:
            found = f"{len(entries):,} entries" if len(entries) < count else f"more than {count:,} entries"
        return (
            f"The handler returned {found} for a chunk of {count:,}. "
            "Return None, or a list with an output or an exception for each item."
        )

    def raised(self, outcome: Failed | Deferred) -> Sequence[Outcome]:
        if isinstance(outcome, Deferred):
            return [outcome._replace(branch=attempt.branch) for attempt in self.attempts]
        if not self._given:  # its middleware has raised
            return (ChunkFailed(*outcome),)
        return [ChunkFailed(*outcome._replace(branch=self._given[0].branch)), *self._left_out()]


def _kind_of(returned: Any) -> str:
    if isinstance(returned, tuple):
        return f"a tuple of {len(returned):,}"
    return "None" if returned is None else f"a {type(returned).__name__}"


class PageInvocation(Invocation):
    """A read of the next page of a source. `step` must be fresh, since it has the cursor."""

    def __init__(self, callee: Callee, attempt: Attempt, step: StepRun) -> None:
        assert step.source
        self.attempts = (attempt,)
        self._callee = callee
        self.batch = None
        self._cursor = step.source.cursor or "null"
        self._is_first = not step.source.pages
        self._read_before = step.total
        self._estimate: int | None = None

    def load(self, state: State, current: Current) -> None:
        pass

    def invoke(self, state: State) -> Any:
        callee, cursor = self._callee, codec.decode(self._cursor)
        if callee.rows:
            keys, cursor, remaining = callee.rows(state).read_keys(cursor)
            self._estimate = None if remaining is None else self._read_before + remaining
            return keys, cursor
        if callee.total and self._is_first:
            self._estimate = callee.total(state)
            if not (self._estimate is None or is_count(self._estimate, 0)):
                raise InvalidOutput(f"total= must return a whole number or None, not {self._estimate!r:.80}.")
        return callee.handler(state, cursor)

    def outcomes(self, returned: Any) -> Sequence[Outcome]:
        packer, name = self._callee.packer, self._callee.call.handler.name
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        if (items := codec.as_elements(returned[0]) if is_pair else None) is None:
            found = f"a {type(returned[0]).__name__} for its items" if is_pair else _kind_of(returned)
            raise InvalidOutput(
                f"{name} returned {found}. Return a pair: a list of items, and the next cursor or None."
            )
        limit = max(get_backend().settings.max_items, len(returned[0]) if self._callee.rows else 0)
        texts = list(chain.from_iterable(codec.encode_elements(islice(items, limit + 1), "items", packer.max_bytes)))
        if len(texts) > limit:
            raise LimitExceeded(
                f"A page from {name} has more than QUEUETY['MAX_ITEMS'], {limit:,} items. End it sooner, with a cursor."
            )
        packer.fitting(max(texts, key=len, default=""), "An item")
        cursor = None if returned[1] is None else packer.text(returned[1], "cursor")
        if cursor == self._cursor:
            raise InvalidOutput(f"{name} returned the cursor that it was given. Return None in its place at the end.")
        return (PageRead(self.attempts[0].branch, texts, cursor, self._estimate),)
