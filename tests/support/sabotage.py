"""Wraps a worker's store and publisher so that they obey the switches of `faults`. Import it only in workers."""

import copy
import itertools
import os
import signal
import time
from functools import partialmethod

from django.conf import settings

from django_queuety.store import session
from django_queuety.store.stores import Pool
from django_queuety.store.transaction import SqlTransaction
from queuety_celery.transport.broker import Broker

from .faults import Fault, Switches
from .ledger import Ledger

switches = Switches(Ledger().directory)
_commits = itertools.count()
_claims_made = {}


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
def send(broker, original, group):
    if _strikes_once(Fault.DIE_BEFORE_PUBLISHING):
        os.kill(os.getpid(), signal.SIGKILL)
    if len(group.messages) > 1 and _strikes_once(Fault.DIE_WITHIN_GROUP):
        original(broker, group._replace(messages=group.messages[:1]))
        os.kill(os.getpid(), signal.SIGKILL)
    if _strikes(Fault.DOUBLE_MESSAGES):
        original(broker, group)
    if not _strikes(Fault.DROP_MESSAGES):
        original(broker, group)


@_wraps(session.Session)
def count(self, original, sql, params=()):
    matched = original(self, sql, params)
    if sql == "COMMIT" and next(_commits) % 2 == 0 and _strikes(Fault.LOSE_ACKNOWLEDGEMENTS):
        self.connection.connection.close()
        raise self.connection.Database.OperationalError("the connection was lost before the reply came")
    return matched


@_wraps(Pool)
def _connect(pool, original):
    if _strikes(Fault.SLOW_CONNECTIONS):
        time.sleep(1)
    return original(pool)


@_wraps(SqlTransaction)
def add_successes(tx, original, *arguments):
    original(tx, *arguments)
    if _strikes_once(Fault.FREEZE_HOLDING_LOCK):
        os.killpg(0, signal.SIGSTOP)  # the rig gives each worker a process group of its own


@_wraps(SqlTransaction)
def add_claim(tx, original, claim):
    if switches.is_on(Fault.NO_TOKEN_CHECK):
        remembered = _claims_made[claim.token] = copy.copy(claim)
        # Or the unique index on branches, a second line of defence, would refuse most late results.
        remembered.held = tuple(held._replace(has_row=True) for held in claim.held)
    original(tx, claim)


@_wraps(SqlTransaction)
def lock(tx, original, run_id, tokens=(), *, wait=True):
    """Without the token check, a slot is believed about what it holds."""
    locked = original(tx, run_id, tokens, wait=wait)
    standing = {claim.token for claim in locked.claims} if locked else tokens
    gone = [_claims_made.pop(token) for token in tokens if token not in standing and token in _claims_made]
    if gone and _strikes(Fault.NO_TOKEN_CHECK):
        locked.claims.extend(gone)
    return locked


if ahead := getattr(settings, "DATABASE_CLOCK_AHEAD", 0):
    for vendor, dialect in session._DIALECTS.items():
        session._DIALECTS[vendor] = dialect._replace(now=f"({dialect.now} + {ahead:d})")
