"""What became of failed branches afterwards. Their rows never change, but a linked run or their child may do them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import NamedTuple

from ..batching import in_batches
from ..engine.flow.reruns import is_given_up
from ..records.branches import BranchRow, BranchStatus
from ..records.runs import Run, StepRun, StepStatus
from .lookup import read

_ROWS_PER_READ = 2000
_RESOLVED = (BranchStatus.SUCCEEDED, BranchStatus.SKIPPED)


@dataclass(frozen=True, slots=True)
class Retried:
    """Where a failed branch was last tried again, which is a linked run or its own child, and how it stands there."""

    run_id: int
    status: BranchStatus

    @property
    def is_resolved(self) -> bool:
        return self.status in _RESOLVED

    def __str__(self) -> str:
        return f"retried in #{self.run_id}, {self.status}"


class Repeat(NamedTuple):
    """A linked run's pass over the failures of an earlier pass."""

    run: Run
    step: StepRun


class Retries:
    """Owns the linked runs of some runs' families, and the children of those runs that have recovered."""

    def __init__(self, runs: Collection[Run]) -> None:
        linked, steps = read(lambda reader: reader.linked_runs({run.family for run in runs}))
        self.linked, repeats = list(linked.values()), [Repeat(linked[step.run_id], step) for step in steps]
        self._by_key: dict[str, list[Repeat]] = defaultdict(list)
        for repeat in repeats:
            self._by_key[repeat.step.key].append(repeat)
        # Work that was compensated is repeated under a new key.
        undone = {run.retried_run_id for run in self.linked if run.flow.undone}
        self._after_undoing = [repeat.step for repeat in repeats if repeat.run.retried_run_id in undone]
        run_ids = {*linked, *(run.id for run in runs), *filter(None, (run.retried_run_id for run in self.linked))}
        recoveries = read(lambda reader: reader.recoveries(run_ids))
        self.recovered = Counter(recovery.step for recovery in recoveries)
        self._children: dict[str, dict[int, int]] = defaultdict(dict)
        for recovery in recoveries:
            self._children[recovery.step_key][recovery.branch] = recovery.child_id
        # A linked run takes a recovered child for a success, and that must not be counted twice.
        indexes = {recovery.branch for recovery in recoveries}
        self._at_recovered = {repeat.step.id: _statuses_at(repeat, indexes) for repeat in repeats}

    def repeats_of(self, step: StepRun) -> list[Repeat]:
        """Oldest first."""
        same = step.position, step.state, step.items
        keys = {
            step.key,
            *(each.key for each in self._after_undoing if (each.position, each.state, each.items) == same),
        }
        later = [each for key in keys for each in self._by_key.get(key, ()) if each.run.id > step.run_id]
        return sorted(later, key=lambda each: each.step.id)

    def left_to_retry(self, step: StepRun) -> int:
        """Its failed branches that no linked run has done or skipped."""
        done = sum(each.succeeded + each.skipped for run, each in self.repeats_of(step) if not run.flow.undone)
        return max(step.failed - done, 0)

    def unresolved(self, step: StepRun) -> int:
        """The same, without those for which a child has recovered."""
        repeats = [self._at_recovered.get(repeat.step.id, {}) for repeat in self.repeats_of(step)]
        own = self._at_recovered.get(step.id)  # the first pass has failed every branch that a later one has
        recovered = sum(
            (own is None or own.get(index) is BranchStatus.FAILED)
            and not any(statuses.get(index) in _RESOLVED for statuses in repeats)
            for index in self.recovered_for(step)
        )
        return max(self.left_to_retry(step) - recovered, 0)

    def recovered_for(self, step: StepRun) -> dict[int, int]:
        """By index, the children that have recovered. Any pass's child does the work of the branch in them all."""
        keys = {step.key, *(repeat.step.key for repeat in self.repeats_of(step))}
        return {index: child_id for key in keys for index, child_id in self._children.get(key, {}).items()}

    def of_rows(self, step: StepRun, rows: Sequence[BranchRow]) -> dict[int, Retried]:
        """By index, for those of the rows that have failed and been tried again."""
        failed, children = [row.index for row in rows if row.status is BranchStatus.FAILED], self.recovered_for(step)
        found = {index: Retried(children[index], BranchStatus.SUCCEEDED) for index in failed if index in children}
        for repeat in self.repeats_of(step):
            left = [index for index in failed if not (index in found and found[index].is_resolved)]
            found |= {index: Retried(repeat.run.id, status) for index, status in _statuses_at(repeat, left).items()}
        return found

    def resolved_among(self, step: StepRun, indexes: Iterable[int]) -> set[int]:
        """Those of these branches that have failed, and have since succeeded or been skipped elsewhere."""
        retried = self.of_rows(step, _rows_at(step, indexes)) if self.unresolved(step) < step.failed else {}
        return {index for index in retried if retried[index].is_resolved}


def _rows_at(step: StepRun, indexes: Iterable[int]) -> list[BranchRow]:
    batches = in_batches(indexes, _ROWS_PER_READ)
    return [row for batch in batches for row in read(methodcaller("branches_at", step, batch, cut=1))]


def _statuses_at(repeat: Repeat, indexes: Collection[int]) -> dict[int, BranchStatus]:
    rows = {row.index: row for row in _rows_at(repeat.step, indexes)}
    return {index: status for index in indexes if (status := _status_in(*repeat, rows.get(index)))}


def _status_in(run: Run, repeat: StepRun, row: BranchRow | None) -> BranchStatus | None:
    """None if this linked run has done nothing for the branch that lasts."""
    if row is None and repeat.keeps_results:
        return None
    status = row.status if row else BranchStatus.SUCCEEDED  # without results, a branch that is done leaves no row
    if status in (BranchStatus.PENDING, BranchStatus.RUNNING):
        return None if is_given_up(run) or repeat.status is StepStatus.SUCCEEDED else BranchStatus.PENDING
    return None if status in _RESOLVED and run.flow.undone else status
