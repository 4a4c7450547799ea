"""What a branch task does with the slot that Celery gives it: take a range, run it, report it, and again."""

import logging
import math
from contextlib import suppress
from functools import partial

from .. import threads
from ..backend import ConnectionCare
from ..engine import stopping
from ..errors import RunNotFound, StatementFailed, UnreadableRun
from ..transport.messages import WakeUp
from .async_executor import AsyncExecutor
from .context import WorkerContext
from .event_loop import no_running_loop
from .handler_call import HandlerCall, HandlerMissing
from .lease import Lease
from .run_client import RunClient
from .sync_executor import SyncExecutor

logger = logging.getLogger("queuety")


class Slot:
    """One Celery task's time in a worker's pool. It works on one run, for one slice."""

    def __init__(self, context: WorkerContext, wake_up: WakeUp, task_id: str, time_limit: float = math.inf) -> None:
        self._context = context
        self._run_id = wake_up.run_id
        self._slice = context.new_slice(wake_up.run_id, time_limit)
        self._client = RunClient(context, wake_up, task_id, self._slice)
        self._call: HandlerCall | None = None
        self._executor: SyncExecutor | None = None

    def work(self) -> bool:
        """Say whether there was anything to do."""
        found_work = False
        try:
            with no_running_loop():
                leases = self._client.report_and_take()
                if found_work := bool(leases):
                    with self._context.connection_care() as care:
                        while leases:
                            leases = self._run(leases, care)
        except RunNotFound:  # pruned since the message was sent
            pass
        except (UnreadableRun, StatementFailed) as error:
            self._context.on_engine_error(self._run_id, error)
        finally:
            self._give_up_leases()
        if self._call and self._call.fatal is not None:
            raise self._call.fatal
        if threads.is_exiting():  # the exception that was to end this process has been caught
            raise SystemExit(1)
        return found_work

    def _run(self, leases: list[Lease], care: ConnectionCare) -> list[Lease]:
        """Run some leases, and give the next."""
        client, first = self._client, leases[0]
        try:
            if self._call is None or not self._call.serves(first):
                self._call = HandlerCall(self._context, first, care)
        except HandlerMissing as missing:
            self._report_missing(leases, missing)
            return []
        call = self._call
        usable = [lease for lease in leases if call.serves(lease)] if call.is_async else leases[:1]
        if len(usable) < len(leases):
            client.hand_back([lease for lease in leases if lease not in usable])
        call.item_text(first.range.first)
        if not client.clear_to_start(usable):
            return client.report_and_take([(lease, lease.report()) for lease in usable])
        if call.is_async:
            return AsyncExecutor(client, call, self._slice).run(usable)
        self._executor = SyncExecutor(self._context, call, first)
        self._slice.note_batch(self._executor.run())
        self._slice.closed |= call.fatal is not None
        return client.report_and_take([(first, self._executor.final_report())])

    def _report_missing(self, leases: list[Lease], missing: HandlerMissing) -> None:
        run, step = leases[0].assignment.run, leases[0].assignment.step
        logger.warning("Run %s (%s), step %s: %s.", run.id, run.name, step.name, missing, exc_info=missing.__cause__)
        patience = self._context.missing_handler_patience
        self._client.report_missing_handler(
            leases, partial(stopping.handler_missing, number=step.number, problem=str(missing), patience=patience)
        )

    def _give_up_leases(self) -> None:
        """After an exception in our own code, such as a shutdown raises. What cannot be reported is left to run out."""
        client, executor = self._client, self._executor
        if not client.leases:
            return
        self._slice.closed = True
        try:
            with suppress(Exception):
                if executor and executor.lease in client.leases:
                    client.report_and_take([(executor.lease, executor.final_report())])
                if not (self._call and self._call.is_async):  # else some may still be running
                    client.hand_back(list(client.leases))
        finally:
            for lease in client.leases:
                self._context.release(lease)
