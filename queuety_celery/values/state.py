"""The state as handlers and `workflow_status` see it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..records.values import Aggregate, Ref, Refs
from .frozen import SharedValue, refuse_change


class State(Mapping[str, Any]):
    """A read-only mapping that loads each value when it is first used."""

    __slots__ = ("_load", "_loaded", "_refs", "_shared")
    __setitem__ = __delitem__ = __ior__ = refuse_change
    clear = pop = popitem = setdefault = update = refuse_change

    def __init__(
        self, refs: Refs, load: Callable[[Ref], SharedValue], shared: dict[str, SharedValue] | None = None
    ) -> None:
        self._refs = refs
        self._load = load
        self._shared = {} if shared is None else shared
        self._loaded: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._loaded:
            if key not in self._shared:
                self._shared[key] = self._load(self._refs[key])
            self._loaded[key] = self._shared[key].get()
        return self._loaded[key]

    def __contains__(self, key: object) -> bool:
        return key in self._refs

    def __iter__(self) -> Iterator[str]:
        return iter(self._refs)

    def __len__(self) -> int:
        return len(self._refs)

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __json__(self) -> dict[str, Any]:
        """kombu's JSON serializer calls this, so the state can be an argument of a task."""
        return dict(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        # Keys only: error trackers record the repr of every local variable.
        return f"<State with keys {list(self._refs)}>"

    __sentry_repr__ = __repr__  # or Sentry would load and send every value, as it does for any mapping


def for_attempt(state: State) -> State:
    """A step's state for one attempt. It loads nothing twice, and shows nothing that earlier attempts changed."""
    return State(state._refs, state._load, state._shared)


def without_aggregates(state: State) -> dict[str, Any]:
    return {key: copy.deepcopy(state[key]) for key, ref in state._refs.items() if not isinstance(ref, Aggregate)}
