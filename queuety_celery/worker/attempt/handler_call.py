"""One step's handler, ready to be called: its state, items, middleware and the encoding of its output."""

import decimal
import json
import math
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from types import CoroutineType
from typing import Any, TypeVar

from ... import telemetry, threads
from ...backend import ConnectionCare, get_backend, packer_for
from ...definition.completion import ForEachMode
from ...errors import Interrupted, PermanentError, RunNotFound
from ...records.branches import Attempt, AttemptInfo, Deferred, Failed, Outcome, Stored, Succeeded, Timing
from ...records.outages import CALLS_OF_AN_OUTAGE
from ...records.sources import read_index
from ...store import Reader
from ...store.branch_rows import BranchRows
from ...values.loading import ValueLoader
from ...values.state import State, for_attempt
from ..context import WorkerContext
from ..failures import error_outcomes, sentry
from ..failures.exception_reading import is_a, original
from ..lease import Lease
from ..pool import interrupts
from ..pool.interrupts import Guard
from ..pool.pool_process import child_limits, interruptible, is_shutting_down
from .current import CurrentFactory, running
from .event_loop import LoopBridge, no_running_loop, running_loop, set_running_loop
from .forks import ForkBarrier
from .handler_loading import Callee, load_middleware
from .invocations import CheckInvocation, ChunkInvocation, Invocation, ItemInvocation, PageInvocation
from .middleware import Nested
from .weighing import CostInvocation

T = TypeVar("T")
Manager = AbstractContextManager[object]
_LOOK_SECONDS = 0.01
# By handler path: the loop that it left running in this thread, as Playwright's sync API does.
_left_running = threading.local()


def _read(context: WorkerContext, work: Callable[[Reader], T]) -> T:
    with no_running_loop():
        return context.read(work)


class HandlerCall:
    """Makes one slot's attempts at the branches of one step run under one set of options, each kept from the others."""

    def __init__(
        self, context: WorkerContext, lease: Lease, care: ConnectionCare, on_fatal: Callable[[BaseException], None]
    ) -> None:
        assignment, call = lease.assignment, lease.call
        run, step = assignment.run, assignment.step
        self.care = care
        self.spare_failures = assignment.spec.spare_failures(step)
        # A batch ends after so many failures in a row that may be an outage's, so that the step can be held.
        self.failures_to_report = CALLS_OF_AN_OUTAGE if assignment.spec.outage_timeout else math.inf
        self._on_fatal = on_fatal
        self._context = context
        self._assignment = assignment
        self._spec = assignment.spec
        self._call = call
        self._is_read, self._is_check = lease.range.is_read, lease.range.is_check
        self._has_index = self._spec.fans_out and lease.range.has_branches and not call.options.chunk_size
        self._task_id = lease.range.task_id or ""
        self._middleware = load_middleware()
        self._packer = context.patiently(lambda: packer_for(context.engine.store, step.state))
        may_read_later = context.loads_in_any_thread or not call.handler.is_async
        read = partial(_read, context)
        values = ValueLoader(read, run.family, frozen=True, cache=context.cache, may_read_later=may_read_later)
        self._state = State(step.state, values.shared)
        item_text = values.item_texts(step.items)
        self._callee = Callee(lease, read, self._packer, item_text, self._outcome_of_error)
        self._currents = CurrentFactory(assignment, read, values)
        # An atomic handler has a transaction of its own, which must see its errors as it does on a worker.
        self._savepoint = None if call.options.atomic else care.savepoint
        self._outermost = get_backend().refusing_rollback if call.options.atomic else self._savepoint
        self._uses_sentry = sentry.is_active()
        # The attempt of a task is its delivery, and not the recording of its message.
        is_observed = (telemetry.has_tracing() or telemetry.has_metrics()) and not call.handler.is_task
        is_observed &= not self._is_check
        self._observer = telemetry.AttemptObserver(run.name, step.name, run.trace) if is_observed else None
        # Calls a plain handler once. Run it in a copy of the thread's context.
        self.attempt = self._attempt_reported if self._uses_sentry or self._observer else self._attempt
        self._fork_barrier = ForkBarrier()
        self._decimal_context = decimal.getcontext()
        self._own_loop = vars(_left_running).get(call.handler.path)
        self._schema = context.schema() if call.options.atomic else None
        self._next_place = step.succeeded + 1
        if call.handler.is_async:
            self._prepare_for_loop()
        if call.options.atomic and call.options.start_interval and context.engine.enforces_limits:
            # Connecting would make the first start late, and crowd the next. The attempt meets any error again.
            with suppress(Exception), get_backend().atomic(on_commit=lambda: None):
                pass

    def serves(self, lease: Lease) -> bool:
        """Not if the step's options have been changed in flight."""
        own = self._assignment.step.number, self._spec, self._call
        return (lease.range.step_number, lease.assignment.spec, lease.call) == own

    def _prepare_for_loop(self) -> None:
        if not self._context.loads_in_any_thread:
            self._state.copy()
            self._currents.load()

    def invocations(self, lease: Lease) -> Iterator[Invocation]:
        """The calls that a lease takes, in order. Making one may read items, which is no part of its attempt."""
        callee, leased = self._callee, lease.range
        if leased.is_read:
            if (step := self._context.read(lambda reader: reader.step(*leased.step_id))) is None:
                raise RunNotFound(leased.run_id)
            yield PageInvocation(callee, leased.attempts, step)
        elif leased.is_check:
            yield CheckInvocation(callee, leased.attempts)
        elif not (attempts := lease.attempts_to_start):
            return
        elif self._call.options.chunk_size:
            yield ChunkInvocation(callee, attempts)
        else:
            for attempt in attempts:
                yield ItemInvocation(callee, attempt)

    def weighing(self, lease: Lease) -> Invocation:
        """Under a `cost_limit` it must be called first, and its outcomes be put in the lease's `left_out`."""
        return CostInvocation(self._callee, lease)

    def _attempt_reported(
        self, invocation: Invocation, is_cancelled: Callable[[], bool], guard: Guard | None
    ) -> Sequence[Outcome]:
        with self._reported(invocation) as outcomes:
            outcomes += self._attempt(invocation, is_cancelled, guard)
        return outcomes

    @contextmanager
    def _reported(self, invocation: Invocation) -> Iterator[list[Outcome]]:
        """Tell Sentry and OpenTelemetry of an attempt, whose outcomes are to be added to the list."""
        outcomes: list[Outcome] = []
        with ExitStack() as stack:
            if self._uses_sentry:
                stack.enter_context(sentry.attempt_scope(self.attempt_info(invocation.attempts)))
            if self._observer and not isinstance(invocation, CostInvocation):
                stack.enter_context(self._observer.observing(self.attempt_info(invocation.attempts), outcomes))
            yield outcomes

    def _attempt(
        self, invocation: Invocation, is_cancelled: Callable[[], bool], guard: Guard | None
    ) -> Sequence[Outcome]:
        self._enter(invocation, is_cancelled)
        try:
            with Nested(self._managers(self._outermost)):
                if guard is None:
                    return self._call_plain(invocation, None)
                outcomes = interrupts.armed(guard, self._call_plain, invocation, guard)
                if time.monotonic() > guard.deadline:
                    raise error_outcomes.timed_out(self._call.options.timeout)
                return outcomes
        except BaseException as error:
            return self.failed(error, invocation, guard)

    @interruptible
    def _call_plain(self, invocation: Invocation, guard: Guard | None) -> Sequence[Outcome]:
        state = for_attempt(self._state)
        if invocation.needs_rows:
            invocation.load(state)
        if self._own_loop is not None and not self._own_loop.is_closed():
            set_running_loop(self._own_loop)
        try:
            with self._fork_barrier:
                returned = invocation.invoke(state)
        finally:
            if (loop := running_loop()) is not None or self._own_loop is not None:
                self._own_loop = vars(_left_running)[self._call.handler.path] = loop
                set_running_loop(None)
        if type(returned) is CoroutineType:  # from behind a plain decorator
            returned = self._run_on_loop(returned, guard)
        return invocation.outcomes(returned)

    def _run_on_loop(self, coroutine: Coroutine[Any, Any, Any], guard: Guard | None) -> Any:
        """A signal would leave it running in the loop's thread, so it is stopped by cancelling it."""
        if threads.is_green():
            coroutine.close()
            # asyncio allows one running loop to a thread, and greenlets share theirs: Django would refuse them the ORM.
            raise PermanentError("A gevent worker cannot run async handlers. Use queue= to send them to another pool.")

        async def caught() -> tuple[Any, BaseException | None]:
            try:
                with self._fork_barrier:
                    return await coroutine, None
            except BaseException as error:
                return None, error

        self._prepare_for_loop()
        bridge, stop = LoopBridge(), None
        try:
            on_loop = bridge.start(caught())
            while not bridge.wait(_LOOK_SECONDS):
                if stop is None and guard and (stop := guard.stop) is not None:
                    bridge.cancel(on_loop)
        except BaseException:
            bridge.cancel(on_loop)
            raise
        finally:
            bridge.close()
        returned, error = on_loop.result or (None, None)
        if stop is not None or error is not None:
            raise stop if stop is not None else error  # type: ignore[misc]
        return returned

    def _enter(self, invocation: Invocation, is_cancelled: Callable[[], bool]) -> None:
        attempts = invocation.attempts
        first = attempts[0]
        indexes = [read_index(first.branch)] if self._is_read else [attempt.branch for attempt in attempts]
        index = first.branch if self._has_index else None
        running.set(self._currents.make(is_cancelled, index, indexes, first.number, first.deferrals))
        # Copies of a context share this one object, which handlers change in place.
        decimal.setcontext(self._decimal_context.copy())
        child_limits.count_attempt()

    def _managers(self, outermost: Callable[[], Manager] | None) -> Iterator[Manager]:
        if outermost:
            yield outermost()
        for factory in self._middleware:
            yield factory(running.get())

    def store_atomically(self, lease: Lease, successes: Sequence[Succeeded | Stored], timing: Timing) -> bool:
        """Write successes in the handler's transaction. False if they cannot count, and that must be rolled back."""
        step = self._assignment.step
        # With no results to keep, one row is still the proof of the commit, until they have been counted.
        rows = [success for success in successes if type(success) is Succeeded] or [
            Succeeded(successes[0].branch, json.dumps([success.branch for success in successes]))
        ]
        with get_backend().handlers_session(self._schema) as session:
            # These update no row that anyone else does, so they work at any isolation level.
            is_stored = BranchRows(session).put_while_leased(lease.range, self._assignment.run.family, rows, timing)
            if not (is_stored and self._spec.rule.is_race):
                return is_stored
            last_place = self._spec.rule.enough(step.total)
            place = BranchRows(session).take_winning_place(step.id, self._next_place, last_place)
        self._next_place = place or self._next_place  # it is free again if this commit fails
        return place is not None

    def check_deferred_constraints(self) -> None:
        """As a commit of the handler's transaction would."""
        with get_backend().handlers_session(None) as session:
            session.check_deferred_constraints()

    def attempt_info(self, attempts: Sequence[Attempt]) -> AttemptInfo:
        run, step, first = self._assignment.run, self._assignment.step, attempts[0]
        is_tolerant = self._spec.rule.mode == ForEachMode.ALL_SETTLED and self.spare_failures > 0 and not self._is_read
        which = first.branch, first.number, self._call.options.max_attempts
        return AttemptInfo(
            run.id, run.name, step.name, *which, self._is_read, len(attempts), is_tolerant, self._is_check
        )

    def failed(self, error: BaseException, invocation: Invocation, guard: Guard | None = None) -> Sequence[Outcome]:
        is_ours_to_report = guard is None or guard.reporting.acquire(blocking=False)
        if error_outcomes.is_fatal(error := original(error)):
            self._on_fatal(error)
        return invocation.raised(self._outcome_of_error(error, *invocation.attempts, logs=is_ours_to_report))

    def _outcome_of_error(self, error: BaseException, *attempts: Attempt, logs: bool = True) -> Failed | Deferred:
        first = attempts[0]
        self._context.on_handler_error(error)
        if is_a(error, SystemExit) and is_shutting_down(self._task_id):
            outcome = error_outcomes.shutdown_outcome(first, self._call.options.max_attempts)
        else:
            outcome = error_outcomes.outcome_of(
                error, first.branch, first.deferrals, self._packer, self._call.options.retry_on
            )
        if isinstance(outcome, Failed) and logs and not is_a(error, Interrupted):
            info = self.attempt_info(attempts)
            self._context.failure_log.record(error, outcome.failure, info)
            self.spare_failures -= (outcome.failure.permanent and not info.may_be_split) or info.is_last
        return outcome
