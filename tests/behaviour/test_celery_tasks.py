"""Tasks and chords without workers: what is refused, eager mode, `drain()`, and `retry_on`."""

import pytest
from celery import chain, current_app, group, signature
from celery.exceptions import ChordError

from django_queuety.models import WorkflowRun
from django_queuety.testing import drain
from queuety_celery import (
    DefinitionError,
    InvalidTransition,
    UnstorableValue,
    UsageError,
    chord,
    retry_failed,
    retry_workflow,
    skip_branches,
    update_workflow,
    workflow,
    workflow_branches,
    workflow_result,
    workflow_status,
)

from ..support import celery_tasks as tasks
from ..support.admin import text, url

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]
flow = workflow("w")

MISTAKES = {
    "A chain cannot be a branch": lambda: flow.then(tasks.echo.s() | tasks.echo.s()),
    "A group cannot be a branch": lambda: chord([group(tasks.echo.s(), tasks.echo.s())]),
    "workflow or chord cannot be a branch": lambda: chord([tasks.doubling.s()]),
    "signatures such as task.s": lambda: chord([tasks.echo]),
    "the option 'countdown'": lambda: chord([tasks.echo.s().set(countdown=5)]),
    "elsewhere.task is not registered": lambda: chord([signature("elsewhere.task")]),
    "never get its item": lambda: flow.for_each("items", tasks.echo.si()),
    "an id of its own": lambda: flow.for_each("items", tasks.echo.s().set(task_id="one")),
    "cannot be called with the item first": lambda: flow.for_each("items", tasks.same.s(1)),
    r"tests.echo.args\[0\] is an object": lambda: flow.then(tasks.echo.s(object())),
    "cannot be a reducer or take chunks": lambda: flow.for_each("items", tasks.echo, chunk_size=5),
    "does not have acks_late": lambda: flow.then(tasks.echo, retry_on=(OSError,)),
    "routed by exchange": lambda: flow.then(tasks.echo.s().set(routing_key="video")),
    "Call .register": lambda: flow.then(tasks.echo).s(),
    "unknown option 'quorom'": lambda: chord([], quorom=2),
    "members cannot differ": lambda: chord([tasks.echo.s(), tasks.echo_late.s()], mode="first_success")(tasks.same.s()),
    "cannot be stored as JSON": lambda: chord([])(tasks.echo.s(object())),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_what_cannot_be_honoured_is_refused_where_it_is_written(message):
    with pytest.raises(DefinitionError, match=message):
        MISTAKES[message]()


def test_a_chord_with_a_wrong_call_starts_nothing():
    with pytest.raises(UnstorableValue, match=r"header\[1\].args\[0\]"):
        chord([tasks.echo.s(1), tasks.echo.s(object())])(tasks.same.s())
    with pytest.raises(TypeError, match="value"):
        chord([tasks.same.s()])(tasks.same.s())
    with pytest.raises(UsageError, match="body"):
        chord([tasks.echo.s()]).delay()
    assert not WorkflowRun.objects.exists()


def test_a_time_limit_that_the_slots_own_would_cut_short_is_refused(monkeypatch):
    monkeypatch.setattr(current_app.tasks["queuety.branch"], "time_limit", 1)
    with pytest.raises(DefinitionError, match=r"time_limit of 2 s.*which has 1 s"):
        flow.then(tasks.slow)


def test_eager_canvases_give_their_results(settings):
    settings.CELERY_TASK_ALWAYS_EAGER = True
    assert chord([tasks.scale.s(1), tasks.retrying.s(), tasks.echo_late.s()])(tasks.same.s()).get() == [2, 1, [[], {}]]
    assert chain(tasks.same.s({"numbers": [7]}), tasks.doubling.s(), tasks.same.s()).delay().get()["total"] == 2
    with pytest.raises(ChordError, match="it has failed"):
        chord([tasks.failing.s()])(tasks.same.s()).get()


def test_the_admin_shows_a_chords_members_and_masks_their_secrets(admin_client):
    run_id = chord([tasks.echo.s("visible", api_key="hunter2")], name="nightly")(tasks.same.s("body")).run_id
    page = text(admin_client, url("step", run_id, 1)) + text(admin_client, url("change", run_id))
    assert "visible" in page and "tests.echo" in page and "hunter2" not in page


def raise_named(state, name, index):
    errors = {"reset": ConnectionResetError(), "value": ValueError()}
    raise errors[name] if isinstance(name, str) else ExceptionGroup("several", [errors[one] for one in name])


def test_only_the_exceptions_of_retry_on_are_retried():
    items = ["reset", "value", ("reset", "reset"), ("reset", "value")]
    run_id = flow.for_each("items", raise_named, mode="all_settled", retry_on=(ConnectionError,)).dispatch(
        {"items": items}
    )
    drain()
    assert [branch.attempts for branch in workflow_branches(run_id)] == [3, 1, 3, 1]


def test_a_task_without_acks_late_cannot_be_given_more_attempts_in_flight():
    early, late = (flow.then(task, max_attempts=1).dispatch() for task in (tasks.echo, tasks.echo_late))
    with pytest.raises(DefinitionError, match="does not have acks_late"):
        update_workflow(early, max_attempts=5)
    update_workflow(late, max_attempts=5)


def test_a_rate_of_zero_is_no_limit_as_in_celery(monkeypatch):
    monkeypatch.setattr(tasks.same._get_current_object(), "rate_limit", "0/s")
    run_id = flow.for_each("items", tasks.same).dispatch({"items": [1, 2]})
    drain()
    assert workflow_status(run_id).progress.succeeded == 2


def test_the_only_task_of_a_parallel_step_stores_under_its_own_name():
    run_id = flow.parallel([tasks.same.si(4)], name="both").dispatch()
    drain()
    assert workflow_result(run_id)["same"] == 4


def test_skipping_in_a_chord_of_unlike_members_loses_no_result(monkeypatch):
    sent = []
    monkeypatch.setattr(tasks.echo._get_current_object(), "apply_async", lambda args, *_, **__: sent.append(args))
    header = [tasks.echo_late.s(), tasks.same.s(2), tasks.failing.s()]
    run_id = chord(header)(tasks.echo.s()).run_id
    drain()
    with pytest.raises(InvalidTransition, match="Skip the members in those child runs"):
        skip_branches(run_id)
    (failed,) = workflow_branches(run_id, status="failed")
    assert skip_branches(failed.child_id) == 1
    retry_workflow(run_id)
    drain()
    assert sent == [([[[], {}], 2],)]

    tolerant = chord(header, mode="all_settled")(tasks.echo.s()).run_id
    drain()
    with pytest.raises(InvalidTransition, match="inside its child runs"):
        retry_failed(tolerant)


def test_a_retry_that_comes_while_a_chord_reports_its_failure_is_told_to_wait():
    run_id = chord([tasks.failing.s()])(tasks.echo.s()).run_id
    drain(until=lambda: workflow_status(run_id).ending)
    with pytest.raises(InvalidTransition, match="Retry it when it has failed"):
        retry_workflow(run_id)
