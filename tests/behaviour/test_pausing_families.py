"""A pause reaches every unfinished descendant, also below a child that has failed."""

import pytest

from django_queuety.testing import drain
from queuety_celery import pause_workflow, resume_workflow, signal_workflow

from ..support.sagas import children_of, history, over, saga, statuses

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("parent_is_at", ["the same step", "a later step"])
def test_pause_and_resume_reach_the_running_grandchildren_of_a_failed_child(ledger, parent_is_at):
    child = over(saga("go?", "a"), name="child")
    flow = over(child, mode="all_settled").wait_for_signal("finish")
    parent = flow.dispatch({"items": [{"a": {"fail": 1}}, {}]})
    drain()
    failed, sibling = children_of(parent)
    culprit, survivor = children_of(failed)
    signal_workflow(culprit, "go")
    if parent_is_at == "a later step":
        for grandchild in children_of(sibling):
            signal_workflow(grandchild, "go")
    drain()
    assert statuses([failed, survivor]) == ["failed", "waiting"]

    pause_workflow(parent)
    drain()
    assert statuses([parent, failed, survivor]) == ["paused", "failed", "paused"]
    signal_workflow(survivor, "go")
    drain()
    assert history(survivor) == []

    resume_workflow(parent)
    drain()
    assert statuses([failed, survivor]) == ["failed", "completed"]
