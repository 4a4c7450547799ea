"""A backfill that is not safe to repeat, over a table of any size, made exactly-once by `atomic=True`."""

from django_queuety.sources import rows
from queuety_celery import ForEachMode, PermanentError, workflow

from .models import Account


def all_accounts(state):
    return Account.objects.all()


def add_point(account):
    if account.points >= Account.MAX_POINTS:
        return PermanentError("The account is full.")
    account.points += 1
    return None


def add_points(state, accounts):
    errors = [add_point(account) for account in accounts]
    changed = [account for account, error in zip(accounts, errors, strict=True) if error is None]
    Account.objects.bulk_update(changed, ["points"])
    return errors


grant_bonus = (
    workflow("grant_bonus")
    .for_each(
        rows(all_accounts),
        add_points,
        chunk_size=500,
        atomic=True,
        keep_results=False,
        max_concurrency=4,
        mode=ForEachMode.ALL_SETTLED,
        max_failure_percent=1,
    )
    .register()
)
