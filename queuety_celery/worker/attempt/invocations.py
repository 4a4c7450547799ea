"""One call of the project's code, such as for an item or a page: what it is given, and what its return value means."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress, islice
from typing import Any

from ...backend import Rows, get_backend
from ...definition.item_types import Rebuild
from ...definition.options import is_count
from ...errors import InvalidOutput, LimitExceeded, PermanentError
from ...records.branches import Attempt, BranchRow, Checked, Deferred, Failed, Outcome, Skipped
from ...records.runs import StepRun
from ...records.sources import PageRead
from ...values import codec
from ...values.pages import Read
from ..failures.exception_reading import is_a, storable
from ..lease import Lease
from .current import running
from .handler_loading import Callee

State = Mapping[str, Any]

_LONGEST_SENTENCE = 500
_LAST_CURSORS = ("null", '""')
_LEFT_HALF_DONE = (
    "The row has stopped matching since a call that had it raised this error, so its work may be unfinished. "
    "Make it match again and retry, or skip it."
)


class Invocation(ABC):
    """One call of the project's code, for an item, a chunk, a page of a source or a `hold_while`.

    It is made before the attempt begins. `load` and `invoke` then run inside the middleware and the transaction.
    """

    needs_rows = False  # if so, `load` must be called first, in a thread that may make queries

    def __init__(self, callee: Callee, attempts: Sequence[Attempt]) -> None:
        self.attempts = attempts
        self._callee = callee

    def load(self, state: State) -> None:
        raise NotImplementedError

    @abstractmethod
    def invoke(self, state: State) -> Any:
        """What the handler returns, which may be a coroutine."""

    @abstractmethod
    def outcomes(self, returned: Any) -> Sequence[Outcome]: ...

    def raised(self, outcome: Failed | Deferred) -> Sequence[Outcome]:
        """The outcomes of a call that has raised, given that of its first branch."""
        return (outcome,)


def _load_rows(callee: Callee, state: State, keys: dict[Attempt, Any]) -> tuple[dict[Attempt, Any], list[Outcome]]:
    """The instances of a `rows` source as they are now, and the outcomes of those that are gone or no longer match."""
    assert callee.rows
    rows = callee.rows(state)
    loaded = zip(keys, rows.load(list(keys.values())), strict=True)
    instances = {attempt: instance for attempt, instance in loaded if instance is not None}
    missing = {attempt: key for attempt, key in keys.items() if attempt not in instances}
    return instances, outcomes_of_missing(callee.lease, rows, missing, callee.read, callee.outcome_of_error)


def outcomes_of_missing(
    lease: Lease,
    rows: Rows,
    keys: dict[Attempt, Any],
    read: Read,
    outcome_of_error: Callable[[BaseException, Attempt], Outcome],
) -> list[Outcome]:
    """A row that no longer matches is skipped, unless it still exists and a call that had it has raised."""
    outcomes: dict[Attempt, Outcome] = {attempt: Skipped(attempt.branch) for attempt in keys}
    tried = {attempt.branch: attempt for attempt in keys if attempt.has_row}
    if tried and lease.assignment.spec.can_leave_rows_half_done:
        stored = read(lambda reader: reader.branches_at(lease.assignment.step, tried))
        errors = {tried[row.index]: error for row in stored if (error := _call_error(row))}
        for attempt in compress(errors, rows.exist([keys[attempt] for attempt in errors]) if errors else ()):
            failed = outcome_of_error(PermanentError(_LEFT_HALF_DONE), attempt)
            assert isinstance(failed, Failed)
            error_type, message = errors[attempt]
            outcomes[attempt] = Failed(attempt.branch, replace(failed.failure, error_type=error_type, message=message))
    return list(outcomes.values())


def _call_error(row: BranchRow) -> list[str] | None:
    if row.call_error:
        return list(json.loads(row.call_error))
    # Format 2 stored only the error of the latest attempt.
    return [row.error_type, row.error_message or ""] if row.error_type and row.error_type != "WorkerLost" else None


class ItemInvocation(Invocation):
    """A call for one branch."""

    def __init__(self, callee: Callee, attempt: Attempt) -> None:
        super().__init__(callee, (attempt,))
        self.needs_rows = callee.rows is not None
        self._index = attempt.branch
        self._text = callee.item_text(attempt.branch)
        self._left_out: Sequence[Outcome] = ()

    def load(self, state: State) -> None:
        instances, self._left_out = _load_rows(self._callee, state, {self.attempts[0]: codec.decode(self._text)})
        self._instance = instances.get(self.attempts[0])

    def invoke(self, state: State) -> Any:
        if self._left_out:
            return None
        item = self._instance if self.needs_rows else (self._callee.rebuild or codec.decode)(self._text)
        return self._callee.handler(*self._callee.spec.arguments(state, item, self._index))

    def outcomes(self, returned: Any) -> Sequence[Outcome]:
        return self._left_out or (self._callee.outcome_of(self._index, returned),)


class ChunkInvocation(Invocation):
    """A call for all the branches of a range."""

    def __init__(self, callee: Callee, attempts: Sequence[Attempt]) -> None:
        super().__init__(callee, attempts)
        self._given = attempts
        self._texts = [callee.item_text(attempt.branch) for attempt in attempts]
        self._items = [] if callee.rebuild else codec.decode_all(self._texts)
        self._left_out: list[Outcome] = []  # of the branches that the handler is not given
        self.needs_rows = callee.rows is not None

    def load(self, state: State) -> None:
        instances, self._left_out = _load_rows(self._callee, state, dict(zip(self.attempts, self._items, strict=True)))
        self._give(instances)

    def _give(self, items: dict[Attempt, Any]) -> None:
        self._given, self._items = list(items), list(items.values())
        running.get().indexes = [attempt.branch for attempt in items]

    def invoke(self, state: State) -> Any:
        if self._callee.rebuild:
            self._rebuild_items(self._callee.rebuild)
        return self._callee.handler(state, self._items) if self._items else None

    def _rebuild_items(self, rebuild: Rebuild) -> None:
        """An invalid item fails alone, and the handler gets the others."""
        valid = {}
        for attempt, text in zip(self.attempts, self._texts, strict=True):
            try:
                valid[attempt] = rebuild(text)
            except Exception as error:
                self._left_out.append(self._callee.outcome_of_error(error, attempt))
        self._give(valid)

    def outcomes(self, returned: Any) -> Sequence[Outcome]:
        callee, given, outcomes = self._callee, self._given, self._left_out
        if returned is None:
            return outcomes + [self._outcome(attempt, None) for attempt in given]
        # A generator's body runs here, so what it raises is the call's.
        entries = None if is_a(returned, set | frozenset) else codec.as_elements(returned)
        entries = None if entries is None else list(islice(entries, len(given) + 1))
        if entries is None or len(entries) != len(given):
            # No item is at fault, and another call would repeat what this one has done.
            error = InvalidOutput(self._wrong_shape(returned, entries))
            return outcomes + [callee.outcome_of_error(error, attempt) for attempt in given]
        return outcomes + list(map(self._outcome, given, entries))

    def _outcome(self, attempt: Attempt, entry: Any) -> Outcome:
        callee = self._callee
        if isinstance(entry, BaseException):
            return callee.outcome_of_error(entry, attempt)
        try:
            return callee.outcome_of(attempt.branch, entry)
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
            return [*(outcome._replace(branch=attempt.branch) for attempt in self._given), *self._left_out]
        if not self._given:  # its middleware has raised
            return (outcome._replace(of_chunk=True),)
        return [outcome._replace(branch=self._given[0].branch, of_chunk=True), *self._left_out]


class CheckInvocation(Invocation):
    """A call of the step's `hold_while`."""

    def invoke(self, state: State) -> Any:
        return self._callee.handler(state)

    def outcomes(self, returned: Any) -> Sequence[Outcome]:
        if returned and not isinstance(returned, str):
            raise InvalidOutput(f"It returned {_kind_of(returned)}. Return a sentence that says why to wait, or None.")
        return (Checked(self.attempts[0].branch, storable(returned, _LONGEST_SENTENCE) if returned else None),)


def _kind_of(returned: Any) -> str:
    if isinstance(returned, tuple):
        return f"a tuple of {len(returned):,}"
    return "None" if returned is None else f"a {type(returned).__name__}"


class PageInvocation(Invocation):
    """A read of the next page of a source. `step` must be fresh, since it has the cursor."""

    def __init__(self, callee: Callee, attempts: Sequence[Attempt], step: StepRun) -> None:
        super().__init__(callee, attempts)
        assert step.source
        self._cursor = step.source.cursor or "null"
        self._is_first = not step.source.pages
        self._read_before = step.total
        self._estimate: int | None = None

    def invoke(self, state: State) -> Any:
        callee, cursor = self._callee, codec.decode(self._cursor)
        if callee.rows:
            keys, cursor, remaining = callee.rows(state).read_keys(cursor)
            self._estimate = None if remaining is None else self._read_before + remaining
            return keys, cursor
        if cursor == "":  # format 2 stored it as any other
            return [], None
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
        texts = list(codec.encode_elements(islice(items, limit + 1), "items", packer.max_bytes))
        if len(texts) > limit:
            raise LimitExceeded(
                f"A page from {name} has more than QUEUETY['MAX_ITEMS'], {limit:,} items. End it sooner, with a cursor."
            )
        packer.fitting(max(texts, key=len, default=""), "An item")
        return (PageRead(self.attempts[0].branch, texts, self._next_cursor(returned[1]), self._estimate),)

    def _next_cursor(self, returned: Any) -> str | None:
        callee = self._callee
        if (cursor := callee.packer.text(returned, "cursor")) in _LAST_CURSORS:
            return None
        if cursor == self._cursor:
            repeated = "the cursor that it was given"
        elif not callee.rows and callee.read(lambda reader: reader.has_cursor(callee.family, callee.step, cursor)):
            repeated = "the cursor of an earlier page"
        else:
            return cursor
        raise InvalidOutput(
            f"{callee.call.handler.name} returned {repeated}, so items would run again. Return None at the end. "
            "If the API keeps one cursor for all its pages, add a count to it: [cursor, page_number]."
        )
