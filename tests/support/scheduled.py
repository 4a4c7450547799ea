"""A registered workflow, for the workers that `queuety.start` and the command line reach."""

from queuety_celery import workflow

from . import handlers

INCLUDED = ("--include", __name__)

nightly = workflow("scheduled_nightly").for_each("items", handlers.scripted, max_attempts=1).register()
