"""A message with a ticket has come: lease its range or turn it away, have its task run, and report."""

import contextvars
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import uuid4

from billiard.einfo import ExceptionInfo
from cachetools import TTLCache, cached
from celery import Celery
from celery.exceptions import Ignore
from kombu import serialization

from ... import threads
from ...definition.celery_tasks import may_restart
from ...engine.counting.reports import is_too_large_to_wait, store_report
from ...errors import LimitExceeded, RunNotFound, StatementFailed
from ...records.branches import Outcome, Stored, Succeeded, timing_of
from ...records.ranges import Holder, RangeState, Report
from ...records.runs import StepId
from ...records.tickets import TICKET_HEADER, Ticket
from ...store import RunBusy
from ...transport.task_messages import CARRIED, RecordedMessage
from ..context import WorkerContext
from ..failures.error_outcomes import without_largest_outputs
from ..lease import Lease
from ..slot import clearance
from .delivery import Delivery
from .task_step import TaskStep

# Of a long step's deliveries, one in so many has more messages sent.
_REFILL_EVERY = 200
# A decision reads all of a step's ranges, so in a longer step it is left to a thread that paces itself.
_SHORT_STEP = 100
_QUICK_SECONDS = 0.05  # a task that ends this soon has seldom been overtaken by many
_LONGEST_TASK_ID = 255
_BUSY_SECONDS = 0.05
_UNDER_WAY = frozenset({RangeState.SENT, RangeState.LEASED})


def receive(
    context: WorkerContext, app: Celery, request: dict[str, Any], body: Any, content_type: str, encoding: str
) -> tuple[int, Any, float | None]:
    """Gives what Celery's main process expects of a pool process: whether it failed, the result and the run time."""
    ticket = Ticket.parse(request.pop(TICKET_HEADER))
    accepted = serialization.prepare_accept_content(app.conf.accept_content)
    args, kwargs, more = serialization.loads(body, content_type, encoding, accept=accepted)
    if CARRIED in more:
        carried = RecordedMessage.loads(more[CARRIED])
        inner = carried.as_request() | {TICKET_HEADER: str(ticket), "hostname": request.get("hostname")}
        return receive(context, app, inner, carried.body, *carried.encoding)
    request |= {"is_eager": False, **more}
    task, traced = app.tasks[request["task"]], None
    with suppress(RunNotFound):  # it has been pruned
        traced = _lease_and_run(context, ticket, task, request, list(args), kwargs)
    if traced is None:
        try:
            raise Ignore
        except Ignore:
            return 1, ExceptionInfo(internal=True), None
    return (1, traced.retval, traced.runtime) if traced.info else (0, traced.retstr, traced.runtime)


def _lease_and_run(
    context: WorkerContext, ticket: Ticket, task: Any, request: dict[str, Any], args: list[Any], kwargs: dict[str, Any]
) -> Any:
    store, holder = context.engine.store, Holder(uuid4().hex, request["id"][:_LONGEST_TASK_ID], context.holder)
    take = partial(store.write_unlocked, lambda db: db.take_sent(ticket, holder, is_last_attempt=not may_restart(task)))
    if not (taken := context.patiently(take)).ranges:
        return None
    step = _task_step(context, ticket.step_id, taken.generation)
    lease = Lease(step.assignment, taken.ranges[0])
    delivery, outcomes = Delivery(context, step, lease, task), list[Outcome]()
    context.hold(lease)
    try:
        is_cleared = _wait_for_start(context, lease)
        if lease.booking or ticket.number % _REFILL_EVERY == _REFILL_EVERY - 1:
            context.process_soon(*ticket.step_id)
        began = time.time()
        if is_cleared:
            outcomes = contextvars.copy_context().run(delivery.run, request, args, kwargs)
        _report(context, lease, lease.report(*outcomes, timings={ticket.branch: timing_of(began, time.time())}))
    finally:
        context.release(lease)
    may_be_last = taken.ranges_behind < _SHORT_STEP or time.time() > began + _QUICK_SECONDS
    _see_to_decision(context, lease, outcomes, may_be_last=may_be_last)
    return delivery.traced


@cached(TTLCache(64, ttl=60), lock=threads.new_lock())
def _task_step(context: WorkerContext, step_id: StepId, generation: str | None) -> TaskStep:
    """A step has a new generation once its options have changed."""
    return TaskStep(context, step_id)


def _wait_for_start(context: WorkerContext, lease: Lease) -> bool:
    """False if its rate limit has no start for it soon."""
    if clearance.interval(context, lease) is None:
        return True
    if not (clearance.may_start(context, [lease]) and lease.booking):
        return False
    time.sleep(max(lease.booking.seconds_until(0), 0))
    return not lease.booking.is_missed(0)


def _report(context: WorkerContext, lease: Lease, report: Report) -> None:
    run, spec, engine = lease.assignment.run, lease.assignment.spec, context.engine

    def send(report: Report) -> None:
        if not is_too_large_to_wait(spec, report):
            engine.store.write_unlocked(lambda db: store_report(db, run.family, spec, lease.range, report, offer=False))
            return
        while True:
            with suppress(RunBusy):
                engine.decide(*lease.range.step_id, report=report)
                return
            time.sleep(_BUSY_SECONDS)

    clearance.hold_back_rate_limit(context, [(lease, report)])
    try:
        context.patiently(partial(send, report))
    except (StatementFailed, LimitExceeded) as error:
        if (lighter := without_largest_outputs([(lease, report)], error)) is None:
            raise
        context.patiently(partial(send, lighter[0][1]))


def _see_to_decision(context: WorkerContext, lease: Lease, outcomes: Sequence[Outcome], *, may_be_last: bool) -> None:
    """A success among many can wait for the sweep. Anything else may end the step, or let another message go."""
    step, spec, options = lease.assignment.step, lease.assignment.spec, lease.call.options
    is_success = any(type(outcome) in (Succeeded, Stored) for outcome in outcomes)
    is_limited = options.max_concurrency or options.start_interval or options.hold_while
    if not (is_limited or spec.rule.is_race or step.total == 1) and (is_success or step.total > _SHORT_STEP):
        if not is_success:
            context.process_soon(*step.id)
            return
        if not may_be_last or not _UNDER_WAY.isdisjoint(
            context.read(lambda reader: reader.range_summary(step.id)).states
        ):
            return
    if not context.patiently(partial(context.engine.process, *step.id)):
        context.process_soon(*step.id)
