"""What a lost range costs branches that have one attempt."""

import pytest

from django_queuety.testing import drain
from queuety_celery import update_workflow, workflow, workflow_branches
from queuety_celery.backend import get_backend
from queuety_celery.engine.supply.cutting import LeaseRequest

from ..support.handlers import echo
from ..support.runs import Slots, in_batches, statuses

pytestmark = pytest.mark.django_db


def echo_all(state, items):
    return items


def slots_for(count=8, **options):
    return Slots(workflow("w").for_each("items", echo, mode="all_settled", **options).dispatch({"items": range(count)}))


def test_only_the_first_branch_without_a_stored_result_is_charged():
    slots = slots_for(max_attempts=1)
    leased = slots.claim(8)
    assert slots.store(leased, 0) and slots.store(leased, 0)  # as after a lost reply
    slots.lose(leased)
    assert not slots.store(leased, 1)
    assert statuses(slots.run_id) == ["succeeded", "failed", *["pending"] * 6]
    assert [(one.branch, one.number) for one in slots.claim(8).attempts] == [(index, 1) for index in range(2, 8)]


@pytest.mark.parametrize("chunk_size", [None, 8])
def test_a_lost_lease_is_judged_by_the_attempts_that_it_was_taken_with(chunk_size):
    flow = workflow("w").for_each("items", echo_all if chunk_size else echo, chunk_size=chunk_size)
    slots = Slots(flow.dispatch({"items": range(8)}))
    leased = slots.claim(8)
    update_workflow(slots.run_id, max_attempts=1)
    slots.lose(leased)
    assert statuses(slots.run_id) == ["pending"] * 8
    drain()
    assert statuses(slots.run_id) == ["succeeded"] * 8


def test_a_batch_with_one_attempt_loses_one_branch_whatever_has_been_changed_since():
    slots = slots_for(max_attempts=1)
    leased = slots.claim(8)
    update_workflow(slots.run_id, max_attempts=3)
    update_workflow(slots.run_id, max_attempts=1)
    slots.lose(leased)
    assert statuses(slots.run_id) == ["failed", *["pending"] * 7]


def test_stored_results_stand_when_more_attempts_have_been_allowed_since():
    slots = slots_for(max_attempts=1)
    leased = slots.claim(8)
    slots.store(leased, 0)
    update_workflow(slots.run_id, max_attempts=3)
    slots.lose(leased)
    assert [(one.status, one.attempts) for one in workflow_branches(slots.run_id)][:2] == [
        ("succeeded", 1),
        ("pending", 1),
    ]


@pytest.mark.parametrize("options", [{"keep_results": False}, {"atomic": True}, {"max_batch": 1}])
def test_with_some_options_they_are_taken_singly(options):
    assert slots_for(max_attempts=1, **options).claim(8).size == 1


async def echo_async(state, item, index):
    return item


def test_an_async_handler_keeps_its_per_slot_when_it_is_left_one_attempt():
    slots = Slots(workflow("w").for_each("items", echo_async, per_slot=5).dispatch({"items": range(8)}))
    update_workflow(slots.run_id, max_attempts=1)
    request = LeaseRequest(holder=slots.holder(), route=None, woken=True)
    assert len(slots.engine.decide(slots.run_id, request=request)[1]) == 5


def after_the_first_commit(monkeypatch, action):
    store = get_backend().inline_store
    write, done = store.write_unlocked, []

    def write_then_act(work):
        result = write(work)
        if result is True and not done:
            done.append(True)
            action()
        return result

    in_batches(monkeypatch, 8)
    monkeypatch.setattr(store, "write_unlocked", write_then_act)


def test_a_success_stands_when_the_slot_is_interrupted_just_after_storing_it(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    run_id = slots_for(max_attempts=1).run_id
    after_the_first_commit(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        drain()
    assert statuses(run_id) == ["succeeded", *["pending"] * 7]


def test_a_shutdown_that_comes_during_a_commit_starts_no_further_branch(monkeypatch):
    run_id = slots_for(max_attempts=1).run_id
    after_the_first_commit(monkeypatch, lambda: monkeypatch.setattr("queuety_celery.threads.is_exiting", lambda: True))
    with pytest.raises(SystemExit):
        drain()
    assert statuses(run_id) == ["succeeded", *["pending"] * 7]
