"""Included in a worker, this receives `workflow_failed` and does not return until the test lets it."""

from django.dispatch import receiver

from django_queuety.signals import workflow_failed

from .ledger import Ledger, wait_until


@receiver(workflow_failed)
def hold(**_):
    ledger = Ledger()
    ledger.open_gate("receiver entered")
    wait_until(lambda: ledger.is_open("receiver may return"), 200)
    ledger.open_gate("receiver returned")
