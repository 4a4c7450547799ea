"""What a branch task does with the slot that Celery gives it: take a range, run it, report it, and again."""

import logging
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain

from ... import threads
from ...backend import ConnectionCare
from ...engine.flow import stopping
from ...errors import RunNotFound, StatementFailed, UnreadableRun
from ...records.ranges import RangeKind, Report
from ...transport.messages import WakeUp
from ..attempt.async_handler_call import AsyncHandlerCall
from ..attempt.event_loop import no_running_loop
from ..attempt.handler_call import HandlerCall
from ..attempt.handler_loading import HandlerMissing, runs_on_loop
from ..attempt.invocations import Invocation
from ..context import WorkerContext
from ..lease import Lease
from .async_executor import AsyncExecutor, Start
from .run_client import RunClient
from .slices import Slice
from .sync_executor import SyncExecutor

logger = logging.getLogger("queuety")


class Slot:
    """One Celery task's time in a worker's pool. It works on one run for one slice."""

    _care: ConnectionCare  # once it has work

    def __init__(self, context: WorkerContext, wake_up: WakeUp, task_id: str, slice_: Slice) -> None:
        self._context = context
        self._run_id = wake_up.run_id
        self._slice = slice_
        self._client = RunClient(context, wake_up, task_id, slice_)
        self._calls: dict[RangeKind | None, HandlerCall] = {}  # the latest for reads, for checks and for branches
        self._executor: SyncExecutor | None = None

    def work(self) -> bool:
        """Say whether there was anything to do."""
        found_work = False
        try:
            with no_running_loop():
                leases = self._client.report_and_take()
                if found_work := bool(leases):
                    with self._context.connection_care() as self._care:
                        while leases:
                            leases = self._run(leases)
        except RunNotFound:  # pruned since the message was sent
            pass
        except (UnreadableRun, StatementFailed) as error:
            self._context.on_engine_error(self._run_id, error)
        finally:
            self._give_up_leases()
        if self._slice.fatal is not None:
            raise self._slice.fatal
        if threads.is_exiting():  # the exception that was to end this process has been caught
            raise SystemExit(1)
        return found_work

    def _run(self, leases: list[Lease]) -> list[Lease]:
        """Run some leases, and give the next."""
        client = self._client
        first, *others = sorted(leases, key=lambda lease: not lease.range.has_branches)
        try:
            call = self._call_for(first)
        except HandlerMissing as missing:
            self._report_missing([first, *others], missing)
            return []
        if isinstance(call, AsyncHandlerCall):
            beside = [lease for lease in others if call.serves(lease) or not lease.range.has_branches]
            client.hand_back([lease for lease in others if lease not in beside])
            executor = AsyncExecutor(client, self._care, self._slice, self._prepare_async, self._run_aside)
            return executor.run([first, *beside])
        client.hand_back(others)
        report = self._run_plain(first, call, client.clear_to_start)
        # The answer of a slow check would be stale by the time that a wake-up had got through a long queue.
        with self._slice.without_yielding() if first.range.is_check else nullcontext():
            return client.report_and_take([(first, report)])

    def _call_for(self, lease: Lease) -> HandlerCall:
        call = self._calls.get(purpose := None if lease.range.has_branches else lease.range.kind)
        if call is None or not call.serves(lease):
            kind = AsyncHandlerCall if runs_on_loop(lease) else HandlerCall
            call = self._calls[purpose] = kind(self._context, lease, self._care, self._slice.abort)
        return call

    def _invocations(self, call: HandlerCall, lease: Lease) -> Iterator[Invocation]:
        if lease.call.options.cost_limit:
            SyncExecutor(self._context, call, lease, self._slice).weigh()
        return call.invocations(lease)

    def _run_plain(self, lease: Lease, call: HandlerCall, is_cleared: Callable[[list[Lease]], bool]) -> Report:
        invocations = self._invocations(call, lease)
        first = next(invocations, None)  # it may read items, for which a booked start has no time left
        if not (first and is_cleared([lease])):
            return lease.report()
        self._executor = SyncExecutor(self._context, call, lease, self._slice)
        self._executor.run(chain([first], invocations))
        return self._executor.final_report()

    def _prepare_async(self, lease: Lease) -> Start | None:
        call = self._call_beside_others(lease)
        if isinstance(call, AsyncHandlerCall) and (invocation := next(self._invocations(call, lease), None)):
            return partial(call.attempt_async, invocation)
        return None

    def _run_aside(self, lease: Lease) -> Report:
        call = self._call_beside_others(lease)
        return self._run_plain(lease, call, bool) if call else lease.report()  # it was cleared with the branches

    def _call_beside_others(self, lease: Lease) -> HandlerCall | None:
        try:
            return self._call_for(lease)
        except HandlerMissing:  # a slot that takes the range by itself will say so
            self._slice.closed = True
            return None

    def _report_missing(self, leases: list[Lease], missing: HandlerMissing) -> None:
        run, step = leases[0].assignment.run, leases[0].assignment.step
        logger.warning("Run %s (%s), step %s: %s.", run.id, run.name, step.name, missing, exc_info=missing.__cause__)
        patience = self._context.missing_handler_patience
        self._client.hand_back(
            leases, partial(stopping.handler_missing, number=step.number, problem=str(missing), patience=patience)
        )

    def _give_up_leases(self) -> None:
        """After an exception in our own code, such as KeyboardInterrupt. What cannot be reported is left to run out."""
        client, executor = self._client, self._executor
        if not client.leases:
            return
        self._slice.closed = True
        try:
            with suppress(Exception):
                if executor and executor.lease in client.leases:
                    client.report_and_take([(executor.lease, executor.final_report())])
                if not isinstance(self._calls.get(None), AsyncHandlerCall):  # else some may still be running
                    client.hand_back(list(client.leases))
        finally:
            for lease in client.leases:
                self._context.release(lease)
