"""Why a run is not moving. It takes a few queries, whatever the run's size."""

from dataclasses import dataclass, replace
from datetime import datetime

from ..backend import get_backend
from ..definition.overrides import definition_of
from ..definition.steps import Child, StepSpec, Wait
from ..engine.counting import outages
from ..engine.supply import rate_limits
from ..errors import UnreadableRun
from ..records.branches import BlockReason
from ..records.runs import Run, RunStatus, StepId, StepRun, StepStatus
from ..store import Reader
from ..transport.broker import celery_app
from ..transport.routing import queue_name, shown_queue
from .lookup import moment

# A wait that is shorter than this, as between two steps or two starts at a quick rate, is part of moving.
_MOMENT = 0.5
_PATIENCE_WITH_A_WORKER = 1
_CHILDREN_ASKED = 3
_LONGEST_LOOK = 5
_WILL_NOT_PASS = (BlockReason.NO_WORKER, BlockReason.MISSING_HANDLER, BlockReason.UNREADABLE)
_WORTH_A_NOTICE = (
    *_WILL_NOT_PASS,
    BlockReason.BACKOFF,
    BlockReason.RETRY_AFTER,
    BlockReason.RATE_LIMIT,
    BlockReason.OUTAGE,
    BlockReason.HELD,
)


@dataclass(frozen=True, kw_only=True)
class Blocked:
    """Why an unfinished run stands still."""

    reason: BlockReason
    message: str
    until: datetime | None = None
    cause: BlockReason  # for `children`, their own reason; otherwise the same as `reason`
    needs_person: bool  # it is a fault that will not pass by itself, or an outage that has lasted five minutes

    @property
    def notice(self) -> str | None:
        return self.message if self.cause in _WORTH_A_NOTICE else None


def _blocked(reason: BlockReason, message: str, until: float | None = None) -> Blocked:
    return Blocked(
        reason=reason, message=message, until=moment(until), cause=reason, needs_person=reason in _WILL_NOT_PASS
    )


def _clock(time: float, now: float) -> str:
    return get_backend().local_time(time).strftime("%H:%M:%S %Z" if time < now + 12 * 3600 else "%Y-%m-%d %H:%M:%S %Z")


def why_blocked(run: Run, step: StepRun, reader: Reader, now: float, asked: int = _CHILDREN_ASKED) -> Blocked | None:
    """`step` is the run's current one, from `live_steps`. It waits for its children if all that are `asked` do."""
    if run.status.finished:
        return None
    if run.problem:
        return _blocked(BlockReason.UNREADABLE, f"Workers cannot go on with this run. {run.problem}")
    try:
        spec = definition_of(run, reader).spec(step.track, step.position)
        return _Diagnosis(run, step, spec, reader, now, asked).find()
    except UnreadableRun as problem:
        return _blocked(BlockReason.UNREADABLE, f"This process cannot read the run. {problem}")


@dataclass(frozen=True)
class _Diagnosis:
    """One look at one unfinished run."""

    run: Run
    step: StepRun
    spec: StepSpec
    reader: Reader
    now: float
    children_asked: int

    def find(self) -> Blocked | None:
        run, step, work = self.run, self.step, self.spec.work(0)
        if run.status is RunStatus.PAUSED:
            standing = "has ended its trial, and is paused" if run.flow.has_ended_trial else "is paused"
            return _blocked(BlockReason.PAUSED, f"The run {standing}. Resume it to go on.")
        if isinstance(work, Wait) and run.status is RunStatus.WAITING:
            return self._unattended() or self._waiting(work)
        if step.missing_since is not None and step.status is StepStatus.OPEN:
            paths = " or ".join(handler.dotted_path for handler in self.spec.handlers)
            message = f"Workers cannot import {paths}. Restart them with the code that has it; their logs say more."
            return _blocked(BlockReason.MISSING_HANDLER, message)
        if held := self._held():
            unserved = self._in_queue(run.route) if run.route else self._unattended()
            return unserved if unserved and unserved.needs_person else held
        if (step.in_flight or step.source) and step.oldest_range < step.next_range and self.reader.activity(step)[0]:
            return None
        has_children = isinstance(work, Child) or step.status is not StepStatus.OPEN or self.spec.sends_tasks
        if has_children and (children := self.reader.some_children(run.id, self.children_asked)):
            return self._waiting_for_children(children)
        if run.route:
            return self._in_queue(run.route)
        return self._unattended() or self._held_back() or self._awaiting_answers() or self._without_lease()

    def _moved_at(self, also: float | None = None) -> float:
        """A time that is well after this look began was stored before the clock was set back, and shows nothing."""
        times = (self.step.started_at, self.step.progressed_at, also)
        return max((time for time in times if time and time < self.now + _LONGEST_LOOK), default=0)

    def _waiting(self, wait: Wait) -> Blocked:
        until = self.step.wake_at
        ending = "" if until is None else f" until {_clock(until, self.now)}"
        if wait.signal:
            return _blocked(BlockReason.SIGNAL, f"The run waits for the signal {wait.signal!r}{ending}.", until)
        return _blocked(BlockReason.DELAY, f"Step {self.step.name!r} waits{ending}.", until)

    def _held(self) -> Blocked | None:
        """By its `hold_while` or an outage, even while branches finish or a probe runs."""
        step = self.step
        if step.status is not StepStatus.OPEN:
            return None
        is_long = (step.outage_seconds or 0) >= outages.NEEDS_PERSON_SECONDS
        if step.hold_message:
            return _blocked(BlockReason.HELD, f"Step {step.name!r} is held: {step.hold_message}", step.held_until)
        if outage := outages.current(step):
            until = outage.due_at if outage.due_at > self.now else None
            message = (
                f"Step {step.name!r} waits out an outage{', which has lasted over five minutes' * is_long}, and "
                f"{f'will try one item at {_clock(until, self.now)}' if until else 'is trying one item'}. "
                f"The last call failed with {step.last_error}"
            )
            return replace(_blocked(BlockReason.OUTAGE, message, until), needs_person=is_long)
        return None

    def _unattended(self) -> Blocked | None:
        """Any worker would have seen to the run's timer."""
        if self.run.due_at is None or self.run.due_at > self.now or self.reader.has_worker(None):
            return None
        return _blocked(BlockReason.NO_WORKER, f"Step {self.step.name!r} is due, but no worker is running. Start one.")

    def _in_queue(self, route: str) -> Blocked | None:
        app, step = celery_app(), self.step
        queue = shown_queue(app, route)
        if not self.reader.has_worker(queue_name(app, route)):
            return _blocked(
                BlockReason.NO_WORKER,
                f"No worker has picked up step {step.name!r}. It waits on the queue {queue!r}, which no running worker "
                "consumes: start one, or change the step's queue.",
            )
        if self.now < self._moved_at(step.due_since) + _PATIENCE_WITH_A_WORKER:
            return None
        return _blocked(BlockReason.QUEUED, f"Step {step.name!r} waits on the queue {queue!r}, whose workers are busy.")

    def _waiting_for_children(self, children: list[Run]) -> Blocked | None:
        if self.reader.has_live_lease_below(self.run.id):
            return None
        found, steps = [], self.reader.live_steps([StepId(child.id, child.step_number) for child in children])
        for child in children:
            step = steps.get(StepId(child.id, child.step_number))
            if step is None or (blocked := why_blocked(child, step, self.reader, self.now, asked=1)) is None:
                return None
            found.append((child, blocked))
        child, blocked = max(found, key=lambda pair: (pair[1].needs_person, pair[1].notice is not None))
        if self.run.route and not blocked.needs_person and (own := self._in_queue(self.run.route)) and own.needs_person:
            return own  # the rest of its children cannot start
        message = f"Step {self.step.name!r} waits for its children. Run {child.id} ({blocked.cause}): {blocked.message}"
        return replace(blocked, reason=BlockReason.CHILDREN, message=message)

    def _held_back(self) -> Blocked | None:
        """By a rate limit, a backoff or a `RetryAfter`."""
        step, now = self.step, self.now
        if step.status is not StepStatus.OPEN:
            return None
        row = next(iter(self.reader.due_branches(step, None, 1) if step.queued else ()), None)
        if step.hold and step.hold.reason is BlockReason.RATE_LIMIT and step.hold.lasts_past(now):
            return self._rate_limited(step.hold.until or now, 0)
        if step.uncut or (row and row.due_at <= now):
            return None
        source = step.source
        if source and source.due_at > now and not (row and row.due_at < source.due_at):
            reason = BlockReason.RETRY_AFTER if source.is_deferred else BlockReason.BACKOFF
            what = "was asked to wait by its source" if source.is_deferred else "could not read its source"
            message = f"Step {step.name!r} {what}, and will try again at {_clock(source.due_at, now)}."
            return _blocked(reason, message, source.due_at)
        if row is None:
            return None
        if row.waits_for is BlockReason.RATE_LIMIT:
            return self._rate_limited(row.due_at, row.index)
        if row.waits_for is BlockReason.DELAY:
            message = f"Step {step.name!r} will send its next task at {_clock(row.due_at, now)}."
            return _blocked(BlockReason.DELAY, message, row.due_at)
        again = f"Step {step.name!r} will try again at {_clock(row.due_at, now)}."
        if row.waits_for is BlockReason.RETRY_AFTER:
            return _blocked(BlockReason.RETRY_AFTER, f"{again} Its handler raised RetryAfter.", row.due_at)
        message = f"{again} An attempt failed with {row.error_type}: {row.error_message}"
        return _blocked(BlockReason.BACKOFF, message, row.due_at)

    def _rate_limited(self, wakes_at: float, index: int) -> Blocked | None:
        step, options = self.step, self.spec.call_options(index)
        until = wakes_at + rate_limits.WAKE_EARLY
        key = f" under the rate_key {options.rate_key!r}" if options.rate_key else ""
        if (held_until := rate_limits.held_until(self.reader, step, options)) > self.now:
            whose = "a handler of this run or another" if options.rate_key else "its handler"
            message = (
                f"Step {step.name!r} is held{key} until {_clock(held_until, self.now)}: {whose} raised RetryAfter."
            )
            return _blocked(BlockReason.RETRY_AFTER, message, held_until)
        if until < self._moved_at() + _MOMENT:
            return None
        limits = {"rate limit": options.rate_limit, "cost limit": options.cost_limit}
        which = " or ".join(f"{name} of {limit}" for name, limit in limits.items() if limit) or "rate limit"
        message = f"Step {step.name!r} waits for its {which}{key} until {_clock(until, self.now)}."
        return _blocked(BlockReason.RATE_LIMIT, message, until)

    def _awaiting_answers(self) -> Blocked | None:
        step = self.step
        if not (step.hands_off and step.wake_at):
            return None
        message = f"Step {step.name!r} waits for something outside to complete {step.in_flight:,} branch(es)."
        return _blocked(BlockReason.CALLBACK, message)

    def _without_lease(self) -> Blocked | None:
        """It has work that is neither running nor on offer."""
        step = self.step
        options = next(iter(self.spec.all_options), None)
        if self.now < self._moved_at() + _MOMENT:
            return None
        if not self.reader.has_worker(None):
            message = f"Step {step.name!r} has lost its worker, and no other is running. Start one."
            return _blocked(BlockReason.NO_WORKER, message)
        if self.run.has_shares and options and options.concurrency_key and not step.held_until:
            return _blocked(
                BlockReason.CONCURRENCY,
                f"Step {step.name!r} waits for its turn under the concurrency_key {options.concurrency_key!r}: "
                f"other runs hold its {options.max_concurrency} place(s).",
            )
        return None
