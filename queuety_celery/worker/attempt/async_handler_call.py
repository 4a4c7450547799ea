"""One step's async handler, ready to be awaited on the process's event loop."""

import asyncio
import inspect
import time
from collections.abc import Callable, Sequence
from typing import Any

from asgiref.sync import sync_to_async

from ...records.branches import Outcome
from ...values.state import for_attempt
from ..failures import error_outcomes
from ..failures.exception_reading import is_a, traceback_of
from .handler_call import HandlerCall
from .invocations import Invocation
from .middleware import Nested

_SCALARS = frozenset({type(None), bool, int, float, str})


def _is_plain(value: Any, depth: int = 4) -> bool:
    """Whether encoding it is sure to run no code of the user's, such as a lazy queryset."""
    if type(value) in _SCALARS:
        return True
    if not depth or type(value) not in (dict, list, tuple) or len(value) > 100:
        return False
    return all(_is_plain(part, depth - 1) for part in (value.values() if type(value) is dict else value))


class AsyncHandlerCall(HandlerCall):
    """Makes attempts that run side by side on the loop. What may make a query is sent to the slot's thread."""

    async def attempt_async(
        self,
        invocation: Invocation,
        is_cancelled: Callable[[], bool],
        cancelled_by: Callable[[], type[BaseException] | None],
    ) -> Sequence[Outcome]:
        """Call an async handler once. Run this as a task of its own."""
        self._enter(invocation, is_cancelled)
        with self._reported(invocation) as outcomes:
            try:
                outcomes += await self._call_in_savepoint(invocation)
            except BaseException as error:
                if is_a(error, asyncio.CancelledError) and (reason := cancelled_by()):
                    error = reason().with_traceback(traceback_of(error))
                outcomes += self.failed(error, invocation)
        return outcomes

    async def _call_in_savepoint(self, invocation: Invocation) -> Sequence[Outcome]:
        savepoint, raised = None, None
        if self._savepoint and self._call.options.per_slot == 1:  # savepoints nest, so only one at a time
            savepoint = Nested([self._savepoint()])
            await sync_to_async(savepoint.__enter__)()
        try:
            with Nested(self._managers(None)):
                outcomes = await self._call_in_time(invocation)
        except BaseException as error:
            raised = error
        if savepoint:  # outside the except block, where asgiref would test the exception's truth
            await sync_to_async(savepoint.__exit__)(None, raised, None)
        if raised is not None:
            raise raised
        return outcomes

    async def _call_in_time(self, invocation: Invocation) -> Sequence[Outcome]:
        state = for_attempt(self._state)
        if invocation.needs_rows:
            await sync_to_async(invocation.load)(state)
        limit, started = self._call.options.timeout, time.monotonic()
        try:
            async with asyncio.timeout(limit) as timer:
                with self._fork_barrier:
                    returned = invocation.invoke(state)
                    if inspect.isawaitable(returned):
                        returned = await returned
        except TimeoutError as error:
            if timer.expired():
                raise error_outcomes.timed_out(limit) from error.__cause__
            raise
        if limit and time.monotonic() > started + limit:  # it blocked the loop, or swallowed the cancellation
            raise error_outcomes.timed_out(limit)
        # Outside the time limit, because the slot's thread may be busy with a neighbour.
        return (
            invocation.outcomes(returned) if _is_plain(returned) else await sync_to_async(invocation.outcomes)(returned)
        )
