"""The same backfill, for a busy site: it runs only at night, and only while the replicas keep up."""

from django.conf import settings
from django.utils import timezone

from django_queuety.health import replica_lag
from django_queuety.sources import rows
from queuety_celery import ForEachMode, workflow

from .workflows import add_points, all_accounts


def reason_to_wait(state):
    if timezone.localtime().hour not in settings.QUIET_HOURS:
        return "It runs only at night."
    if (lag := replica_lag()) > settings.MAX_REPLICA_LAG:
        return f"A replica is {lag:.0f} s behind."
    return None


grant_bonus_gently = (
    workflow("grant_bonus_gently")
    .for_each(
        rows(all_accounts),
        add_points,
        chunk_size=500,
        atomic=True,
        keep_results=False,
        max_concurrency=2,
        mode=ForEachMode.ALL_SETTLED,
        hold_while=reason_to_wait,
    )
    .warn_after(days=3)
)
