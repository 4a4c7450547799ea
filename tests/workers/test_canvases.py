"""`chord`, and workflows inside Celery's canvases."""

import random
from collections import Counter

import celery
import pytest
from celery import chain, group
from celery.exceptions import ChordError

import queuety_celery
from django_queuety.models import WorkflowRun
from queuety_celery import (
    UsageError,
    WorkflowFailed,
    cancel_workflow,
    chord,
    pause_workflow,
    retry_failed,
    retry_workflow,
    signal_workflow,
    update_workflow,
    workflow_status,
)
from testproject.environment import service_url

from ..support import celery_tasks as tasks
from ..support.celery_tasks import CELERY_TASKS
from ..support.ledger import wait_until
from ..support.recovery import SHORT_LEASE, got, let_workers_catch_up, wait_for_end


@pytest.fixture
def site(make_rig):
    rig = make_rig(CELERY_RESULT_BACKEND=service_url("redis"))
    rig.worker(*CELERY_TASKS)
    return rig


def scaled(count):
    return (tasks.scale.s(number) for number in range(count))


def the_run():
    return wait_until(lambda: WorkflowRun.objects.values_list("pk", flat=True).first())


@pytest.mark.every_database
def test_a_chord_takes_each_of_celerys_forms(site):
    result = chord(scaled(50))(tasks.same.s())
    assert got(result) == [2 * number for number in range(50)]
    assert wait_for_end(result.run_id).progress.succeeded == 50
    assert got(chord(scaled(2), tasks.same.s()).delay()) == [0, 2]
    assert got(chord(group(scaled(2)), tasks.same.s()).apply_async(task_id="chosen")) == [0, 2]
    assert got(site.app.AsyncResult("chosen")) == [0, 2]
    assert got(chord(scaled(2), tasks.same.s()).apply_async(countdown=0.1)) == [0, 2]
    assert got(chord([tasks.scale.s(), tasks.scale.s(by=3)], tasks.same.s()).delay(5)) == [10, 15]
    assert got(chord(scaled(2))(group(tasks.same.s(), tasks.scale.s()))) == [[0, 2], [0, 2, 0, 2]]


def test_a_chain_that_is_a_member_calls_its_errbacks_without_a_result_backend(rig, ledger):
    rig.worker(*CELERY_TASKS)
    member = tasks.failing.s().on_error(tasks.errback.s()) | tasks.same.s()
    assert wait_for_end(chord([member])(tasks.same.s()).run_id).status == "failed"
    assert [entry.error for entry in ledger.entries("errback")] == ["ValueError"]


def test_an_empty_group_in_a_chain_needs_no_result_backend(rig, ledger):
    rig.worker(*CELERY_TASKS)
    (tasks.scale.s(1) | queuety_celery.group([]) | tasks.same.s()).delay()
    assert ledger.wait_for("same")[0].value == []


def test_a_chord_needs_no_result_backend(rig_on_each_broker, ledger):
    rig_on_each_broker.worker(*CELERY_TASKS)
    chord(scaled(3))(tasks.same.s())
    chain(tasks.scale.s(1), chord([tasks.scale.s()], tasks.scale.s()), tasks.same.s()).delay()
    assert sorted(entry.value for entry in ledger.wait_for("same", 2)) == [[0, 2, 4], [4, 4]]
    chord([tasks.failing.s()])(tasks.same.s().on_error(tasks.errback.s()))
    chain(chord([tasks.failing.s()], tasks.same.s().on_error(tasks.errback.s())), tasks.same.s()).delay()
    assert [entry.error for entry in ledger.wait_for("errback", 2)] == ["ChordError"] * 2


@pytest.mark.every_database
@pytest.mark.parametrize("other", [tasks.echo, tasks.echo_late], ids=["alike", "different"])
def test_retry_runs_only_what_failed_and_then_the_body(site, ledger, other):
    result = chord([other.s(0), tasks.failing.s(), other.s(2)])(tasks.same.s().on_error(tasks.errback.s()))
    with pytest.raises((ChordError, ValueError), match="it has failed"):  # Celery raises whichever it sees first
        got(result)
    assert wait_for_end(result.run_id).status == "failed"
    ledger.open_gate("fixed")
    retry_workflow(result.run_id)
    wait_until(lambda: site.app.AsyncResult(result.id).successful())
    assert got(site.app.AsyncResult(result.id)) == [[[0], {}], "mended", [[2], {}]]
    events = Counter(entry.event for entry in ledger.entries())
    assert events == {other.__name__: 2, "failing": 2, "errback": 1, "same": 1}


def test_members_on_different_queues_run_side_by_side(site):
    site.worker(*CELERY_TASKS, "-Q", site.queue("other"))
    header = [tasks.where.s().set(queue=site.queue(name)) for name in ("other", "default", "other")]
    assert got(chord(header, max_concurrency=1)(tasks.same.s())) == ["worker1", "worker0", "worker1"]


def test_a_chords_queue_is_that_of_its_members_also_inside_a_chain(site):
    site.worker(*CELERY_TASKS, "-Q", site.queue("other"))
    routed = chord([tasks.where.si()], tasks.same.s()).set(queue=site.queue("other"))
    assert got(chain(tasks.same.s(1), routed).delay()) == ["worker1"]


def test_a_chord_that_is_moved_off_a_dead_queue_sends_its_body_or_can_be_cancelled(site):
    moved = chord(scaled(2), queue=site.queue("dead"))(tasks.same.s())
    update_workflow(moved.run_id, queue=site.queue())
    assert got(moved) == [0, 2]

    cancelled = chord([tasks.gated.s("slow")], queue=site.queue("dead"))(tasks.same.s()).run_id
    pause_workflow(cancelled)
    update_workflow(cancelled, queue=site.queue())
    cancel_workflow(cancelled)
    assert wait_for_end(cancelled).status == "cancelled"


def test_a_chord_takes_modes_and_controls(site, ledger):
    race = chord([tasks.gated.s("quick"), tasks.gated.s("slow")], mode="first_success", name="race", tags={"order": 7})
    result = race(tasks.same.s())
    assert got(result) == ["quick"]
    ledger.open_gate("go")
    assert (workflow_status(result.run_id).name, workflow_status(result.run_id).tags) == ("race", {"order": "7"})
    assert len(got(chord(scaled(9), mode="quorum", quorum=2)(tasks.same.s()))) == 2
    settled = chord([tasks.failing.s(), *scaled(2)], mode="all_settled", max_concurrency=1, rate_limit="50/s")
    assert got(settled(tasks.same.s())) == [0, 2]


@pytest.mark.parametrize("early", [{}, tasks.ENDS_EARLY], ids=["to its last step", "by END"])
def test_a_run_takes_a_tasks_place_in_a_chain(site, ledger, early):
    signature = tasks.doubling.s({"numbers": [0], "kept": 1, **early})
    signature.link(tasks.echo.s())
    final = {"numbers": [5, 6], "kept": 1, "total": 4, **(early or {"finished": True})}
    assert got(chain(tasks.same.s({"numbers": [5, 6]}), signature, tasks.same.s()).delay()) == final
    assert [entry.args for entry in ledger.wait_for("echo")] == [[final]]


def test_workflows_can_be_the_header_of_celerys_own_chord(site):
    states = got(celery.chord([tasks.doubling.s({"numbers": [n]}) for n in (1, 50)])(tasks.same.s()))
    assert [state["total"] for state in states] == [1, 3]


def test_a_waiting_run_holds_no_slot_and_a_cancel_reaches_link_error(site, ledger):
    results = [chain(tasks.approved.s().on_error(tasks.errback.s()), tasks.same.s()).delay() for _ in range(3)]
    waiting = WorkflowRun.objects.filter(status="waiting").values_list("pk", flat=True)
    first, *others = wait_until(lambda: len(found := list(waiting.all())) == 3 and found)
    cancel_workflow(first)
    assert ledger.wait_for("errback")[0].error == "WorkflowCancelled"
    for run_id in others:
        signal_workflow(run_id, "approval", "yes")
    assert [entry.value for entry in ledger.wait_for("same", 2)] == [{"approval": "yes"}] * 2
    assert len(results) == WorkflowRun.objects.count()


def test_a_failed_run_calls_link_error_and_its_retry_continues_the_chain(site, ledger):
    signature = tasks.doubling.s({"numbers": ["broken"]}).on_error(tasks.errback.s())
    with pytest.raises(WorkflowFailed, match="broken"):
        got(chain(signature, tasks.same.s()).delay())
    wait_for_end(the_run())
    assert [entry.error for entry in ledger.entries("errback")] == ["WorkflowFailed"]
    ledger.open_gate("fixed")
    retry_workflow(the_run())
    assert ledger.wait_for("same")[0].value["finished"]


def test_a_linked_run_does_not_continue_the_chain_again(site, ledger):
    got(chain(tasks.tolerant.s({"numbers": [1, "broken"]}).on_error(tasks.errback.s()), tasks.same.s()).delay())
    wait_for_end(run_id := the_run())
    ledger.open_gate("fixed")
    assert wait_for_end(retry_failed(run_id)).status == "completed"
    let_workers_catch_up()
    assert len(ledger.entries("same")) == 1 and not ledger.entries("errback")


def test_a_result_that_cannot_join_the_state_is_named(site):
    with pytest.raises(UsageError, match="type int"):
        got(chain(tasks.scale.s(1), tasks.doubling.s({"numbers": []})).delay())
    assert got(chain(tasks.scale.s(1), tasks.doubling.si({"numbers": []})).delay())["total"] == 0


def test_killing_the_worker_between_a_runs_work_and_the_next_task_loses_nothing(make_rig, ledger):
    rig = make_rig(QUEUETY=SHORT_LEASE)
    rig.worker(*CELERY_TASKS, QUEUETY=SHORT_LEASE | {"MIDDLEWARE": [f"{tasks.__name__}.die_before_continuing"]})
    chain(tasks.doubling.s({"numbers": [1]}), tasks.same.s()).delay()
    ledger.wait_for("killed")
    assert not ledger.entries("same")
    rig.worker(*CELERY_TASKS)
    assert ledger.wait_for("same")[0].value["total"] == 1


def generated(seed, make_chord):
    """A function that starts a canvas, which is the same for a seed whichever chord it is made with."""
    dice = random.Random(seed)

    def member(number):
        task = dice.choices([tasks.echo, tasks.echo_late, tasks.retrying, tasks.failing], [6, 3, 3, 1])[0]
        args = [number, *dice.sample(["é", None, 1.5, [1, [2]], {"a": {}}], dice.randrange(3))]
        kwargs = {"times": dice.choice([0, 1, 2, 2, 3])} if task is tasks.retrying else {}
        kwargs = {"size": number} if task is tasks.echo and dice.random() < 0.5 else kwargs
        return (task.si if dice.random() < 0.3 else task.s)(*args, **kwargs)

    header = [member(number) for number in range(dice.choice([0, 1, 2, 3, 6]))]
    body = dice.choice([tasks.echo.s("body"), tasks.echo.si("body"), tasks.echo.s(key="body"), tasks.same.s()])
    for errback in dice.sample([tasks.errback.s(label="body"), tasks.errback_by_id.s()], dice.randrange(3)):
        body.link_error(errback)
    if dice.random() < 0.3:
        body.link(tasks.echo.s("linked"))
    form = dice.choice(["call", "delay", "after", "before", "between", "chained body"])
    if form == "call":
        return make_chord(header)(body)
    if form == "chained body":
        return make_chord(header)(body | tasks.echo.s("then"))
    before = [tasks.same.s("earlier")] if form in ("after", "between") else []
    after = [tasks.echo.s("later")] if form in ("before", "between") else []
    if after:  # Celery 5.5 would lose them
        body.options.pop("link_error", None)
    canvas = make_chord(header, body)
    return (chain(*before, canvas, *after) if before or after else canvas).delay()


def test_generated_canvases_end_as_they_do_with_celerys_chord(make_rig, ledger):
    rig = make_rig(CELERY_RESULT_BACKEND=service_url("redis"))
    rig.worker(*CELERY_TASKS, pool="solo", slots=1)

    def outcome(seed, make_chord):
        before = len(ledger.entries())
        result = generated(seed, make_chord)
        try:
            ending = got(result)
        except (ChordError, ValueError, KeyError):  # in a chain, Celery may give the member's own error
            ending = "failed"
        wait_until(lambda: not WorkflowRun.objects.filter(finished_at=None).exists())
        seen = None
        while seen != (seen := len(ledger.entries())):  # one slot takes its messages in order, and each may send more
            got(tasks.scale.delay(1))
            got(tasks.scale.delay(1))
        calls = [vars(entry) | {"id": 0, "time": 0, "message": 0} for entry in ledger.entries()[before:]]
        return ending, sorted(map(repr, calls))

    endings = []
    for seed in range(60):
        theirs = outcome(seed, celery.chord)
        assert outcome(seed, chord) == theirs, f"seed {seed}"
        endings.append(theirs[0])
    assert 5 < endings.count("failed") < 40
