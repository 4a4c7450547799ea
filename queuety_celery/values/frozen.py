"""Dicts and lists that refuse to change, so that one loaded value can serve many attempts.

`heapq` is written in C and changes a list without calling its methods, so a `FrozenList` cannot refuse. Copying for
each attempt would make every branch pay for the whole value. Instead each list is compared with a private copy.
"""

import copy
import operator
import sys
import time
from collections.abc import Iterator, Sized
from itertools import chain, compress, count, islice
from typing import Any, NoReturn

from ..errors import ReadOnlyState
from .csv_row import CsvRow

# Comparing takes about 2 ns for each element, and as long for each list as for this many elements.
_LIST_COST = 16
_ALWAYS_COMPARED_COST = 5000
# Between attempts, a larger value is compared in full as often as a fiftieth of the time allows.
_SECONDS_BETWEEN_PER_COST = 50 * 2e-9
_WATCHED_LISTS = 8
_END_LENGTH = 32


def refuse_change(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise ReadOnlyState(
        "The state is read-only: return the new value from the handler instead. "
        "copy.deepcopy() gives a copy that you can change."
    )


def _without_contents(value: Sized) -> str:
    return f"<{type(value).__name__} of {len(value):,} entries>"


class FrozenDict(dict[Any, Any]):
    __slots__ = ()
    __sentry_repr__ = _without_contents
    __setitem__ = __delitem__ = __ior__ = refuse_change
    clear = pop = popitem = setdefault = update = refuse_change

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[Any, Any]:
        return {key: copy.deepcopy(value, memo) for key, value in self.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class FrozenList(list[Any]):
    __slots__ = ()
    __sentry_repr__ = _without_contents
    __setitem__ = __delitem__ = __iadd__ = __imul__ = refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = refuse_change

    def __deepcopy__(self, memo: dict[int, Any]) -> list[Any]:
        return [copy.deepcopy(value, memo) for value in self]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class FrozenRow(FrozenDict, CsvRow):
    def __deepcopy__(self, memo: dict[int, Any]) -> CsvRow:
        return self.thawed()

    def thawed(self) -> CsvRow:
        return CsvRow(self.items(), self.line, self.problem)


def freeze(value: Any) -> Any:
    """A read-only form of a decoded value."""
    if type(value) is dict:
        return FrozenDict({key: freeze(member) for key, member in value.items()})
    if type(value) is CsvRow:
        return FrozenRow(value.items(), value.line, value.problem)
    return FrozenList(map(freeze, value)) if type(value) is list else value


class SharedValue:
    """Owns a frozen value and a copy of each list in it. Any thread may call it."""

    def __init__(self, value: Any) -> None:
        lists, self.size = _survey(value)
        self._snapshot = value, lists, list(map(list.copy, lists))  # replaced as one, since other threads read it
        self._cost = sum(map(len, lists)) + _LIST_COST * len(lists)
        self.size += 8 * self._cost
        self._watched: list[tuple[int, list[slice]]] | None = None
        self._compared_at = time.monotonic()

    def get(self) -> Any:
        """The value, for one attempt. The time that this takes does not grow with the value's size."""
        value, lists, copies = self._snapshot
        if self._cost <= _ALWAYS_COMPARED_COST:
            return value if lists == copies else self.verified()
        is_due = time.monotonic() > self._compared_at + self._cost * _SECONDS_BETWEEN_PER_COST
        return self.verified() if is_due or self._shows_change(lists, copies) else value

    def verified(self) -> Any:
        """The value, after comparing all of it. Whoever changed it keeps the changed one."""
        value, lists, copies = self._snapshot
        if lists != copies:
            value = _rebuilt(value, dict(zip(map(id, lists), copies, strict=True)))
            lists, _ = _survey(value)
            self._snapshot = value, lists, list(map(list.copy, lists))
        self._compared_at = time.monotonic()
        return value

    def _shows_change(self, lists: list[FrozenList], copies: list[list[Any]]) -> bool:
        """Look where heapq leaves a trace, in the outermost lists and the longest."""
        if self._watched is None:
            longest = sorted(range(len(copies)), key=list(map(len, copies)).__getitem__)[-_WATCHED_LISTS:]
            numbers = {*range(min(len(copies), _WATCHED_LISTS)), *longest}
            self._watched = [(number, list(_telling_parts(copies[number]))) for number in numbers]
        for number, parts in self._watched:
            shared, original = lists[number], copies[number]
            for part in parts:
                if shared[part] != original[part]:
                    return True
        return False


def _telling_parts(elements: list[Any]) -> Iterator[slice]:
    if len(elements) <= 4 * _END_LENGTH:
        yield slice(None)
        return
    # Pushing and popping move the elements at the ends.
    yield slice(_END_LENGTH)
    yield slice(len(elements) - _END_LENGTH, None)
    # Making a heap, of either kind, must move one of any parent and child that are in the wrong order.
    for is_out_of_order in (operator.lt, operator.gt):
        parents = chain.from_iterable(zip(elements, elements, strict=True))
        try:
            child = next(compress(count(1), map(is_out_of_order, islice(elements, 1, None), parents)), 0)
        except (TypeError, ArithmeticError):  # heapq cannot order them either
            return
        if child >= _END_LENGTH:
            parent = (child - 1) // 2
            yield slice(parent, child + 1, child - parent)


def _rebuilt(value: Any, copies: dict[int, list[Any]]) -> Any:
    if type(value) is FrozenList:
        return FrozenList([_rebuilt(element, copies) for element in copies[id(value)]])
    if type(value) is FrozenDict:
        return FrozenDict({key: _rebuilt(member, copies) for key, member in value.items()})
    return value


def _survey(value: Any) -> tuple[list[FrozenList], int]:
    """The lists in `value`, outermost first, and about how many bytes all its objects take."""
    found: list[FrozenList] = []
    size = 0
    level = [value]
    while level:
        lists = [member for member in level if type(member) is FrozenList]
        dicts = [member for member in level if type(member) is FrozenDict]
        keys = set(chain.from_iterable(dicts))  # dicts that were decoded together share theirs
        found += lists
        size += sum(map(sys.getsizeof, chain(level, keys)))
        level = [*chain.from_iterable(lists), *chain.from_iterable(map(dict.values, dicts))]
    return found, size
