"""Included in a worker, this receives failures and does not return until the test lets it."""

from django.dispatch import receiver

from django_queuety.signals import branch_failed, workflow_failed

from .ledger import Ledger, wait_until


@receiver(workflow_failed)
def hold(**_):
    ledger = Ledger()
    ledger.open_gate("receiver entered")
    wait_until(lambda: ledger.is_open("receiver may return"), 200)
    ledger.open_gate("receiver returned")


@receiver(branch_failed)
def hold_for_a_branch(name, **_):
    if name == "slow to hear":
        hold()
