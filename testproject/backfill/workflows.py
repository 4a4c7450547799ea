"""A backfill that is not safe to repeat, made exactly-once by `atomic=True`."""

from django.db.models import F

from queuety_celery import ForEachMode, PermanentError, workflow

from .models import Account


def list_accounts(state):
    return {"account_ids": Account.objects.order_by("pk").values_list("pk", flat=True)}


def add_point(state, account_id, index):
    account = Account.objects.filter(pk=account_id)
    account.update(points=F("points") + 1)
    if account.filter(points__gt=Account.MAX_POINTS).exists():
        raise PermanentError("The account is full.")  # the update is rolled back


grant_bonus = (
    workflow("grant_bonus")
    .then(list_accounts)
    .for_each(
        "account_ids",
        add_point,
        atomic=True,
        max_concurrency=4,
        max_attempts=5,
        mode=ForEachMode.ALL_SETTLED,
        max_failure_percent=1,
    )
    .register()
)
