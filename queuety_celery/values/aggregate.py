"""Building a fan-out's result from its branch rows."""

import bisect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from ..records import BranchStatus, StepRun
from . import codec, refs
from .frozen import FrozenDict, FrozenList, freeze
from .pages import Read

_OUTPUTS_PER_READ = 10_000
_FAILURES_PER_READ = 1000


@dataclass(frozen=True, kw_only=True)
class AggregateBuilder:
    """Reads the branches of one step run, and gives them the shape that reducers see."""

    read: Read
    step: StepRun
    item_text: Callable[[int], str]
    load_output: Callable[[str], Any]
    frozen: bool

    def build(self, *, settled: bool) -> dict[str, Any]:
        step = self.step
        sequence = FrozenList if self.frozen else list
        results = sequence(self._results())
        failures = sequence(self._failures() if step.failed else ())
        winner = None
        if step.winner is not None:
            winner = results[bisect.bisect_left(results, step.winner, key=lambda result: result["index"])]
        return self._dict(
            mode=step.mode,
            quorum=step.quorum,
            total=step.total,
            succeeded=len(results),
            failed=len(failures),
            settled=settled,
            winner=winner,
            results=results,
            failures=failures,
        )

    @property
    def _dict(self) -> type[dict[str, Any]]:
        return FrozenDict if self.frozen else dict

    def _decoded(self, texts: Iterable[str]) -> list[Any]:
        values = codec.decode_all(texts)
        if self.frozen:
            values = freeze(values)
        return values

    def _results(self) -> Iterator[dict[str, Any]]:
        step, entry = self.step, self._dict
        # A run that retries failures has only some of the list's indexes, and no cursor.
        stop = step.cursor or refs.list_length(step.items or "[]") or 0
        for start in range(0, stop, _OUTPUTS_PER_READ):
            if rows := self.read(methodcaller("outputs", step, start, start + _OUTPUTS_PER_READ)):
                indexes, ids, texts = zip(*rows, strict=True)
                items = self._decoded(map(self.item_text, indexes))
                outputs = map(self.load_output, texts) if refs.holds_writes(texts[0]) else self._decoded(texts)
                yield from [
                    entry(index=index, item=item, output=output, branch_id=branch_id)
                    for index, item, output, branch_id in zip(indexes, items, outputs, ids, strict=True)
                ]

    def _failures(self) -> Iterator[dict[str, Any]]:
        start = 0
        while rows := self.read(methodcaller("branches", self.step, BranchStatus.FAILED, start, _FAILURES_PER_READ)):
            items = self._decoded(self.item_text(row.index) for row in rows)
            all_details = self._decoded(row.details or "null" for row in rows)
            for row, item, details in zip(rows, items, all_details, strict=True):
                yield self._dict(
                    index=row.index,
                    item=item,
                    error_type=row.error_type,
                    error_message=row.error_message,
                    details=details,
                    branch_id=row.id,
                )
            start = rows[-1].index + 1
