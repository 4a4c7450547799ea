"""The waits that are known to lie between an open step and its end, in seconds from now.

`UNKNOWN` is longer than any other, so a race that can be won without such a wait passes it over as it would a long one.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

from ..definition.completion import Rule
from ..definition.options import Options
from ..definition.overrides import definition_of
from ..definition.steps import Delay, WaitForSignal
from ..engine.supply import rate_limits
from ..errors import UnreadableRun
from ..records.branches import BlockReason
from ..records.runs import Run, StepId, StepRun, StepStatus
from ..store import Reader
from ..store.overview import WaitingChild

UNKNOWN: Final = math.inf
# What one status may look at. A list shows fifty.
_MAX_DESCENDANTS = 2000
_MAX_DUE_TIMES = 1000
_MAX_LIMITS = 10


class Limit(NamedTuple):
    """What a step's rate limit, cost limit and `rate_key` say of its next calls."""

    next_start: float = 0
    interval: float = 0
    chunk_size: int = 1
    has_cost: bool = False


class _Gate(NamedTuple):
    """So many of the branches that the step needs cannot start for so long."""

    seconds: float
    branches: int


@dataclass(frozen=True, kw_only=True)
class Waits:
    """What one open step waits for. This is pure arithmetic at one moment."""

    step: StepRun  # with its running branches in `in_flight`
    now: float
    limit: Limit
    due_times: Sequence[float]  # of its first waiting branches. The last one stands for all the rest.
    outside: Sequence[tuple[float, int]]  # the waits of its children or pending branches, and how many have each

    def until_end(self, seconds_per_branch: float = 0) -> float:
        """With the time that a branch takes, this includes the work that can only begin after a wait."""
        step, limit = self.step, self.limit
        if step.outage_seconds is not None or step.missing_since is not None or step.kind == WaitForSignal.kind:
            return UNKNOWN
        if step.kind == Delay.kind:
            return self._until(step.wake_at)

        def after(gate: _Gate) -> float:
            later = max(gate.branches - limit.chunk_size, 0)
            paced = math.ceil(later / limit.chunk_size) * limit.interval
            return gate.seconds + max(paced, later * seconds_per_branch if gate.seconds else 0)

        needed = branches_needed(step)
        held = _Gate(self._held, needed - step.in_flight)
        queued = _Gate(self._until(step.next_due), min(needed, step.unfinished) - (step.unfinished - step.queued))
        of_held, of_queued = (after(gate) if gate.branches > 0 else 0 for gate in (held, queued))
        of_read = max(of_queued, self._until_ended(min(needed, step.unfinished)))
        if not (step.source and step.has_more_pages):
            return max(of_held, of_read)
        of_unread = after(_Gate(self._until(step.source.due_at), needed - step.unfinished))
        if not _rule(step).is_race:
            return max(of_held, of_read, of_unread)
        # Items that are still to be read may decide it.
        return max(of_held, of_unread if needed > step.unfinished else min(of_read, of_unread))

    @property
    def cost_hold(self) -> float:
        """How long its `cost_limit` has no room."""
        is_for_cost = self.limit.has_cost and self.limit.next_start <= self.now
        return self._held if is_for_cost and not self.step.hold_message else 0

    @property
    def _held(self) -> float:
        hold = self.step.hold
        if self.step.hold_message:
            return UNKNOWN
        wakes_at = hold.until if hold and hold.reason is BlockReason.RATE_LIMIT else None
        return self._until(max(wakes_at + rate_limits.WAKE_EARLY if wakes_at else 0, self.limit.next_start))

    def _until(self, time: float | None) -> float:
        return max((time or 0) - self.now, 0)

    def _until_ended(self, count: int) -> float:
        """The wait of the last of the `count` unfinished branches that wait least."""
        waits = [*self.outside, *((self._until(time), 1) for time in self.due_times)]
        if self.due_times:
            waits.append((self._until(self.due_times[-1]), self.step.queued - len(self.due_times)))
        spare = self.step.unfinished - count
        for seconds, branches in sorted(waits, reverse=True):
            if (spare := spare - branches) < 0:
                return seconds
        return 0


def _rule(step: StepRun) -> Rule:
    return Rule(mode=step.mode, quorum=step.quorum)


def unread(step: StepRun) -> int:
    """How many more items its source is thought to have."""
    estimate = step.source.estimate if step.source and step.has_more_pages else None
    return max((estimate or 0) - step.total, 0)


def branches_needed(step: StepRun) -> int:
    """How many more must end, with those that its source is thought to have. A race needs only those that decide it."""
    left = step.unfinished + unread(step)
    if not (rule := _rule(step)).is_race:
        return left
    to_win = rule.enough(step.total) - step.succeeded
    return to_win if step.has_more_pages else min(left, to_win)


class WaitReader:
    """Reads the waits of one run's step and of its descendants, with a query for each generation of those."""

    def __init__(self, run: Run, reader: Reader, now: float) -> None:
        self._run, self._reader, self._now = run, reader, now
        self._limits: dict[tuple[object, ...], Limit] = {}

    def of_step(self, step: StepRun, handed_off: int) -> Waits:
        """`handed_off` of its branches run outside a slot."""
        limit = self._limit(self._run, step, is_shared_only=False) if _may_be_limited(step) else Limit()
        children = self._of_children({step.id: handed_off} if handed_off and not step.hands_off else {})
        outside = _outside(step, handed_off, children)
        return Waits(step=step, now=self._now, limit=limit, due_times=self._due_times(step), outside=outside)

    def _due_times(self, step: StepRun) -> list[float]:
        if not step.queued:
            return []
        needed = branches_needed(step)
        if step.queued == 1 or (needed == 1 and _rule(step).is_race):
            return [step.next_due or 0]
        # A quorum of more than can be read is taken to wait for the last.
        first = min(needed, _MAX_DUE_TIMES) if needed < step.unfinished else 0
        return self._reader.due_times(step, min(first, step.queued - 1))

    def _of_children(self, parents: dict[StepId, int], seen: int = 0) -> dict[StepId, list[tuple[float, int]]]:
        """The waits below each of these steps, which have so many children. `seen` descendants are above those."""
        if not parents:
            return {}
        unknown = {parent: [(UNKNOWN, count)] for parent, count in parents.items()}
        if (seen := seen + sum(parents.values())) > _MAX_DESCENDANTS:
            return unknown
        try:
            children = self._reader.waiting_children(parents)
        except UnreadableRun:
            return unknown
        below = self._of_children(
            {child.step.id: child.handed_off for child in children if child.handed_off and not child.step.hands_off},
            seen,
        )
        waits = defaultdict(list)
        for child in children:
            waits[child.parent].append((self._of_child(child, _outside(child.step, child.handed_off, below)), 1))
        return waits

    def _of_child(self, child: WaitingChild, outside: Sequence[tuple[float, int]]) -> float:
        step = child.step
        if child.needs_person:
            return UNKNOWN
        if step.status is not StepStatus.OPEN:  # it is stopping, and waits only for its own children
            return 0 if step.hands_off else max((seconds for seconds, _ in outside), default=0)
        due_times = [step.next_due or 0, child.last_due or 0][: step.queued]
        waits = Waits(step=step, now=self._now, limit=self._limit_of(child), due_times=due_times, outside=outside)
        return waits.until_end()

    def _limit_of(self, child: WaitingChild) -> Limit:
        """Siblings have the same options, unless theirs were changed. Without these, a step still shows its hold."""
        step = child.step
        if not _may_be_limited(step):
            return Limit()
        key = child.definition, child.path, child.overrides, step.track, step.position
        if key not in self._limits and len(self._limits) < _MAX_LIMITS:
            run = replace(self._run, definition=child.definition, path=child.path, overrides=child.overrides)
            self._limits[key] = self._limit(run, step, is_shared_only=True)
        return self._limits.get(key, Limit())

    def _limit(self, run: Run, step: StepRun, *, is_shared_only: bool) -> Limit:
        options = Options()
        with suppress(UnreadableRun):
            spec = definition_of(run, self._reader).spec(step.track, step.position)
            if len(spec.all_options) == 1:  # several handlers wait for their limits on their own rows
                options = spec.call_options(0)
        interval = rate_limits.interval(options, is_enforced=True)
        is_read = options.rate_key or not is_shared_only
        next_start = rate_limits.next_start(self._reader, step, options, interval) if is_read else 0
        return Limit(next_start, options.start_interval or 0, options.chunk_size or 1, bool(options.cost_limit))


def _may_be_limited(step: StepRun) -> bool:
    """A `rate_key` alone does not make it `is_limited`, though a `RetryAfter` on that key holds its retries."""
    return step.is_limited or step.queued > 0


def _outside(
    step: StepRun, handed_off: int, children: dict[StepId, list[tuple[float, int]]]
) -> Sequence[tuple[float, int]]:
    return [(UNKNOWN, handed_off)] if step.hands_off else children.get(step.id, [])
