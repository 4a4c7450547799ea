"""One step's handler, ready to be called: its state, items, middleware and the encoding of its output."""

import asyncio
import inspect
import pkgutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from types import CoroutineType
from typing import Any

from asgiref.sync import sync_to_async

from .. import threads
from ..backend import get_backend, packer_for
from ..engine.claim import Grant
from ..errors import Interrupted
from ..records import Failed, Held, Outcome, Ref, Succeeded
from ..values import codec
from ..values.loading import Values
from ..values.shared import SharedValue
from ..values.state import State, for_attempt
from . import failures, interrupts, sentry
from .context import Current, StepInfo, running
from .exceptions import is_a, message_of, original, storable, traceback_of
from .forks import ForkBarrier
from .hand import Hand
from .interrupts import Guard
from .middleware import Nested
from .pool_process import child_limits
from .station import Station

_SCALARS = frozenset({type(None), bool, int, float, str})


class HandlerMissing(Exception):
    pass


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _is_plain(value: Any, depth: int = 4) -> bool:
    """Whether encoding it is sure to run no code of the user's, such as a lazy queryset."""
    if type(value) in _SCALARS:
        return True
    if not depth or type(value) not in (dict, list, tuple) or len(value) > 100:
        return False
    return all(_is_plain(part, depth - 1) for part in (value.values() if type(value) is dict else value))


class Job:
    def __init__(self, station: Station, grant: Grant) -> None:
        run, visit = grant.run, grant.visit
        self._station = station
        self._grant = grant
        self._node = grant.node
        self._handler = self._import(grant.call.handler.dotted_path, grant.call.handler.load)
        self._middleware = [
            self._import(path, lambda: pkgutil.resolve_name(path))  # noqa: B023
            for path in get_backend().settings.middleware
        ]
        self._packer = station.patiently(lambda: packer_for(station.engine.store, visit.state))
        self._values = Values(station.read, run.family, frozen=True, cache=station.cache)
        self._state = State(visit.state, self._load)
        self.item_text = self._values.item_texts(visit.items)
        context = cache(lambda: self._load(run.context))
        self._info = StepInfo(
            run_id=run.id,
            workflow=run.name,
            run_created_at=get_backend().as_datetime(run.created_at),
            step=visit.name,
            error=run.journey.cause,
            context=lambda: context().get(),
            key=visit.branch_key,
        )
        # An atomic handler has a transaction of its own, which must see its errors as it does on a worker.
        self._contains_errors = station.inline and not grant.call.options.atomic
        self._uses_sentry = sentry.is_active()
        self._fork_barrier = ForkBarrier()
        # What must reach the pool, such as KeyboardInterrupt, once the attempt is on record.
        self.fatal: BaseException | None = None
        if station.inline and grant.call.handler.is_async:
            # Only this thread can see the caller's transaction.
            self._state.copy()
            self._info.context()

    def serves(self, grant: Grant) -> bool:
        return grant.visit.number == self._grant.visit.number and grant.call == self._grant.call

    @staticmethod
    def _import(path: str, load: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        try:
            return load()
        except Exception as error:
            problem = f"workers cannot import {path} ({type(error).__name__}: {message_of(error)})"
            raise HandlerMissing(storable(problem, 1000)) from error

    def _load(self, ref: Ref) -> SharedValue:
        if isinstance(ref, str) or not _in_event_loop():
            return self._values.shared(ref)
        with ThreadPoolExecutor(1) as thread:  # Django refuses to connect inside an event loop
            return thread.submit(self._values.shared, ref).result()

    def attempt(self, hand: Hand, held: Held, item_text: str) -> Outcome:
        """Call the handler once. Run this in a context of its own."""
        if not self._uses_sentry:
            return self._attempt(hand, held, item_text)
        with sentry.AttemptScope(hand.attempt_info(held)):
            return self._attempt(hand, held, item_text)

    def _attempt(self, hand: Hand, held: Held, item_text: str) -> Outcome:
        current = self._enter(hand, held)
        guard = hand.guard
        try:
            if guard is None and not self._middleware and not self._contains_errors:
                return self._call(held.branch, item_text)
            with Nested(self._managers(current, contain=self._contains_errors)):
                if guard is None:
                    return self._call(held.branch, item_text)
                success = interrupts.armed(guard, self._call, held.branch, item_text, guard)
                if time.monotonic() > guard.deadline:
                    raise failures.timed_out(hand.grant.call.options.timeout)
                return success
        except BaseException as error:
            return self.failed(error, hand, held)

    def _call(self, index: int, item_text: str, guard: Guard | None = None) -> Succeeded:
        with self._fork_barrier:
            returned = self._handler(*self._node.arguments(for_attempt(self._state), codec.decode(item_text), index))
        if type(returned) is CoroutineType:  # from behind a synchronous decorator
            if threads.is_green():
                returned.close()
                raise failures.async_on_gevent()
            returned = interrupts.run_coroutine(returned, guard)
        return self._pack(index, returned)

    async def attempt_async(self, hand: Hand, held: Held, item_text: str) -> Outcome:
        """Call an async handler once. Run this as a task of its own."""
        current = self._enter(hand, held)
        with sentry.AttemptScope(hand.attempt_info(held)) if self._uses_sentry else nullcontext():
            try:
                return await self._call_contained(current, held.branch, item_text)
            except BaseException as error:
                if is_a(error, asyncio.CancelledError) and hand.cancelled_by:
                    error = hand.cancelled_by().with_traceback(traceback_of(error))
                return self.failed(error, hand, held)

    async def _call_in_time(self, index: int, item_text: str) -> Succeeded:
        limit = self._grant.call.options.timeout
        started = time.monotonic()
        try:
            async with asyncio.timeout(limit) as timer:
                with self._fork_barrier:
                    returned = self._handler(
                        *self._node.arguments(for_attempt(self._state), codec.decode(item_text), index)
                    )
                    if inspect.isawaitable(returned):
                        returned = await returned
        except TimeoutError as error:
            if timer.expired():
                raise failures.timed_out(limit) from error.__cause__
            raise
        if limit and time.monotonic() > started + limit:  # it blocked the loop, or swallowed the cancellation
            raise failures.timed_out(limit)
        # Outside the time limit, because the slot's thread may be busy with a neighbour.
        return self._pack(index, returned) if _is_plain(returned) else await sync_to_async(self._pack)(index, returned)

    async def _call_contained(self, current: Current, index: int, item_text: str) -> Succeeded:
        """Keeps a database error from breaking a test's transaction. Savepoints nest, so only for one at a time."""
        savepoint, raised = None, None
        if self._contains_errors and self._grant.call.options.per_slot == 1:
            savepoint = Nested([get_backend().contain_errors()])
            await sync_to_async(savepoint.__enter__)()
        try:
            with Nested(self._managers(current, contain=False)):
                success = await self._call_in_time(index, item_text)
        except BaseException as error:
            raised = error
        if savepoint:  # outside the except block, where asgiref would test the exception's truth
            await sync_to_async(savepoint.__exit__)(None, raised, None)
        if raised is not None:
            raise raised
        return success

    def _enter(self, hand: Hand, held: Held) -> Current:
        current = Current(self._info, hand.is_cancelled, held.branch if self._node.fans_out else None, held.attempt)
        running.set(current)
        child_limits.count_attempt()
        return current

    def _pack(self, index: int, returned: Any) -> Succeeded:
        return self._node.pack(index, returned, self._packer, self._grant.definition.positions)

    def _managers(self, current: Current, *, contain: bool) -> Iterator[AbstractContextManager[object]]:
        if contain:
            yield get_backend().contain_errors()
        for factory in self._middleware:
            yield factory(current)

    def failed(self, error: BaseException, hand: Hand, held: Held) -> Outcome:
        with hand.mutex:
            if hand.guard:
                hand.guard.ended = True
        error = original(error)
        self._station.on_error(error)
        if failures.is_fatal(error):
            self.fatal = error
        outcome = failures.outcome_of(error, held.branch, held.deferrals, self._packer)
        if isinstance(outcome, Failed) and not is_a(error, Interrupted) and not hand.timed_out:
            attempt = hand.attempt_info(held)
            self._station.failure_log.record(error, outcome.failure, attempt)
            hand.final_failures += outcome.failure.permanent or attempt.is_last
        return outcome
