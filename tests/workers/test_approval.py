from datetime import timedelta

import pytest

from queuety_celery import WorkflowFailed, workflow_result
from testproject.review import desk

from ..support.invariants import check_invariants
from ..support.ledger import wait_until
from ..support.sagas import bring_forward


@pytest.fixture(autouse=True)
def _worker(rig):
    rig.worker()


def next_draft(article):
    return wait_until(lambda: desk.awaiting_approval(article), what="a draft to approve")


def test_a_late_approval_of_the_first_draft_cannot_publish_the_second():
    article = desk.commission("bees!")  # one reviewer of the three objects
    first, first_token = next_draft(article)
    assert desk.decide(article, first_token, approved=False, note="Mention honey.")
    assert not desk.decide(article, first_token, approved=True)
    second, second_token = next_draft(article)
    assert (first.text, second.text) == ("All about bees!.", "All about bees!. Mention honey.")

    assert not desk.decide(article, first_token, approved=True)
    assert desk.awaiting_approval(article) == (second, second_token)
    assert desk.decide(article, second_token, approved=True)
    workflow_result(article.review_run_id, timeout=60)
    article.refresh_from_db()
    assert (article.published, article.shelved) == (second, False)
    check_invariants()


def test_a_draft_that_nobody_answers_is_shelved():
    article = desk.commission("wasps")
    _, token = next_draft(article)
    bring_forward(article.review_run_id, timedelta(days=3))
    workflow_result(article.review_run_id, timeout=60)
    assert not desk.decide(article, token, approved=True)
    article.refresh_from_db()
    assert (article.published, article.shelved) == (None, True)


def test_a_draft_that_misses_the_quorum_never_reaches_the_editor():
    article = desk.commission("hornets! (citation needed)")
    with pytest.raises(WorkflowFailed, match="a quorum of 2 cannot be reached"):
        workflow_result(article.review_run_id, timeout=60)
    assert desk.awaiting_approval(article) is None
