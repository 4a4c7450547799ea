"""The failures that are still to be dealt with: counted for a run and below it, and listed across runs.

The losers of a race that was won are none, and a child that has failed is one, at its parent's branch.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from operator import methodcaller
from typing import NamedTuple

from ..batching import in_batches
from ..records.branches import BranchRow, BranchStatus
from ..records.runs import Run, StepId, StepRun
from ..store.failures import Above
from .branches import BranchInfo, branch_infos, branch_rows
from .lineage import lineages
from .lookup import read
from .retries import Retries

# A branch can fail after its run has. None is dated later than this, so that a search by time can pass over old runs.
AFTER_THE_END = 24 * 3600
_RUNS_PER_READ = 50


def _failing(run_ids: Collection[int]) -> tuple[dict[int, Run], list[StepRun], Retries]:
    steps = read(lambda reader: reader.failing_steps(run_ids))
    runs = read(lambda reader: reader.readable_runs({step.run_id for step in steps}))
    return runs, steps, Retries(runs.values())


def unresolved_in(run_ids: Iterable[int]) -> Iterator[tuple[StepRun, int]]:
    """The step runs of these runs that have had failures, and how many of those each has left."""
    for _, steps, retries in map(_failing, in_batches(run_ids)):
        yield from ((step, retries.unresolved(step)) for step in steps)


def count_below(families: Collection[int]) -> Counter[int]:
    """For the runs of these families: the unresolved failures of their descendants and linked runs."""
    just_below: Counter[int] = Counter()
    to_examine = {}
    for above, run_id, failed in read(lambda reader: reader.failures_below_roots(families)):
        if run_id:
            to_examine[run_id] = above
        else:
            just_below[above] += int(failed)
    for step, left in unresolved_in(to_examine):
        if not step.original_total:  # a repeated failure is counted where it first happened
            just_below[to_examine[step.run_id]] += left
    counts: Counter[int] = Counter()
    for run_id, lineage in lineages(just_below, Above.COUNTED_IN).items():
        counts.update(dict.fromkeys(lineage, just_below[run_id]))
    return counts


def with_failing_runs_below(run_ids: Iterable[int]) -> set[int]:
    given = set(run_ids)
    above = read(lambda reader: reader.failing_runs_below_roots(set(reader.with_runs_below(given).values())))
    counted_in = lineages(above.values(), Above.COUNTED_IN)
    return given | {run_id for run_id, higher in above.items() if given & counted_in[higher]}


class FailedBranch(NamedTuple):
    run: Run
    step: StepRun
    branch: BranchInfo

    @property
    def time(self) -> datetime:
        failed_at = self.branch.failed_at.timestamp() if self.branch.failed_at else self.step.moved_at
        return datetime.fromtimestamp(min(failed_at, (self.run.finished_at or math.inf) + AFTER_THE_END), UTC)


@dataclass
class FailureSearch:
    """Owns one walk through the unresolved failures of some runs, newest run first, which gives each once."""

    run_ids: set[int]
    since: float = -math.inf
    until: float = math.inf
    error: str = ""  # a part of "Type: message", in any case
    dry_runs: bool = True
    budget: float = math.inf  # the failed branches that it may still look at; it stops when this is below 0
    unreadable: list[int] = field(default_factory=list)  # the damaged runs that it has passed over
    _given: set[tuple[StepId, int]] = field(default_factory=set)  # repeated failures, which stand for earlier ones

    def __iter__(self) -> Iterator[FailedBranch]:
        for runs, steps, retries in map(_failing, in_batches(sorted(self.run_ids, reverse=True), _RUNS_PER_READ)):
            if missing := {step.run_id for step in steps} - runs.keys():
                self.unreadable += read(methodcaller("unpruned_among", missing))
            left_out = written_off([run.id for run in runs.values() if run.root_id], counted=self.run_ids)
            left_out |= {run.id for run in runs.values() if run.flow.dry_run and not self.dry_runs}
            for step in steps:
                if (run := runs.get(step.run_id)) and run.id not in left_out and retries.unresolved(step):
                    yield from self._of_step(run, step, retries)
                if self.budget < 0:
                    return

    def _of_step(self, run: Run, step: StepRun, retries: Retries) -> Iterator[FailedBranch]:
        repeats = [repeat.step.id for repeat in retries.repeats_of(step)]
        for branch in branch_infos(run, step, self._rows_with_the_error(step), retries):
            failure = FailedBranch(run, step, branch)
            is_given = any((repeat, branch.index) in self._given for repeat in repeats)
            if not (is_given or branch.is_resolved) and self.since <= failure.time.timestamp() < self.until:
                if step.original_total:
                    self._given.add((step.id, branch.index))
                yield failure

    def _rows_with_the_error(self, step: StepRun) -> Iterator[BranchRow]:
        for row in branch_rows(step, BranchStatus.FAILED):
            self.budget -= 1
            if self.budget < 0:
                return
            if self.error.lower() in f"{row.error_type}: {row.error_message}".lower():
                yield row


def written_off(run_ids: Iterable[int], counted: Collection[int] = ()) -> set[int]:
    """Those at or below a failed or cancelled child that is settled, or is a failure of one of the `counted` runs."""
    of_each = lineages(run_ids, Above.PARENT_OR_RETRIED)
    stopped = read(lambda reader: reader.stopped_children(set().union(*of_each.values())))
    dropped = stopped.keys() - _still_failed(child for child in stopped.values() if child.parent_id not in counted)
    return {run_id for run_id, lineage in of_each.items() if dropped & lineage}


def _still_failed(stopped: Iterable[Run]) -> Iterator[int | None]:
    """Those of these failed or cancelled children that have not lost a race, or been skipped or replaced."""
    for children in in_batches(stopped):
        indexes = defaultdict(list)
        for child in children:
            indexes[child.parent_id, child.parent_step].append(child.parent_index)
        _, steps, retries = _failing({child.parent_id or 0 for child in children})
        for step in steps:
            rows = read(methodcaller("branches_at", step, indexes[step.id], cut=1))
            retried = retries.of_rows(step, rows)
            replaced = {index for index in retried if retried[index].status is not BranchStatus.PENDING}
            yield from (row.child_id for row in rows if row.status is BranchStatus.FAILED and row.index not in replaced)
