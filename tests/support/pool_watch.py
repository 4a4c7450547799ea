"""Included in a worker, this leaves a file for each pool process that starts, and for each that connects."""

import os

from celery.signals import worker_process_init
from django.db.backends.signals import connection_created

from .ledger import Ledger


@worker_process_init.connect
def note_start(**_):
    (Ledger().directory / f"started-{os.getpid()}").touch()


def note_connection(**_):
    (Ledger().directory / f"connected-{os.getpid()}").touch()


connection_created.connect(note_connection)
