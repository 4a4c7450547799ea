"""What our own tasks do in a branch: make a call that could not be recorded, nest a run, or fail in a task's place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from billiard.exceptions import WorkerLostError
from celery.exceptions import ChordError, Ignore
from celery.result import allow_join_result

from ..definition.celery_tasks import RELAY_TASK
from ..errors import WorkflowCancelled, WorkflowFailed
from ..records.runs import Run, RunStatus
from ..transport import headers
from ..transport.recording import send_head
from ..transport.task_messages import FAILS_HEADER
from ..worker.attempt.current import current
from ..worker.delivery.delivery import Delivery, delivery_of
from ..worker.delivery.results import RESULT, as_returned, results_in
from .continuation import fail_signature
from .signatures import as_durable


def through_child(delivery: Delivery, call_id: str, start: Callable[[], object]) -> Run:
    """The child run for this call, once it has completed. Until then this raises, and the task comes again later."""
    child = delivery.earlier_child(call_id)
    if child and child.status is RunStatus.COMPLETED:
        return child
    # Otherwise it is a Retry that has sent the task.
    if child and child.status.finished and delivery.attempt.deferrals:
        raise (
            WorkflowFailed(child.id, child.error or "")
            if child.status is RunStatus.FAILED
            else WorkflowCancelled(child.id)
        )
    if not (child and delivery.resume_child(child)):
        start()
    raise Ignore


@contextmanager
def _as_its_sender(task: Any) -> Iterator[None]:
    """Celery takes a message's parent and root from the running task, and a relay is no part of the canvas."""
    request = task.request
    task.push_request(vars(request), id=request.parent_id, root_id=request.parent_id and request.root_id)
    try:
        yield
    finally:
        task.pop_request()


def relay(task: Any, args: Sequence[Any], signature: Any, kwargs: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    app, request, delivery = task.app, task.request, delivery_of(task)
    signature = app.signature(signature)
    assert delivery
    if app.conf.task_always_eager:
        with allow_join_result():
            return signature.apply(args, kwargs, **{**options, "throw": False}).get()

    def send(head: Any, *given: Any, **named: Any) -> None:
        if head.subtask_type:
            durable = as_durable(head)
            durable.start = lambda fan_out: delivery.start_child(request.id, fan_out.new_run)
            durable.apply_async(*given, **named)
        else:
            delivery.go_on_at_once(head, *given, **named)

    def start() -> None:
        try:
            with headers.inherited(request.headers, signature), _as_its_sender(task):
                send_head(signature, args, kwargs, options, send)
        except Exception as error:  # or whoever waits for its result would wait for ever
            fail_signature(app, signature.clone(**options), error)
            raise

    state = delivery.step.state_of(through_child(delivery, request.id, start))
    return as_returned(app, state[RESULT]) if RESULT in state else results_in(app, state)


def fail_in_place(task: Any, keywords: Mapping[str, Any]) -> None:
    """The message is another task's, so it is that one's result that fails, and its errbacks that are called."""
    request = task.request
    request.task = request.get(FAILS_HEADER)
    if delivery_of(task) is None:
        error: Exception = WorkerLostError("The worker that ran the task has died or fallen silent.")
    else:
        error = ChordError(str(WorkflowFailed(current().run_id, current().error or "")))
    if request.task == RELAY_TASK:
        fail_signature(task.app, task.app.signature(keywords["signature"]).clone(**keywords["options"]), error)
    task.backend.mark_as_failure(request.id, error, request=request)
    raise Ignore
