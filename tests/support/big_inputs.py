"""A source and chunk handlers that do what the state tells them, and write it in the ledger.

    pages: a list of lists      what `read_page` gives; its cursor is the position in this list
    reads: {position: script}   what the read of that page does first, as in `handlers`
    raises: a list of items     a chunk that holds one raises ValueError, while the gate "mended" is shut
    returns: a list of items    each gets a ValueError as its entry, while that gate is shut

Every other item's output is ten times the item.
"""

from queuety_celery import ForEachMode, paged, workflow, workflow_branches

from .handlers import follow
from .ledger import Ledger

SETTLED = {"mode": ForEachMode.ALL_SETTLED}


def in_pages(count, size):
    return [list(range(first, min(first + size, count))) for first in range(0, count, size)]


def read_page(state, cursor):
    position = cursor or 0
    Ledger().note("read", cursor=cursor)
    follow(state.get("reads", {}).get(str(position), {}))
    return state["pages"][position], position + 1 if position + 1 < len(state["pages"]) else None


def stated_total(state):
    return state.get("estimate")


def over_pages(handler, **options):
    return workflow("w").for_each(paged(read_page, total=stated_total), handler, "out", **options)


def tenfold(state, items):
    ledger = Ledger()
    ledger.note("start", items=items)
    faults = {} if ledger.is_open("mended") else state
    if bad := set(items).intersection(faults.get("raises", ())):
        raise ValueError(f"bad {min(bad)}")
    ledger.note("end")
    returned = set(faults.get("returns", ()))
    return [ValueError(f"bad {item}") if item in returned else item * 10 for item in items]


async def tenfold_async(state, items):
    return tenfold(state, items)


def tenfold_one(state, item, index):
    (entry,) = tenfold(state, [item])
    if isinstance(entry, Exception):
        raise entry
    return entry


def calls(ledger, **wanted):
    """The items of each call of the handlers above."""
    return [entry.items for entry in ledger.entries("start", **wanted) if hasattr(entry, "items")]


def cursors(ledger):
    return [entry.cursor for entry in ledger.entries("read")]


def items_of(run_id, status):
    return [branch.item for branch in workflow_branches(run_id, status=status)]


def counts(status):
    progress = status.progress
    return status.status, progress.total, progress.succeeded, progress.failed, progress.skipped
