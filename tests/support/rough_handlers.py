"""Handlers that mistreat their database connection."""

import contextlib
import time

from django import db
from django.contrib.auth.models import Group
from django.db import connection, transaction

from . import handlers


def _execute(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)


def closes():
    connection.close()


def closes_the_driver():
    connection.connection.close()


def breaks():
    ending = {"postgresql": "SELECT pg_terminate_backend(pg_backend_pid())", "mysql": "KILL CONNECTION_ID()"}
    with contextlib.suppress(db.Error):
        _execute(ending.get(connection.vendor, "NOT SQL"))


def idles_out():
    limit = {"postgresql": "SET idle_session_timeout = 100", "mysql": "SET SESSION wait_timeout = 1"}
    if connection.vendor in limit:
        _execute(limit[connection.vendor])
        time.sleep(1.5)


def leaves_atomic_open():
    transaction.atomic().__enter__()
    Group.objects.create(name="uncommitted")


def leaves_a_failed_transaction():
    leaves_atomic_open()
    with contextlib.suppress(db.IntegrityError):
        Group.objects.create(name="uncommitted")


def closes_within_a_transaction():
    leaves_atomic_open()
    connection.close()


def turns_autocommit_off():
    transaction.set_autocommit(False)
    Group.objects.create(name="uncommitted")


def leaves_a_raw_begin():
    _execute("BEGIN")
    _execute("INSERT INTO auth_group (name) VALUES ('uncommitted')")


MISDEEDS = {
    misdeed.__name__: misdeed
    for misdeed in (
        closes,
        closes_the_driver,
        breaks,
        idles_out,
        leaves_atomic_open,
        leaves_a_failed_transaction,
        closes_within_a_transaction,
        turns_autocommit_off,
        leaves_a_raw_begin,
    )
}


def write_then_misbehave(state, item, index):
    Group.objects.create(name=str(index))
    if item:
        MISDEEDS[item]()
    handlers.follow({})
    return index
