"""Dicts and lists that refuse to change, so that one loaded value can serve many attempts."""

import copy
from collections.abc import Sized
from typing import Any, NoReturn

from ..errors import ReadOnlyState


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


def freeze(value: Any) -> Any:
    """A read-only form of a decoded value."""
    if type(value) is dict:
        return FrozenDict({key: freeze(member) for key, member in value.items()})
    return FrozenList(map(freeze, value)) if type(value) is list else value
