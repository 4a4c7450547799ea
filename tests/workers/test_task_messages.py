"""A task that is a branch is a real message. Where it can be, each test is made beside Celery's own chord."""

from datetime import UTC, datetime, timedelta

import celery
import pytest
from celery import chain, signature
from celery.exceptions import ChordError, TaskRevokedError
from django.db import transaction
from django.test import override_settings

import queuety_celery
from django_queuety.models import WorkflowRun
from queuety_celery import SetupError, cancel_workflow, chord, group, retry_workflow, workflow, workflow_branches
from testproject.environment import service_url

from ..support import celery_tasks as tasks
from ..support import message_tasks
from ..support.ledger import wait_until
from ..support.message_tasks import MESSAGE_TASKS, Colour, as_user, identity, inspected, shown
from ..support.recovery import PATIENCE, check_at_rest, got, let_workers_catch_up, wait_for_end
from ..support.servers import Redis, private

REDIS = {"CELERY_RESULT_BACKEND": service_url("redis")}


@pytest.fixture
def site(make_rig):
    rig = make_rig(**REDIS, QUEUETY={"MIDDLEWARE": [f"{message_tasks.__name__}.as_the_runs_user"]})
    rig.worker(*MESSAGE_TASKS)
    return rig


def by_place(ledger, count):
    return {entry.place: entry for entry in ledger.wait_for("inspected", count)}


def test_members_and_body_have_the_headers_of_the_call_also_after_a_retry(site, ledger):
    members = [
        inspected.s(place="member", fails=True),
        inspected.s(place="chain") | identity.s(),
        celery.chord([inspected.s(place="nested")], identity.s()),
    ]
    with transaction.atomic(), as_user("Ada"):  # whose context is gone by the commit
        run_id = chord(members)(inspected.s(place="body")).run_id
    assert wait_for_end(run_id).status == "failed"
    ledger.open_gate("fixed")
    retry_workflow(run_id)
    seen = by_place(ledger, 5)
    assert {entry.headers["user"] for entry in ledger.entries("inspected")} == {"Ada"}
    assert [seen[place].headers for place in ("member", "chain", "body")] == [{"user": "Ada", "label": "for Ada"}] * 3


def test_a_handler_is_sent_and_run_inside_the_runs_middleware(site, ledger):
    workflow("w").for_each("items", inspected.s(place="handler")).dispatch({"items": [1]}, context={"user": "Bo"})
    (entry,) = ledger.wait_for("inspected")
    assert (entry.headers, entry.user, entry.is_eager) == ({"user": "Bo", "label": "for Bo"}, "Bo", False)


def test_the_task_after_a_workflow_has_the_headers_that_started_it(site, ledger):
    with as_user("Cy"):
        chain(message_tasks.nothing.s(), inspected.s(place="next")).delay()
    assert ledger.wait_for("inspected")[0].headers["user"] == "Cy"


def test_arguments_and_options_arrive_as_they_do_from_celerys_chord(site, ledger):
    def calls(make):
        before = len(ledger.entries())
        first = inspected.s({1: (2,)}, place="first").set(MessageGroupId="orders", soft_time_limit=20)
        canvas = make([first, inspected.si((3,), place="second")], inspected.s(place="body"))
        canvas.stamp(batch="night")
        got(canvas.apply_async((), {"extra": 1}, time_limit=30, headers={"trace": "abc"}, interval=1, max_retries=2))
        names = ("place", "call", "timelimit", "headers", "group_index", "stamps", "message_group")
        return sorted([getattr(entry, name) for name in names] for entry in ledger.entries()[before:])

    assert calls(chord) == calls(celery.chord)


@pytest.mark.parametrize("module", [celery, queuety_celery], ids=["celery", "ours"])
def test_members_know_their_root_their_parent_and_their_group(site, ledger, module):
    caller = message_tasks.calls_a_chord.delay(module.__name__).id
    first, second, body = map(by_place(ledger, 3).get, ("first", "second", "body"))
    assert {first.root_id, second.root_id, body.root_id, first.parent_id, second.parent_id} == {caller}
    assert (first.group, first.group_index, second.group_index) == (second.group, 0, 1)
    assert first.group and body.parent_id in (first.id, second.id)


def test_pickled_arguments_and_results_arrive_as_they_were(make_rig):
    serializers = {"CELERY_TASK_SERIALIZER": "pickle", "CELERY_RESULT_SERIALIZER": "pickle"}
    make_rig(**REDIS, **serializers, CELERY_ACCEPT_CONTENT=["pickle"]).worker(*MESSAGE_TASKS)
    members = [identity.s((Colour.RED, {1: 2})), identity.s(Colour.RED) | group(identity.s(), identity.s())]
    assert got(chord(members)(shown.s())) == repr([(Colour.RED, {1: 2}), [Colour.RED] * 2])


def numbers(*values):
    return [identity.si(value) for value in values]


SHAPES = {
    "a chain": lambda of: of.chord([tasks.scale.s(1) | tasks.scale.s(), tasks.scale.s(5)], identity.s()),
    "a group": lambda of: of.chord([of.group(numbers(1, 1)), *numbers(4)], identity.s()),
    "a chord": lambda of: of.chord([of.chord(numbers(1, 2), identity.s()), *numbers(3)], identity.s()),
    "a chain to a group": lambda of: of.chord([tasks.scale.s(1) | of.group(identity.s(), shown.s())], identity.s()),
    "chunks": lambda of: of.chord(tasks.scale.chunks([(n,) for n in range(5)], 2).group(), identity.s()),
    "a name": lambda of: of.chord([signature("tests.scale", (4,))], signature("tests.identity")),
    "a replacement": lambda of: of.chord([message_tasks.spreads.s(3), tasks.unusual.s("replace")], identity.s()),
    "a group as the body": lambda of: of.chord(numbers(1, 2), of.group(identity.s(), shown.s())),
    "a group and a task": lambda of: of.group(numbers(1, 2)) | identity.s(),
    "a group between tasks": lambda of: chain(tasks.scale.s(1), of.group(identity.s(), shown.s()), identity.s()),
    "two groups": lambda of: of.group(numbers(1, 2)) | of.group(identity.s(), shown.s()) | identity.s(),
    "a group after a task": lambda of: tasks.scale.s(1) | of.group(identity.s(), shown.s()),
    "a group of a group": lambda of: of.group([tasks.scale.s(1) | of.group(identity.s(), shown.s())]),
    "results sorted in place": lambda of: of.group(numbers(3, 1, 2)) | message_tasks.sorts.s() | identity.s(),
    "a time limit": lambda of: of.chord(numbers(1, 2), identity.s(), time_limit=50),
    "a chain with options": lambda of: chain(of.group(numbers(1, 2)), identity.s(), priority=0),
    "a group alone": lambda of: of.group(numbers(1, 2)),
}


@pytest.mark.every_database
def test_each_shape_gives_what_it_does_with_celery_and_has_a_run(site):
    for name, shape in SHAPES.items():
        expected, before = got(shape(celery).delay()), WorkflowRun.objects.count()
        assert got(shape(queuety_celery).delay()) == expected, name
        assert WorkflowRun.objects.count() > before, name
    assert {wait_for_end(run.pk).status for run in WorkflowRun.objects.all()} == {"completed"}
    check_at_rest(None)


def test_a_nested_groups_results_keep_their_order(site):
    """Celery reverses them."""

    def members():
        return [celery.group(numbers(1, 2, 3)), *numbers(4)]

    assert got(chord(members())(identity.s())) == [1, 2, 3, 4]
    assert got(chord([chord(members(), identity.s())])(identity.s())) == [[1, 2, 3, 4]]
    assert got((identity.s(0) | group(members())).delay()) == [1, 2, 3, 4]
    assert got((identity.s(0) | group(members()) | group(identity.s(), identity.s())).delay()) == [[1, 2, 3, 4]] * 2


def test_the_members_of_a_nested_chord_or_group_have_their_own_places_and_no_parent_of_ours(site, ledger):
    nested = chord([inspected.s(place="first"), inspected.s(place="second")], identity.s())
    last = identity.s(0) | group(inspected.s(place="third"), inspected.s(place="fourth"))
    chord([last, nested])(inspected.s(place="body"))
    seen = by_place(ledger, 5)
    assert [seen[place].group_index for place in ("first", "second", "third", "fourth")] == [0, 1, 0, 1]
    assert [(seen[place].parent_id, seen[place].root_id) for place in ("first", "second")] == [
        (None, seen[place].id) for place in ("first", "second")
    ]
    assert seen["body"].root_id == seen["first"].id


def test_an_eta_without_a_zone_is_in_utc_as_it_is_for_celery(make_rig):
    make_rig(**REDIS, TIME_ZONE="America/Chicago").worker(*MESSAGE_TASKS)
    with override_settings(TIME_ZONE="America/Chicago"):
        soon = datetime.now(UTC).replace(tzinfo=None) + timedelta(seconds=0.5)
        assert got(chord([identity.s(1).set(eta=soon)])(identity.s())) == [1]


def test_a_group_waits_for_its_last_member_after_a_look_at_its_progress(site, ledger):
    result = group(tasks.gated.s("slow"), tasks.gated.s("quick")).delay()
    wait_until(result.completed_count)
    with pytest.raises(celery.exceptions.TimeoutError):
        result.get(timeout=0.3)
    ledger.open_gate("go")
    assert got(result) == ["slow", "quick"]


def test_members_that_are_never_sent_are_revoked_by_a_cancel(site):
    result = group(identity.s(1) | identity.s(), identity.s(2)).apply_async(countdown=3600)
    cancel_workflow(result.run_id)
    assert list(map(type, result.get(PATIENCE, propagate=False))) == [TaskRevokedError] * 2


@pytest.mark.parametrize("error", ["RetryAfter", "ConnectionError"])
def test_a_member_that_its_branch_runs_again_is_no_failure_to_celery(site, ledger, error):
    member = message_tasks.fails_once.s(error).on_error(tasks.errback.s())
    assert got(group([member], retry_on=ConnectionError, backoff=[0.2]).delay()) == ["mended"]
    assert not ledger.entries("errback")


def test_a_group_in_a_chain_keeps_its_mode_even_with_one_member(site):
    settled = identity.s(1) | group([tasks.failing.si()], mode="all_settled") | identity.s()
    assert got(chord([settled])(identity.s())) == [[]]


def test_a_member_may_return_a_result_and_a_nested_one_keeps_its_serializer(make_rig):
    make_rig(**REDIS, CELERY_ACCEPT_CONTENT=["json", "pickle"]).worker(*MESSAGE_TASKS)
    nested = chord([shown.s({1: (2,)}).set(serializer="pickle")], identity.s())
    shown_value, (its_id, _) = got(chord([nested, message_tasks.delegates.s()])(identity.s()))
    assert shown_value == ["{1: (2,)}"] and got(identity.AsyncResult(its_id[0])) == 1


def test_single_tasks_can_be_members_in_the_first_task_protocol(make_rig):
    make_rig(**REDIS, CELERY_TASK_PROTOCOL=1).worker(*MESSAGE_TASKS)
    assert got(chord([identity.s(1), tasks.retrying.s()])(identity.s() | shown.s())) == "[1, 1]"
    with pytest.raises(SetupError, match="task_protocol"):
        chord([identity.s(1) | identity.s()])(identity.s())


def test_a_bare_task_a_stopped_chain_and_a_workflow_can_be_members(site):
    members = [tasks.echo, message_tasks.stops_its_chain.s() | shown.s(), message_tasks.nothing.s() | identity.s()]
    assert got(chord(members)(identity.s())) == [[[], {}], "stopped", {"finished": True}]


def test_members_have_results_of_their_own_whatever_their_hooks_do(site):
    result = chord([message_tasks.progressing.s(), identity.s(1)])(identity.s())
    assert got(result) == got(result.parent) == ["done", 1]
    assert (result.parent.completed_count(), result.parent[0].state) == (2, "SUCCESS")


def test_a_task_that_the_caller_knows_only_by_name_runs_and_an_unknown_one_fails(site):
    with celery.Celery(set_as_current=False, fixups=[]) as caller:
        caller.config_from_object(site.settings, namespace="CELERY")
        del caller.tasks["tests.scale"]
        assert got(chord([caller.signature("tests.scale", (2,))], app=caller)(caller.signature("tests.scale"))) == [
            4,
            4,
        ]
    run_id = chord([signature("tests.mistyped")])(identity.s()).run_id
    assert "NotRegistered" in wait_for_end(run_id).error


def test_a_member_that_expires_or_is_revoked_fails_the_chord(site, ledger):
    site.app.control.revoke("unwanted", reply=True, limit=1)
    for options, word in (({"countdown": 0.5, "expires": 0.1}, "expired"), ({"task_id": "unwanted"}, "revoked")):
        run_id = chord([tasks.echo.s().set(**options)])(identity.s()).run_id
        assert word in wait_for_end(run_id).error
    assert not ledger.entries("echo")


def test_a_bodys_countdown_begins_when_the_members_have_ended(site, ledger):
    got(chord([tasks.same.s(1).set(countdown=0.5)])(tasks.same.s().set(countdown=0.5, expires=60)))
    member, body = ledger.entries("same")
    assert body.time - member.time >= 0.5


def test_a_body_with_an_id_of_its_own_ends_a_chain(site):
    canvas = chain(tasks.scale.s(1), chord([tasks.scale.s()], identity.s().set(task_id="chosen")))
    assert got(canvas.delay()) == got(site.app.AsyncResult("chosen")) == [4]


def test_the_rpc_backend_hears_of_quick_chords_and_of_failed_ones(make_rig):
    make_rig("rabbitmq", CELERY_RESULT_BACKEND="rpc://").worker(*MESSAGE_TASKS)
    assert [got(chord([identity.s(number)])(identity.s())) for number in range(5)] == [[n] for n in range(5)]
    assert got(chain(tasks.scale.s(1), chord([tasks.scale.s()], identity.s())).delay()) == [4]
    with pytest.raises((ChordError, ValueError), match="it has failed"):
        got(chord([tasks.failing.s()])(identity.s()))


def test_a_failed_body_fails_the_run_and_retry_sends_only_the_body(site, ledger):
    result = chord([tasks.same.s(1)])(tasks.failing.s().on_error(tasks.errback.s()))
    with pytest.raises(ValueError, match="it has failed"):
        got(result)
    assert wait_for_end(result.run_id).status == "failed"
    ledger.open_gate("fixed")
    retry_workflow(result.run_id)
    assert wait_for_end(result.run_id).status == "completed"
    assert [entry.event for entry in ledger.entries()] == ["same", "failing", "errback", "failing"]


@pytest.mark.every_database
def test_retry_goes_on_where_a_nested_member_has_failed(site, ledger):
    inner = celery.chord([tasks.same.si("inner"), tasks.failing.si("in a chord")], identity.s())
    members = [tasks.same.s("first") | tasks.failing.si("in a chain"), inner]
    result = chord(members)(tasks.echo.s())
    assert wait_for_end(result.run_id).status == "failed"
    ledger.open_gate("fixed")
    retry_workflow(result.run_id)
    assert ledger.wait_for("echo")[0].args == [["mended", ["inner", "mended"]]]
    assert (len(ledger.entries("same")), len(ledger.entries("failing"))) == (2, 4)


def test_errbacks_are_called_as_celery_calls_them(make_rig, ledger):
    make_rig(**REDIS, CELERY_TASK_ALLOW_ERROR_CB_ON_CHORD_HEADER=True).worker(*MESSAGE_TASKS)

    def labels(start):
        before = len(ledger.entries("errback"))
        start()
        ledger.wait_for("errback", before + 1)
        wait_until(lambda: not WorkflowRun.objects.filter(finished_at=None), PATIENCE)
        let_workers_catch_up()
        return sorted(entry.label for entry in ledger.entries("errback")[before:])

    def errback(label):
        return tasks.errback.s(label=label)

    def on_a_time_limit():
        chord([tasks.slow.s("stubborn").on_error(errback("member"))])(identity.s().on_error(errback("body")))

    def with_a_group_as_the_body():
        chord([tasks.failing.s()], group(identity.s(), identity.s())).apply_async(link_error=errback("call"))

    assert set(labels(on_a_time_limit)) == {"body", "member"}  # Celery 5.7 calls the member's twice
    assert labels(with_a_group_as_the_body) == ["call", "call"]
    chord([tasks.failing.s()], identity.s()).on_error(tasks.errback_by_id.si("header too")).delay()
    ledger.wait_for("errback_by_id", 2)


def test_celery_singleton_holds_its_lock_while_the_member_runs(make_rig, ledger, monkeypatch):
    with private(Redis) as locks:
        rig = make_rig(**REDIS, CELERY_SINGLETON_BACKEND_URL=locks.url)
        monkeypatch.setattr("celery_singleton.backends._backend", None)
        rig.worker(*MESSAGE_TASKS)
        result = chord([message_tasks.single.s("key")])(identity.s())
        ledger.wait_for("single")
        assert message_tasks.single.delay("key").id == result.parent[0].id
        ledger.open_gate("go")
        assert got(result) == ["key"]
        assert got(message_tasks.single.delay("key")) == "key" and len(ledger.entries("single")) == 2


def test_a_chord_is_sent_and_runs_while_the_result_backend_is_down(make_rig, ledger):
    with private(Redis) as backend:
        backend.stop()
        quick = {"retry_policy": {"max_retries": 0}}
        make_rig(CELERY_RESULT_BACKEND=backend.url, CELERY_RESULT_BACKEND_TRANSPORT_OPTIONS=quick).worker(
            *MESSAGE_TASKS
        )
        chord([identity.s(1), identity.s(2) | identity.s()])(tasks.same.s())
        assert ledger.wait_for("same")[0].value == [1, 2]


def test_the_losers_of_a_race_are_revoked(make_rig, ledger):
    rig = make_rig(**REDIS, CELERY_WORKER_PREFETCH_MULTIPLIER=1)
    result = chord([tasks.gated.s("quick"), *(tasks.gated.s(n) for n in range(9))], mode="first_success")(identity.s())
    rig.worker(*MESSAGE_TASKS, slots=1)
    assert got(result) == ["quick"]
    wait_until(result.parent.ready)
    assert [member.state for member in result.parent] == ["SUCCESS", *["REVOKED"] * 9]
    assert [branch.status for branch in workflow_branches(result.run_id)] == ["succeeded", *["superseded"] * 9]


def test_task_events_are_sent_for_each_member(make_rig):
    rig, seen = make_rig("rabbitmq", CELERY_TASK_SEND_SENT_EVENT=True), []
    rig.worker(*MESSAGE_TASKS, "-E")
    with rig.app.connection_for_read() as connection:
        receiver = rig.app.events.Receiver(connection, handlers={"*": seen.append})
        with receiver.consumer_context(wakeup=False) as (listening, _, _):
            member = chord([identity.s(1)])(identity.s()).parent[0].id
            while len(own := {event["type"] for event in seen if event.get("uuid") == member}) < 4:
                listening.drain_events(timeout=PATIENCE)
    assert own == {"task-sent", "task-received", "task-started", "task-succeeded"}
