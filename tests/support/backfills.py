"""Sources and handlers that add a point to accounts, for real workers. The run's state scripts them:

count, page         the size of `numbers`, and of its pages
bad: [keys]         a call that has one of these raises, after it has written
stall: a moment     block there, after any write, until the gate "go" opens

They note "read" and "call" in the ledger, with the cursor or the items.
"""

from collections import Counter

from django.db.models import F

from queuety_celery import current
from testproject.backfill.models import Account

from .ledger import Ledger, wait_until


def make_accounts(count):
    Account.objects.bulk_create(Account(pk=key) for key in range(1, count + 1))


def accounts_by_points():
    return Counter(Account.objects.values_list("points", flat=True))


def stall_at(state, moment):
    if state.get("stall") == moment and not (ledger := Ledger()).is_open("go"):
        ledger.note("stalled")
        wait_until(lambda: ledger.is_open("go"), 200, "the gate")


def numbers(state, cursor):
    """From 1 up to state["count"]."""
    Ledger().note("read", cursor=cursor)
    done = cursor or 0
    stall_at(state, f"read after {done}")
    last = min(done + state["page"], state["count"])
    return range(done + 1, last + 1), last if last < state["count"] else None


def all_accounts(state):
    if max(current().indexes, default=-1) < 0:  # its keys are being read
        Ledger().note("read")
        stall_at(state, f"read {len(Ledger().entries('read'))}")
    return Account.objects.all()


def credit_chunk(state, items):
    keys = [getattr(item, "pk", item) for item in items]
    Ledger().note("call", first=keys[0], size=len(keys))
    Account.objects.filter(pk__in=keys).update(points=F("points") + 1)
    stall_at(state, f"call from {keys[0]} to {keys[-1]}")
    if bad := set(keys).intersection(state.get("bad", ())):
        raise ValueError(f"cannot credit {min(bad)}")
    return keys


def credit(state, item, index):
    return credit_chunk(state, [item])[0]


def kill_when_stalled(rig, ledger, worker, **options):
    """SIGKILL the worker with all its processes, and start another."""
    ledger.wait_for("stalled")
    worker.kill()
    ledger.open_gate("go")
    rig.worker(**options)
