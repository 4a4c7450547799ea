"""One branch for each item of a list in the state or of a source, and the reducer that may follow."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from ...errors import InvalidOutput
from ...records import Aggregate, Refs, SourceItems, SourceState, StepRun, Stored, Succeeded
from ...records.refs import list_length
from ...settings import Settings
from ...values.packing import Packer
from .base import Opening, Steering, StepSpec


@dataclass(frozen=True, kw_only=True)
class ForEach(StepSpec):
    kind = "for_each"
    fans_out = True

    items_key: str = ""  # if it has no source
    result_key: str

    def open(self, state: Refs, settings: Settings) -> Opening:
        if self.source:
            return Opening(items=SourceItems(uuid4().hex), source=SourceState())
        items = state.get(self.items_key)
        if items is None:
            return Opening(
                problem=f"its items_key {self.items_key!r} is missing from the state; "
                "pass it to dispatch() or return it from an earlier step"
            )
        total = list_length(items)
        if total is None:
            return Opening(problem=f"state[{self.items_key!r}] is not a list")
        if total > settings.max_items:
            return Opening(
                problem=f"state[{self.items_key!r}] has {total:,} items, "
                f"more than QUEUETY['MAX_ITEMS'], {settings.max_items:,}"
            )
        return Opening(total, items)

    def arguments(self, state: Mapping[str, Any], item: Any, index: int) -> tuple[Any, ...]:
        return state, item, index

    def pack(self, index: int, returned: Any, packer: Packer, steering: Steering) -> Succeeded | Stored:
        return Succeeded(index, packer.text(returned, "output")) if self.keep_results else Stored(index)

    def close(self, step: StepRun, outputs: Callable[[], Iterable[str]], *, settled: bool = True) -> Refs:
        return {self.result_key: Aggregate(step.run_id, step.number, settled, step.key)}

    def interim(self, step: StepRun) -> Refs:
        return self.close(step, list, settled=False) if step.opened else {}

    def left_a_mark(self, step: StepRun) -> bool:
        # A branch that failed or was stopped may have done half its work.
        return step.total > step.uncut


@dataclass(frozen=True, kw_only=True)
class Reduce(StepSpec):
    """The step that follows a `for_each` to call its reducer."""

    kind = "reduce"
    continues = True

    result_key: str

    def arguments(self, state: Mapping[str, Any], item: Any, index: int) -> tuple[Any, ...]:
        return state, state[self.result_key]

    def pack(self, index: int, returned: Any, packer: Packer, steering: Steering) -> Succeeded | Stored:
        if isinstance(returned, Mapping) and self.result_key in returned:
            raise InvalidOutput(
                f"The reducer returned {self.result_key!r}, the result_key that holds the aggregate. "
                "Return its summary under another key."
            )
        return super().pack(index, returned, packer, steering)
