"""One run of a task that has leased its range, and what its end means for the branch."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from celery import states
from celery.exceptions import Ignore, Reject, Retry

from ...definition.celery_tasks import BODY, HIDDEN_ARGUMENTS, NOTICE, RELAY_TASK, RUN_TASK, may_restart
from ...engine import nesting
from ...engine.dispatch import NewRun
from ...engine.transaction import RunTransaction
from ...errors import PermanentError
from ...records.branches import AttemptInfo, Continued, Deferred, Outcome
from ...records.runs import Run
from ...transport.recording import Recorder, check_followable
from ...transport.task_messages import FILLS_HEADER, RecordedMessage
from ...values.packing import Packer
from ..attempt.current import running
from ..attempt.invocations import outcomes_of_missing
from ..attempt.middleware import Nested
from ..context import WorkerContext
from ..failures import error_outcomes, sentry
from ..lease import Lease
from .task_step import RowGone, TaskStep
from .tracing import Trace


class Delivery:
    """Owns what a task has asked for while it ran: a next message, or a child run."""

    def __init__(self, context: WorkerContext, step: TaskStep, lease: Lease, task: Any) -> None:
        self.step = step
        self.traced: Any = None  # what Celery's tracer gave, if it got that far
        self.is_handed_off = False  # to a child run, which has ended its lease
        self._context = context
        self._lease = lease
        self._task = task
        self._is_handler = not lease.call.handler.is_recorded
        (self.attempt,) = lease.range.attempts
        self._next: RecordedMessage | None = None
        self._filled: list[Any] = []  # the placeholder that the message had, and what has taken its place
        self._middleware: Nested | None = None
        self._own_error: BaseException | None = None  # of a middleware

    def run(self, request: dict[str, Any], args: list[Any], kwargs: dict[str, Any]) -> list[Outcome]:
        """Call it in a copy of the thread's context. With no outcome, the branch is handed back."""
        index, attempt, outcomes = self.attempt.branch, self.attempt, list[Outcome]()
        shown = index if self._lease.assignment.spec.fans_out else None
        self._current = self.step.currents.make(
            lambda: self._lease.cancelled, shown, [index], attempt.number, attempt.deferrals
        )
        running.set(self._current)
        _current.set(self)
        with ExitStack() as observers:
            if self.step.observer:
                observers.enter_context(self.step.observer.observing(self._info(), outcomes))
            if sentry.is_active():
                observers.enter_context(sentry.attempt_scope(self._info()))
            try:
                outcomes += self._outcomes(request, args, kwargs)
            except RowGone as gone:
                keys, read = {attempt: gone.key}, self._context.read
                outcomes += outcomes_of_missing(
                    self._lease, gone.rows, keys, read, lambda error, _: self._failure(error, is_news=True)
                )
            except Exception as error:
                outcomes.append(self._failure(error, is_news=True))
        return outcomes

    def _outcomes(self, request: dict[str, Any], args: list[Any], kwargs: dict[str, Any]) -> list[Outcome]:
        index = self.attempt.branch
        if request.pop(FILLS_HEADER, False):
            with self._nested_middleware():
                self._filled = [args[0], self.step.first_argument(index)]
            args[0] = self._filled[1]
        hides_result = self._is_handler or self._task.name in (RELAY_TASK, RUN_TASK)
        trace = Trace(request, self._start, self.go_on, self._leave_middleware, self._will_run_again, hides_result)
        internal_error = None
        try:
            self.traced = trace.run(self._task, args, kwargs, self._context)
        except Exception as raised:  # as when the result backend is down, which must not undo the task's work
            internal_error = raised
        error = self._own_error or trace.error
        if self.is_handed_off:
            return []
        if self._next and not self._own_error:
            if self._next.headers["retries"] > request["retries"] and not isinstance(error, Retry):
                error = Retry("The task asked to be retried.")  # with throw=False, or it has caught that
            failure = error_outcomes.described(error.exc or error) if isinstance(error, Retry) else None
            return [Continued(index, self._next.dumps(), self._next.seconds_until_due(time.time()), failure)]
        if self._lease.call.handler.method == NOTICE and trace.state == states.IGNORED:
            return [self.step.success(index, None)]
        if error:
            return [self._failure(error, is_news=error is self._own_error)]
        if trace.state != states.SUCCESS or trace.has_chain:
            raise internal_error or PermanentError(
                "Celery could not start the task, or send the next. Its log says why."
            )
        return [self.step.success(index, trace.returned)]

    def _failure(self, error: BaseException, *, is_news: bool) -> Outcome:
        """Celery has logged what the task has raised, and given that to Sentry."""
        index = self.attempt.branch
        self._context.on_handler_error(error)
        if isinstance(error, Reject) and error.requeue:  # type: ignore[attr-defined]
            return Deferred(index, 0)
        if isinstance(error, Ignore | Reject | Retry):
            error = PermanentError(f"The task raised {type(error).__name__}, so its branch has no result.")
        retry_on = self._lease.call.options.retry_on
        outcome = error_outcomes.outcome_of(error, index, self.attempt.deferrals, self.step.packer, retry_on)
        if is_news and not isinstance(outcome, Deferred):
            self._context.failure_log.record(error, outcome.failure, self._info())
        return outcome

    def _will_run_again(self, error: BaseException) -> bool:
        """If so, Celery must take it for a retry, and neither fail the result nor call the errbacks."""
        attempt, options = self.attempt, self._lease.call.options
        outcome = error_outcomes.outcome_of(error, attempt.branch, attempt.deferrals, retry_on=options.retry_on)
        has_attempts = may_restart(self._task) and attempt.number < options.max_attempts + self._task.request.retries
        return isinstance(outcome, Deferred) or (has_attempts and not outcome.failure.permanent)

    def _info(self) -> AttemptInfo:
        run, step, attempt = self._lease.assignment.run, self._lease.assignment.step, self.attempt
        most = max(self._lease.call.options.max_attempts, attempt.number)
        return AttemptInfo(run.id, run.name, step.name, attempt.branch, attempt.number, most)

    def _nested_middleware(self) -> Nested:
        return Nested(factory(self._current) for factory in self.step.middleware())

    def _start(self) -> None:
        if self._filled and self._is_handler and self._task.app.conf.result_extended:
            # The result backend stores these, and cannot serialize a row or a typed item.
            self._task.request.args = [self._filled[0], *self._task.request.args[1:]]
        self._enter_middleware()

    def _enter_middleware(self) -> None:
        middleware = self._nested_middleware()
        try:
            middleware.__enter__()
        except Exception as error:
            self._own_error = error
            raise
        self._middleware = middleware

    def _leave_middleware(self, error: BaseException | None) -> None:
        middleware, self._middleware = self._middleware, None
        try:
            if middleware:
                middleware.__exit__(None, error, None)
        except Exception as raised:
            self._own_error = raised

    def go_on(self, signature: Any, args: Any = None, kwargs: Any = None, **options: Any) -> None:
        """Make this call the branch's next message. After a retry, that is the one that counts."""
        if self._next:
            return
        if self._lease.call.handler.method != BODY:
            check_followable(signature)
        recorder = Recorder(self._task.app, self._lease.call.options.route)
        options |= HIDDEN_ARGUMENTS if self._is_handler else {}
        own = [*(args or ()), *signature.args]
        is_retry = self._is_handler and (signature.task, signature.id) == (self._task.name, self._task.request.id)
        if is_retry and own and any(own[0] is first for first in self._filled):  # a row, or a typed item
            emptied = signature.replace(args=own[1:])
            self._next = recorder.record_with_placeholder(emptied, self._filled[0], options, is_sent_later=False)
        else:
            self._next = recorder.record(signature, args or (), kwargs, options)

    def go_on_at_once(self, signature: Any, args: Any = None, kwargs: Any = None, **options: Any) -> None:
        """For a relay, whose call there is no other place to make."""
        recorder = Recorder(self._task.app, self._lease.call.options.route)
        self._next = recorder.record_task(signature, args or (), kwargs, options)
        if self._next is None:
            raise PermanentError(f"The apply_async of {signature.task} has sent no message, as it may for a duplicate.")

    def earlier_child(self, call_id: str) -> Run | None:
        run = self._lease.assignment.run
        return self._context.read(lambda reader: nesting.earlier_child(reader, run, self._lease.range, call_id))

    def start_child(self, call_id: str, make: Callable[[Packer], NewRun]) -> None:
        """If the step has been paused meanwhile, this task is sent again later."""
        new = make(replace(self.step.packer, state={}))
        self._hand_off(partial(nesting.start_child, leased=self._lease.range, call_id=call_id, new=new))
        self.is_handed_off = True

    def resume_child(self, child: Run) -> bool:
        self.is_handed_off = self._hand_off(partial(nesting.resume_child, leased=self._lease.range, child=child))
        return self.is_handed_off

    def _hand_off(self, action: Callable[[RunTransaction], bool]) -> bool:
        return self._context.patiently(partial(self._context.engine.steer, self._lease.range.run_id, action))


_current: ContextVar[Delivery | None] = ContextVar("queuety_delivery", default=None)


def delivery_of(task: Any) -> Delivery | None:
    """The one that is running this task now, if the task is a branch."""
    found = _current.get()
    return found if found and found._task.name == task.name and not task.request.is_eager else None
