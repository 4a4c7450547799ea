"""The Celery task that needs Django. The others are in `queuety_celery.tasks`."""

import logging

from celery import shared_task

from queuety_celery.tasks import QUIET

from . import pruning

logger = logging.getLogger("queuety")


@shared_task(name="queuety.prune", **QUIET)
def prune(older_than_days: float = 30, *, include_failed: bool = False) -> None:
    pruned = pruning.prune(older_than_days, include_failed=include_failed)
    logger.info("Pruned %s workflow run(s), and spared %s.", pruned.runs, pruned.spared)
