"""Sending the Celery tasks that are branches. Each message has a range, which its first delivery leases.

So a cap, a pause, a lost worker and a second delivery need nothing of their own.
"""

from collections.abc import Callable
from dataclasses import replace
from uuid import uuid4

from ...definition.celery_tasks import BODY, NOTICE
from ...definition.options import Options
from ...records.branches import Attempt, BlockReason
from ...records.ranges import Range, RangeKind, RangeState
from ...records.runs import StepRun
from ...records.tickets import TICKET_HEADER, Ticket
from ...records.values import SourceItems
from ...transport.broker import celery_app
from ...transport.routing import queue_name
from ...transport.task_messages import RecordedMessage
from ...values import pages
from ..counting.tally import Tally
from ..transaction import RunTransaction
from . import ranges
from .budget import Budget
from .cutting import SMALL_FAN_OUT, Cutter, next_attempt

# The most messages that a step has on their way, and that one transaction sends.
WINDOW = 1000
_PER_TRANSACTION = 500
# These can run on any of the project's workers.
_OUR_TASKS = ("queuety.", "celery.accumulate")


class Messages:
    """Owns, for one transaction, the pages of a step's recorded messages and what is known of their queues."""

    def __init__(self, txn: RunTransaction, step: StepRun) -> None:
        self._txn = txn
        self._step = step
        self._spec = txn.spec_of(step)
        self._app = celery_app()
        self._lists: dict[str, Callable[[int], str]] = {}
        self._has_older_worker: dict[str | None, bool] = {}

    def _recorded(self, digest: str | None, index: int) -> RecordedMessage:
        assert digest
        if digest not in self._lists:
            txn = self._txn
            self._lists[digest] = pages.item_texts(lambda query: query(txn.db), txn.run.family, SourceItems(digest))
        return RecordedMessage.loads(self._lists[digest](index))

    def of_branch(self, index: int, stored: str | None) -> RecordedMessage:
        """`stored` is the message in the branch's row."""
        handler = self._spec.call(index).handler
        message = RecordedMessage.loads(stored) if stored else self._recorded(handler.bound, index)
        if handler.method == BODY and not stored:
            return self._sent_by_a_member(message)
        return message.as_notice() if handler.method == NOTICE else message

    def _sent_by_a_member(self, body: RecordedMessage) -> RecordedMessage:
        """In Celery the last member to end sends the body, and so is its parent."""
        header = self._txn.step_numbered(1)
        last = header.total - 1 if header.succeeded == header.total else header.winner or 0
        for row in self._txn.db.branches_at(header, [last] if header.succeeded else (), cut=1):
            has_no_root = body.headers["root_id"] == body.headers["id"]
            root_id = self._recorded(self._txn.spec_of(header).call(0).handler.bound, last).headers["root_id"]
            return body.with_headers(parent_id=row.task_id, root_id=root_id if has_no_root else body.headers["root_id"])
        return body

    def stored_for(self, indexes: list[int]) -> dict[int, str | None]:
        return {row.index: row.message for row in self._txn.db.branches_at(self._step, indexes)}

    def as_due(self, message: RecordedMessage, attempt: Attempt) -> RecordedMessage:
        """With what has changed since it was recorded: the time, the step's options, and a Retry."""
        options, headers = self._spec.call_options(attempt.branch), dict[str, object]()
        if options.route != message.step_route:
            message = message.to_queue(self._app, options.queue) if options.queue else message
            if options.priority is not None:
                message = replace(message, options=message.options | {"priority": options.priority})
        hard, soft = message.headers["timelimit"]
        headers["timelimit"] = [options.timeout or hard, options.soft_timeout or soft]
        headers["retries"] = min(message.headers["retries"], attempt.number - 1)
        if message.seconds_until_due(self._txn.now):
            headers["eta"] = None
        return self.on_a_live_queue(message.with_headers(**headers))

    def on_a_live_queue(self, message: RecordedMessage) -> RecordedMessage:
        """A task of ours must not wait for a queue that the project may never consume, such as the default one."""
        db = self._txn.db
        if not message.task.startswith(_OUR_TASKS) or db.has_worker(message.queue):
            return message
        first = self._txn.definition.steps[0]
        queues = [queue_name(self._app, options.route) for options in (*first.all_options, Options())]
        if first.is_recorded and self._txn.step_numbered(1).total:
            queues.append(self._recorded(first.call(0).handler.bound, 0).queue)
        return next((message.to_queue(self._app, name) for name in queues if name and db.has_worker(name)), message)

    def send(self, message: RecordedMessage, range_: Range) -> None:
        txn, queue = self._txn, message.queue
        if txn.enforces_limits and queue not in self._has_older_worker:
            self._has_older_worker[queue] = txn.db.has_older_worker(queue)
        if self._has_older_worker.get(queue):
            message = message.in_wake_up(self._app, range_.run_id)
        ticket = Ticket(*range_.step_id, range_.number, range_.first, range_.token or "")
        txn.effects.task_messages.append(message.with_headers(**{TICKET_HEADER: str(ticket)}))


class Outbox(Cutter):
    """Sends the current step's messages that are due. A handler's are first recorded by slots, in other ranges."""

    knows_range_size = True

    def __init__(self, txn: RunTransaction) -> None:
        super().__init__(txn)
        self.is_backed_up = False  # if so, slots need record no more messages for now
        self._messages = Messages(txn, txn.step)
        txn.update_flow(hands_off=True)

    def offers_wanted(self) -> int:
        return 0

    def cut(self, budget: Budget) -> None:
        txn, step, sent = self._txn, self._step, len(self._txn.ranges_in(RangeState.SENT))
        window = WINDOW
        if txn.spec.hold_while:  # its check queues behind the messages
            self._add_check()
            window = min(len(txn.ranges_in(RangeState.LEASED)) + SMALL_FAN_OUT, WINDOW)
        # A task books its start only when it is delivered.
        limits = window - sent, budget.starts - sent, budget.places(ranges.places_in_use(txn))
        room, has_message = int(max(min(_PER_TRANSACTION, *limits), 0)), None if txn.spec.is_recorded else True
        rows = txn.db.due_branches(step, txn.now, room + 1, has_message=has_message) if txn.has_due_rows else []
        self.is_backed_up, rows = len(rows) > room, rows[:room]
        if txn.spec.has_several_handlers:
            rows = [row for row in rows if not self._waits_for_own_rate(row.index)]
        for attempt, row in zip(self._dequeue(list(map(next_attempt, rows))), rows, strict=True):
            self._send(attempt, self._messages.of_branch(row.index, row.message))
        if txn.spec.is_recorded:
            self._send_fresh(room - len(rows))

    def _send_fresh(self, room: int) -> None:
        """One with a countdown waits in its row, where it takes no place and no worker's memory."""
        txn, step, tally = self._txn, self._step, Tally(self._txn, self._step)
        for _ in range(_PER_TRANSACTION):
            if not (room and step.uncut):
                break
            (index,) = step.take_from_cursor(1)
            message = self._messages.of_branch(index, None)
            if seconds := message.seconds_until_due(txn.now):
                tally.queue(Attempt(index, 0), seconds, BlockReason.DELAY)
            else:
                self._send(Attempt(index), message)
                room -= 1
        tally.save()
        if room and step.uncut:
            txn.look_again_at = txn.now

    def _send(self, attempt: Attempt, message: RecordedMessage) -> None:
        message = self._messages.as_due(message, attempt)
        kind, listed = (RangeKind.LISTED, (attempt,)) if attempt.has_row else (RangeKind.FRESH, ())
        range_ = self._add(kind, attempt.branch, 1, listed)
        range_.state, range_.is_message, range_.token, range_.route = RangeState.SENT, True, uuid4().hex, message.route
        # The retries that a task asks for are limited by its own `max_retries`, and so come on top.
        range_.max_attempts = self._txn.spec.call_options(attempt.branch).max_attempts + message.headers["retries"]
        self._messages.send(message, range_)

    def resend(self, route: str | None) -> None:
        """Send copies of the messages on this route, or on all. Whichever is delivered first is the one that runs."""
        txn, app = self._txn, celery_app()
        # Whatever else consumes a queue would run every copy.
        lost = [
            range_
            for range_ in txn.ranges_in(RangeState.SENT)
            if route in (None, range_.route)
            if not txn.enforces_limits or txn.db.has_worker(queue_name(app, range_.route))
        ]
        stored = self._messages.stored_for([range_.first for range_ in lost if range_.listed])
        for range_ in lost:
            message = self._messages.of_branch(range_.first, stored.get(range_.first))
            self._messages.send(self._messages.as_due(message, range_.attempts[0]), range_)


def report_lost_tasks(txn: RunTransaction) -> None:
    """Celery never hears of a task whose whole worker has died, so its errbacks and its result would wait for ever."""
    for step, index in txn.lost_tasks:
        messages = Messages(txn, step)
        notice = messages.of_branch(index, messages.stored_for([index]).get(index)).as_notice()
        txn.effects.task_messages.append(messages.on_a_live_queue(notice))
