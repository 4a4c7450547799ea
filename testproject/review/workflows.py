"""A draft, a quorum of automatic reviewers, and then an editor's approval. A rejection starts another draft."""

from datetime import timedelta

from queuety_celery import END, ForEachMode, PermanentError, workflow

from .models import Article, Draft

REVIEWERS = {
    "length": lambda text: len(text) <= 2000,
    "tone": lambda text: "!" not in text,
    "sources": lambda text: "citation needed" not in text,
}


def write_draft(state):
    article = Article.objects.get(pk=state["article_id"])
    text = f"All about {article.topic}."
    if "approval" in state:
        text += f" {state['approval']['note']}"
    return {"draft_id": article.drafts.create(text=text).pk, "reviewers": list(REVIEWERS)}


def review(state, reviewer, index):
    if not REVIEWERS[reviewer](Draft.objects.get(pk=state["draft_id"]).text):
        raise PermanentError(f"the {reviewer} reviewer objects")


def publish_if_approved(state):
    if not state["approval"]["approved"]:
        return {"_next_step": "write_draft"}
    Article.objects.filter(pk=state["article_id"]).update(published=state["draft_id"])
    return {"_next_step": END}


def shelve(state):
    Article.objects.filter(pk=state["article_id"]).update(shelved=True)


review_article = (
    workflow("review_article")
    .then(write_draft, atomic=True)
    .for_each("reviewers", review, mode=ForEachMode.QUORUM, quorum=2)
    .wait_for_signal("approval", timeout=timedelta(days=3), on_timeout="shelve")
    .then(publish_if_approved)
    .then(shelve)
    .register()
)
