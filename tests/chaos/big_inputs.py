"""The runs of the mix that read a source or work in chunks, with their handlers."""

import asyncio

from django.db import connection
from django.db.models import F

from django_queuety.sources import rows
from queuety_celery import PermanentError, current, paged, workflow_result
from testproject.backfill.models import Account

from ..support.handlers import follow
from ..support.ledger import Ledger
from . import handlers
from .scenarios import Scenario


def numbers(state, cursor):
    """Slow enough for faults to strike it. Its second page is empty, and fails at first."""
    page, done = cursor or (0, 0)
    follow({"sleep": 0.05, "fail": page == 1})
    stop = done if page == 1 else min(done + state["page"], state["count"])
    return range(done, stop), [page + 1, stop] if stop < state["count"] else None


def own_accounts(state):
    return Account.objects.filter(pk__range=state["accounts"])


def credit(state, accounts):
    """Raises for some accounts, once it has written, and returns an exception for others."""
    keys = [account.pk for account in accounts]
    Account.objects.filter(pk__in=keys).exclude(pk__in=state["returned"]).update(points=F("points") + 1)
    follow({"sleep": 0.04})
    if not set(keys).isdisjoint(state["raised"]):
        raise PermanentError("raised")
    return [PermanentError("returned") if key in state["returned"] else key for key in keys]


def write_number(state, item, index):
    return handlers.write_row(state, {"sleep": 0.005}, item)


async def fetch_all(state, items):
    ledger = Ledger()
    ledger.note("start")
    await asyncio.sleep(0.1)
    if state["flaky"] in items and current().attempt == 1:
        raise ValueError("not this time")
    ledger.note("end")
    return items


class Backfill(Scenario):
    """Rows in atomic chunks, which are split around the bad ones."""

    def define(self, flow):
        self.keys = [account.pk for account in Account.objects.bulk_create(self.several(60, 300, Account))]
        bad, self.keeps = self.rng.sample(self.keys, 5), self.rng.random() < 0.5
        options = {"chunk_size": self.rng.choice([7, 32]), "atomic": True, "keep_results": self.keeps}
        flow = flow.for_each(rows(own_accounts), credit, "items_results", mode="all_settled", **options)
        return flow, {"accounts": [self.keys[0], self.keys[-1]], "raised": bad[:2], "returned": bad[2:]}

    def check(self, noted):
        bad = sorted(self.state["raised"] + self.state["returned"])
        assert dict(own_accounts(self.state).values_list("pk", "points")) == {key: key not in bad for key in self.keys}
        assert list(self.outputs(part="failures", field="item").values()) == bad
        assert list(self.outputs().values()) == [key for key in self.keys if key not in bad] * self.keeps


class Paged(Scenario):
    """Each item of a source is written once."""

    def define(self, flow):
        self.keeps = self.rng.random() < 0.5
        flow = flow.for_each(paged(numbers), write_number, "items_results", atomic=True, keep_results=self.keeps)
        return flow, {"count": self.rng.randint(30, 150), "page": self.rng.randint(5, 25)}

    def check(self, noted):
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT item FROM {handlers.WRITES_TABLE} WHERE run_id = %s ORDER BY 1", [self.run_id])
            written = [item for (item,) in cursor.fetchall()]
        assert written == list(range(self.state["count"]))
        assert workflow_result(self.run_id)["items_results"]["succeeded"] == len(written)
        assert list(self.outputs().values()) == written * self.keeps


class AsyncChunks(Scenario):
    def define(self, flow):
        count = self.rng.randint(50, 400)
        flow = flow.for_each(paged(numbers), fetch_all, "items_results", chunk_size=16, per_slot=4)
        return flow, {"count": count, "page": self.rng.randint(20, 70), "flaky": self.rng.randrange(count)}

    def check(self, noted):
        assert list(self.outputs().items()) == [(index, index) for index in range(self.state["count"])]


MIX = [*[Backfill, Paged] * 2, AsyncChunks]
