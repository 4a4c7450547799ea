"""What a lost range costs branches that have one attempt."""

import pytest

from queuety_celery import update_workflow, workflow, workflow_branches

from ..support.handlers import echo
from ..support.runs import Slots, statuses

pytestmark = pytest.mark.django_db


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


def test_a_batch_that_began_with_several_attempts_is_not_repeated_once_it_has_one():
    slots = slots_for(max_attempts=3)
    leased = slots.claim(8)
    update_workflow(slots.run_id, max_attempts=1)
    slots.lose(leased)
    assert statuses(slots.run_id) == ["failed"] * 8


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
