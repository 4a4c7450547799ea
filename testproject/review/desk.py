"""What the editor's views call."""

from django.db import transaction

from queuety_celery import WaitOver, signal_workflow, workflow_status

from .models import Article, Draft
from .workflows import review_article


@transaction.atomic
def commission(topic):
    article = Article.objects.create(topic=topic)
    article.review_run_id = review_article.dispatch({"article_id": article.pk})
    article.save()
    return article


def awaiting_approval(article):
    """The draft to show and the token to put in its form, or None if there is nothing to decide."""
    status = workflow_status(article.review_run_id)
    if status.waiting_for != "approval":
        return None
    return Draft.objects.get(pk=status.state["draft_id"]), status.wait_token


def decide(article, token, *, approved, note=""):
    """Say whether the decision counted. It does not if its draft has been decided or has timed out."""
    try:
        return signal_workflow(article.review_run_id, "approval", {"approved": approved, "note": note}, token=token)
    except WaitOver:
        return False
