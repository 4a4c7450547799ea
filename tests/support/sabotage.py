"""Wraps a worker's store and publisher so that they obey the switches of `faults`. Import it only in workers."""

import os
import random
import signal
import time
from functools import partialmethod

from django.conf import settings

from django_queuety.databases import MySQL, PostgreSQL, SQLite
from django_queuety.store.pool import Pool
from queuety_celery.definition.celery_tasks import BRANCH_TASK
from queuety_celery.store import Taken, Transaction, UnlockedWrites
from queuety_celery.store.session import Session
from queuety_celery.transport.broker import Broker
from queuety_celery.worker.slot.run_client import RunClient

from .faults import Fault, Switches
from .ledger import Ledger

switches = Switches(Ledger().directory)
_have_tried = set()
_chance = random.Random(1)  # strict turns could fall on the same one of a pair of commits for ever


def _wraps(owner):
    """Put the function in place of the method of its name. It is given the original after `self`."""
    return lambda wrapper: setattr(owner, wrapper.__name__, partialmethod(wrapper, getattr(owner, wrapper.__name__)))


def _strikes(fault):
    if is_on := switches.is_on(fault):
        switches.note_strike(fault)
    return is_on


def _strikes_once(fault):
    if was_on := switches.turn_off(fault):
        switches.note_strike(fault)
    return was_on


@_wraps(Broker)
def send_tasks(broker, original, messages):
    if messages[0].name != BRANCH_TASK:
        return original(broker, messages)
    if _strikes_once(Fault.DIE_BEFORE_PUBLISHING):
        os.kill(os.getpid(), signal.SIGKILL)
    if len(messages) > 1 and _strikes_once(Fault.DIE_WITHIN_GROUP):
        original(broker, messages[:1])
        os.kill(os.getpid(), signal.SIGKILL)
    if _strikes(Fault.DOUBLE_MESSAGES):
        original(broker, messages)
    return None if _strikes(Fault.DROP_MESSAGES) else original(broker, messages)


@_wraps(Broker)
def send_recorded(broker, original, messages):
    if _strikes(Fault.DOUBLE_MESSAGES):
        messages = [message for message in messages for _ in range(2)]
    return None if _strikes(Fault.DROP_MESSAGES) else original(broker, messages)


@_wraps(Session)
def _send(self, original, sql, params):
    commits = sql.endswith("COMMIT") or getattr(self, "_commits_each_trip", False)
    original(self, sql, params)
    if commits and _chance.random() < 0.4 and _strikes(Fault.LOSE_ACKNOWLEDGEMENTS):
        self.connection.connection.close()
        raise self.connection.Database.OperationalError("the connection was lost before the reply came")


@_wraps(Pool)
def _connect(pool, original):
    if _strikes(Fault.SLOW_CONNECTIONS):
        time.sleep(1)
    return original(pool)


@_wraps(Transaction)
def drop_ranges(db, original, step, dropped):
    original(db, step, dropped)
    if any(not one.is_free for one in dropped) and _strikes_once(Fault.FREEZE_HOLDING_LOCK):
        os.killpg(0, signal.SIGSTOP)  # the rig gives each worker a process group of its own


@_wraps(UnlockedWrites)
def take(db, original, step, holder, *others):
    if holder.task_id not in _have_tried and _strikes(Fault.OFFERS_LOCKED_AT_FIRST):
        _have_tried.add(holder.task_id)
        return Taken()
    return original(db, step, holder, *others)


@_wraps(RunClient)
def report_and_take(client, original, finished=(), **options):
    """Without the token check, a slot is believed about what it holds: its lease is put back if it has gone."""
    for lease, _ in finished if switches.is_on(Fault.NO_TOKEN_CHECK) else ():
        client._context.patiently(lambda lease=lease: client._store.write(lambda db: _put_back(db, lease.range)))
    return original(client, finished, **options)


def _put_back(db, leased):
    db.lock(leased.run_id, wait=True)
    if not db.lock_range(leased) and _strikes(Fault.NO_TOKEN_CHECK):
        step = db.lock_step(*leased.step_id)
        step.oldest_range = min(step.oldest_range, leased.number)
        db.add_range(leased)


if ahead := getattr(settings, "DATABASE_CLOCK_AHEAD", 0):
    for database in (PostgreSQL, MySQL, SQLite):
        database.now = f"({database.now} + {ahead:d})"
