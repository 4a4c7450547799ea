"""Tasks and chords without workers: what is refused, eager mode, `drain()`, and `retry_on`."""

import json
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from unittest import mock

import pytest
from celery import chain, group, shared_task
from celery.exceptions import ChordError
from django.db import transaction
from kombu.exceptions import EncodeError

import queuety_celery
from django_queuety.models import Range, Value, WorkflowRun
from django_queuety.sources import rows
from django_queuety.testing import drain
from queuety_celery import (
    DefinitionError,
    InvalidTransition,
    RetryAfter,
    UsageError,
    chord,
    current,
    retry_failed,
    retry_workflow,
    skip_branches,
    update_workflow,
    workflow,
    workflow_branches,
    workflow_result,
    workflow_status,
)
from queuety_celery.caller_engine import caller_engine
from queuety_celery.engine.supply.outbox import WINDOW
from testproject.backfill.models import Account

from ..support import celery_tasks as tasks
from ..support.admin import text, url
from ..support.invariants import check_invariants
from ..support.ledger import Ledger

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]
flow = workflow("w")

MISTAKES = {
    "A chain cannot be a handler": lambda: flow.then(tasks.echo.s() | tasks.echo.s()),
    "A group cannot be a handler": lambda: flow.then(group(tasks.echo.s(), tasks.echo.s())),
    "signature such as task.s": lambda: chord([print]),
    "cannot have atomic=True": lambda: workflow("w", atomic=True).then(tasks.echo),
    "cannot have interrupt=True": lambda: chord([tasks.echo.s()], interrupt=True)(tasks.same.s()),
    "a mode or options of its own": lambda: chord([queuety_celery.group(tasks.echo.s(), name="x")])(tasks.same.s()),
    "never get its item": lambda: flow.for_each("items", tasks.echo.si()),
    "an id of its own": lambda: flow.for_each("items", tasks.echo.s().set(task_id="one")),
    "cannot be called with the item first": lambda: flow.for_each("items", tasks.same.s(1)),
    r"tests.echo.args\[0\] is an object": lambda: flow.then(tasks.echo.s(object())),
    "cannot be a reducer or take chunks": lambda: flow.for_each("items", tasks.echo, chunk_size=5),
    "does not have acks_late": lambda: flow.then(tasks.echo, retry_on=(OSError,)),
    "Call .register": lambda: flow.then(tasks.echo).s(),
    "unknown option 'quorom'": lambda: chord([], quorom=2),
    "cannot be stored as JSON": lambda: flow.then(tasks.echo.s().set(headers={"user": object()})),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_what_cannot_be_honoured_is_refused_where_it_is_written(message):
    with pytest.raises(DefinitionError, match=message):
        MISTAKES[message]()


def test_a_chord_with_a_wrong_call_starts_nothing():
    with pytest.raises(EncodeError, match="type object"):
        chord([tasks.echo.s(1), tasks.echo.s(object())])(tasks.same.s())
    with pytest.raises(TypeError, match="value"):
        chord([tasks.same.s()])(tasks.same.s())
    with pytest.raises(UsageError, match="body"):
        chord([tasks.echo.s()]).delay()
    assert not WorkflowRun.objects.exists()


def test_eager_canvases_give_their_results(settings):
    settings.CELERY_TASK_ALWAYS_EAGER = True
    assert chord([tasks.scale.s(1), tasks.retrying.s(), tasks.echo_late.s()])(tasks.same.s()).get() == [2, 1, [[], {}]]
    assert chain(tasks.same.s({"numbers": [7]}), tasks.doubling.s(), tasks.same.s()).delay().get()["total"] == 2
    with pytest.raises(ChordError, match="it has failed"):
        chord([tasks.failing.s()])(tasks.same.s()).get()


def test_the_admin_shows_a_chords_members_and_masks_their_secrets(admin_client):
    member = tasks.echo.s("visible", api_key="hunter2").set(link=tasks.echo.s(password="hunter2"))
    run_id = chord([member], name="nightly")(tasks.echo.s("body")).run_id
    page = text(admin_client, url("step", run_id, 1)) + text(admin_client, url("change", run_id))
    assert "visible" in page and "tests.echo" in page and "hunter2" not in page


def test_the_admin_masks_the_callbacks_of_a_member_that_0_2_0_has_stored(admin_client):
    member = {"task": "tests.echo", "args": [], "link": json.dumps([tasks.echo.s("visible", password="hunter2")])}
    run_id = flow.for_each("header", raise_named).dispatch({"header": [member]})
    page = text(admin_client, url("step", run_id, 1)) + text(admin_client, url("change", run_id))
    assert "visible" in page and "hunter2" not in page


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


def test_the_body_gets_the_results_of_the_members_that_were_not_skipped(ledger):
    run_id = chord([tasks.echo_late.s(), tasks.scale.s(1), tasks.failing.s()])(tasks.same.s()).run_id
    drain()
    assert skip_branches(run_id) == 1
    retry_workflow(run_id)
    drain()
    assert [entry.value for entry in ledger.entries("same")] == [[[[], {}], 2]]


def test_a_linked_run_sends_the_failed_members_and_not_the_body(ledger):
    run_id = chord([tasks.scale.s(1), tasks.failing.s()], mode="all_settled")(tasks.same.s()).run_id
    drain()
    ledger.open_gate("fixed")
    linked = retry_failed(run_id)
    drain()
    assert [branch.output for branch in workflow_branches(linked)] == ["mended"]
    assert [entry.value for entry in ledger.entries("same")] == [[2]]


def test_drain_runs_nested_canvases_and_skips_their_countdowns(ledger):
    members = [
        tasks.scale.s(1).set(countdown=3600),
        tasks.scale.s(2) | group(tasks.scale.s(), tasks.scale.s(by=3)),
        chord([tasks.scale.s(3), tasks.unusual.s("replace")], tasks.echo.s()) | tasks.echo.s(),
        tasks.doubling.s({"numbers": [1]}) | tasks.echo.si(),
        tasks.unusual.s("queue"),
    ]
    run_id = chord(members)(tasks.same.s()).run_id
    drain()
    assert workflow_status(run_id).status == "completed"
    nested = [[[[[6, [[], {}]]], {}]], {}]
    assert [entry.value for entry in ledger.entries("same")] == [[2, [8, 12], nested, [[], {}], "retried"]]
    check_invariants(strict=True)


def test_a_rollback_leaves_no_chord(ledger):
    with suppress(ZeroDivisionError), transaction.atomic():
        chord([tasks.same.s(1)])(tasks.same.s())
        raise ZeroDivisionError
    drain()
    assert not (WorkflowRun.objects.exists() or ledger.entries())


def test_members_with_options_of_their_own_are_stored_in_linear_space():
    def stored(count):
        run_id = chord(tasks.scale.s(n).set(time_limit=10 + n) for n in range(count))(tasks.same.s()).run_id
        return sum(map(len, Value.objects.filter(run=run_id).values_list("text", flat=True)))

    assert stored(500) < 11 * stored(50)


def test_a_large_group_has_only_so_many_messages_on_their_way():
    run_id = queuety_celery.group(tasks.scale.s(n) for n in range(WINDOW + 100)).delay().run_id
    for _ in range(3):
        caller_engine().process(run_id)
    assert Range.objects.count() == WINDOW


@dataclass
class Parcel:
    weight: Decimal


@shared_task(name="tests.weigh", bind=True)
def weigh(task, parcel: Parcel):
    if not task.request.retries:
        raise task.retry()
    return [parcel.weight, current().index, current().attempt, current().context["depot"]]


@shared_task(name="tests.credit")
def credit(account):
    Account.objects.filter(pk=account.pk + 1).delete()
    return account.points


def accounts(state):
    return Account.objects.all()


def test_a_task_gets_a_typed_item_or_a_row_and_knows_its_branch():
    typed = flow.for_each("items", weigh).dispatch({"items": [Parcel(Decimal("1.5"))]}, context={"depot": "Lyon"})
    Account.objects.bulk_create(Account(pk=pk, points=10 * pk) for pk in (1, 2, 3))
    of_rows = flow.for_each(rows(accounts), credit).dispatch()
    drain()
    assert [branch.output for branch in workflow_branches(typed)] == [[Decimal("1.5"), 0, 2, "Lyon"]]
    assert [branch.output or branch.status for branch in workflow_branches(of_rows)] == [10, "skipped", 30]


@shared_task(name="tests.wavering", bind=True, acks_late=True, max_retries=3)
def wavering(task, script):
    Ledger().note("start", retries=task.request.retries)
    action = script[min(len(Ledger().entries("start")), len(script)) - 1]
    if action == "retry":
        raise task.retry()
    if action != "end":
        raise RetryAfter(1) if action == "defer" else OSError("no answer")


@pytest.mark.parametrize(
    ("script", "retries", "ending"),
    [
        (["defer"] * 5 + ["raise"], [0] * 8, "failed"),
        (["defer"] * 5 + ["retry"] * 3 + ["end"], [0] * 6 + [1, 2, 3], "completed"),
        (["retry", "raise", "retry", "raise", "end"], [0, 1, 1, 2, 2], "completed"),
    ],
)
def test_deferrals_attempts_and_a_tasks_own_retries_are_counted_apart(ledger, script, retries, ending):
    run_id = flow.for_each("items", wavering, max_attempts=3, retry_on=OSError).dispatch({"items": [script]})
    drain()
    assert ([entry.retries for entry in ledger.entries("start")], workflow_status(run_id).status) == (retries, ending)


def test_retry_gives_a_task_all_its_own_retries_again(ledger):
    run_id = chord([tasks.retrying.s(times=5)])(tasks.same.s()).run_id
    drain()
    retry_workflow(run_id)
    drain()
    assert [entry.retries for entry in ledger.entries("retrying")] == [0, 1, 2] * 2


def test_a_retry_that_comes_while_a_chord_reports_its_failure_is_told_to_wait():
    run_id = chord([tasks.failing.s()])(tasks.echo.s()).run_id
    drain(until=lambda: workflow_status(run_id).ending)
    with pytest.raises(InvalidTransition, match="Retry it when it has failed"):
        retry_workflow(run_id)


@shared_task(name="tests.claim", bind=True)
def claim(task, account):
    Account.objects.filter(pk=account.pk).update(points=1)
    raise task.retry() if account.pk == 1 else ValueError("half done")


def unclaimed(state):
    return Account.objects.filter(points=0)


def test_a_row_that_stops_matching_in_a_task_that_raises_is_failed_and_stays_so():
    Account.objects.bulk_create(Account(pk=pk, points=0) for pk in (1, 2))
    run_id = flow.for_each(rows(unclaimed), claim, mode="all_settled").dispatch()
    drain()
    linked = retry_failed(run_id)
    drain()
    for run in (run_id, linked):
        ends = [(branch.status, branch.error_type) for branch in workflow_branches(run)]
        assert ends == [("failed", "Retry"), ("failed", "ValueError")]


@shared_task(name="tests.square")
def square(number, **_):
    return number * number


def test_a_patch_of_a_tasks_run_holds_only_while_it_lasts():
    def output():
        run_id = flow.for_each("items", square).dispatch({"items": [2]})
        drain()
        return next(workflow_branches(run_id)).output

    before = output()
    with mock.patch.object(square, "run", return_value=9):
        patched = output()
    assert (before, patched, output()) == (4, 9, 4)


def test_the_item_of_a_member_hides_the_arguments_that_its_signature_hides():
    hidden = square.s(1234, pin=5678).set(argsrepr="(hidden)", kwargsrepr="{hidden}")
    run_id = chord([hidden, hidden.clone() | square.s(), square.s(2, pin=3)])(square.si(0)).run_id
    shown = [(branch.item["args"], branch.item["kwargs"]) for branch in workflow_branches(run_id)]
    assert shown == [("(hidden)", "{hidden}")] * 2 + [([2], {"pin": 3})]
