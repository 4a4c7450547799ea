"""Entries for CELERY_BEAT_SCHEDULE."""

from celery.schedules import crontab

NIGHTLY_INVOICING = {
    f"invoice-{region}": {
        "task": "queuety.start",
        "schedule": crontab(hour=2, minute=0),
        "args": ["nightly_invoicing", {"region": region}],
        "kwargs": {"overlap": "skip"},
    }
    for region in ("eu", "us")
}
