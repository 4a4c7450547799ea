"""The failures that are still to be dealt with: counted for a run and below it, and listed across runs.

The losers of a race that was won are none, and a child that has failed is one, at its parent's branch.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import NamedTuple

from ..records.branches import BranchRow, BranchStatus
from ..records.runs import Run, StepId, StepRun
from ..store import Reader
from .branches import BranchInfo, branch_infos, branch_rows
from .lineage import counted_in, in_batches, parent_or_retried, ways_up
from .lookup import read
from .retries import Retries

# A branch can fail after its run has. None is dated later than this, so that a search by time can pass over old runs.
AFTER_THE_END = 24 * 3600
_RUNS_PER_READ = 50


def count_below(reader: Reader, families: dict[int, int]) -> Counter[int]:
    """For runs that are given with their families: the unresolved failures of their descendants and linked runs."""
    just_below: Counter[int] = Counter()
    to_examine = {}
    for above, run_id, failed in reader.failures_below_roots(set(families.values())) if families else ():
        if run_id:
            to_examine[run_id] = above
        else:
            just_below[above] += int(failed)
    for batch in in_batches(to_examine):
        retries = Retries(reader, reader.readable_runs(batch))
        for step in reader.failing_steps(batch):
            # A repeated failure is counted where it first happened.
            just_below[to_examine[step.run_id]] += 0 if step.original_total else retries.unresolved(step)
    counts: Counter[int] = Counter()
    for run_id, way in ways_up(reader, just_below, counted_in).items():
        counts.update(dict.fromkeys(way, just_below[run_id]))
    return counts


def with_failing_runs_below(run_ids: Iterable[int]) -> set[int]:
    given = set(run_ids)

    def find(reader: Reader) -> set[int]:
        families = {family for batch in in_batches(given) for family in reader.with_runs_below(batch).values()}
        above = {row[0]: row[1] for batch in in_batches(families) for row in reader.failing_runs_below_roots(batch)}
        ways = ways_up(reader, above.values(), counted_in)
        return {run_id for run_id, higher in above.items() if not given.isdisjoint(ways[higher])}

    return given | read(find)


def resolved_among(step: StepRun, indexes: Iterable[int]) -> set[int]:
    """Those of these branches that have failed, and have since succeeded or been skipped elsewhere."""

    def find(reader: Reader) -> set[int]:
        retries, resolved = Retries(reader, reader.runs([step.run_id])), set()
        for batch in in_batches(indexes if retries.unresolved(step) < step.failed else ()):
            retried = retries.of_rows(reader, step, reader.branches_at(step, batch, cut=1))
            resolved |= {index for index in retried if retried[index].is_resolved}
        return resolved

    return read(find) if step.failed else set()


@dataclass(frozen=True, kw_only=True)
class FailureFilter:
    """Which failures are wanted. A part that is empty matches all."""

    since: float | None = None
    until: float | None = None
    error: str = ""  # a part of "Type: message", in any case
    dry_runs: bool = True

    def takes_run(self, run: Run) -> bool:
        return self.dry_runs or not run.flow.dry_run

    def takes_error(self, row: BranchRow) -> bool:
        return self.error.lower() in f"{row.error_type}: {row.error_message}".lower()

    def takes_time(self, time: float) -> bool:
        return (self.since is None or time >= self.since) and (self.until is None or time < self.until)


class FailedBranch(NamedTuple):
    run: Run
    step: StepRun
    branch: BranchInfo
    time: float


class FailureSearch:
    """Owns one walk through the unresolved failures of some runs, newest run first, which gives each once.

    It stops when it has looked at `budget` failed branches, and `is_cut_short` then says so. It passes over the
    runs whose records are damaged, and notes them in `unreadable`.
    """

    def __init__(self, run_ids: Collection[int], wanted: FailureFilter, budget: int | None = None) -> None:
        self._run_ids, self._wanted, self._budget = set(run_ids), wanted, budget
        self._given: set[tuple[StepId, int]] = set()  # the repeated failures, which stand for the earlier ones
        self.is_cut_short = False
        self.unreadable: list[int] = []

    def __iter__(self) -> Iterator[FailedBranch]:
        for batch in in_batches(sorted(self._run_ids, reverse=True), _RUNS_PER_READ):
            runs, steps, retries = read(partial(_failing, batch))
            if missing := {step.run_id for step in steps} - runs.keys():
                self.unreadable += read(methodcaller("unpruned_among", missing))
            below_roots = [run.id for run in runs.values() if run.root_id]
            left_out = read(partial(written_off, below_roots, counted=self._run_ids))
            left_out |= {run.id for run in runs.values() if not self._wanted.takes_run(run)}
            for step in steps:
                if (run := runs.get(step.run_id)) and run.id not in left_out and retries.unresolved(step):
                    yield from self._of_step(run, step, retries)
                if self.is_cut_short:
                    return

    def _of_step(self, run: Run, step: StepRun, retries: Retries) -> Iterator[FailedBranch]:
        rows = filter(self._wanted.takes_error, self._within_budget(branch_rows(step, BranchStatus.FAILED)))
        repeats = [repeat.step.id for repeat in retries.repeats_of(step)]
        for branch in branch_infos(run, step, rows, retries):
            is_given = any((repeat, branch.index) in self._given for repeat in repeats)
            time = failure_time(run, step, branch)
            if not (is_given or branch.is_resolved) and self._wanted.takes_time(time):
                if step.original_total:
                    self._given.add((step.id, branch.index))
                yield FailedBranch(run, step, branch, time)

    def _within_budget(self, rows: Iterable[BranchRow]) -> Iterator[BranchRow]:
        for row in rows:
            if self._budget is not None:
                self._budget -= 1
                if self._budget < 0:
                    self.is_cut_short = True
                    return
            yield row


def failure_time(run: Run, step: StepRun, branch: BranchInfo) -> float:
    time = branch.failed_at.timestamp() if branch.failed_at else step.moved_at
    return time if run.finished_at is None else min(time, run.finished_at + AFTER_THE_END)


def _failing(run_ids: Collection[int], reader: Reader) -> tuple[dict[int, Run], list[StepRun], Retries]:
    steps = reader.failing_steps(run_ids)
    runs = reader.readable_runs({step.run_id for step in steps})
    return {run.id: run for run in runs}, steps, Retries(reader, runs)


def written_off(run_ids: Iterable[int], reader: Reader, counted: Collection[int] = ()) -> set[int]:
    """Those at or below a failed or cancelled child that is settled, or is a failure of one of the `counted` runs."""
    ways = ways_up(reader, run_ids, parent_or_retried)
    dropped = set()
    for batch in in_batches({run_id for way in ways.values() for run_id in way[:-1]}):
        stopped = reader.stopped_children(batch)
        dropped |= {child.id for child in stopped if child.parent_id in counted}
        dropped |= _settled([child for child in stopped if child.id not in dropped], reader)
    return {run_id for run_id, way in ways.items() if not dropped.isdisjoint(way)}


def _settled(stopped: Iterable[Run], reader: Reader) -> set[int]:
    """Those of these failed or cancelled children that have lost a race, or been skipped or replaced by another."""
    by_step: dict[StepId, list[Run]] = defaultdict(list)
    for child in stopped:
        by_step[StepId(child.parent_id or 0, child.parent_step or 0)].append(child)
    if not by_step:
        return set()
    settled = {child.id for children in by_step.values() for child in children}
    _, steps, retries = _failing({step.run_id for step in by_step}, reader)
    for step in steps:
        rows = reader.branches_at(step, [child.parent_index or 0 for child in by_step.get(step.id, ())], cut=1)
        retried = retries.of_rows(reader, step, rows)
        done_elsewhere = {index for index in retried if retried[index].status is not BranchStatus.PENDING}
        settled -= {
            row.child_id for row in rows if row.status is BranchStatus.FAILED and row.index not in done_elsewhere
        }
    return settled
