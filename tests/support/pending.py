"""Handlers that leave their branches to be completed from outside. Each puts its token in the ledger."""

from queuety_celery import Pending, current

from .handlers import follow
from .ledger import Ledger

HOUR = 3600


def submit(state, item=None, index=None):
    """Follows the item as a script, after giving out the token."""
    Ledger().note("submit", token=current().token)
    script = item if isinstance(item, dict) else {}
    follow(script)
    return script["result"] if "result" in script else Pending(script.get("timeout", HOUR))


async def submit_async(state, item, index):
    return submit(state, item, index)


def submit_chunk(state, items):
    for index, token in zip(current().indexes, current().tokens, strict=True):
        Ledger().note("submit", token=token, index=index)
    return [item["result"] if isinstance(item, dict) else Pending(HOUR) for item in items]


def tokens(ledger, **wanted):
    """By index."""
    return {entry.index: entry.token for entry in ledger.entries("submit", **wanted)}
