"""Telling an outage from bad items, giving back the attempts that it has cost, and timing its probes.

A success does nothing here but set the step's `failed_calls` to 0. Whoever looks next draws the conclusions.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Final

from ...records.branches import Attempt, BranchStatus, Deferred, Failed, HandedOff, Outcome, Stored, Succeeded
from ...records.outages import CALLS_OF_AN_OUTAGE, Streak
from ...records.ranges import Range
from ...records.runs import StepRun, StepStatus
from ...values.sequences import spans
from ..transaction import RunTransaction
from . import pace, sources
from .tally import Tally

NEEDS_PERSON_SECONDS: Final = 300
_ITEMS_OF_AN_OUTAGE = 5
_FIRST_INTERVAL = 1
_LONGEST_INTERVAL = 30
# If only probes succeed, the failures are a stretch of bad items. Each hold then needs this many times the evidence.
_DOUBT = 8
_MOST_CALLS_NEEDED = 10_000
# Slots report in any order, so the first failures of an outage may be counted a little before the last success.
_OVERLAP_SECONDS = 5
_ERROR_TYPES_KEPT = 20
_ROWS_PER_QUERY = 2000


def current(step: StepRun) -> Streak | None:
    """The streak, while the step is held for it."""
    return None if step.outage_seconds is None else step.streak


def update(step: StepRun, **changes: Any) -> None:
    step.streak = replace(step.streak or Streak(), **changes)


def watch_afresh(step: StepRun) -> None:
    """After an operator's change. Items that first failed since the last success remain evidence."""
    streak = step.streak if step.failed_calls else None
    step.streak = streak and Streak(suspects=streak.suspects, was_outage=streak.was_outage)
    step.failed_calls, step.outage_seconds = min(step.failed_calls, 1), None


def errors_in_doubt(step: StepRun) -> tuple[str, ...]:
    """The types of the errors that may yet prove to be an outage's, as more items are tried."""
    streak = step.streak
    return streak.error_types if streak and step.failed_calls and not streak.has_timed_out else ()


def is_probe(step: StepRun, range_: Range) -> bool:
    return (outage := current(step)) is not None and range_.has_branches and range_.number >= outage.first_range


def review(txn: RunTransaction, step: StepRun, *, has_probed: bool = False) -> None:
    """End the streak and its hold if there has been a success, and the hold if its time is up.

    Unless the success `has_probed`, its call may have begun before the outage, and is no reason for doubt.
    """
    if not (streak := step.streak):
        return
    fresh = Streak(error_types=streak.error_types, stretch_end=streak.stretch_end)
    if not step.failed_calls and step.outage_seconds is None:
        # If the step has got through a stretch, slots may still hold bad items from it, or have handed them back.
        stretch_end = step.cursor if streak.has_relapsed else streak.stretch_end
        step.streak = replace(fresh, is_after_probe=streak.is_after_probe, stretch_end=stretch_end)
    elif not step.failed_calls:
        give_back(txn, step)  # some of its branches were in ranges when it began
        _end_hold(txn, step, logging.INFO, "a call has succeeded, so it goes on.")
        doubting = replace(
            fresh, is_after_probe=True, calls_needed=min(streak.calls_needed * _DOUBT, _MOST_CALLS_NEEDED)
        )
        step.streak = doubting if has_probed else fresh
        step.failed_calls = int(has_probed)  # so that the next success shows
    elif step.outage_seconds is not None and step.outage_seconds >= txn.spec_of(step).outage_timeout:
        _end_hold(txn, step, logging.WARNING, "its outage_timeout has passed, so failures count again.")
        step.streak = Streak(was_outage=True, has_timed_out=True)


def _end_hold(txn: RunTransaction, step: StepRun, level: int, why: str) -> None:
    step.outage_seconds = None
    pace.restart(step)
    txn.log(level, f"Step {step.name!r} is no longer held: {why}")


def is_in_vain(outcome: Outcome | None) -> bool:
    """Whether the next probe should wait. An error that speaks of its item says nothing of the service."""
    return type(outcome) is Deferred or (type(outcome) is Failed and (outcome.may_be_outage or outcome.lost))


def wait_longer(txn: RunTransaction, step: StepRun, probe: Range) -> None:
    outage, waited = current(step), step.outage_seconds or 0
    assert outage
    # Added up, and not read off a clock, so that a pause or another hold does not count.
    step.outage_seconds = waited + outage.interval + max(txn.now - (probe.leased_at or txn.now), 0)
    if waited < NEEDS_PERSON_SECONDS <= step.outage_seconds:
        txn.log(logging.ERROR, f"Step {step.name!r} has been held by an outage for five minutes.")
    _wait(txn, step, min(2 * outage.interval, _LONGEST_INTERVAL))


def _wait(txn: RunTransaction, step: StepRun, seconds: float) -> None:
    seconds = max(min(seconds, txn.spec_of(step).outage_timeout - (step.outage_seconds or 0)), 0.001)
    update(step, interval=seconds, due_at=txn.now + seconds)


def give_back(txn: RunTransaction, step: StepRun) -> None:
    """Give the branches that have failed in this outage their attempts again, and make them due."""
    streak = step.streak
    if not streak or step.status is not StepStatus.OPEN:
        return
    if step.source and not step.source.is_deferred:
        sources.revive(step)
    if txn.spec_of(step).call_options(0).max_attempts == 1:
        return
    before = txn.db.attempts_before(step, streak.began_at - _OVERLAP_SECONDS, streak.error_types)
    indexes = sorted(before)
    for start in range(0, len(indexes), _ROWS_PER_QUERY):
        rows = txn.db.branches_at(step, indexes[start : start + _ROWS_PER_QUERY])
        rows = [row for row in rows if row.error_type in streak.error_types and row.attempts > before[row.index]]
        rows = [row for row in rows if row.status is BranchStatus.FAILED or row.is_queued]
        for row in rows:
            step.count_out(row)
            row.status, row.attempts = BranchStatus.PENDING, before[row.index]
            row.due_at = row.due_at if row.waits_for else 0
        txn.db.put_changed(step, rows)
        # Those that failed for good in this very transaction have not, after all.
        revived, effects = {(step.number, row.index) for row in rows}, txn.effects
        effects.notifications = [
            told for told in effects.notifications if (told.step_number, told.branch) not in revived
        ]


def _merged(known: Iterable[tuple[int, int]], indexes: list[int]) -> tuple[tuple[int, int], ...]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted([*known, *((span.start, span.stop) for span in spans(indexes))]):
        if merged and start <= merged[-1][1]:
            start, stop = merged[-1][0], max(stop, merged.pop()[1])
        merged.append((start, stop))
    return tuple(merged)


class OutageWatch:
    """Weighs the failures in one range's report, in order. Those that the step is held for cost no attempt."""

    def __init__(
        self, txn: RunTransaction, step: StepRun, tally: Tally, range_: Range, ends: Mapping[int, Outcome | None]
    ) -> None:
        self._txn = txn
        self._step = step
        self._tally = tally
        self._range = range_
        self._ends = ends
        self._spec = txn.spec_of(step)
        self._options = self._spec.call_options(range_.first)
        self._calls_left = self._options.calls_for(range_.size)

    def excuses(self, attempts: Sequence[Attempt], outcome: Outcome) -> bool:
        """Whether it has counted this outcome of one call, as free."""
        step = self._step
        if not (type(outcome) is Failed and outcome.may_be_outage and self._is_watching):
            return False
        review(self._txn, step)
        streak = step.streak or Streak()
        if streak.has_timed_out:
            return False
        if (error_type := outcome.failure.error_type) not in streak.error_types:
            update(step, error_types=(*streak.error_types, error_type)[-_ERROR_TYPES_KEPT:])
        if not current(step):
            self._weigh(attempts, streak, error_type)
        if not current(step) or self._options.max_attempts == 1:
            return False
        self._tally.excuse(attempts[0], outcome.failure)
        for attempt in attempts[1:]:
            self._tally.hand_back(attempt)
        return True

    @cached_property
    def _is_watching(self) -> bool:
        """The call for a chunk has worked if any of its items has."""
        if self._options.chunk_size and any(type(end) in (Succeeded, Stored, HandedOff) for end in self._ends.values()):
            return False
        return self._spec.outage_timeout > 0 and self._step.status is StepStatus.OPEN

    def _weigh(self, attempts: Sequence[Attempt], streak: Streak, error_type: str) -> None:
        txn, step = self._txn, self._step
        if not (evidence := [attempt.branch for attempt in attempts if self._is_evidence(attempt, streak)]):
            if streak.is_after_probe and attempts[0].branch in self._failed_before:
                # A service may also fail again after one success. It takes two to show that the items are at fault.
                if streak.calls_needed > CALLS_OF_AN_OUTAGE:
                    update(step, has_relapsed=True)
                else:
                    update(step, stretch_end=step.cursor, is_after_probe=False)
            return
        step.failed_calls += self._calls_left > 0
        self._calls_left -= 1
        suspects = _merged(streak.suspects, evidence)
        update(step, suspects=suspects, began_at=streak.began_at or txn.now)
        items = sum(stop - start for start, stop in suspects)
        if step.failed_calls >= streak.calls_needed and items >= _ITEMS_OF_AN_OUTAGE:
            step.outage_seconds = 0
            update(step, suspects=(), was_outage=True, first_range=step.next_range)
            _wait(txn, step, _FIRST_INTERVAL)
            txn.log(logging.WARNING, f"Step {step.name!r} is held for an outage: every call fails, with {error_type}.")

    def _is_evidence(self, attempt: Attempt, streak: Streak) -> bool:
        """Not if its item had already failed before the last success."""
        if streak.was_outage or not (self._step.succeeded or self._step.hands_off):
            return True
        if any(start <= attempt.branch < stop for start, stop in streak.suspects):
            return True
        is_first_try = attempt.number == 1 and attempt.chunk_limit is None
        return is_first_try and attempt.branch >= streak.stretch_end and attempt.branch not in self._failed_before

    @cached_property
    def _failed_before(self) -> set[int]:
        """Their attempts have been given back, or an operator has given them new ones."""
        stored = [attempt.branch for attempt in self._range.listed if attempt.has_row and attempt.number == 1]
        return {row.index for row in self._txn.db.branches_at(self._step, stored, cut=1) if row.error_type}
