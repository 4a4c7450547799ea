"""One step's handler, ready to be called: its state, items, middleware and the encoding of its output."""

import asyncio
import decimal
import inspect
import pkgutil
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from types import CoroutineType
from typing import Any

from asgiref.sync import sync_to_async

from .. import threads
from ..backend import ConnectionCare, get_backend, packer_for
from ..definition.completion import ForEachMode
from ..errors import Interrupted
from ..records import Attempt, AttemptInfo, Failed, Outcome, Ref, Succeeded
from ..values import codec
from ..values.loading import Values
from ..values.shared import SharedValue
from ..values.state import State, for_attempt
from . import error_outcomes, interrupts, sentry
from .context import WorkerContext
from .current import Current, StepInfo, running
from .event_loop import LoopBridge, no_running_loop, running_loop, set_running_loop
from .exception_reading import is_a, message_of, original, storable, traceback_of
from .forks import ForkBarrier
from .interrupts import Guard
from .lease import Lease
from .middleware import Nested
from .pool_process import child_limits, is_shutting_down

_SCALARS = frozenset({type(None), bool, int, float, str})
_LOOK_SECONDS = 0.01
# By handler path: the loop that it left running in this thread, as Playwright's sync API does.
_left_running = threading.local()


class HandlerMissing(Exception):
    """This worker cannot import the handler or a middleware."""


def _is_plain(value: Any, depth: int = 4) -> bool:
    """Whether encoding it is sure to run no code of the user's, such as a lazy queryset."""
    if type(value) in _SCALARS:
        return True
    if not depth or type(value) not in (dict, list, tuple) or len(value) > 100:
        return False
    return all(_is_plain(part, depth - 1) for part in (value.values() if type(value) is dict else value))


def _import(path: str, load: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    try:
        return load()
    except Exception as error:
        problem = f"workers cannot import {path} ({type(error).__name__}: {message_of(error)})"
        raise HandlerMissing(storable(problem, 1000)) from error


class HandlerCall:
    """Makes one slot's attempts at the branches of one step run, each isolated from the others."""

    def __init__(self, context: WorkerContext, lease: Lease, care: ConnectionCare) -> None:
        assignment, call = lease.assignment, lease.call
        run, step = assignment.run, assignment.step
        self.care = care
        self.spare_failures = assignment.spec.spare_failures(step)
        # What must reach the pool, such as KeyboardInterrupt, once the attempt is on record.
        self.fatal: BaseException | None = None
        self._context = context
        self._assignment = assignment
        self._spec = assignment.spec
        self._call = call
        self._task_id = lease.range.task_id or ""
        self._handler = _import(call.handler.dotted_path, call.handler.load)
        # A deploy may have changed it since the dispatch. If it is async only now, its coroutine is run as it comes.
        self.is_async = call.handler.is_async and not call.handler.has_become_plain()
        self._middleware = [
            _import(path, partial(pkgutil.resolve_name, path)) for path in get_backend().settings.middleware
        ]
        self._packer = context.patiently(lambda: packer_for(context.engine.store, step.state))
        self._values = Values(context.read, run.family, frozen=True, cache=context.cache)
        self._state = State(step.state, self._load)
        self.item_text = self._values.item_texts(step.items)
        run_context = cache(lambda: self._load(run.context))
        self._info = StepInfo(
            run_id=run.id,
            workflow=run.name,
            run_created_at=get_backend().as_datetime(run.created_at),
            step=step.name,
            error=run.flow.cause,
            context=lambda: run_context().get(),
            key=step.branch_key,
        )
        # An atomic handler has a transaction of its own, which must see its errors as it does on a worker.
        self._savepoint = None if call.options.atomic else care.savepoint
        self._is_wrapped = bool(self._middleware or self._savepoint)
        self._uses_sentry = sentry.is_active()
        self._fork_barrier = ForkBarrier()
        self._decimal_context = decimal.getcontext()
        self._own_loop = vars(_left_running).get(call.handler.path)
        self._writer = get_backend().atomic_writer(context.schema()) if call.options.atomic else None
        self._next_place = step.succeeded + 1
        if self.is_async:
            self._prepare_for_loop()

    def serves(self, lease: Lease) -> bool:
        return lease.range.step_number == self._assignment.step.number and lease.call == self._call

    def _prepare_for_loop(self) -> None:
        if not self._context.loads_in_any_thread:
            self._state.copy()
            self._info.context()

    def _load(self, ref: Ref) -> SharedValue:
        with no_running_loop():
            return self._values.shared(ref)

    def attempt(
        self, attempt: Attempt, item_text: str, is_cancelled: Callable[[], bool], guard: Guard | None
    ) -> Outcome:
        """Call a plain handler once. Run this in a copy of the thread's context."""
        if not self._uses_sentry:
            return self._attempt(attempt, item_text, is_cancelled, guard)
        with sentry.AttemptScope(self.attempt_info(attempt)):
            return self._attempt(attempt, item_text, is_cancelled, guard)

    def _attempt(
        self, attempt: Attempt, item_text: str, is_cancelled: Callable[[], bool], guard: Guard | None
    ) -> Outcome:
        current = self._enter(attempt, is_cancelled)
        try:
            if guard is None and not self._is_wrapped:
                return self._call_plain(attempt.branch, item_text, None)
            with Nested(self._managers(current, self._savepoint)):
                if guard is None:
                    return self._call_plain(attempt.branch, item_text, None)
                success = interrupts.armed(guard, self._call_plain, attempt.branch, item_text, guard)
                if time.monotonic() > guard.deadline:
                    raise error_outcomes.timed_out(self._call.options.timeout)
                return success
        except BaseException as error:
            return self.failed(error, attempt, guard)

    def _call_plain(self, index: int, item_text: str, guard: Guard | None) -> Succeeded:
        if self._own_loop is not None and not self._own_loop.is_closed():
            set_running_loop(self._own_loop)
        try:
            with self._fork_barrier:
                returned = self._handler(
                    *self._spec.arguments(for_attempt(self._state), codec.decode(item_text), index)
                )
        finally:
            if (loop := running_loop()) is not None or self._own_loop is not None:
                self._own_loop = vars(_left_running)[self._call.handler.path] = loop
                set_running_loop(None)
        if type(returned) is CoroutineType:  # from behind a plain decorator
            returned = self._run_on_loop(returned, guard)
        return self._spec.pack(index, returned, self._packer, self._assignment.definition.positions)

    def _run_on_loop(self, coroutine: Coroutine[Any, Any, Any], guard: Guard | None) -> Any:
        """A signal would leave it running in the loop's thread, so it is stopped by cancelling it."""
        if threads.is_green():
            coroutine.close()
            raise error_outcomes.async_on_gevent()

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

    async def attempt_async(
        self,
        attempt: Attempt,
        item_text: str,
        is_cancelled: Callable[[], bool],
        cancelled_by: Callable[[], type[BaseException] | None],
    ) -> Outcome:
        """Call an async handler once. Run this as a task of its own."""
        current = self._enter(attempt, is_cancelled)
        with sentry.AttemptScope(self.attempt_info(attempt)) if self._uses_sentry else nullcontext():
            try:
                return await self._call_in_savepoint(current, attempt.branch, item_text)
            except BaseException as error:
                if is_a(error, asyncio.CancelledError) and (reason := cancelled_by()):
                    error = reason().with_traceback(traceback_of(error))
                return self.failed(error, attempt)

    async def _call_in_savepoint(self, current: Current, index: int, item_text: str) -> Succeeded:
        savepoint, raised = None, None
        if self._savepoint and self._call.options.per_slot == 1:  # savepoints nest, so only one at a time
            savepoint = Nested([self._savepoint()])
            await sync_to_async(savepoint.__enter__)()
        try:
            with Nested(self._managers(current, None)):
                success = await self._call_in_time(index, item_text)
        except BaseException as error:
            raised = error
        if savepoint:  # outside the except block, where asgiref would test the exception's truth
            await sync_to_async(savepoint.__exit__)(None, raised, None)
        if raised is not None:
            raise raised
        return success

    async def _call_in_time(self, index: int, item_text: str) -> Succeeded:
        limit, started = self._call.options.timeout, time.monotonic()
        try:
            async with asyncio.timeout(limit) as timer:
                with self._fork_barrier:
                    returned = self._handler(
                        *self._spec.arguments(for_attempt(self._state), codec.decode(item_text), index)
                    )
                    if inspect.isawaitable(returned):
                        returned = await returned
        except TimeoutError as error:
            if timer.expired():
                raise error_outcomes.timed_out(limit) from error.__cause__
            raise
        if limit and time.monotonic() > started + limit:  # it blocked the loop, or swallowed the cancellation
            raise error_outcomes.timed_out(limit)
        # Outside the time limit, because the slot's thread may be busy with a neighbour.
        arguments = (index, returned, self._packer, self._assignment.definition.positions)
        return self._spec.pack(*arguments) if _is_plain(returned) else await sync_to_async(self._spec.pack)(*arguments)

    def _enter(self, attempt: Attempt, is_cancelled: Callable[[], bool]) -> Current:
        current = Current(self._info, is_cancelled, attempt.branch if self._spec.fans_out else None, attempt.number)
        running.set(current)
        # Copies of a context share this one object, which handlers change in place.
        decimal.setcontext(self._decimal_context.copy())
        child_limits.count_attempt()
        return current

    def _managers(
        self, current: Current, savepoint: Callable[[], AbstractContextManager[object]] | None
    ) -> Iterator[AbstractContextManager[object]]:
        if savepoint:
            yield savepoint()
        for factory in self._middleware:
            yield factory(current)

    def store_atomically(self, lease: Lease, attempt: Attempt, success: Succeeded) -> bool:
        """Write a success in the handler's transaction. False if it cannot count, and that must be rolled back."""
        assert self._writer
        step = self._assignment.step
        if not self._writer.store_success(lease.range, self._assignment.run.family, attempt, success):
            return False
        if not self._spec.rule.is_race:
            return True
        place = self._writer.take_winning_place(step.id, self._next_place, self._spec.rule.enough(step.total))
        self._next_place = place or self._next_place  # it is free again if this commit fails
        return place is not None

    def attempt_info(self, attempt: Attempt) -> AttemptInfo:
        return AttemptInfo(
            run_id=self._info.run_id,
            workflow=self._info.workflow,
            step=self._info.step,
            index=attempt.branch,
            number=attempt.number,
            max_attempts=self._call.options.max_attempts,
            tolerates_failure=self._spec.rule.mode == ForEachMode.ALL_SETTLED and self.spare_failures > 0,
        )

    def failed(self, error: BaseException, attempt: Attempt, guard: Guard | None = None) -> Outcome:
        is_ours_to_report = guard is None or guard.reporting.acquire(blocking=False)
        error = original(error)
        self._context.on_handler_error(error)
        if error_outcomes.is_fatal(error):
            self.fatal = error
        if is_a(error, SystemExit) and is_shutting_down(self._task_id):
            outcome = error_outcomes.shutdown_outcome(attempt, self._call.options.max_attempts)
        else:
            outcome = error_outcomes.outcome_of(error, attempt.branch, attempt.deferrals, self._packer)
        if isinstance(outcome, Failed) and is_ours_to_report and not is_a(error, Interrupted):
            info = self.attempt_info(attempt)
            self._context.failure_log.record(error, outcome.failure, info)
            self.spare_failures -= outcome.failure.permanent or info.is_last
        return outcome
