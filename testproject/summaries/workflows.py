"""Summarise every document with a language model, within its limits on requests and tokens, and within a budget."""

from django.conf import settings
from django.db.models import F

from django_queuety.sources import rows
from queuety_celery import ForEachMode, RetryAfter, workflow

from .. import web
from .models import Budget, Document

MAX_ANSWER_TOKENS = 200


def unsummarised(state):
    return Document.objects.filter(summary="")


def tokens(state, document):
    return len(document.text) // 4 + MAX_ANSWER_TOKENS


def budget_is_spent(state):
    budget = Budget.objects.get(pk=state["budget_id"])
    return f"The budget is spent: {budget}." if budget.spent_cents >= budget.allowed_cents else None


def summarise(state, document, index):
    question = {"prompt": document.text, "max_tokens": MAX_ANSWER_TOKENS}
    response = web.request("POST", f"{settings.MODEL_API_URL}/complete", question)
    if response.status == 429:
        raise RetryAfter(response.headers.get("Retry-After"))
    if response.status != 200:
        raise ConnectionError(f"The model's API answered {response.status}.")
    answer = response.json()
    Budget.objects.filter(pk=state["budget_id"]).update(spent_cents=F("spent_cents") + answer["cents"])
    document.summary = answer["text"]
    document.save(update_fields=["summary"])


summarise_all = (
    workflow("summarise_all")
    .for_each(
        rows(unsummarised),
        summarise,
        mode=ForEachMode.ALL_SETTLED,
        rate_limit="8/s",
        cost=tokens,
        cost_limit="90000/m",
        rate_key="language-model",
        hold_while=budget_is_spent,
        timeout=120,
    )
    .register()
)
