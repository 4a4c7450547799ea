"""The real engine and slots without a broker, in the caller's own thread: eager mode and `drain()`."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from uuid import uuid4

from ..backend import get_backend
from ..engine.engine import Engine
from ..engine.steering.fast_forward import pass_time, skip_waiting
from ..engine.transaction import Effects, RunTransaction
from ..errors import RunNotFound, UnreadableRun
from ..records.tickets import TICKET_HEADER, Ticket
from ..transport.broker import celery_app
from ..transport.messages import WakeUp
from ..transport.results import backend_is_the_database, report_outcomes
from ..transport.task_messages import RecordedMessage
from .batch_sizing import BatchSizer
from .context import WorkerContext
from .delivery.arrival import receive
from .failures.exception_reading import is_a
from .lease import Lease
from .slot.slices import OneLease, Slice
from .slot.slot import Slot
from .threads.heartbeat import notice_cancellation

# Branches run one to a range at first, so that small tests do not depend on timing.
_UNBATCHED_BRANCHES = 200
_ALL = 2**31 - 1
# Each leap in time goes through every run, so timers that lie this close share one.
_SHORTEST_LEAP = 1
_MOST_CHECKS = 20
active: ContextVar["Inline | None"] = ContextVar("queuety_inline", default=None)


class Inline(WorkerContext):
    """Stands in for the broker and the workers. It owns the runs that have work, and a clock that skips waits."""

    def __init__(self, *, raises_assertions: bool, until: Callable[[], object] | None = None) -> None:
        """With `until`, it asks that after each branch or chunk, and stops for good once the answer is true."""
        self.has_stopped = False
        self._until = until
        self._store = get_backend().inline_store
        warm_up = _ALL if until else _UNBATCHED_BRANCHES
        super().__init__(Engine(self._store, self.collect, enforces_limits=False), BatchSizer(warm_up=warm_up))
        self._raises_assertions = raises_assertions
        self._assertion: BaseException | None = None
        app = celery_app()
        # Any other backend is a server, which a test without a broker may not have either.
        self.stores_results = backend_is_the_database(app) or bool(app.conf.task_store_eager_result)
        self._messages: deque[RecordedMessage] = deque()
        self._ready: dict[int, None] = {}
        # The seconds that have been skipped, and by that clock each run's earliest timer.
        self._clock = 0.0
        self._due: dict[int, float] = {}
        self._activity = 0
        self._checks = Counter[object]()  # the answers to wait that each step has had since a branch last ended

    def collect(self, effects: Effects) -> None:
        self.failure_log.record_effects(effects)
        get_backend().notify(*effects.notifications)
        self._activity += len(effects.wake_ups) + len(effects.notifications) + len(effects.recipients)
        self._activity += len(effects.task_messages)
        self._messages += effects.task_messages
        self._ready |= dict.fromkeys([wake_up.run_id for wake_up in effects.wake_ups] + effects.recipients)
        for run_id, seconds in effects.timers.items():
            if seconds <= 0:
                self._ready[run_id] = None
            else:
                self._due[run_id] = min(self._clock + seconds, self._due.get(run_id, math.inf))

    def on_handler_error(self, error: BaseException) -> None:
        if self._raises_assertions and self._assertion is None and is_a(error, AssertionError):
            self._assertion = error

    @contextmanager
    def activated(self) -> Iterator[None]:
        token = active.set(self)
        try:
            yield
        finally:
            active.reset(token)
            self.watchdog.stop()
            self.failure_log.flush(force=True)
        while self.stores_results and report_outcomes(celery_app(), self._store):
            pass

    def work(self, run_ids: Iterable[int] = (), *, skip_waits: bool = True) -> None:
        """Do what is due, and then end the earliest backoff or delay, until nothing is left."""
        self._ready |= dict.fromkeys(run_ids)
        while not self._must_stop() and (self._ready or self._messages or (skip_waits and self._due)):
            if self._messages:
                self._deliver(self._messages.popleft())
            elif self._ready:
                run_id = next(iter(self._ready))
                del self._ready[run_id]
                slice_ = OneLease() if self._until else Slice()
                has_worked = Slot(self, WakeUp(run_id, "", None, None), str(uuid4()), slice_).work()
                self._activity += has_worked
                if has_worked and self._until:
                    self.engine.process(run_id)  # so that the condition sees it counted
                    self._ready[run_id] = None
            elif not self._find_new_runs():
                self._skip_earliest_wait()
            if self._assertion is not None:
                raise self._assertion

    def _deliver(self, message: RecordedMessage) -> None:
        if ticket := message.headers.get(TICKET_HEADER):
            receive(self, celery_app(), message.as_request(), message.body, *message.encoding)
            run_id = Ticket.parse(ticket).run_id
            self._ready[run_id] = None
            if self._until:
                self.engine.process(run_id)

    def _must_stop(self) -> bool:
        self.has_stopped = self.has_stopped or bool(self._until and self._until())
        return self.has_stopped

    def _find_new_runs(self) -> bool:
        """What a handler dispatches inside a test's transaction never commits, so it has to be looked for."""
        return get_backend().act_as_if_committed() if self._raises_assertions else False

    def _skip_earliest_wait(self) -> None:
        due, run_id = min(zip(self._due.values(), self._due, strict=True))
        with suppress(RunNotFound, UnreadableRun):
            if self.engine.steer(run_id, self._skip_waiting):
                self._clock = max(self._clock, due)
                self._ready[run_id] = None
        del self._due[run_id]  # only now, or a timeout, which is not skipped, would come round for ever

    def _skip_waiting(self, txn: RunTransaction) -> bool:
        return not self._is_held_for_good(txn) and skip_waiting(txn)

    def _is_held_for_good(self, txn: RunTransaction) -> bool:
        """A `hold_while` may never let go, and then the run is left held."""
        self._checks[place := (txn.step.id, txn.step.done)] += bool(txn.step.hold_message)
        return bool(txn.step.hold_message) and self._checks[place] >= _MOST_CHECKS

    def work_on_everything(self, *, skip_waits: bool) -> None:
        before = None
        for run_id in self._store.read(lambda reader: reader.runs_with_sent_ranges()) if not self._messages else ():
            self.engine.process(run_id, resend=lambda run: True)  # their messages have gone to the broker
        while before != self._activity:
            before = self._activity
            outstanding = self._store.read(lambda reader: reader.unsettled_runs() + reader.due_runs(_ALL, newest=False))
            self.work(outstanding, skip_waits=skip_waits)

    def pass_time(self, seconds: float) -> None:
        """Go from timer to timer, doing the work that each brings, as workers would in that time."""
        end, left_held = self._clock + seconds, set[int]()
        while self._clock < end:
            self.work_on_everything(skip_waits=False)
            if self.has_stopped:
                return
            earliest = min((due for run_id, due in self._due.items() if run_id not in left_held), default=end)
            before, self._clock = self._clock, min(max(earliest, self._clock + _SHORTEST_LEAP), end)
            # Each run's transaction sets its timer again.
            self._due, left_held = {}, set()
            for run_id in self._store.read(lambda reader: reader.unsettled_runs()):
                with suppress(UnreadableRun):
                    if self.engine.steer(run_id, partial(self._pass_time, seconds=self._clock - before)):
                        left_held.add(run_id)

    def _pass_time(self, txn: RunTransaction, seconds: float) -> bool:
        pass_time(txn, seconds)
        return self._is_held_for_good(txn)

    def release(self, lease: Lease) -> None:
        super().release(lease)
        # No heartbeat will notice that this one has decided a race.
        if self.leases and lease.assignment.spec.rule.is_race:
            notice_cancellation(self._store, self.leases)

    def on_engine_error(self, run_id: int, error: Exception) -> None:
        if not isinstance(error, UnreadableRun):
            raise error
        super().on_engine_error(run_id, error)
