"""Decides when a source's next page is read. Its items and its cursor are stored together, and so exactly once."""

from dataclasses import replace
from typing import Any

from ...records.branches import Attempt, Failure
from ...records.runs import StepRun
from ...records.sources import MAX_SOURCE_ITEMS, PageRead
from ...records.values import SourceItems
from ...values.packing import item_pages
from ..transaction import RunTransaction

# While this many branches wait for another attempt or for their child runs, more items would only join them.
_MAX_QUEUED = 200_000
# A source that comes back to one of these would go round for ever.
_CURSORS_KEPT = 1000


def update(step: StepRun, **changes: Any) -> None:
    assert step.source
    step.source = replace(step.source, **changes)


def is_read_due(txn: RunTransaction, items_wanted: int) -> bool:
    """Whether to read another page now, to have that many items in hand and at least a page."""
    step, source = txn.step, txn.step.source
    if source is None or not step.may_get_more_items or source.in_a_range or source.error or source.due_at > txn.now:
        return False
    return step.uncut < max(items_wanted, source.page_size, 1) and step.queued + step.in_flight < _MAX_QUEUED


def take_read(step: StepRun) -> Attempt:
    assert step.source
    update(step, in_a_range=True)
    return Attempt(step.source.pages, step.source.attempts + 1, step.source.deferrals)


def queue_read(step: StepRun, attempt: Attempt, due_at: float, *, is_deferred: bool = False) -> None:
    update(step, in_a_range=False, attempts=attempt.number, deferrals=attempt.deferrals)
    update(step, due_at=due_at, is_deferred=is_deferred)


def fail(step: StepRun, failure: Failure) -> None:
    update(step, in_a_range=False, error=str(failure))


def revive(step: StepRun) -> None:
    if step.source:
        update(step, error=None, attempts=0, deferrals=0, due_at=0)


def add_page(txn: RunTransaction, step: StepRun, page: PageRead) -> None:
    source = step.source
    assert source and isinstance(step.items, SourceItems)
    if step.total + len(page.items) > MAX_SOURCE_ITEMS:
        fail(step, Failure("LimitExceeded", f"it has more than {MAX_SOURCE_ITEMS:,} items"))
        return
    txn.db.add_pages(txn.run.family, item_pages(step.items.digest, step.total, page.items))
    if source.cursor and page.cursor:
        txn.db.add_cursor(txn.run.family, step, source.cursor, source.pages, _CURSORS_KEPT)
    step.total = step.end = step.total + len(page.items)
    revive(step)
    estimate = source.estimate if page.estimate is None else page.estimate
    update(
        step, cursor=page.cursor, pages=source.pages + 1, page_size=len(page.items), estimate=estimate, in_a_range=False
    )
    trim_items(txn, step, source.trimmed)


def trim_items(txn: RunTransaction, step: StepRun, start: int = 0) -> None:
    """If the step keeps no results, delete the stored pages from `start` whose items have all succeeded."""
    if step.source and isinstance(step.items, SourceItems) and not step.keeps_results:
        stop = min([step.cursor, *(range_.first for range_ in txn.ranges(step) if range_.has_branches)])
        if stop > start:
            txn.db.delete_items_without_rows(txn.run.family, step, step.items.digest, range(start, stop))
            update(step, trimmed=stop)
