"""Building a fan-out's result from its branch rows."""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from ..errors import RunNotFound
from ..records import refs
from ..records.branches import BranchStatus
from ..records.runs import StepRun
from ..records.values import SourceItems
from . import codec
from .frozen import FrozenDict, FrozenList, freeze
from .pages import Read
from .sequences import LoadPart, StoredSequence

_OUTPUTS_PER_READ = 10_000
_LAZY_OUTPUTS_PER_READ = 1000
_FAILURES_PER_READ = 1000


def _all_parts(load_part: LoadPart) -> Iterator[Any]:
    entries, start = load_part(0)
    while entries:
        yield from entries
        entries, start = load_part(start)


@dataclass(frozen=True)
class AggregateBuilder:
    """Reads the branches of one step run, and gives them the shape that reducers see."""

    read: Read
    step: StepRun
    item_text: Callable[[int], str]
    load_output: Callable[[str], Any]
    frozen: bool
    may_read_later: bool

    def build(self, *, settled: bool) -> dict[str, Any]:
        step = self.step
        results = self._sequence(step.succeeded if step.keeps_results else 0, self._results_from)
        failures = self._sequence(step.failed, self._failures_from)
        if not settled or len(failures) != step.failed or (step.keeps_results and len(results) != step.succeeded):
            self._require_run()
        return self._dict(
            mode=step.mode,
            quorum=step.quorum,
            total=step.total,
            succeeded=len(results) if step.keeps_results else step.succeeded,
            failed=len(failures),
            skipped=step.skipped,
            settled=settled,
            winner=self._winner(results),
            results=results,
            failures=failures,
        )

    @property
    def _dict(self) -> type[dict[str, Any]]:
        return FrozenDict if self.frozen else dict

    @property
    def _is_lazy(self) -> bool:
        return isinstance(self.step.items, SourceItems) and self.may_read_later

    def _require_run(self) -> None:
        """A prune hides the run before it deletes a row, so what was read before this has passed was whole."""
        if self.read(methodcaller("run", self.step.run_id)) is None:
            raise RunNotFound(self.step.run_id)

    def _rows(self, query: str, *arguments: object) -> Any:
        rows = self.read(methodcaller(query, self.step, *arguments))
        if self._is_lazy:  # a part has no count that would show a gap
            self._require_run()
        return rows

    def _sequence(self, length: int, load_part: LoadPart) -> Sequence[Any]:
        if self._is_lazy:
            return StoredSequence(length, load_part)
        return (FrozenList if self.frozen else list)(_all_parts(load_part) if length else ())

    def _winner(self, results: Sequence[Any]) -> Any:
        if (index := self.step.winner) is None or not results:
            return None
        if self._is_lazy:
            return self._results(index, index + 1)[0]
        return results[bisect.bisect_left(results, index, key=lambda result: result["index"])]

    def _decoded(self, texts: Iterable[str]) -> Any:
        values = codec.decode_all(texts)
        return freeze(values) if self.frozen else values

    def _results_from(self, first: int) -> tuple[list[Any], int]:
        step = self.step
        # A run that retries failures has only some of the indexes, and no cursor.
        stop = step.cursor or step.original_total or refs.list_length(step.items) or 0
        width = _LAZY_OUTPUTS_PER_READ if self._is_lazy and step.cursor else _OUTPUTS_PER_READ
        for start in range(first, stop, width):
            if results := self._results(start, start + width):
                return results, start + width
        return [], stop

    def _results(self, start: int, stop: int) -> list[dict[str, Any]]:
        if not (rows := self._rows("outputs", start, stop)):
            return []
        entry = self._dict
        texts = [text for _, _, text in rows]
        items = self._decoded(self.item_text(index) for index, _, _ in rows)
        outputs = map(self.load_output, texts) if refs.holds_writes(texts[0]) else self._decoded(texts)
        return [
            entry(index=index, item=item, output=output, branch_id=branch_id)
            for (index, branch_id, _), item, output in zip(rows, items, outputs, strict=True)
        ]

    def _failures_from(self, start: int) -> tuple[list[Any], int]:
        rows = self._rows("branches", BranchStatus.FAILED, start, _FAILURES_PER_READ)
        items = self._decoded(self.item_text(row.index) for row in rows)
        all_details = self._decoded(row.details or "null" for row in rows)
        failures = [
            self._dict(
                index=row.index,
                item=item,
                error_type=row.error_type,
                error_message=row.error_message,
                details=details,
                branch_id=row.id,
            )
            for row, item, details in zip(rows, items, all_details, strict=True)
        ]
        return failures, rows[-1].index + 1 if rows else start
