"""A random case as a real workflow: its sources, its handlers and its definition."""

import csv
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from asgiref.sync import sync_to_async
from celery import shared_task

from django_queuety.sources import csv_rows, rows
from queuety_celery import Pending, PermanentError, RetryAfter, complete_branch, current, fail_branch, paged, workflow

from ..support.ledger import Ledger
from .bank import Bank
from .workflow_cases import generate

PAGES = [3, 0, 1, 7, 2, 50]


@dataclass
class Payment:
    key: int
    amount: Decimal
    at: datetime
    memo: str

    def __post_init__(self):
        self.amount *= 4  # which must not happen again on the way to the handler


def _bank():
    return Bank(generate(**current().context), "default")


def _step():
    return next(step for step in _bank().case.steps if step.name == current().step)


def _items(case, step):
    payments = case.payments(step)
    return [Payment(**one | {"amount": one["amount"] / 4}) for one in payments] if step.typed else payments


def due_accounts(state):
    return _bank().due(_step())


def read_page(state, cursor):
    bank, step, page = _bank(), _step(), cursor or 0
    if page == 2 and step.attempts > 1 and step.handler != "child" and bank.note(step, "page failed"):
        raise ValueError("a bad gateway")
    start, items = sum(PAGES[:page]), _items(bank.case, step)
    end = start + PAGES[page]
    return items[start:end], page + 1 if end < len(items) else [None, ""][len(items) % 2]


def upload(state):
    return state[current().step]


def _write_csv(case, step):
    path = Ledger().directory / f"{case.till}-{step.name}.csv"
    encoding, delimiter = [("utf-8-sig", ","), ("utf-16", "\t"), ("utf-8", ";")][step.number]
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, ["key", "amount", "at", "memo"], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(case.payments(step))
    return path.name


def is_held(state):
    return None if _bank().has(_step(), "released") else "Nobody has looked yet."


def one_each(state, item):
    return 1


@shared_task(ignore_result=True)
def answer(token, output, refusal):
    """A provider's callback, which may come before the handler has returned."""
    assert fail_branch(token, refusal) if refusal else complete_branch(token, output)


def _answered_later(token, result):
    is_refusal = isinstance(result, PermanentError)
    if isinstance(result, Exception) and not is_refusal:
        return result
    answer.delay(token, *((None, str(result)) if is_refusal else (result, None)))
    return Pending(timeout=600)


def chunk(state, items):
    step = _step()
    results = _bank().pay(step, items)
    if step.handler == "pending":
        return list(map(_answered_later, current().tokens if step.chunk_size else [current().token], results))
    return results


def single(state, item, index):
    return chunk(state, [item])[0]


def typed_chunk(state, items: list[Payment]):
    return chunk(state, list(map(vars, items)))


def typed_single(state, item: Payment, index):
    return single(state, vars(item), index)


async def async_chunk(state, items):
    return await sync_to_async(chunk)(state, items)


async def async_single(state, item, index):
    return await sync_to_async(single)(state, item, index)


@shared_task(bind=True)
def task(self, item):
    try:
        return single(None, item, None)
    except RetryAfter:
        raise self.retry(countdown=0.05) from None


@shared_task
def typed_task(item: Payment):
    return single(None, vars(item), None)


def in_child(state):
    item = state["item"]
    return single(state, {"key": item} if _step().source == "rows" else item, state["index"])


def add_up(state, for_each):
    outputs = [result["output"] for result in for_each["results"]]
    return {"total": _bank().add_up(state["total"], outputs, for_each["failed"])}


def audit(state):
    return {"audit": _bank().audit()}


def _handler(step):
    """The handler, and the options that the for_each takes for it."""
    backoff = [0.3, 3, 30] if step.outage_from else [0.05]  # no item runs out of attempts before the step is held
    options = {"atomic": step.atomic, "max_attempts": step.attempts, "backoff": backoff}
    if step.handler == "child":
        return workflow("child").then(in_child, name=step.name, **options), {}
    if step.handler == "task":
        return typed_task if step.typed else task, {}
    if step.handler == "async":
        return async_chunk if step.chunk_size else async_single, options
    if step.typed:
        return typed_chunk if step.chunk_size else typed_single, options
    return chunk if step.chunk_size else single, options


def build(case):
    """The workflow and its start state."""
    flow, state = workflow("random", **({"atomic": True} if case.dry_run else {})), {"total": 0}
    for step in case.steps:
        if step.source in ("list", "csv"):
            state[step.name] = _items(case, step) if step.source == "list" else _write_csv(case, step)
        sources = {
            "list": step.name,
            "paged": paged(read_page),
            "csv": csv_rows(upload, columns=["key", "amount"]),
            "rows": rows(due_accounts),
        }
        handler, options = _handler(step)
        flow = flow.for_each(
            sources[step.source],
            handler,
            f"{step.name}_results",
            name=step.name,
            mode="all_settled" if step.on_failure == "tolerate" else "all",
            chunk_size=step.chunk_size,
            keep_results=step.keeps_results,
            reducer=add_up if step.reduces else None,
            **options,
            **step.limits,
            **({"cost": one_each} if "cost_limit" in step.limits else {}),
            **({"hold_while": is_held} if step.held else {}),
        )
    return flow.then(audit), state
